"""Sharing passes and memory."""

import shutil
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from clover_serve.core import BlockProgress
from clover_serve.decoding.speculative.policy import WidthPolicy
from clover_serve.engine.cache import manager
from clover_serve.model.target import Target
from tests.support.engine_rig import Rig, ask, solo, text
from tests.support.stack import CLOVER, cheap_rows, load_decoders

MODES = {
    "clover": [
        {"decode": "causal"},
        {"decode": "auto"},
        {"decode": "spec", "accept": "threshold"},
        {"decode": "diffusion", "block_size": 4, "threshold": 0.3},
    ],
    "qwen": [{"decode": "causal"}, {"decode": "auto"}, {"decode": "dflash", "draft_width": 4}],
}


@pytest.fixture
def passes(monkeypatch):
    seen, run = [], Target.run

    def watched(self, segments):
        seen.append([(segment.kind, segment.tokens.size) for segment in segments])
        return run(self, segments)

    monkeypatch.setattr(Target, "run", watched)
    return seen


def test_a_long_prompt_takes_what_decoding_leaves_of_each_pass(passes):
    rig = Rig()
    stream = rig.send(ask(text(5), 30, decode="causal"))
    rig.step(2)
    del passes[:]
    long = rig.send(ask(text(900, 1)))
    while not long.events:
        rig.step()
    assert len(passes) == 10
    assert all(("decode", 1) in rows and sum(size for _, size in rows) <= 96 for rows in passes)
    assert len(stream.tokens) == 12


def test_a_short_prompt_does_not_wait_for_a_long_one():
    rig = Rig()
    long = rig.send(ask(text(900)))
    rig.step()
    short = rig.send(ask(text(60, 1)))
    rig.step()
    assert short.events and not long.events


def test_128_run_at_once_and_the_rest_follow_in_order(passes):
    rig = Rig()
    calls = [rig.send(ask((index, 1), 2, decode="causal")) for index in range(131)]
    rig.step()
    assert len(passes[0]) == 128
    assert list(rig.scheduler.queued) == [call.job for call in calls[128:]]
    rig.drain()
    assert [call.tokens for call in calls[::26]] == [solo("clover", call.request) for call in calls[::26]]


@pytest.mark.parametrize("sequences", [None, 2], ids=["all slots are taken", "all memory is"])
def test_a_short_chat_starts_within_a_few_passes_beside_8_prompts_with_16_choices(sequences):
    rig, call = Rig(sequences=sequences), object()
    for prompt in range(8):
        for seed in range(16):
            rig.send(ask(text(3, prompt), 500, seed=seed, decode="causal", group=call))
    rig.step(3)
    assert len(rig.scheduler.running) == 128 or (sequences and rig.scheduler.queued)
    chat = rig.send(ask(text(20, 9), 2, decode="causal"))
    rig.step(3)
    assert chat.tokens


def test_in_company_a_draft_must_be_likelier_to_get_a_row():
    policy, prices = WidthPolicy(cheap_rows(), 8), []
    for streams in (1, 4, 32):
        policy.share(streams)
        prices.append(policy.rate * np.diff(policy.costs.verify[-1]).mean())
    assert 0 < prices[0] < prices[1] < prices[2] <= 1


def leave_no_room_to_grow(rig):
    rig.step()
    rig.budget(rig.scheduler.stats.live_bytes + 200 * rig.plan.footprint.token)


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("model", MODES)
def test_under_pressure_a_request_is_preempted_and_its_reply_is_unchanged(model, pipelined):
    for mode in MODES[model][1:]:
        rig = Rig(model, pipelined=pipelined)
        calls = [rig.send(ask(text(185, seed), 76, **mode)) for seed in (1, 2)]
        leave_no_room_to_grow(rig)
        rig.drain()
        assert [call.tokens for call in calls] == [solo(model, call.request) for call in calls]
        assert rig.scheduler.stats.preemptions > 0


def test_the_youngest_is_preempted_and_waits_ahead_of_later_requests():
    rig = Rig()
    oldest, younger = (rig.send(ask(text(185, seed), 90, decode="causal")).job for seed in (1, 2))
    leave_no_room_to_grow(rig)
    waiting = rig.send(ask(text(185, 3))).job
    while not rig.scheduler.stats.preemptions:
        assert not oldest.finished
        rig.step()
    assert (rig.scheduler.running, list(rig.scheduler.queued)) == ([oldest], [younger, waiting])


def test_the_prefix_cache_gives_way_before_a_running_requests_keys_and_values_grow():
    rig = Rig()
    rig.run(ask(text(100, 1), 1))
    call = rig.send(ask(text(180), 90, decode="causal"))
    rig.step(3)
    before = rig.scheduler.stats.cached_bytes
    rig.budget(rig.scheduler.stats.live_bytes + before + 200 * rig.plan.footprint.token)
    while len(call.tokens) < 85:
        rig.step()
    assert rig.scheduler.stats.cached_bytes < before


@pytest.mark.parametrize("pipelined", [False, True])
def test_keys_and_values_are_not_copied_from_step_to_step(pipelined):
    rig, addresses = Rig(pipelined=pipelined), set()
    calls = [rig.send(ask(text(9, seed), 30, decode="causal")) for seed in (1, 2)]
    rig.step(2)
    for _ in range(20):
        rig.step()
        mx.synchronize()
        addresses.add(tuple(np.asarray(call.job.seq.state.caches[0].array).ctypes.data for call in calls))
    assert len(addresses) == 1


@pytest.mark.parametrize("decode", ["causal", "auto"])
def test_keys_and_values_are_not_copied_from_chunk_to_chunk(decode, monkeypatch):
    lazy = load_decoders(CLOVER, "reference", context=1024)  # as on a GPU, unread results stay in the graph
    monkeypatch.setattr("tests.support.engine_rig.small", lambda name: lazy)
    rig, addresses = Rig(), set()
    call = rig.send(ask(text(400), decode=decode))
    for most_pending in (10**9, 1, 10**9):  # the second chunk is evaluated while it is built
        lazy.target.most_pending = most_pending
        rig.step()
        mx.synchronize()
        addresses.add(tuple(np.asarray(cache.array).ctypes.data for cache in call.job.seq.state.caches))
    assert (call.job.seq.prefilled, len(addresses)) == (384, 1)


def test_a_prompt_reports_its_progress_at_the_start_and_after_each_pass():
    rig = Rig()
    cold, warm = (rig.run(ask(text(300))).progress for _ in range(2))
    assert [(each.total, each.cache, each.processed) for each in cold] == [
        (300, 0, n) for n in (0, 128, 256, 300)
    ]
    assert [(each.cache, each.processed) for each in warm] == [(299, 299), (299, 300)]


def test_diffusion_reports_its_blocks_progress_only_if_asked():
    rig, mode = Rig(), {"decode": "diffusion", "block_size": 4, "threshold": 1}
    assert not [
        event for event in rig.run(ask(text(9), 4, **mode)).events if isinstance(event, BlockProgress)
    ]
    call = rig.run(ask(text(9), 4, progress=True, **mode))
    assert [block_progress.ids.count(None) for block_progress in call.events[:-1]] == [3, 2, 1, 0]
    assert list(call.events[-2].ids) == call.tokens


class Traffic(RuleBasedStateMachine):
    """Arrivals, follow-ups, cancellations, evictions, preemptions and restarts, in any order.

    The rig checks the budget after each pass.
    """

    @initialize(
        model=st.sampled_from(list(MODES)), sequences=st.sampled_from([1, 1.6, 4]), pipelined=st.booleans()
    )
    def start(self, model, sequences, pipelined):
        self.folder, self.patch = Path(tempfile.mkdtemp()), pytest.MonkeyPatch()
        for name in ("LEAST_SHARED", "PREFIX_MULTIPLE"):
            self.patch.setattr(manager, name, 256)
        self.boot = lambda: Rig(model, sequences, self.folder, pipelined=pipelined)
        self.rig, self.calls, self.histories = self.boot(), [], [text(length) for length in (0, 70, 270)]

    @rule(data=st.data(), extra=st.integers(1, 20), tokens=st.integers(1, 20), steps=st.integers(0, 4))
    def arrive(self, data, extra, tokens, steps):
        known = self.histories + [(*call.request.prompt, *call.tokens) for call in self.calls]
        base = data.draw(st.sampled_from(known))
        mode = data.draw(st.sampled_from(MODES[self.rig.name]))
        self.calls.append(
            self.rig.send(ask(base + text(extra, extra), tokens, restore_positions=(len(base),), **mode))
        )
        self.rig.step(steps)

    @rule(steps=st.integers(1, 12))
    def work(self, steps):
        self.rig.step(steps)

    @precondition(lambda self: self.calls)
    @rule(data=st.data())
    def cancel(self, data):
        data.draw(st.sampled_from(self.calls)).job.cancel()

    @rule(share=st.sampled_from([0, 0.5]))
    def evict(self, share):
        self.rig.cache.shrink(int(share * self.rig.cache.nbytes))

    @precondition(lambda self: self.rig.scheduler.running)
    @rule(data=st.data())
    def preempt(self, data):
        self.rig.scheduler._preempt(data.draw(st.sampled_from(self.rig.scheduler.running)))

    @rule()
    def restart(self):
        for call in self.calls:
            call.job.cancel()
        self.rig.close()
        self.rig = self.boot()

    def teardown(self):
        if not hasattr(self, "rig"):
            return
        self.patch.undo()
        uncancelled = [call for call in self.calls if not call.job.finished]
        self.rig.drain()
        for call in self.calls:
            assert call.tokens == solo(self.rig.name, call.request)[: len(call.tokens)]
        assert all(len(call.tokens) == call.request.sampling.max_tokens for call in uncancelled)
        assert self.rig.scheduler.stats.live_bytes == 0
        self.rig.close()
        self.rig.cache.shrink(0)
        assert (self.rig.cache.nbytes, self.rig.cache.entries) == (0, [])
        shutil.rmtree(self.folder)


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=8, stateful_step_count=25)
