"""The autotuner, on a scripted clock."""

import json
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from clover_serve.core import EngineOptions, EngineStats
from clover_serve.engine import startup
from clover_serve.engine.engine import Engine
from clover_serve.engine.memory import plan_memory
from clover_serve.engine.startup import autotune, kernel_times
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.kernels import cpu, reference
from clover_serve.kernels.buckets import CHUNK_ROWS, FUSED, PIECEWISE, STOCK, TUNED, Bucket
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.checkpoint import Checkpoint
from tests.support.engine_rig import ask, text
from tests.support.stack import CLOVER, DFLASH2, QWEN, generate, load_decoders

CONTEXT = 16384
FASTER = {
    Bucket("delta_step", 8, 4096): "light",
    Bucket("experts", 1, 4096): STOCK,
    Bucket("attend", 8, 16384): PIECEWISE,
    Bucket("attend_chunk", CHUNK_ROWS, 8192): FUSED,
}


@pytest.fixture(autouse=True)
def no_record(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_times, "clover_home", lambda: tmp_path)


@pytest.fixture
def clock(monkeypatch):
    """Each timing takes `step` seconds, and those in FASTER give the best times."""
    clock = SimpleNamespace(now=0.0, step=0.1, timed=[])

    def seconds(self, bucket, variant):
        clock.now += clock.step
        clock.timed.append(bucket)
        return 0.9 if FASTER.get(bucket) == variant else 1.0 if variant == TUNED else 0.99  # within the noise

    monkeypatch.setattr(autotune, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(autotune.Autotuner, "_seconds", seconds)
    return clock


def start(model=CLOVER, light=reference.delta_step, context=CONTEXT, **options):
    variants = {"delta_step": {"light": light}, "attend_chunk": {FUSED: reference.attend_chunk}}
    decoders = load_decoders(model, replace(cpu.backend(), variants=variants), context=context, **options)
    return autotune.autotune_kernels(Warmup(decoders))


def chosen(autotuner):
    choices = autotuner.kernels.choices.values()
    return {bucket: variant for each in choices for bucket, variant in each.items() if variant != TUNED}


def plan_for(decoders):
    plan = plan_memory(Checkpoint(decoders.target, None, JsonFields({}, ""), {}), 10**10, 1024, False)
    return replace(plan, context=decoders.context)


def idle(autotuner, clock, spare_tokens=CONTEXT):
    plan = plan_for(autotuner.decoders)
    stats = EngineStats(cached_bytes=plan.sequences - plan.footprint.alone(spare_tokens))
    while (delay := autotuner.delay) is not None:
        clock.now += delay
        autotuner.work(plan, stats, idle=True)


def test_the_first_start_times_short_contexts_idle_time_the_long_ones_and_a_second_start_nothing(clock):
    autotuner = start()
    assert chosen(autotuner) == {bucket: FASTER[bucket] for bucket in FASTER if bucket.context == 4096}
    assert {bucket.context for bucket in clock.timed} == {4096}
    idle(autotuner, clock)
    assert chosen(autotuner) == FASTER

    clock.timed.clear()
    again = start()
    assert (chosen(again), again.delay, clock.timed) == (FASTER, None, [])


def test_a_slow_machine_starts_in_time_and_finishes_while_idle_even_after_a_restart(clock):
    clock.step = 2.5
    start()
    assert 10 < clock.now <= 15
    before, autotuner = clock.now, start()
    assert clock.now == before
    idle(autotuner, clock)
    assert chosen(autotuner) == FASTER


def test_timing_waits_for_a_pause_and_takes_no_memory_from_the_prefix_cache(clock):
    autotuner = start()
    clock.now += 100
    clock.timed.clear()
    for is_idle in (False, True):
        autotuner.work(plan_for(autotuner.decoders), EngineStats(), is_idle)
    assert (clock.timed, autotuner.delay) == ([], pytest.approx(autotune.IDLE_SECONDS))
    idle(autotuner, clock, spare_tokens=8192)
    assert {bucket.context for bucket in clock.timed} == {8192}
    assert {bucket.context for bucket in start().untimed} == {16384}


def test_the_times_of_another_chip_or_a_broken_record_are_not_used(clock, monkeypatch):
    def times():
        clock.timed.clear()
        start(context=300)
        return bool(clock.timed)

    assert [times(), times()] == [True, False]
    monkeypatch.setattr(autotune, "device_name", lambda: "Another chip")
    assert [times(), times()] == [True, False]
    assert len(json.loads(kernel_times.record_file().read_text())["machines"]) == 2
    kernel_times.record_file().write_text('{"format": 2, "machines": {"x": 3}}')
    assert times()


def test_a_chosen_variant_serves_its_own_bucket_alone(clock):
    light = mock.Mock(side_effect=reference.delta_step)
    decoders = start(QWEN, light, drafter=DFLASH2).decoders
    for width in (3, 6):
        generate(decoders, text(9), decode="dflash", draft_width=width, max_tokens=3)
    assert {call.args[0].shape[0] for call in light.call_args_list} == {6}


def test_every_bucket_is_timed_on_calls_that_fall_in_it_and_a_failing_variant_is_left_out(
    monkeypatch, caplog
):
    monkeypatch.setattr(autotune, "START_SECONDS", 1e9)
    monkeypatch.setattr(autotune, "IDLE_SECONDS", 0)
    met, of_call, seconds = set(), Bucket.of_call, autotune.Autotuner._seconds

    def watched(self, bucket, variant):
        met.clear()
        found = seconds(self, bucket, variant)
        assert bucket in met or (
            variant == PIECEWISE and Bucket.of("attend", bucket.rows, bucket.context) not in met
        )
        return found

    monkeypatch.setattr(Bucket, "of_call", lambda *args: met.add(bucket := of_call(*args)) or bucket)
    monkeypatch.setattr(autotune.Autotuner, "_seconds", watched)
    autotuner = start(QWEN, mock.Mock(side_effect=RuntimeError("no such thing")), 8192, drafter=DFLASH2)
    idle(autotuner, SimpleNamespace(now=0))
    assert autotuner.times["attend, 8 rows, 8K"].keys() == {TUNED, STOCK, PIECEWISE}
    assert autotuner.times["delta_step, 4 rows, 4K"].keys() == {TUNED, STOCK}
    assert "Could not time the light variant for delta_step, 4 rows, 4K (no such thing)" in caplog.text


def test_an_idle_engine_gives_the_autotuner_turns_and_a_busy_one_says_so(monkeypatch):
    turns, busy = threading.Semaphore(0), threading.Event()

    def work(plan, stats, idle):
        turns.release() if idle else busy.set()

    monkeypatch.setattr(startup, "warm_up", lambda decoders: mock.Mock(delay=0.01, work=work))
    engine = Engine(EngineOptions(QWEN, decode="causal"))
    engine.start()
    assert turns.acquire(timeout=60)
    assert not busy.is_set()
    engine.submit(ask(text(5)), lambda event: None)
    assert busy.wait(60)
    engine.close()
