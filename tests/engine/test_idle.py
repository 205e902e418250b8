"""Unloads, switches of model, idle time and memory pressure."""

import threading
from contextlib import closing
from unittest import mock

import pytest

from clover_serve.core import EngineOptions
from clover_serve.engine import Engine, device, idle, startup
from clover_serve.engine.cache.files import SpillFile
from clover_serve.engine.carryover import Carryover
from clover_serve.util import machine
from tests.engine.test_engine import outcome, submit
from tests.support.engine_rig import Rig, ask, text
from tests.support.stack import CLOVER, QWEN

FIRST = ask(text(300), decode="causal")


def answer(model, carryover, request, end=Engine.unload, **options):
    """The reply, and how many tokens were computed for it."""
    engine = Engine(EngineOptions(model, dtype="float32", **options), carryover=carryover)
    engine.start()
    job, events = submit(engine, request)
    tokens = outcome(events)
    end(engine)
    return tokens, job.reply.timings.prompt_n


def test_a_conversation_outlives_an_unload_and_a_switch_and_a_wake_checks_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "warm_up", warm_up := mock.Mock(wraps=startup.warm_up))
    carryover = Carryover(SpillFile(tmp_path))
    reply, _ = answer(CLOVER, carryover, FIRST)
    assert answer(QWEN, carryover, FIRST)[1] == 300
    follow_up = ask((*FIRST.prompt, *reply, 1, 2), decode="auto")
    assert answer(CLOVER, carryover, follow_up) == (Rig().run(follow_up).tokens, 3)
    assert (warm_up.call_count, list(tmp_path.iterdir())) == (2, [])


@pytest.mark.parametrize(("end", "disk_cache"), [(Engine.close, None), (Engine.unload, 0)])
def test_nothing_is_spilled_at_an_exit_or_with_the_disk_cache_off(tmp_path, monkeypatch, end, disk_cache):
    monkeypatch.setattr(startup, "warm_up", lambda decoders: None)
    answer(CLOVER, carryover := Carryover(SpillFile(tmp_path)), FIRST, end, disk_cache=disk_cache)
    assert not carryover.spill.names()


class Idling:
    """A rig with a conversation in its cache, under a scripted clock and memory pressure."""

    def __init__(self, monkeypatch, disk, pressure):
        self.now, self.rig, self.unload = 0, Rig(disk=disk), mock.Mock()
        monkeypatch.setattr(idle, "monotonic", lambda: self.now)
        monkeypatch.setattr(machine, "memory_pressure", lambda: pressure)
        monkeypatch.setattr(device, "free_spare_buffers", mock.Mock())
        self.rig.run(FIRST)
        self.housekeeper = idle.Housekeeper(self.rig.scheduler, self.unload)

    def until(self, seconds):
        """Whether the conversation is in memory and on disk, and whether the model was given up."""
        while self.now < seconds:
            self.now += 1
            self.housekeeper.work(idle=True)
            self.rig.cache.finish_write(None)
        return bool(self.rig.cache.nbytes), bool(self.rig.disk.store.names()), self.unload.called


@pytest.mark.parametrize(("pressure", "times"), [("warning", (29, 40, 302)), ("critical", (1, 8, 12))])
def test_under_pressure_the_cache_goes_to_disk_and_then_the_idle_model_goes(
    tmp_path, monkeypatch, pressure, times
):
    idling = Idling(monkeypatch, SpillFile(tmp_path), pressure)
    assert [idling.until(n) for n in times] == [
        (True, False, False),
        (False, True, False),
        (False, True, True),
    ]
    assert idling.rig.run(FIRST).timings.cache_n == 299


@pytest.mark.parametrize("lasting", [False, True])
def test_an_idle_engine_frees_spare_buffers_and_writes_only_a_lasting_cache(tmp_path, monkeypatch, lasting):
    idling = Idling(monkeypatch, tmp_path if lasting else SpillFile(tmp_path), "normal")
    assert (idling.until(59), device.free_spare_buffers.called) == ((True, False, False), False)
    assert (idling.until(999), device.free_spare_buffers.called) == ((True, lasting, False), True)


def test_the_engine_frees_the_warm_ups_buffers_and_asks_to_be_unloaded(monkeypatch):
    monkeypatch.setattr(startup, "warm_up", lambda decoders: device.free_spare_buffers.reset_mock())
    monkeypatch.setattr(device, "free_spare_buffers", mock.Mock())
    monkeypatch.setitem(idle.PATIENCE, "critical", (0, 0))
    with closing(Engine(EngineOptions(CLOVER))) as engine:
        engine.on_memory_pressure = (asked := threading.Event()).set
        engine.start()
        assert device.free_spare_buffers.called
        monkeypatch.setattr(machine, "memory_pressure", lambda: "critical")
        assert asked.wait(60)
