"""The prefix cache: a radix tree of token runs, each with its keys and values, and some with a restore point.

Recurrent state cannot be rewound, so a prompt gains only as much as the deepest point on its path. The runs
before that point are stored once, however many conversations pass through them.
"""

import ctypes
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from clover_serve.model.kv_cache import KVCache
from clover_serve.model.state import RestorePoint, SequenceState

TokenIds = npt.NDArray[np.int32]

MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def common_length(a: TokenIds, b: TokenIds) -> int:
    size = min(a.size, b.size)
    same = a[:size] == b[:size]
    return size if same.all() else int(same.argmin())


def trim_heap() -> None:
    """Return freed memory to the system. glibc would keep small runs' rows, which no large KV cache can reuse."""
    if MALLOC_TRIM:
        MALLOC_TRIM(0)


@dataclass(eq=False)
class Node:
    """A run of tokens in the radix tree."""

    parent: "Node | None"
    start: int
    tokens: TokenIds
    rows: list[KVCache]  # per attention layer, the keys and values of these tokens
    children: dict[int, "Node"] = field(default_factory=dict)  # by first token
    point: RestorePoint | None = None  # at `end`
    used: int = 0  # the cache's clock when a request last wanted the point
    superseded: bool = False  # its conversation has moved on

    @property
    def end(self) -> int:
        return self.start + self.tokens.size

    @property
    def row_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.rows)

    @property
    def nbytes(self) -> int:
        return self.row_bytes + (self.point.nbytes if self.point else 0)

    def path(self) -> list["Node"]:
        """From just below the root down to here."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class Match(NamedTuple):
    """The result of looking a prompt up."""

    shared: int  # how many of the tokens the cache has seen
    node: Node | None  # the deepest point among them
    parted: bool  # whether what it has seen goes on differently

    @property
    def length(self) -> int:
        return self.node.end if self.node else 0


class PrefixCache:
    """The radix tree, with its size in bytes and its eviction policy."""

    def __init__(self) -> None:
        self.root = Node(None, 0, np.zeros(0, dtype=np.int32), [])
        self.nbytes = 0
        self._points: dict[Node, None] = {}  # the nodes that have one, in a repeatable order
        self._clock = 0  # requests stored

    def match(self, tokens: TokenIds) -> Match:
        match = Match(0, None, bool(self.root.children))
        for node, shared in self._walk(tokens):
            match = Match(
                shared,
                node if node.point and shared == node.end else match.node,
                shared < node.end or bool(node.children),
            )
        return match

    def load(self, node: Node, state: SequenceState, move: bool) -> None:
        """Copy the path's keys and values into the state. If `move`, free each layer as it goes, and all else."""
        path = node.path()
        try:
            for slot in range(len(state.caches)):
                for each in path:
                    state.write_rows(slot, each.rows[slot], each.start)
                    if move:
                        each.rows[slot] = KVCache(mx.array([]))
                mx.eval(state.caches[slot])
                if move:
                    trim_heap()
        finally:
            if move:
                self.clear()

    def store(
        self, tokens: TokenIds, points: list[RestorePoint], wanted: Iterable[int], state: SequenceState
    ) -> list[Node]:
        """Add a sequence's points, in rising order, and empty its caches. Returns the nodes whose points are new.

        `wanted` has the lengths at which it would have left a point, had there not been one already.
        """
        self._clock += 1
        made, new = [], []
        for point in points:
            node = self._reach(tokens[: point.length])
            if node.end < point.length:
                child = Node(node, node.end, tokens[node.end : point.length].copy(), [])
                node.children[int(child.tokens[0])] = child
                made.append(node := child)
            if node.point is None:
                node.point, self._points[node] = point, None
                self.nbytes += point.nbytes
                new.append(node)
        while state.caches:  # a layer at a time, so that the rows are never held twice
            cache = state.caches.pop(0)
            for each in made:
                each.rows.append(cache.copy(each.start, each.end))
                self.nbytes += each.rows[-1].nbytes
            mx.eval([each.rows for each in made])

        lengths = {*wanted, *(point.length for point in points)}
        for each in node.path():
            if each.end in lengths:
                each.used, each.superseded = self._clock, False
            elif len(each.children) == 1:
                each.superseded = True
        return new

    def shrink(self, limit: int, keep: Container[Node] = (), worth: float = float("inf")) -> bool:
        """Evict points worth less than `worth` until the cache fits, or none is left. Returns whether it fits.

        Points are kept in order of their worth, each if there is room for it and its rows. So where a long
        conversation has to go, its system prompt may stay.
        """
        if self.nbytes <= limit:
            return True
        held: set[Node] = set()
        room, before = limit, self.nbytes
        for node in sorted(self._points, key=lambda n: (n in keep, self._worth(n), n.used))[::-1]:
            assert node.point is not None
            runs = [run for run in node.path() if run not in held]
            cost = node.point.nbytes + sum(run.row_bytes for run in runs)
            if cost <= room or node in keep or self._worth(node) >= worth:
                held.update(runs)
                room -= cost
            else:
                self._evict(node)
        if self.nbytes < before:
            trim_heap()
        return self.nbytes <= limit

    def clear(self) -> None:
        self.shrink(-1)
        self.nbytes = 0

    def nodes(self) -> Iterator[Node]:
        pending = list(self.root.children.values())
        while pending:
            yield (node := pending.pop())
            pending += node.children.values()

    def _worth(self, node: Node) -> float:
        """The tokens that a point saves, fading with age. So a short side request cannot displace a long one."""
        return 0 if node.superseded else node.end / (1 + self._clock - node.used)

    def _evict(self, node: Node) -> None:
        """Drop the point, and the runs that lead to no other."""
        assert node.point is not None
        self.nbytes -= node.point.nbytes
        node.point = None
        del self._points[node]
        while node.parent is not None and node.point is None and not node.children:
            del node.parent.children[int(node.tokens[0])]
            self.nbytes -= node.nbytes
            node.rows = []
            node = node.parent

    def _walk(self, tokens: TokenIds) -> Iterator[tuple[Node, int]]:
        """The nodes that the tokens enter, each with how far they match. Only the last can match in part."""
        node, shared = self.root, 0
        while shared == node.end < tokens.size and (child := node.children.get(int(tokens[shared]))):
            node = child
            shared += common_length(node.tokens, tokens[shared:])
            yield node, shared

    def _reach(self, tokens: TokenIds) -> Node:
        """The node that ends where the tokens leave the tree, split off if need be."""
        node, shared = [(self.root, 0), *self._walk(tokens)][-1]
        if shared == node.end:
            return node
        assert node.parent is not None
        size = shared - node.start
        head = Node(node.parent, node.start, node.tokens[:size].copy(), [], {int(node.tokens[size]): node})
        for slot, layer in enumerate(node.rows):
            head.rows.append(layer.copy(0, size))
            node.rows[slot] = layer.copy(size, node.tokens.size)
            mx.eval(head.rows[slot], node.rows[slot])
        node.parent.children[int(head.tokens[0])] = head
        node.parent, node.start, node.tokens = head, shared, node.tokens[size:].copy()
        return head
