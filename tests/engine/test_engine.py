"""The engine's thread, through the calls that the server makes."""

import queue
import threading
import time
from contextlib import closing, contextmanager

import pytest

from clover_serve.core import EngineOptions, Failed
from clover_serve.decoding.output import SequenceOutput
from clover_serve.engine import Engine, device, watchdog
from clover_serve.engine.scheduler import Scheduler
from clover_serve.model.target import Target
from clover_serve.util.errors import BusyError, CloverError, RequestError, UnavailableError
from tests.support.engine_rig import without_progress
from tests.support.stack import CLOVER, DFLASH2, QWEN, clover_prompt, make_request, qwen_sequence

ENDLESS = make_request((1, 2, 3), max_tokens=4000, ignore_eos=True, decode="causal")


@contextmanager
def running(model=CLOVER, **options):
    with closing(Engine(EngineOptions(model, dtype="float32", **options))) as engine:
        engine.start()
        yield engine


@pytest.fixture(scope="module")
def engine():
    with running() as engine:
        yield engine


def submit(engine, request):
    events = queue.SimpleQueue()
    return engine.submit(request, without_progress(events.put)), events


def outcome(events):
    """The reply's tokens, or the failure."""
    tokens = []
    while True:
        event = events.get(timeout=300)
        if isinstance(event, Failed):
            return event
        tokens += event.ids
        if event.finish:
            return tokens


def assert_same_together(engine, requests, monkeypatch):
    alone = [outcome(submit(engine, request)[1]) for request in requests]
    sizes, run, gate = [], Target.run, threading.Event()

    def counted(self, segments):
        gate.wait()
        sizes.append(len(segments))
        return run(self, segments)

    monkeypatch.setattr(Target, "run", counted)
    streams = [submit(engine, request)[1] for request in requests]
    gate.set()
    assert [outcome(events) for events in streams] == alone
    assert max(sizes) == len(requests)


def test_requests_in_any_mix_of_modes_share_passes_and_keep_their_replies(engine, monkeypatch):
    decoders = [{"decode": mode} for mode in ("auto", "causal", "spec", "diffusion")]
    decoders.append({"decode": "spec", "accept": "threshold"})
    requests = [
        make_request(
            clover_prompt(name), max_tokens=24, seed=3, temperature=temperature, ignore_eos=True, **mode
        )
        for name, temperature in (("text_river", 0), ("think_bees", 0.8))
        for mode in decoders
    ]
    assert_same_together(engine, requests, monkeypatch)


def test_drafter_passes_are_shared_too(monkeypatch):
    with running(QWEN, drafter=DFLASH2) as engine:
        cases = [qwen_sequence(name) for name in ("short", "long")]
        settings = {"max_tokens": 48, "temperature": 0, "decode": "dflash", "draft_width": 8}
        requests = [make_request(tuple(case["prompt_ids"]), **settings) for case in cases]
        assert_same_together(engine, requests, monkeypatch)
        last = {}
        for request in requests:
            engine.submit(request, lambda event, key=request.prompt: last.update({key: event}))
        outcome(submit(engine, make_request((1,), max_tokens=60, ignore_eos=True, decode="causal"))[1])
        assert all(event.finish and event.timings.draft_n_accepted > 30 for event in last.values())


def test_a_cancelled_request_stops(engine):
    job, events = submit(engine, ENDLESS)
    events.get(timeout=300)
    job.cancel()
    outcome(submit(engine, make_request((1,), max_tokens=3))[1])
    heard = events.qsize()
    outcome(submit(engine, make_request((1,), max_tokens=3))[1])
    assert events.qsize() == heard < 3000
    assert job.segment is None


@pytest.mark.parametrize("error", [RuntimeError, RequestError])
def test_an_error_ends_its_own_request_alone(engine, monkeypatch, error):
    extend = SequenceOutput.extend

    def faulty(self, *args, **kwargs):
        if self.settings.prompt == (13,) and self.tokens:
            raise error("unlucky")
        return extend(self, *args, **kwargs)

    monkeypatch.setattr(SequenceOutput, "extend", faulty)
    streams = [submit(engine, make_request((token,), max_tokens=9, ignore_eos=True))[1] for token in (12, 13)]
    assert len(outcome(streams[0])) == 9
    failure = outcome(streams[1])
    assert ("unlucky" in failure.message, failure.bad_request) == (True, error is RequestError)
    assert engine.healthy


def test_closing_ends_every_request_and_refuses_more():
    with running() as engine:
        streams = [submit(engine, ENDLESS)[1] for _ in range(10)]
    assert all(isinstance(outcome(events), Failed) for events in streams)
    assert not engine.healthy
    with pytest.raises(UnavailableError, match="stopped"):
        submit(engine, ENDLESS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"decode": "dflash"}, "needs a DFlash2 or DFlash drafter"),
        ({"context": 5000}, "this model's 4096"),
        ({"disabled_kernels": ("nope",)}, "no kernel named 'nope'"),
    ],
)
def test_an_impossible_option_is_refused_at_the_start(options, cause):
    with pytest.raises(CloverError, match=cause), running(**options):
        pass


def test_a_model_too_big_for_the_machine_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(device, "memory_limit", lambda: 2 * 10**6)
    monkeypatch.setattr("clover_serve.weights.tensors.Tensors.read", None)
    with pytest.raises(CloverError, match=r"needs .* of memory.*smaller pack"), running():
        pass


def test_a_full_queue_refuses_at_once_and_takes_requests_again_later(engine, monkeypatch):
    run, entered, gate = Target.run, threading.Event(), threading.Event()
    monkeypatch.setattr(Target, "run", lambda *args: (entered.set(), gate.wait(), run(*args))[-1])
    jobs = [submit(engine, ENDLESS)[0]]
    entered.wait()
    try:
        with pytest.raises(BusyError) as refusal:
            while True:
                jobs.append(submit(engine, ENDLESS)[0])
    finally:
        for job in jobs:
            job.cancel()
        gate.set()
    assert (len(jobs), refusal.value.retry_after) == (257, 5)
    while engine.stats.queued:
        time.sleep(0.01)
    assert len(outcome(submit(engine, make_request((1,), max_tokens=3, ignore_eos=True))[1])) == 3


def test_a_stuck_engine_is_unhealthy_refuses_requests_and_can_be_closed(monkeypatch):
    run, entered, gate = Target.run, threading.Event(), threading.Event()
    with running() as engine:
        monkeypatch.setattr(Target, "run", lambda *args: (entered.set(), gate.wait(), run(*args))[-1])
        streams = [submit(engine, ENDLESS)[1]]
        entered.wait()
        streams.append(submit(engine, ENDLESS)[1])
        assert engine.healthy
        monkeypatch.setattr(watchdog, "monotonic", lambda: time.monotonic() + 10**5)
        assert not engine.healthy
        with pytest.raises(UnavailableError, match="making progress"):
            submit(engine, ENDLESS)
    assert all("making progress" in outcome(events).message for events in streams)
    gate.set()
    engine._thread.join()


def test_if_the_engine_dies_health_fails_and_waiting_requests_hear_of_it(monkeypatch):
    with running() as engine:
        _, events = submit(engine, ENDLESS)
        events.get(timeout=300)
        monkeypatch.setattr(Scheduler, "_make_room", None)
        assert isinstance(outcome(events), Failed)
        assert not engine.healthy
