"""The radix tree alone, beside a plain set of prefixes. A row of its keys and values is a digest of its prefix."""

import zlib
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from clover_serve.engine.cache.manager import donor_for
from clover_serve.engine.cache.prefix import PrefixCache
from clover_serve.model.kv_cache import KVCache
from clover_serve.model.state import RestorePoint, SequenceState, int32

LAYERS, LONGEST = 2, 12
ROW_BYTES, POINT_BYTES = 4 * LAYERS, 20

prompts = st.lists(st.integers(0, 1), min_size=1, max_size=LONGEST).map(tuple)


def ids(tokens):
    return np.array(tokens, dtype=np.int32)


def digests(tokens, layer):
    return [zlib.crc32(bytes(tokens[: row + 1]), layer) >> 1 for row in range(len(tokens))]


def state_after(tokens):
    padded = (digests(tokens, layer) + [0] * (LONGEST - len(tokens)) for layer in range(LAYERS))
    caches = [KVCache(int32(*rows).reshape(1, 1, 1, -1, 1)) for rows in padded]
    return SequenceState([], caches, int32(0), int32(len(tokens)), LONGEST)


def store(cache, tokens, *lengths, wanted=()):
    """Leaves a point at each length, and at the end. Returns the lengths of those that are new."""
    points = [
        RestorePoint(length, [], 0, {"bulk": mx.zeros(POINT_BYTES, mx.uint8)})
        for length in sorted({*lengths, len(tokens)})
    ]
    return [node.end for node in cache.store(ids(tokens), points, wanted, state_after(tokens))]


def prefixes(points):
    return {point[:length] for point in points for length in range(1, len(point) + 1)}


def size(points):
    return len(prefixes(points)) * ROW_BYTES + len(points) * POINT_BYTES


def points_in(cache):
    return {
        tuple(token for run in node.path() for token in run.tokens.tolist())
        for node in cache.nodes()
        if node.point
    }


class Tree(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cache, self.points = PrefixCache(), set()

    @rule(tokens=prompts, lengths=st.sets(st.integers(1, LONGEST), max_size=2))
    def store(self, tokens, lengths):
        points = {tokens[:length] for length in (*lengths, LONGEST)}
        assert store(self.cache, tokens, *map(len, points)) == sorted(map(len, points - self.points))
        self.points |= points

    @rule(tokens=prompts, move=st.sampled_from([False, False, False, True]))
    def look_up_and_load(self, tokens, move):
        match, seen = self.cache.match(ids(tokens)), prefixes(self.points)
        assert match.shared == len(seen & prefixes([tokens]))
        assert match.length == max(map(len, self.points & prefixes([tokens])), default=0)
        assert match.parted == any(prefix[:-1] == tokens[: match.shared] for prefix in seen)
        if match.node:
            state, length = state_after(()), match.length
            self.cache.load(match.node, state, move)
            for layer, cache in enumerate(state.caches):
                assert cache.array.flatten().tolist()[:length] == digests(tokens[:length], layer)
            self.points = set() if move else self.points

    @rule(share=st.floats(0, 1), kept=prompts)
    def shrink(self, share, kept):
        limit, node = int(share * self.cache.nbytes), self.cache.match(ids(kept)).node
        fits = self.cache.shrink(limit, [node])
        left, protected = points_in(self.cache), {kept[: node.end]} if node else set()
        assert protected <= left <= self.points
        assert fits == (size(left) <= limit) == (size(protected) <= limit)
        assert all(size(left | {gone}) > limit for gone in self.points - left)
        self.points = left

    @invariant()
    def it_holds_the_points_and_each_row_before_them_once(self):
        assert points_in(self.cache) == self.points
        assert self.cache.nbytes == sum(node.nbytes for node in self.cache.nodes()) == size(self.points)


TestTree = Tree.TestCase
TestTree.settings = settings(max_examples=40, stateful_step_count=20)


def test_a_point_that_its_conversation_has_passed_goes_first_unless_it_was_asked_for_again():
    for wanted, survivor in (((), (1, 1)), ((8,), (0,) * 8)):
        cache = PrefixCache()
        store(cache, (0,) * 8)
        store(cache, (1, 1))
        store(cache, (0,) * 10, wanted=wanted)
        cache.shrink(cache.nbytes - 1)
        assert points_in(cache) == {(0,) * 10, survivor}


def test_a_long_conversation_outlasts_a_newer_short_one_but_not_for_ever():
    for turns, survivor in ((1, (0,) * 9), (5, (1, 1))):
        cache = PrefixCache()
        store(cache, (0,) * 9)
        for _ in range(turns):
            store(cache, (1, 1))
        cache.shrink(cache.nbytes - 1)
        assert points_in(cache) == {survivor}


def test_no_point_is_evicted_for_one_that_is_worth_less():
    cache = PrefixCache()
    store(cache, (0,) * 9)
    assert not cache.shrink(0, worth=9)
    assert cache.shrink(0, worth=10)


@given(prompts, prompts)
def test_a_running_request_lends_only_a_point_whose_every_token_matches(running, asked):
    lengths = range(1, len(running) + 1)
    seq = SimpleNamespace(points=[SimpleNamespace(length=length) for length in lengths])
    length, _ = donor_for(ids(asked), [SimpleNamespace(seq=seq, keys=ids(running))])
    assert length == max((n for n in lengths if asked[:n] == running[:n]), default=0)


def test_a_move_that_fails_half_way_leaves_no_point_without_its_rows(monkeypatch):
    cache, state = PrefixCache(), state_after(())
    store(cache, (0, 1, 1))
    monkeypatch.setattr(state, "caches", [state.caches[0], None])  # the second layer cannot be written
    with pytest.raises(AttributeError):
        cache.load(cache.match(ids((0, 1, 1))).node, state, move=True)
    assert (points_in(cache), cache.nbytes) == (set(), 0)
