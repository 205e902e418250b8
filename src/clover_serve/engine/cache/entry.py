"""What the prefix cache holds: an entry for each conversation, with its keys and values and its restore points."""

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from clover_serve.model.kv_cache import KVBuffer, whole_tiles
from clover_serve.model.state import RestorePoint

TokenIds = npt.NDArray[np.int32]


def common_length(a: TokenIds, b: TokenIds) -> int:
    size = min(a.size, b.size)
    same = a[:size] == b[:size]
    return size if same.all() else int(same.argmin())


@dataclass(eq=False)
class CachedPoint:
    """A restore point, with what decides when it is evicted."""

    state: RestorePoint
    used: int  # the cache's clock when a request last wanted it
    forked: bool = False  # another conversation began here
    superseded: bool = False  # its conversation has moved on
    saved: bool = False  # it has been offered to the disk


@dataclass(eq=False)
class Entry:
    """One conversation in memory. Its next request writes on in the same buffer, so a turn copies nothing."""

    kv: KVBuffer
    tokens: TokenIds  # those whose keys and values it holds
    # The prefix that it shares, and how much of it. These are `kv`'s, unless that has been flattened.
    prefix: KVBuffer | None = None
    start: int = 0
    points: dict[int, CachedPoint] = field(default_factory=dict)  # by length
    system_end: int = 0
    last_turn: int = 0  # a prompt that agrees up to here is the same conversation, and replaces what follows
    running: bool = False
    reach: int = 0  # the tokens that it needs room for
    promised: set[int] = field(default_factory=set)  # the points of its next pass, which memory is held for

    @property
    def flattened(self) -> bool:
        """Whether it holds a copy of its prefix, for speed."""
        return self.prefix is not self.kv.prefix

    def capacity(self, start: int) -> int:
        """What its buffer needs behind a prefix of that length."""
        return self.kv.capacity_for(self.reach, start) if self.running else whole_tiles(self.reach - start)

    def growth(self, tokens: int) -> int:
        """The bytes that its buffer must gain to hold that many tokens."""
        kv = self.kv
        return 0 if tokens <= kv.end else (kv.capacity_for(tokens, kv.start) - kv.capacity) * kv.token_bytes

    def compact(self) -> None:
        """Give up any copy of the prefix, and spare capacity."""
        self.kv.move(self.capacity(self.start), self.prefix, self.start)
