"""The start-up check, autotuning, and the path that only a GPU takes by itself."""

import gc
import io
import os
from dataclasses import replace
from unittest import mock

import mlx.core as mx
import pytest

from clover_serve.decoding.causal import cycle, first_token
from clover_serve.decoding.speculative.adaptive import AdaptiveDrafter
from clover_serve.engine import device, startup
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.kernels import Kernels, choose, cpu, metal, reference
from clover_serve.kernels.backend import BackendUnavailableError
from clover_serve.kernels.buckets import PIECEWISE
from clover_serve.kernels.check import brief, check_piecewise, checking
from clover_serve.kernels.check_calls import call_long_attention, call_sampling
from clover_serve.model.batch import ForwardBatch
from clover_serve.model.segment import run_alone
from tests.support.emulator import kernel_factory
from tests.support.paths import CLOVER_MINI
from tests.support.stack import (
    CLOVER,
    DFLASH2,
    PACK,
    QWEN,
    clover_prompt,
    exact_sizes,
    expected,
    generate,
    load_decoders,
    make_request,
)

GREEDY = expected(CLOVER_MINI / "expected.json")["greedy"][6]


def assert_serves(decoders):
    reply = generate(decoders, clover_prompt(GREEDY["prompt"]), max_tokens=24)
    assert reply.tokens == GREEDY["tokens"][:24]


def cpu_with(**operations):
    return replace(cpu.backend(), operations={**cpu.backend().operations, **operations})


def does_not_compile(*_):
    raise RuntimeError("[metal::Device] Unable to build metal library\nerror: no such thing")


def wrong_at_seven_rows(x, *args):
    return reference.experts(x, *args) * (1.01 if x.shape[0] == 7 else 1)


def ignores_the_tape(projected, state, kept, weights):
    return reference.delta_step(projected, state, kept * 0, weights)


def test_faulty_kernels_are_logged_and_disabled(caplog):
    faulty = {"route": does_not_compile, "experts": wrong_at_seven_rows, "delta_step": ignores_the_tape}
    decoders = load_decoders(CLOVER, cpu_with(**faulty))
    startup.check_kernels(decoders)
    assert decoders.target.kernels.disabled.keys() == faulty.keys()
    assert "route failed its check ([metal::Device] Unable to build metal library error" in caplog.text
    assert_serves(decoders)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize(("model", "drafter"), [(PACK, None), (QWEN, DFLASH2)])
def test_sound_kernels_all_pass(model, drafter, dtype):
    decoders = load_decoders(model, drafter=drafter, dtype=dtype)
    passed = {call.name for call in startup.check_kernels(decoders)}
    assert not decoders.target.kernels.disabled
    assert passed >= {
        "linear",
        "experts",
        "delta_step",
        "attend",
        "draw",
        "conv_in" if drafter else "delta_preview",
    }


def test_without_a_compiler_the_reference_kernels_serve(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "backend", mock.Mock(side_effect=BackendUnavailableError("No C compiler.")))
    monkeypatch.setattr(mx, "set_default_device", mock.Mock())
    assert choose.choose_backend("cpu").name == "reference"
    assert "No C compiler." in caplog.text


def test_a_failure_of_compiled_cycles_falls_back_to_plain_ones(monkeypatch, caplog):
    decoders = load_decoders(CLOVER)
    monkeypatch.setattr(mx, "compile", lambda _: does_not_compile)
    startup.speed_up(decoders)
    assert "Compiled cycles failed" in caplog.text
    assert_serves(decoders)


def test_compiled_cycles_that_give_other_logits_are_not_used(monkeypatch, caplog):
    def forgetful(function):
        def call(*args):
            batch = args[0]
            if isinstance(batch, ForwardBatch):
                args = (batch._replace(segments=[s._replace(tokens=s.tokens * 0) for s in batch.segments]),)
            return function(*args)

        return call

    decoders = load_decoders(CLOVER)
    monkeypatch.setattr(Warmup, "every_shape", lambda self: None)
    monkeypatch.setattr(startup, "price_drafts", lambda decoders: None)
    for compiler, compiling in ((lambda function: function, True), (forgetful, False)):
        monkeypatch.setattr(mx, "compile", compiler)
        decoders.target.kernels.compiling = False
        decoders.target.kernels.forget_traces()
        startup.speed_up(decoders, autotune=False)
        assert decoders.target.kernels.compiling == compiling


@pytest.mark.parametrize(("faulty", "bits"), [(False, None), (False, 8), (True, None)])
def test_a_fault_in_attentions_rescaling_disables_it(faulty, bits):
    def factory(**definition):
        if faulty:
            definition["source"] = definition["source"].replace(
                "block > first_key &&", "block < first_key &&"
            )
        return kernel_factory()(**definition)

    kernels = Kernels(metal.backend(factory))
    with checking(kernels, mx.bfloat16):
        call_long_attention(kernels, 2, 1, 64, mx.bfloat16, bits)
    assert kernels.disabled.keys() == ({"attend", "attend_batch", "attend_shared"} if faulty else set())


@pytest.mark.parametrize(
    ("kernel", "sound", "faulty"),
    [(None, "", ""), ("draw", "min_p > 0.0f", "min_p > 9.0f"), ("penalize", "uses[i] = 0;", "")],
)
def test_a_fault_in_a_rare_sampling_setting_disables_its_kernel(kernel, sound, faulty):
    def factory(**definition):
        return kernel_factory()(**definition | {"source": definition["source"].replace(sound, faulty)})

    kernels = Kernels(metal.backend(factory))
    with checking(kernels, mx.bfloat16) as passed:
        call_sampling(kernels)
    assert kernels.disabled.keys() == {kernel} - {None}
    assert passed


def test_a_compilers_error_is_kept_however_many_warnings_precede_it():
    message = "\n".join(
        ["Unable to build", *["a.metal:1: warning: unused"] * 99, "a.metal:7: error: no such thing"]
    )
    assert brief(RuntimeError(message)) == "Unable to build a.metal:7: error: no such thing"


@pytest.mark.parametrize("rounding", [0, 1_234_567, device.WIRED_SLACK - 300])
def test_no_buffer_joins_the_weights_in_the_residency_set(monkeypatch, rounding):
    """MLX's rule is to wire each new buffer that fits under the limit. Those below 256 bytes come from its heap."""
    monkeypatch.setattr(device, "on_metal", lambda: True)
    monkeypatch.setattr(mx, "set_wired_limit", lambda nbytes: None)
    monkeypatch.setattr(device, "_ballast", ballast := [])
    device.wire_weights()
    room = device.WIRED_SLACK - rounding
    for array in ballast:
        room -= array.nbytes * (array.nbytes <= room)
    assert room < 256
    device.release_memory()
    assert not ballast


def test_a_faulty_variant_is_disabled_and_its_kernel_and_other_variants_stay(caplog):
    variants = {"delta_step": {"wrong": ignores_the_tape, "right": reference.delta_step}}
    decoders = load_decoders(CLOVER, replace(cpu.backend(), variants=variants))
    startup.check_kernels(decoders)
    kernels = decoders.target.kernels
    assert (list(kernels.disabled), list(kernels.variants["delta_step"])) == (
        ["delta_step (wrong)"],
        ["right"],
    )
    assert "The wrong variant of delta_step failed its check" in caplog.text


@pytest.mark.parametrize("sees_ahead", [False, True])
def test_the_attention_of_a_piecewise_verify_is_checked(sees_ahead):
    def unmasked(queries, cache, start, gates):
        keys, values = (cache[:, side, :, : start + queries.shape[1]] for side in (0, 1))
        out = mx.fast.scaled_dot_product_attention(queries[None], keys, values, scale=64**-0.5)
        return reference.attention.join_heads(out[0], gates)

    kernels = Kernels(cpu_with(attend_chunk=unmasked) if sees_ahead else cpu.backend())
    check_piecewise(kernels, 4, 2, 64, mx.float32)
    assert kernels.is_disabled("attend", PIECEWISE) == sees_ahead


def test_a_mac_gets_larger_command_buffers_and_a_refusal_to_wire_is_only_logged(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MLX_MAX_OPS_PER_BUFFER": "7"})
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr(
        mx, "device_info", lambda: {"max_recommended_working_set_size": 48, "memory_size": 64 * 2**30}
    )
    monkeypatch.setattr(mx, "set_wired_limit", wired := mock.Mock(side_effect=[0, ValueError("no")]))
    device.configure("float32", wired=False)
    assert os.environ == {
        "MLX_MAX_OPS_PER_BUFFER": "7",
        "MLX_MAX_MB_PER_BUFFER": "2000",
        "MLX_ENABLE_TF32": "0",
        "AGX_RELAX_CDM_CTXSTORE_TIMEOUT": "1",
    }
    assert choose.choose_backend("auto").name == "metal"
    device.wire_weights()
    device.wire_weights()
    assert wired.call_args_list == [mock.call(48)] * 2


def pending_nodes(*arrays):
    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays)
    return dot.getvalue().count("rectangle")


@exact_sizes
def test_the_pending_graph_and_the_live_arrays_stay_flat_over_5000_tokens():
    decoders = load_decoders(QWEN, drafter=DFLASH2, dtype="auto", context=32768)
    decoders.target.kernels.pipelined = True
    seq = decoders.sequence(
        decoders.resolve(make_request((1, 2, 3), ignore_eos=True, temperature=0), "auto").settings
    )
    inner = decoders.drafter("dflash", seq, 8)
    drafter = AdaptiveDrafter(inner, decoders.policies["dflash"], optional=True)
    # Accepting every row gets there in a few thousand cycles.
    rule = lambda *args: decoders.sampler.exact(*args)._replace(size=args[1].live)  # noqa: E731
    run_alone(first_token(seq, drafter, rule))

    def held():
        mx.synchronize()
        gc.collect()
        state = seq.state
        arrays = [
            *(cache.array for cache in state.caches),
            *(a for r in state.recurrent for a in r),
            state.kept,
            state.length,
            seq.counts,
        ]
        return pending_nodes(
            *arrays, inner.windows[0].cache.array, inner.windows[0].first
        ), mx.get_active_memory() - state.caches[0].nbytes

    samples = []
    for goal in range(500, 5001, 500):
        while len(seq.reply.tokens) < goal:
            run_alone(cycle(seq, drafter, rule))
        samples.append(held())
    assert [nodes for nodes, _ in samples] == [0] * 10
    assert max(size for _, size in samples[5:]) <= max(size for _, size in samples[:5]) + 4096
