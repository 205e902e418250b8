"""The one interface between decoders and networks: a decoder yields a segment, and is sent its output.

It also yields what it wants of the device, so that requests can share each launch and each wait.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import mlx.core as mx

from clover_serve.kernels.operands import Recurrent
from .positions import ImageEmbeddings

Kind = Literal["prefill", "decode", "block"]
"""prefill: causal tokens that are certain. decode: causal tokens that may be rejected. block: they see each other."""

ALL_ROWS = slice(None)


class Network(Protocol):
    """A model that runs segments: the target, or a drafter's network."""

    def run(self, segments: Sequence["Segment"]) -> list["ForwardOutput"]:
        """One pass over the segments' rows, unpadded. It changes no committed state, and may be lazy."""


@dataclass(frozen=True)
class Segment:
    """Rows that one sequence wants computed, following the state that it has in the network."""

    network: Network
    state: Any
    kind: Kind
    tokens: mx.array  # int32 [rows], possibly not yet computed
    start: int  # no less than the first row's position; for a prefill, exactly that
    logit_rows: slice | mx.array | None = field(default_factory=lambda: ALL_ROWS)
    live: mx.array | None = None  # int32 [1]: the rows from here on will not be used, and may be skipped
    cuts: tuple[int, ...] = ()  # rising counts of a prefill's rows, after which to keep the recurrent state
    embeddings: ImageEmbeddings | None = None  # the images among a prefill's rows
    settled: bool = False  # of a verify: `start` is exact, and the device has done with the KV caches
    last_row_only: bool = False  # of a prefill: whether the last layer's output is needed for no other row


@dataclass(frozen=True)
class ForwardOutput:
    """What a pass computed for one segment."""

    logits: mx.array  # [logit rows, vocabulary]
    hidden: mx.array  # [logit rows, hidden]: what the head read
    aux_hidden: mx.array | None = None  # [rows, aux layers * hidden]: what the drafter reads
    recurrent: Sequence[Recurrent] = ()  # what a commit puts in the state
    alone: bool = True  # no other segment shared the pass
    at_cuts: Sequence[Sequence[Recurrent]] = ()
    final: mx.array | None = None  # [rows, hidden]: after the last norm; if `last_row_only`, maybe one


class Launch(NamedTuple):
    """A request to start the device on some arrays, in any tree of lists and tuples."""

    arrays: object


class Wait(NamedTuple):
    """A request to be resumed once they have been computed."""

    arrays: object


class Batched(NamedTuple):
    """A request for one item's result, from a function that takes the items of all who ask for it at once."""

    function: Callable[[list[Any]], list[Any]]
    item: object


class PrefillLimits(NamedTuple):
    """Limits on the prompt in one pass. Attention's time grows with its area: tokens times context."""

    tokens: int
    area: int

    def end(self, start: int, total: int) -> int:
        tokens = min(self.tokens, total - start)
        return start + max(min(tokens, self.area // (start + tokens)), 1)


Result = TypeVar("Result")
Passes = Generator[Segment | Launch | Wait | Batched, Any, Result]
"""Work that needs the device, and ends in a result. It is sent a ForwardOutput for each Segment."""


def evaluate(*arrays: object) -> Passes[None]:
    """For results of a pass. Others may share it, and a launch lets their last cycles end before it starts."""
    yield Launch(arrays)
    yield Wait(arrays)


def run_alone(passes: Passes[Result]) -> Result:
    """Give each segment a pass of its own."""
    output = None
    try:
        while True:
            asked, output = passes.send(output), None
            if isinstance(asked, Segment):
                [output] = asked.network.run([asked])
            elif isinstance(asked, Batched):
                [output] = asked.function([asked.item])
            else:
                (mx.eval if isinstance(asked, Wait) else mx.async_eval)(asked.arrays)
            del asked  # it may hold a cache that is about to be updated in place
    except StopIteration as end:
        result: Result = end.value
        return result


def join_rows(parts: Sequence[mx.array]) -> mx.array:
    return parts[0] if len(parts) == 1 else mx.concatenate(list(parts))


def split_rows(x: mx.array, rows: Sequence[int]) -> list[mx.array]:
    """In one operation, so that one evaluation makes all the parts."""
    return [x] if len(rows) == 1 else list(mx.split(x, list(accumulate(rows[:-1]))))


def take_rows(x: mx.array, rows: slice | mx.array | None) -> mx.array:
    return x if rows is ALL_ROWS else x[:0] if rows is None else x[rows]
