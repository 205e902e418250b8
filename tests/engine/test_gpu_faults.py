"""MLX reports a failed command buffer once, to whoever waits next, and its results still count as computed."""

import itertools
from unittest import mock

import mlx.core as mx
import pytest

from clover_serve.core import Failed
from tests.support.engine_rig import Rig, ask, solo, text

WATCHDOG = "[METAL] Command buffer execution failed: Impacting Interactivity (0000000e)."


def fail_once(monkeypatch, name, message, after=0):
    real, calls = getattr(mx, name), itertools.count()

    def call(*arrays):
        real(*arrays)
        if next(calls) == after:
            raise RuntimeError(message)

    monkeypatch.setattr(mx, name, call)


def two_decoding():
    rig = Rig(pipelined=True)
    calls = [rig.send(ask(text(20, seed), 10, decode="causal")) for seed in (1, 2)]
    rig.step(3)
    return rig, calls


def failures(calls):
    return [event.message for call in calls for event in call.events if isinstance(event, Failed)]


@pytest.mark.parametrize("after", [0, 1], ids=["first call", "second call"])
@pytest.mark.parametrize("name", ["async_eval", "eval"])
def test_a_fault_fails_every_running_request_and_caches_nothing(monkeypatch, name, after):
    rig, calls = two_decoding()
    fail_once(monkeypatch, name, WATCHDOG, after)
    rig.drain()
    assert ["Letting the display sleep" in message for message in failures(calls)] == [True, True]
    assert (rig.cache.nbytes, rig.scheduler.stats.running) == (0, 0)
    assert rig.run(calls[0].request).timings.cache_n == 0


def test_a_fault_met_while_one_request_is_cached_fails_the_others(monkeypatch):
    rig, calls = two_decoding()
    calls[0].job.cancel()
    fail_once(monkeypatch, "eval", WATCHDOG)
    rig.drain()
    assert (len(failures(calls)), rig.cache.nbytes) == (1, 0)


def test_a_fault_met_while_one_request_is_restored_spares_those_in_the_queue(monkeypatch):
    rig, calls = two_decoding()
    again = ask(calls[0].request.prompt, decode="causal")
    calls.append(rig.send(again))
    fail_once(monkeypatch, "eval", WATCHDOG)
    assert rig.run(again).timings.cache_n == 0
    assert len(failures(calls)) == 3


@pytest.mark.parametrize("failing", [0, 1])
def test_another_error_in_one_requests_work_ends_only_that_request(failing):
    rig, calls = two_decoding()
    calls[failing].job.seq.accept = mock.Mock(side_effect=RuntimeError("something else"))
    rig.drain()
    assert failures(calls) == ["The engine failed: something else"]
    assert calls[1 - failing].tokens == solo("clover", calls[1 - failing].request)


@pytest.mark.parametrize("name", ["async_eval", "eval"])
def test_another_error_in_shared_work_ends_those_that_shared_it(monkeypatch, name):
    rig, calls = two_decoding()
    fail_once(monkeypatch, name, "something else")
    rig.drain()
    assert failures(calls) == ["The engine failed: something else"] * 2
    rig.run(calls[0].request)
