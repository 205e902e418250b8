"""The scheduler and the cache with no model. A token's keys and values are a digest of the prefix that it ends."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from clover_serve.core import Failed, Request, SamplingParams, Tokens
from clover_serve.decoding.decoders import ResolvedRequest
from clover_serve.decoding.sampling.params import GenerationConfig, ResolvedParams
from clover_serve.engine.cache import disk, manager
from clover_serve.engine.cache.files import SpillFile
from clover_serve.engine.job import Job
from clover_serve.engine.memory import Footprint, MemoryPlan
from clover_serve.engine.runner import ModelRunner
from clover_serve.engine.scheduler import Scheduler
from clover_serve.kernels import Kernels
from clover_serve.model.kv_cache import KVBuffer, KVCache
from clover_serve.model.segment import PrefillLimits, Segment
from clover_serve.model.state import RestorePoint
from clover_serve.weights.synthetic import synthetic_checkpoint
from tests.support.engine_rig import cache_bytes, text

CONTEXT, TOKEN, POINT = 2048, 16, 2000
FOOTPRINT = Footprint(TOKEN, POINT, fixed=POINT + 500)
FAULT = "[METAL] Command buffer execution failed: scripted."
UNREAD = synthetic_checkpoint(Kernels(), shallow=True)
DEFAULTS = GenerationConfig.read(UNREAD.generation, UNREAD.target.config)


def digests(tokens):
    return np.cumsum((np.asarray(tokens, np.uint32) + 1) * np.arange(1, len(tokens) + 1), dtype=np.uint32)


def next_token(history):
    return int(digests(history)[-1] % 289)


class DigestModel:
    """It stands in for the target and the decoders, and checks all that a sequence was restored with."""

    def __init__(self):
        self.target, self.wrong = self, []

    def share(self, streams):
        pass

    def sequence(self, settings, reply):
        def point(length):
            state = mx.full(POINT // 4, int(digests(reply.history[:length]).sum() % 2**31), mx.int32)
            return RestorePoint(length, [], 0, {"state": state})

        def restore(saved):
            seq.prefilled = seq.length = saved.length
            if not mx.array_equal(saved.drafter_state["state"], point(saved.length).drafter_state["state"]):
                self.wrong.append("state")

        seq = SimpleNamespace(
            reply=reply, state=SimpleNamespace(), prefilled=0, length=0, points=[], point=point
        )
        seq.restore, seq.last_point = restore, lambda: point(seq.length)
        return seq

    def decode(self, seq):
        reply, prompt = seq.reply, seq.reply.history.size
        while not reply.finish:
            start, end = seq.length, seq.prefill_limits.end(seq.length, reply.history.size)
            yield Segment(
                self, seq, "prefill" if start < prompt else "decode", reply.history[start:end], start
            )
            seq.length, seq.prefilled = end, min(end, prompt)
            while seq.restore_positions and seq.restore_positions[0] <= end:
                seq.points.append(seq.point(seq.restore_positions.pop(0)))
            if end == reply.history.size:
                reply.extend([next_token(reply.history)], [])

    def run(self, segments):
        for segment in segments:
            kv, start = segment.state.state.kv, segment.start
            rows = digests(segment.state.reply.history[: start + segment.tokens.size])
            for slot in range(len(kv.layers)):
                fresh = mx.broadcast_to(
                    mx.array(rows[start:] + slot)[:, None], (1, 2, 1, len(rows) - start, 1)
                )
                kv.write(slot, KVCache(fresh), start)
                held = np.array(KVCache.joined(kv.pieces(slot, 0, len(rows))).array)[0, 1].ravel()
                if not np.array_equal(held, rows + slot):
                    self.wrong.append("keys and values")
        return [None] * len(segments)


class SlowDisk(disk.DiskCache):
    """A write ends after a set number of looks at it, so that runs repeat."""

    looks = 0

    def finish_write(self, timeout):
        self.looks += self.writing
        return (timeout is None or self.looks % 4 == 0) and super().finish_write(None)


class Traffic(RuleBasedStateMachine):
    """Arrivals, follow-ups, cancels, preemptions, spills, unloads and faults, in any order."""

    @initialize(contexts=st.sampled_from([1, 1.5, 3]), spills=st.sampled_from([True, True, False]))
    def start(self, contexts, spills):
        self.patch, self.folder = pytest.MonkeyPatch(), tempfile.TemporaryDirectory()
        self.patch.setattr(manager, "LEAST_SHARED", 256)
        self.patch.setattr(manager, "PREFIX_MULTIPLE", 256)
        self.patch.setattr(manager, "trim_heap", lambda: None)
        self.patch.setattr(disk, "BLOCK_TOKENS", 300)
        limits = PrefillLimits(400, 10**9)
        self.plan = MemoryPlan(
            0, 0, int(contexts * FOOTPRINT.alone(CONTEXT)), FOOTPRINT, CONTEXT, limits, limits, 64
        )
        self.spill, self.model = SpillFile(Path(self.folder.name)) if spills else None, DigestModel()
        self.jobs, self.histories = {}, [(), text(300), text(1000)]
        self.boot()

    def boot(self):
        empty = KVBuffer([KVCache(mx.zeros((1, 2, 1, 0, 1), mx.uint32))] * 2, 0, TOKEN, 256, CONTEXT)
        self.cache = manager.CacheManager(empty, POINT, self.spill and SlowDisk(self.spill, b""))
        self.scheduler = Scheduler(ModelRunner(self.model), self.cache, self.plan)

    def send(self, prompt, tokens, asked=(), group=None):
        request = Request(prompt, SamplingParams(max_tokens=tokens, ignore_eos=True))
        resolved = ResolvedParams.resolve(request, DEFAULTS, 300, CONTEXT)
        job = Job(ResolvedRequest(resolved, self.model.decode, asked, False, group), (events := []).append)
        self.jobs[job] = events
        self.scheduler.add(job)

    @rule(
        data=st.data(),
        extra=st.sampled_from([1, 30, 200, 440]),
        tokens=st.sampled_from([1, 5, 70]),
        n=st.integers(1, 3),
    )
    def arrive(self, data, extra, tokens, n):
        known = self.histories + [tuple(job.reply.history.tolist()) for job in self.jobs]
        base = data.draw(st.sampled_from(known[::-1]))[:1500]
        base = base[: len(base) - data.draw(st.sampled_from([0, 0, 3, 280]))]
        prompt, group = base + text(extra, len(self.jobs)), object()
        for _ in range(n):
            self.send(prompt, tokens, tuple(sorted({300, len(base), len(prompt) - 1} - {0})), group)
        self.work(data.draw(st.integers(0, 4)))

    @rule(steps=st.sampled_from([1, 3, 12, 40]))
    def work(self, steps):
        for _ in range(steps):
            self.scheduler.step()
            self.free_and_held_make_the_budget()

    @precondition(lambda self: self.scheduler.running)
    @rule(data=st.data(), preempt=st.booleans())
    def cancel_or_preempt(self, data, preempt):
        job = data.draw(st.sampled_from(self.scheduler.running))
        self.scheduler._preempt(job) if preempt else job.cancel()
        self.work(1)

    @rule(seed=st.integers(1, 3))
    def outlast_a_sibling(self, seed):
        for tokens in (30, 2):
            self.send(text(600) + text(9, seed + tokens), tokens, (600, 608))
        self.work(20)

    @rule()
    def memory_pressure(self):
        for _ in range(9):
            self.scheduler.give_up_cache()
            self.cache.finish_write(None)
        self.work(1)

    @rule()
    def unload(self):
        for job in self.jobs:
            job.cancel()
        self.scheduler.stop("stopped")
        while self.cache.save_next():
            self.cache.finish_write(None)
        self.close()
        self.boot()

    @rule(in_pass=st.booleans())
    def gpu_fault(self, in_pass):
        owner, name = (self.model, "run") if in_pass else (mx, "eval")
        with pytest.MonkeyPatch.context() as patch:

            def fail_once(*_):
                patch.undo()
                raise RuntimeError(FAULT)

            patch.setattr(owner, name, fail_once)
            self.work(2)

    @precondition(lambda self: self.spill and self.spill.names())
    @rule(data=st.data())
    def damage_the_disk(self, data):
        self.cache.disk._writer.submit(int).result()
        self.spill._file.seek(
            self.spill._extents[data.draw(st.sampled_from(sorted(self.spill.names())))].end - 1
        )
        self.spill._file.write(b"\xa5")
        self.send(tuple(data.draw(st.sampled_from(list(self.jobs))).reply.history.tolist()[:1900]), 1)
        self.work(3)

    @invariant()
    def free_and_held_make_the_budget(self):
        """Held memory is counted from the arrays, and free memory from the scheduler's accounts."""
        stats, running = self.scheduler.stats, self.scheduler.running
        free = stats.budget_bytes - stats.live_bytes - stats.cached_bytes
        promised = sum(len(job.entry.promised) for job in running) * POINT
        assert free >= 0
        assert (
            free + cache_bytes(self.cache) + promised + len(running) * FOOTPRINT.fixed == self.plan.sequences
        )
        assert not self.model.wrong

    def close(self):
        if self.cache.disk:
            self.cache.disk.close()

    def teardown(self):
        if not hasattr(self, "plan"):
            return
        try:
            self.finish_amid_new_arrivals()
        finally:
            self.close()
            self.patch.undo()
            self.folder.cleanup()

    def finish_amid_new_arrivals(self):
        """Nobody starves, and nobody fails but by a fault."""
        unfinished = [job for job in self.jobs if not job.finished]
        for step in range(200 * len(unfinished)):
            if all(job.finished for job in unfinished):
                break
            if len(self.scheduler.queued) < 2:
                self.send(text(9, step), 3)
            self.work(1)
        assert all(job.reply.finish for job in unfinished)
        for job, events in self.jobs.items():
            assert all(FAULT in event.message for event in events if isinstance(event, Failed))
            history = list(job.sampling.prompt)
            for token in (token for event in events if isinstance(event, Tokens) for token in event.ids):
                assert token == next_token(history)
                history.append(token)
        self.scheduler.stop("stopped")
        while not self.cache.shrink(0):
            assert self.cache.finish_write(None)
        assert self.cache.entries == []


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=30, stateful_step_count=20)
