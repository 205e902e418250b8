"""A prompt's chunks stay within the plan's scratch memory, and give the same reply however they are cut up."""

from dataclasses import replace

import mlx.core as mx
import pytest

from benchmarks.prefill_scratch import WORKING_SETS, chunk_scratch, chunks, mac_plan, short_chunks
from clover_serve.kernels import metal
from clover_serve.model.scratch import ScratchBudget
from clover_serve.model.segment import Segment
from tests.engine.test_metal_path import counted
from tests.support.emulator import kernel_factory
from tests.support.engine_rig import text
from tests.support.stack import QWEN, assert_close, load_decoders


@counted
@pytest.mark.parametrize(
    ("memory", "context", "kv_bits"),
    [*((memory, None, None) for memory in WORKING_SETS), (32, None, 8), (36, 262144, None)],
)
def test_no_chunk_holds_more_scratch_than_the_plan_gave_it(memory, context, kv_bits):
    """The benchmark counts every chunk. These are the first, the last two, and short ones."""
    plan = mac_plan(WORKING_SETS[memory], context, kv_bits)
    first, *_, before_last, last = chunks(plan)
    for start, end in (first, before_last, last, *short_chunks(plan)[::2]):
        assert 0 < chunk_scratch(plan, start, end, kv_bits) <= plan.scratch, (start, end)


@counted
def test_the_count_sees_a_short_chunk_that_is_not_evaluated_on_the_way():
    unbounded = replace(mac_plan(WORKING_SETS[32]), scratch=10**12)
    assert chunk_scratch(unbounded, 33_000, 33_238) > 4.3e9


def test_a_large_mac_keeps_whole_chunks_at_any_context():
    assert len(list(chunks(mac_plan(WORKING_SETS[48])))) == 32


@pytest.mark.parametrize("backend", ["reference", "cpu", "metal"])
def test_attention_in_tiles_equals_attention_at_once(backend):
    target = load_decoders(QWEN, metal.backend(kernel_factory()) if backend == "metal" else backend).target
    tiles, attend = [], target.kernels.attend_chunk
    target.kernels.attend_chunk = lambda queries, *rest: (
        tiles.append(queries.shape[1]) or attend(queries, *rest)
    )

    def logits():
        state, tokens = target.new_state(256), mx.array(text(40))
        state.commit_prefill(*target.run([Segment(target, state, "prefill", tokens[:17], 0)]), 17)
        return target.run([Segment(target, state, "prefill", tokens[17:], 17)])[0].logits

    whole = logits()
    assert set(tiles) == {17, 23}
    tiles.clear()
    target.most_pending = 10_000
    assert_close(logits(), whole)
    assert max(tiles) < 23


def test_a_prompt_is_evaluated_in_small_command_buffers(monkeypatch):
    seen = []
    monkeypatch.setattr(
        mx, "eval", lambda work: seen.append((work, mx.config.get("MLX_MAX_MB_PER_BUFFER", 0)))
    )
    budget = ScratchBudget(10)
    with mx.config.scoped_update(MLX_MAX_MB_PER_BUFFER=2000):
        for nbytes, name in [(4, "a"), (6, "b"), (1, "c"), (20, "d"), (1, "e")]:
            budget.charge(nbytes, name)
        assert mx.config.get("MLX_MAX_MB_PER_BUFFER", 0) == 2000
    assert seen == [(["a", "b"], 40), (["c"], 40), (["d"], 40)]
