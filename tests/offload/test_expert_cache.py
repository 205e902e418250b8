"""Experts on demand give the resident model's numbers to the bit, from any layout, and survive a bad disk."""

import errno
import logging
import os
import queue
import shutil
import threading
from contextlib import closing
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.models import qwen3_5_moe

from benchmarks.random_pack import folders
from benchmarks.random_pack.plan import model_config
from clover_serve.core import EngineOptions, Failed
from clover_serve.decoding.speculative.costs import Costs
from clover_serve.decoding.speculative.policy import WidthPolicy
from clover_serve.engine import Engine, startup
from clover_serve.engine.memory import plan_memory
from clover_serve.kernels import Kernels, cpu, metal
from clover_serve.kernels.dispatch import REFERENCE
from clover_serve.offload import extents
from clover_serve.offload.cache import ExpertCache
from clover_serve.offload.on_demand import ExpertSizes, read_on_demand
from clover_serve.offload.reader import ExpertReader
from clover_serve.offload.slots import NO_SLOT, SlotTable
from clover_serve.util.errors import CloverError
from clover_serve.weights.checkpoint import Checkpoint
from clover_serve.weights.tensors import arrays_in
from tests.support.emulator import kernel_factory
from tests.support.engine_rig import without_progress
from tests.support.stack import CLOVER, DFLASH2, PACK, QWEN, generate, make_request, open_checkpoint, run
from tests.weights.test_layouts import CONFIG, mixed, mlx_lm_pack
from tests.weights.test_modelopt import compressed_int4, mixed_export, save

PROMPT = tuple(range(3, 290, 7))


def on_demand(folder, slots, backend=REFERENCE, dtype="auto"):
    checkpoint = Checkpoint.open(EngineOptions(folder, dtype=dtype), Kernels(backend))
    read_on_demand(checkpoint, slots)
    return checkpoint.target


def logits(target, prompt=PROMPT[:33], steps=((5,), (9, 70), (11,), (5, 6, 7, 8), (200,))):
    """A chunk and verifies, none of them evaluated until all have been run."""
    state = target.new_state(256)
    outputs = [run(target, state, "prefill", prompt, 0)]
    state.commit_prefill(outputs[0], len(prompt))
    outputs += [run(target, state, "decode", tokens, len(prompt)) for tokens in steps]
    return np.array(mx.concatenate([output.logits for output in outputs]).astype(mx.float32))


@pytest.mark.parametrize(
    ("backend", "dtype"), [("reference", "bfloat16"), ("cpu", "bfloat16"), ("cpu", "float32")]
)
def test_the_logits_are_the_resident_models_to_the_bit_at_any_size(backend, dtype):
    backend = cpu.backend() if backend == "cpu" else REFERENCE
    wanted = logits(open_checkpoint(PACK, backend, dtype=dtype).target)
    for slots in (1, 4, 11):
        np.testing.assert_array_equal(logits(on_demand(PACK, slots, backend, dtype)), wanted)


def test_the_cpu_kernels_get_the_experts_in_their_fast_layout(tmp_path):
    narrow = {"hidden_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    config = model_config(4, "qwen3.6-35b-a3b") | narrow | {"num_experts": 12, "vocab_size": 512}
    folders.write_model(tmp_path, config | {"eos_token_id": 0}, seed=0)
    target = on_demand(tmp_path, 9, cpu.backend())
    resident = open_checkpoint(tmp_path, cpu.backend(), dtype="auto").target
    banks = [bank for layer in target.layers for bank in (layer.mlp.held, layer.mlp.whole)]
    assert all(bank.gate_up.panel_rows and bank.down.panel_rows for bank in banks)
    np.testing.assert_array_equal(logits(target), logits(resident))


def test_the_metal_kernels_give_the_same_bits_from_slots():
    whole = metal.backend(kernel_factory())
    backend = replace(whole, operations={"experts": whole.operations["experts"]})
    wanted = logits(open_checkpoint(PACK, backend, dtype="float32").target, PROMPT[:5])
    np.testing.assert_array_equal(logits(on_demand(PACK, 7, backend, "float32"), PROMPT[:5]), wanted)


def packed(**quantization):
    def write(folder):
        folder.mkdir()
        mlx_lm_pack(folder, qwen3_5_moe, CONFIG, **quantization)
        return folder

    return write


def one_odd_layer(path, module):
    return hasattr(module, "to_quantized") and {"bits": 6 if ".1.mlp.switch_mlp.down" in path else 4}


@pytest.mark.parametrize(
    ("write", "dtype", "converts"),
    [
        (lambda _: QWEN, "auto", False),
        (lambda _: CLOVER, "float32", False),
        (lambda _: QWEN, "float16", True),
        (lambda _: PACK, "float16", True),
        (packed(class_predicate=mixed), "auto", True),
        (packed(class_predicate=one_odd_layer), "auto", False),
        (packed(mode="mxfp4"), "auto", False),
        (lambda folder: save(folder, mixed_export()[0]), "auto", False),
        (lambda folder: save(folder, mixed_export(compressed_int4)[0]), "auto", True),
    ],
    ids=["joined", "hub", "joined-cast", "pack-cast", "mixed", "layers-differ", "mxfp4", "modelopt", "int4"],
)
def test_every_layout_is_read_as_the_loader_reads_it(tmp_path, monkeypatch, write, dtype, converts):
    folder, converted, convert = write(tmp_path / "model"), [], ExpertReader._convert
    monkeypatch.setattr(ExpertReader, "_convert", lambda *args: converted.append(convert(*args)))
    resident, target = open_checkpoint(folder, dtype=dtype).target, on_demand(folder, 5, cpu.backend(), dtype)
    np.testing.assert_array_equal(logits(target), logits(resident))
    assert bool(converted) == converts


def test_the_plan_counts_what_is_held_and_no_expert_is_loaded_twice():
    checkpoint = Checkpoint.open(EngineOptions(CLOVER), Kernels())
    plan = plan_memory(checkpoint, 10**10, None, False, 3 * ExpertSizes.of(checkpoint.target).slot)
    stored = [array for stage in checkpoint.unread["model"]._stages for array in stage.stored.values()]
    mx.synchronize()
    before = mx.get_active_memory()
    read_on_demand(checkpoint, plan.experts.slots)
    wholes = [(layer.mlp.whole.gate_up, layer.mlp.whole.down) for layer in checkpoint.target.layers]
    assert sum({id(a): a.nbytes for a in arrays_in((checkpoint.target, wholes))}.values()) == plan.weights
    # `stored` keeps whatever was read, so reading the experts would show.
    dense = sum(array.nbytes for array in stored) - 12 * plan.experts.sizes.slot
    assert mx.get_active_memory() - before < plan.weights + dense + plan.experts.sizes.slot


@pytest.fixture
def reads(monkeypatch):
    """The (file, start) of every read."""
    seen, read = [], extents.OpenFile.read
    monkeypatch.setattr(
        extents.OpenFile, "read", lambda file, at, into: (seen.append((file.path, at)), read(file, at, into))
    )
    return seen


def test_a_chunk_reads_each_missing_expert_once_and_a_repeated_step_reads_none(reads):
    target = on_demand(PACK, 4)
    cache, state = ExpertCache.of(target), target.new_state(256)
    reads.clear()
    state.commit_prefill(run(target, state, "prefill", PROMPT, 0), len(PROMPT))
    assert 4 * 4 < cache.misses <= 4 * (12 - 4)
    assert len(reads) == len(set(reads)) == 9 * cache.misses
    run(target, state, "decode", [5], len(PROMPT))
    reads.clear()
    run(target, state, "decode", [5], len(PROMPT))
    assert reads == []


def test_a_layers_reads_are_in_flight_together(monkeypatch):
    target, meeting, read = on_demand(PACK, 4), threading.Barrier(9, timeout=30), extents.OpenFile.read
    monkeypatch.setattr(extents.OpenFile, "read", lambda *args: (meeting.wait(), read(*args)))
    moe = target.layers[0].mlp
    moe.read({11: moe.whole.entries[11]})
    assert not meeting.broken


def cut(path, monkeypatch):
    os.truncate(path, 20_000)


def replaced(path, monkeypatch):
    shutil.copy(path, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def overwritten(path, monkeypatch):
    path.write_bytes(b"\xff" * path.stat().st_size)


def removed(path, monkeypatch):
    path.unlink()


def unreadable(path, monkeypatch):
    def fail(descriptor, buffers, start):
        buffers[0][:] = b"\xff" * len(buffers[0])
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)


@pytest.mark.parametrize("harm", [cut, replaced, overwritten, removed, unreadable])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_harmed_file_is_named_and_leaves_nothing_in_the_cache(tmp_path, monkeypatch, harm, rows):
    folder = shutil.copytree(PACK, tmp_path / "model")
    target, resident = on_demand(folder, 4), open_checkpoint(PACK, REFERENCE, dtype="auto").target
    for path in folder.glob("*.safetensors"):
        path.chmod(0o600)
        harm(path, monkeypatch)
    with pytest.raises(CloverError, match=rf"{folder}/model-0000\d-of-00002.safetensors .* restart"):
        run(target, target.new_state(256), "prefill", PROMPT[:rows], 0)
    for ours, theirs in zip(target.layers, resident.layers, strict=True):
        for expert in np.flatnonzero(ours.mlp.slots.slot_of != NO_SLOT).tolist():
            slot = int(ours.mlp.slots.slot_of[expert])
            assert mx.array_equal(ours.mlp.down.weight[slot], theirs.mlp.down.weight[expert])
    if harm is unreadable:
        monkeypatch.undo()
        np.testing.assert_array_equal(logits(target), logits(resident))


def started(model, drafter=None, **options):
    options = EngineOptions(model, drafter, context=512, **options)
    return startup.load(Checkpoint.open(options, startup.start_kernels(options)), options)[0]


@pytest.mark.parametrize(("model", "drafter", "decode"), [(PACK, None, "auto"), (QWEN, DFLASH2, "mtp")])
def test_replies_are_equal_in_every_mode_after_a_warm_up_that_reads_nothing(reads, model, drafter, decode):
    resident = started(model, drafter, decode=decode)
    decoders = started(model, drafter, decode=decode, expert_cache=5 * ExpertSizes.of(resident.target).slot)
    reads.clear()
    startup.warm_up(decoders)
    startup.count_expert_reads(decoders)
    assert (reads, decoders.target.kernels.disabled) == ([], {})
    resident.policies = decoders.policies
    for mode in decoders.available:
        settings = {"decode": mode, "max_tokens": 12, "seed": 3, "temperature": 1, "logprobs": 2}
        ours, theirs = (generate(each, PROMPT, **settings) for each in (decoders, resident))
        assert ours.tokens == theirs.tokens
        assert mode not in ("causal", "diffusion") or ours.logprobs == theirs.logprobs
    assert reads
    for source, policy in decoders.policies.items():
        row, draft = policy.costs.reads()
        assert row > 0
        assert (draft > 0) == (source == "spec")


def test_a_model_that_does_not_fit_is_served_with_a_notice_and_outlives_a_failed_read(caplog, monkeypatch):
    checkpoint = Checkpoint.open(EngineOptions(CLOVER), Kernels())
    roomy = plan_memory(checkpoint, 10**10, 128, False)
    limit = checkpoint.nbytes + 64 * 400_000 + roomy.footprint.alone(128) - 1

    def last_event():
        events = queue.Queue()
        engine.submit(make_request(PROMPT, max_tokens=1, temperature=0), without_progress(events.put))
        return events.get(timeout=60)

    with closing(Engine(EngineOptions(CLOVER, context=128, memory_limit=limit))) as engine:
        with caplog.at_level(logging.WARNING):
            engine.start()
        assert "does not fit in memory, so it is served with experts read from disk" in caplog.text
        with monkeypatch.context() as patch:
            unreadable(None, patch)
            failure = last_event()
        assert isinstance(failure, Failed)
        assert ".safetensors cannot be read (Input/output error)" in failure.message
        wanted = generate(started(CLOVER), PROMPT, max_tokens=1, temperature=0, decode="causal")
        assert list(last_event().ids) == wanted.tokens


def test_dear_reads_narrow_the_verify_and_are_not_learnt_twice():
    policy = WidthPolicy(Costs(np.tile(1 + 0.02 * np.arange(8), (8, 1)), 0.1), 8)
    wide = policy.plan(True, None, False).rows
    policy.count_reads(lambda: (5.0, 2.0))
    assert policy.plan(True, None, False).rows < wide
    for _ in range(50):
        policy.costs.observe(4, 4, True, 1.06 + 0.1 + 4 * 5 + 2)
    assert (policy.costs.plain, policy.costs.draft) == pytest.approx((6, 2.1))


@given(st.integers(1, 9), st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=12), max_size=12))
def test_a_slot_holds_one_expert_and_what_fits_is_all_held(count, passes):
    slots = SlotTable(10, count)
    for experts in passes:
        ids = np.array(experts)[:, None]
        wanted, before = slots.record(ids, np.ones(ids.shape, bool)), slots.slot_of.copy()
        entering, places = slots.make_room(wanted)
        assert set(entering) <= set(wanted)
        assert ((slots.slot_of == before) | (slots.slot_of == NO_SLOT)).all()
        slots.slot_of[entering] = places
        taken = slots.slot_of[slots.slot_of != NO_SLOT]
        assert len(set(taken)) == len(taken) >= (before != NO_SLOT).sum()
        assert taken.max() < count
        assert wanted.size > count or (slots.slot_of[wanted] != NO_SLOT).all()


def test_a_long_prompt_leaves_the_experts_that_its_end_used_most():
    slots, ids = SlotTable(10, 2), np.array([0, 1] * 200 + [2, 3, 2, 3, 4] * 20)[:, None]
    entering, _ = slots.make_room(slots.record(ids, np.ones(ids.shape, bool)))
    assert sorted(entering) == [2, 3]
