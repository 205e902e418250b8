"""What only a Mac's first start meets: its default limits, and a fast path that may fail there."""

import os
import platform
from unittest import mock

import mlx.core as mx
import pytest

from clover_serve import machine
from clover_serve.decoding.rehearsal import Rehearsal
from clover_serve.engine import startup
from clover_serve.weights import store
from tests.engine.rig import CONTEXT, Rig, ask, text
from tests.stack import DFLASH2, QWEN, load_modes


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with mock.patch.dict(os.environ):
        for name in machine.COMMAND_BUFFER_LIMITS:
            os.environ.pop(name, None)
        yield


def test_the_limits_are_set_before_a_download_or_an_import_wakes_the_gpu(mac, monkeypatch):
    seen, locate = [], store.locate
    monkeypatch.setattr(store, "locate", lambda *args: seen.append(dict(os.environ)) or locate(*args))
    store.resolve("demo", "none")
    assert seen[0].items() >= machine.COMMAND_BUFFER_LIMITS.items()


@pytest.mark.parametrize("stage", ["every_shape", "policies"])
def test_a_pipelined_cycle_that_fails_on_the_device_leaves_a_plain_server(monkeypatch, caplog, stage):
    """Metal builds a kernel when its result is queued, so the error comes from `async_eval`, mid-cycle."""
    modes = load_modes(QWEN, drafter=DFLASH2, context=CONTEXT)
    modes.policies, kernels, queued = {}, modes.target.kernels, []

    def async_eval(*arrays, real=mx.async_eval):
        queued.append(kernels.pipelined)
        if sum(queued) > 3 and kernels.pipelined:
            raise RuntimeError("[metal::Device] Unable to build metal library\nerror: no such thing")
        real(*arrays)

    monkeypatch.setattr(mx, "async_eval", async_eval)
    monkeypatch.setattr(mx, "compile", lambda function: function)  # the cpu kernels cannot be traced
    monkeypatch.setattr(startup, "on_gpu", lambda: True)
    monkeypatch.setattr(startup, "check_kernels", mock.Mock())
    monkeypatch.setattr(startup, "hold_contests", mock.Mock())
    if stage == "policies":
        monkeypatch.setattr(Rehearsal, "every_shape", mock.Mock())
    startup.warm_up(modes)

    assert "failed at warm-up ([metal::Device] Unable to build metal library error: no such" in caplog.text
    assert not (kernels.compiling or kernels.pipelined)
    assert modes.policies.keys() == modes.widths.keys()
    rig = Rig("qwen")
    rig.modes = rig.scheduler.modes = modes
    rig.run(ask(text(20)), ask(text(9, seed=1)))
