"""What only a Mac's first start meets: its default limits, and a fast path that may fail there."""

import gc
import os
import platform
import threading
from unittest import mock

import mlx.core as mx
import pytest

from clover_serve.cli import serve
from clover_serve.cli.parsing import build_parser
from clover_serve.core import EngineOptions
from clover_serve.engine import device, startup
from clover_serve.engine.engine import Engine
from clover_serve.engine.memory import GB
from clover_serve.engine.startup import autotune
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.store import resolve as store
from clover_serve.util import machine
from clover_serve.weights.checkpoint import Checkpoint
from tests.support.engine_rig import CONTEXT, Rig, ask, text
from tests.support.paths import with_built_kernels
from tests.support.stack import DFLASH2, QWEN, load_decoders

WATCHDOG, RENEWAL = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with mock.patch.dict(os.environ):
        for name in machine.COMMAND_BUFFER_LIMITS | machine.RELAXED_WATCHDOG | machine.RESIDENCY_RENEWAL:
            os.environ.pop(name, None)
        yield


def test_the_limits_are_set_before_a_download_or_an_import_wakes_the_gpu(mac, monkeypatch):
    seen, locate = [], store.locate
    monkeypatch.setattr(store, "locate", lambda *args: seen.append(dict(os.environ)) or locate(*args))
    store.resolve("demo", "none")
    assert seen[0].items() >= machine.COMMAND_BUFFER_LIMITS.items()
    assert (seen[0][WATCHDOG], seen[0][RENEWAL]) == ("1", "1000")


def test_a_users_own_settings_stand(mac):
    os.environ.update({WATCHDOG: "0", RENEWAL: "50"})
    store.resolve("demo", "none")
    assert (os.environ[WATCHDOG], os.environ[RENEWAL]) == ("0", "50")


@pytest.mark.parametrize("flags", [[], ["--no-wired-memory"]])
def test_only_the_weights_are_wired_once_they_are_read(mac, monkeypatch, flags):
    calls, wired = [], not flags
    monkeypatch.setattr(device, "on_metal", lambda: True)
    monkeypatch.setattr(device, "memory_limit", lambda: 10 * GB)
    monkeypatch.setattr(mx, "set_wired_limit", lambda nbytes: calls.append(nbytes - device.WIRED_SLACK))
    monkeypatch.setattr(mx, "set_memory_limit", limited := mock.Mock())

    def load(options):
        checkpoint = Checkpoint.open(options, startup.start_kernels(options))
        gc.collect()
        before = mx.get_active_memory()
        startup.load(checkpoint, options)
        assert calls == [pytest.approx(before + checkpoint.nbytes, abs=checkpoint.nbytes / 4)] * wired

    load(serve.model_loader(build_parser().parse_args(["serve", "--model", "demo", *flags])).options)
    assert (RENEWAL in os.environ) == wired
    limited.assert_called_once_with(9.5 * GB)


@pytest.mark.parametrize("width", [4, None])
def test_a_verify_is_queued_only_after_the_preview_that_reads_its_caches(monkeypatch, width):
    rig, events = Rig(pipelined=True), []

    def kinds_in(tree):
        if isinstance(tree, list | tuple):
            yield type(tree).__name__
            for branch in tree:
                yield from kinds_in(branch)

    def noting(name, real):
        def call(*trees):
            events.extend((name, kind) for kind in kinds_in(trees))
            real(*trees)

        return call

    monkeypatch.setattr(mx, "eval", noting("wait", mx.eval))
    monkeypatch.setattr(mx, "async_eval", noting("queue", mx.async_eval))
    rig.send(ask(text(20), 12, decode="spec", draft_width=width))
    rig.drain()
    reading, previews = False, 0
    for action, kind in events:
        if kind == "DraftBlock":
            reading, previews = action == "queue", previews + (action == "queue")
        assert not (reading and (action, kind) == ("queue", "Acceptance")), "MLX would copy the caches"
    assert previews > 1
    assert events.count(("queue", "Acceptance")) >= previews


def test_a_mac_stays_awake_only_while_there_is_work(monkeypatch):
    started, stopped = [], threading.Semaphore(0)

    def caffeinate(command, **_):
        started.append(command)
        return mock.Mock(wait=stopped.release)

    engine = Engine(EngineOptions(QWEN, decode="causal"))
    engine.start()
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(machine, "subprocess", mock.Mock(Popen=caffeinate))
    assert not started
    engine.submit(ask(text(5)), lambda event: None)
    assert stopped.acquire(timeout=60)  # at idle
    assert started == [["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]]
    engine.submit(ask(text(5), 50), lambda event: engine.close())
    assert stopped.acquire(timeout=60)  # at exit, in mid-reply
    engine.close()
    assert len(started) == 2


def test_only_the_first_start_times_the_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("CLOVER_HOME", with_built_kernels(tmp_path))
    monkeypatch.setattr(mx, "compile", lambda function: function)  # the cpu kernels cannot be traced
    monkeypatch.setattr(startup, "on_gpu", lambda: True)
    monkeypatch.setattr(Warmup, "every_shape", mock.Mock())
    monkeypatch.setattr(autotune.Autotuner, "_seconds", timing := mock.Mock(return_value=1.0))
    options = EngineOptions(QWEN, DFLASH2, kernels="cpu", context=128)
    for first in (True, False):
        timing.reset_mock()
        startup.warm_up(startup.load(Checkpoint.open(options, startup.start_kernels(options)), options)[0])
        assert timing.called == first


@pytest.mark.parametrize("stage", ["every_shape", "policies"])
def test_a_pipelined_cycle_that_fails_on_the_device_leaves_a_plain_server(monkeypatch, caplog, stage):
    """Metal builds a kernel when its result is queued, so the error comes from `async_eval`, mid-cycle."""
    decoders = load_decoders(QWEN, drafter=DFLASH2, context=CONTEXT)
    decoders.policies, kernels, queued = {}, decoders.target.kernels, []

    def async_eval(*arrays, real=mx.async_eval):
        queued.append(kernels.pipelined)
        if sum(queued) > 3 and kernels.pipelined:
            raise RuntimeError("[metal::Device] Unable to build metal library\nerror: no such thing")
        real(*arrays)

    monkeypatch.setattr(mx, "async_eval", async_eval)
    monkeypatch.setattr(mx, "compile", lambda function: function)  # the cpu kernels cannot be traced
    monkeypatch.setattr(startup, "on_gpu", lambda: True)
    monkeypatch.setattr(startup, "check_kernels", mock.Mock())
    monkeypatch.setattr(startup, "autotune_kernels", mock.Mock())
    if stage == "policies":
        monkeypatch.setattr(Warmup, "every_shape", mock.Mock())
    startup.warm_up(decoders)

    assert "no such thing" in caplog.text
    assert not (kernels.compiling or kernels.pipelined)
    assert decoders.policies.keys() == decoders.widths.keys()
    rig = Rig("qwen")
    rig.decoders = rig.scheduler.decoders = decoders
    rig.run(ask(text(20)), ask(text(9, seed=1)))
