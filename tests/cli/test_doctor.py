import re
import timeit
from dataclasses import replace
from functools import partial
from unittest import mock

import mlx.core as mx
import pytest

from clover_serve.bench import doctor, profile
from clover_serve.cli import main
from clover_serve.engine import device, startup
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.kernels import Kernels, cpu, reference
from clover_serve.kernels.metal.probe import VIRTUAL_GPU, lacks_matrices
from clover_serve.store import fitting
from clover_serve.util import machine
from clover_serve.weights import synthetic
from tests.support.emulator import kernel_factory
from tests.support.stack import DFLASH2, QWEN, load_decoders


@pytest.fixture(autouse=True)
def narrow_model(monkeypatch):
    """The report's logic, without the minutes that stock MLX takes on a CPU at the true widths."""
    small = {"hidden_size": 128, "vocab_size": 1024, "mask_token_id": 9, "eos_token_id": 8, "num_experts": 16}
    small |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "moe_intermediate_size": 64}
    small |= {"shared_expert_intermediate_size": 64, "intermediate_size": 128, "sliding_window": 16}
    shallow = synthetic.shallow_shapes
    monkeypatch.setattr(
        synthetic, "shallow_shapes", lambda name: [each and each | small for each in shallow(name)]
    )
    monkeypatch.setattr(device, "memory_limit", lambda: 48 * 10**9)
    monkeypatch.setattr(synthetic, "CONTROLS", {})
    monkeypatch.setattr(profile, "LONG_CONTEXT", 8192)
    monkeypatch.setattr(profile, "CPU_PROMPT", 40)


def kernel_rows(report):
    """By each kernel's name, whether its row has the two times that a passed check is followed by."""
    rows = [line.split() for line in report.splitlines()]
    return {
        row[0]: all(re.fullmatch(r"\d+\.\d+", cell) for cell in row[-2:])
        for row in reversed(rows)
        if row and row[0] in reference.__all__
    }


def test_doctor_shows_the_memory_what_fits_every_kernel_and_a_profile(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert f"{machine.total_memory() / 1e9:.1f} GB" in report
    assert "\n".join(fitting.table(fitting.fits(fitting.Budget.here()))) in report
    checked = kernel_rows(report)
    assert checked.keys() == set(reference.__all__)
    unused = {"linear", "router_linear", "select_chain", "pack_heads"}
    unused |= {name for name in checked if name.endswith("_batch")}
    assert all(checked[name] for name in checked.keys() - unused)
    shares = re.findall(r"^.*?((?: +(?:[\d.]+%|-)){3})$", report, re.MULTILINE)
    totals = [
        sum(float(cell.strip("%-") or 0) for cell in column)
        for column in zip(*map(str.split, shares), strict=True)
    ]
    assert totals == pytest.approx([100] * 3, abs=1)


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
    decoders = load_decoders(QWEN, "reference", drafter=DFLASH2, context=700)
    kernels = decoders.target.kernels
    kernels.pipelined, before = True, dict(vars(kernels))
    found = profile.profile_cycle(Warmup(decoders), 4096)
    assert found.operations.keys() >= {"linear", "experts", "delta_step", "attend", "select_chain", "draw"}
    assert vars(kernels) == before | {"pipelined": True}


def test_doctor_fails_on_a_wrong_kernel_and_shows_which(capsys, monkeypatch):
    wrong = {**cpu.backend().operations, "experts": lambda x, *_: x}
    monkeypatch.setattr(startup, "choose_backend", lambda _: replace(cpu.backend(), operations=wrong))
    assert main(["doctor", "--disable-kernel", "route"]) == 1
    checked = kernel_rows(capsys.readouterr().out)
    assert (checked["experts"], checked["route"], checked["attend"]) == (False, False, True)


def test_on_a_small_machine_the_kernels_are_checked_for_the_model_that_fits(capsys, monkeypatch):
    monkeypatch.setattr(device, "memory_limit", lambda: 2 * 10**9)
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "clover-serve qwen3.5-" in report
    assert (kernel_rows(report)["route"], kernel_rows(report)["delta_step"]) == (False, True)


def does_not_build(*_, **__):
    raise RuntimeError("[metal::Device] Unable to load kernel")


@pytest.mark.parametrize(("name", "status"), [(VIRTUAL_GPU, 0), ("Apple M4", 1)])
def test_only_a_virtual_gpu_may_lack_simdgroup_matrices(capsys, monkeypatch, name, status):
    backend = replace(cpu.backend(), operations={**cpu.backend().operations, "attend": does_not_build})
    monkeypatch.setattr(startup, "choose_backend", lambda _: backend)
    monkeypatch.setattr(device, "device_name", lambda: name)
    monkeypatch.setattr(doctor, "lacks_matrices", partial(lacks_matrices, factory=does_not_build))
    assert main(["doctor", "--model", "qwen3.5-2b"]) == status
    assert not kernel_rows(capsys.readouterr().out)["attend"]


def test_the_probe_passes_where_there_are_simdgroup_matrices():
    assert not lacks_matrices(VIRTUAL_GPU, kernel_factory())
