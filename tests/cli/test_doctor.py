import re
import timeit
from dataclasses import replace
from functools import partial
from unittest import mock

import mlx.core as mx
import pytest

from clover_serve.bench import doctor, profile
from clover_serve.bench.doctor import what_fits
from clover_serve.cli import main
from clover_serve.engine import device, startup
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.kernels import Kernels, cpu, reference
from clover_serve.kernels.metal.probe import VIRTUAL_GPU, lacks_matrices
from clover_serve.util import machine
from clover_serve.weights import synthetic
from tests.support.emulator import kernel_factory
from tests.support.stack import DFLASH2, QWEN, load_modes


@pytest.fixture(autouse=True)
def narrow_model(monkeypatch):
    """The report's logic, without the minutes that stock MLX takes on a CPU at the true widths."""
    small = {"hidden_size": 128, "vocab_size": 1024, "mask_token_id": 9, "eos_token_id": 8, "num_experts": 16}
    small |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "moe_intermediate_size": 64}
    small |= {"shared_expert_intermediate_size": 64, "intermediate_size": 128, "sliding_window": 16}
    monkeypatch.setattr(synthetic, "SHALLOW_CLOVER", synthetic.SHALLOW_CLOVER | small)
    monkeypatch.setattr(synthetic, "SHALLOW_DFLASH2", synthetic.SHALLOW_DFLASH2 | small)
    monkeypatch.setattr(synthetic, "CONTROLS", {})
    monkeypatch.setattr(profile, "LONG_CONTEXT", 8192)
    monkeypatch.setattr(profile, "CPU_PROMPT", 40)


def test_doctor_reports_the_machine_what_fits_and_every_kernel(capsys, monkeypatch):
    monkeypatch.setattr(device, "memory_limit", lambda: 48 * 10**9)
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert f"{machine.total_memory() / 1e9:.1f} GB" in report
    assert "fits with its drafter (20.1 GB), at a context of 131072 tokens" in report
    rows = {line.split()[0]: line for line in report.splitlines() if line[:1].strip()}
    assert all(
        "ok, " in rows[name]
        for name in reference.__all__
        if name not in ("linear", "select_chain", "pack_heads") and not name.endswith("_batch")
    )
    assert "one by one" in rows["attend_batch"]
    heading, *lines, _ = report[report.index("share of") :].splitlines()
    assert heading.split() == ["share", "of", "cycle", "at", "4K", "cycle", "at", "8K", "prefill", "of", "40"]
    for column in zip(*(line.split()[-3:] for line in lines), strict=True):
        assert sum(float(cell.strip("%-") or 0) for cell in column) == pytest.approx(100, abs=1)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_profile_gives_every_operation_its_time_on_a_scripted_clock(monkeypatch, lazy):
    """An operation takes its time when it is called, or on a lazy back end when its result is evaluated."""
    kernels, now, pending = Kernels(), [0.0], {}
    seconds = {name: index + 1.0 for index, name in enumerate(reference.__all__)}

    def operation(name):
        result = mx.array(0)
        pending[id(result)] = seconds[name] * lazy, result
        now[0] += seconds[name] * (not lazy)
        return result

    def evaluate(results):
        now[0] += sum(pending.pop(id(each), [0])[0] for each in (results if lazy else []))

    def work():
        for name in [*seconds, "linear"]:
            getattr(kernels, name)()
        now[0] += 7

    vars(kernels).update({name: partial(operation, name) for name in seconds})
    monkeypatch.setattr(mx, "eval", evaluate)
    monkeypatch.setattr(profile, "time", mock.Mock(perf_counter=lambda: now[0]))
    monkeypatch.setattr(profile.timeit, "repeat", partial(timeit.repeat, timer=lambda: now[0]))
    found = (profile.by_operation if lazy else profile.one_by_one)("cycle", kernels, work)
    assert found.operations == seconds | {"linear": 2 * seconds["linear"]}
    assert found.shares[profile.REST] == (0 if lazy else 7 / found.seconds)
    assert sum(replace(found, seconds=1).shares.values()) == pytest.approx(1)


def test_a_lazy_back_ends_cycle_is_profiled_and_its_kernels_are_left_as_they_were():
    modes = load_modes(QWEN, "reference", drafter=DFLASH2, context=700)
    kernels = modes.target.kernels
    kernels.pipelined, before = True, dict(vars(kernels))
    found = profile.profile_cycle(Warmup(modes), 4096)
    assert found.operations.keys() >= {"linear", "experts", "delta_step", "attend", "select_chain", "draw"}
    assert vars(kernels) == before | {"pipelined": True}


def test_doctor_fails_on_a_wrong_kernel_and_says_when_clover_does_not_fit(capsys, monkeypatch):
    wrong = {**cpu.backend().operations, "experts": lambda x, *_: x}
    monkeypatch.setattr(startup, "choose_backend", lambda _: replace(cpu.backend(), operations=wrong))
    monkeypatch.setattr(device, "memory_limit", lambda: 3 * 10**9)
    assert main(["doctor", "--disable-kernel", "route"]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert "does not fit" in report
    assert "experts failed its check" in report
    assert "route switched off" in report


def test_doctor_tells_a_16_gb_mac_that_experts_are_read_from_disk():
    told = what_fits(Kernels(), 11_400_000_000)
    assert re.fullmatch(r"runs with experts read from disk into a cache of \d\.\d GB.* \d{5} tokens", told)


def does_not_build(*_, **__):
    raise RuntimeError("[metal::Device] Unable to load kernel")


@pytest.mark.parametrize(
    ("name", "status", "said"),
    [(VIRTUAL_GPU, 0, "attend skipped"), ("Apple M4", 1, "attend failed its check")],
)
def test_only_a_virtual_gpu_may_lack_simdgroup_matrices(capsys, monkeypatch, name, status, said):
    backend = replace(cpu.backend(), operations={**cpu.backend().operations, "attend": does_not_build})
    monkeypatch.setattr(startup, "choose_backend", lambda _: backend)
    monkeypatch.setattr(device, "device_name", lambda: name)
    monkeypatch.setattr(doctor, "lacks_matrices", partial(lacks_matrices, factory=does_not_build))
    assert main(["doctor"]) == status
    assert said in " ".join(capsys.readouterr().out.split())


def test_the_probe_passes_where_there_are_simdgroup_matrices():
    assert not lacks_matrices(VIRTUAL_GPU, kernel_factory())
