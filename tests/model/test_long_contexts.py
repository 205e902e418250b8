"""What pays at long contexts: piecewise verifies, fused tiles of a chunk, and the last layer's trim."""

from dataclasses import replace

import mlx.core as mx
import pytest

from benchmarks import metal_graph
from benchmarks.launch_count import count_launches, hollow, with_metal_kernels
from clover_serve.decoding.sampling.sampler import Chain
from clover_serve.decoding.speculative.base import Drafter
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.kernels import Kernels, metal
from clover_serve.kernels.buckets import FUSED, PIECEWISE, Bucket
from clover_serve.model.attention import FUSED_AREA, attend_in_tiles
from clover_serve.model.kv_cache import KVCache
from clover_serve.model.scratch import ScratchBudget
from clover_serve.model.segment import Segment
from clover_serve.model.state import int32
from tests.support.emulator import kernel_factory
from tests.support.engine_rig import text
from tests.support.stack import (
    CLOVER,
    DFLASH2,
    QWEN,
    assert_close,
    generate,
    load_decoders,
    qwen_sequence,
    record,
)

counted = pytest.mark.skipif(
    mx.metal.is_available(), reason="the counter models Metal on machines without it"
)


def choose_piecewise(kernels, *contexts):
    for context in contexts:
        for rows in (4, 8):
            kernels.choose(Bucket.of("attend", rows, context), PIECEWISE)


@pytest.mark.parametrize(("backend", "width"), [("cpu", 3), ("cpu", None), ("metal", 8)])
def test_piecewise_verifies_give_the_expected_reply(backend, width):
    case = qwen_sequence("long")
    decoders = load_decoders(
        QWEN, metal.backend(kernel_factory()) if backend == "metal" else backend, drafter=DFLASH2
    )
    kernels = decoders.target.kernels
    kernels.pipelined = True
    choose_piecewise(kernels, 0)
    calls = record(kernels, "attend_chunk")
    reply = generate(
        decoders, case["prompt_ids"], decode="dflash", draft_width=width, temperature=0, max_tokens=24
    )
    assert reply.tokens == case["greedy_ids"][:24]
    assert len({args[2] for args, _ in calls if args[2] >= len(case["prompt_ids"])}) >= reply.cycles > 0


@counted
def test_a_piecewise_verify_copies_no_cache_and_needs_no_trace_as_the_length_grows():
    decoders = metal_graph.build(metal.backend(), shallow=True)
    warmup, kernels, contexts = Warmup(decoders), decoders.target.kernels, (8192, 32768, 131072)
    choose_piecewise(kernels, *contexts)

    def traces():
        for context in contexts:
            warmup.skip_prefill(seq := warmup.filling(context), Drafter())
            seq.state.length = int32(context - 1000)
            decoders.target.run([seq.verify(Chain(int32(*range(6)), int32(5)))])
            yield kernels.traces, seq

    with metal_graph.seeming_metal(), metal_graph.StandInDevice().installed():
        counts, sequences = zip(*with_metal_kernels(lambda: list(traces())), strict=True)
    assert len(set(counts)) == 1

    seq = sequences[-1]
    hollow(seq.state)
    seq.state.length = int32(130_000)

    def verify():
        twin = metal_graph.fork(seq)
        return decoders.target.run([twin.verify(Chain(int32(*range(6)), int32(5)))])[
            0
        ].logits, twin.state.caches

    with metal_graph.seeming_metal(), pytest.MonkeyPatch.context() as patch:
        for name in ("eval", "async_eval"):
            patch.setattr(mx, name, lambda *_: None)
        launches = count_launches(verify)
    assert (launches["ScaledDotProductAttention"], launches["attend_split"]) == (2, 0)
    assert not [name for name in launches if name.startswith("copy")]


@counted
def test_the_fused_variant_of_a_chunks_attention_holds_no_scores(monkeypatch):
    monkeypatch.setattr(metal.attention, "on_gpu", lambda: True)
    backend, examples = metal.backend(), (mx.zeros((16, 300, 256)), mx.zeros((1, 2, 2, 4096, 256)))
    tuned, fused = (
        count_launches(lambda queries, cache, kernel=kernel: kernel(queries, cache, 3000, None), *examples)
        for kernel in (backend.operations["attend_chunk"], backend.variants["attend_chunk"][FUSED])
    )
    assert (tuned["Matmul"], fused["Matmul"], fused["ScaledDotProductAttention"]) == (2, 0, 1)


@pytest.mark.parametrize(("fused", "tiles"), [(False, 12), (True, 5)])
def test_fused_attention_takes_tiles_that_are_bounded_by_time_and_not_by_scores(fused, tiles):
    kernels, rows, start, sizes = Kernels(), 4224, 126_848, []
    kernels.attend_chunk = lambda queries, *_: sizes.append(queries.shape[1]) or mx.zeros((sizes[-1], 1))
    for context in (65536, 131072) * fused:
        kernels.choose(Bucket.of("attend_chunk", rows, context), FUSED)
    queries, cache = mx.zeros((16, rows, 256), mx.bfloat16), KVCache.empty(1, 2, 131072, 256, mx.bfloat16)
    attend_in_tiles(kernels, queries, cache, mx.zeros((rows, 1)), start, ScratchBudget(3 * 10**9))
    assert (len(sizes), sum(sizes)) == (tiles, rows)
    assert max(sizes) * (start + rows) <= FUSED_AREA


@pytest.mark.parametrize("kv_bits", [None, 8])
def test_the_last_layer_runs_its_experts_for_one_row_and_leaves_the_same_logits_and_caches(kv_bits):
    target = replace(load_decoders(CLOVER).target, kv_bits=kv_bits)
    calls, results = record(target.kernels, "experts"), []
    for trimmed in (False, True):
        state = target.new_state(256)
        chunk = Segment(target, state, "prefill", int32(*text(50)), 0, slice(-1, None), last_row_only=trimmed)
        results.append((target.run([chunk])[0].logits, [cache.array for cache in state.caches]))
    layers = len(target.layers)
    assert [args[0].shape[0] for args, _ in calls] == [50] * (2 * layers - 1) + [1]
    assert_close(results[1][0], results[0][0])
    assert all(map(mx.array_equal, results[0][1], results[1][1]))


@pytest.mark.parametrize(("decode", "rows"), [("causal", 1), ("mtp", 50), ("auto", 50)])
def test_a_prompt_is_trimmed_unless_an_mtp_head_reads_its_rows(decode, rows):
    decoders = load_decoders(QWEN)
    calls = record(decoders.target.kernels, "experts")
    generate(decoders, text(50), decode=decode, max_tokens=1)
    assert calls[len(decoders.target.layers) - 1][0][0].shape[0] == rows
