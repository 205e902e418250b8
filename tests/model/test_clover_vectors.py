"""The forward passes against the results of DiffuSpace's own code."""

import mlx.core as mx
import pytest

from clover_serve.kernels.reference import moe
from clover_serve.model.segment import Segment
from clover_serve.model.state import int32
from tests.support.paths import CLOVER_MINI
from tests.support.stack import (
    BACKENDS,
    CLOVER,
    PACK,
    assert_close,
    expected,
    open_checkpoint,
    prefilled,
    record,
    run,
)

CASES = expected(CLOVER_MINI / "expected.json")
IDS = CASES["causal"]["ids"]
ARRAYS = {CLOVER: CLOVER_MINI / "expected.safetensors", PACK: CLOVER_MINI / "expected-pack.safetensors"}
PREVIEWS = [
    pytest.param(model, key, id=f"{model.name}-{key}")
    for model, path in ARRAYS.items()
    for key in sorted(expected(path))
    if key.startswith("preview.") and ".logits" in key
]

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
layouts = pytest.mark.parametrize("model", ARRAYS, ids=lambda path: path.name)


def assert_hidden_states(norm_calls, output, prefix, rows):
    arrays = expected(ARRAYS[CLOVER])
    for layer in range(4):
        (_, mixer, _, _), _ = norm_calls[1 + 2 * layer]
        _, (out, _) = norm_calls[2 + 2 * layer]
        assert_close(mixer[rows], arrays[f"{prefix}.layer{layer}.mixer"])
        assert_close(out[rows], arrays[f"{prefix}.layer{layer}.out"])
    assert_close(output.hidden[rows], arrays[f"{prefix}.final_norm"])


@layouts
@pytest.mark.parametrize(
    ("kind", "size"), [("prefill", 70), ("prefill", 33), ("prefill", 2), ("decode", 1), ("decode", 12)]
)
def test_causal_logits_match_however_the_tokens_are_fed(backend, model, kind, size):
    target = open_checkpoint(model, backend).target
    state, logits = target.new_state(4096), []
    for start in range(0, len(IDS), size):
        tokens = IDS[start : start + size]
        output = run(target, state, kind, tokens, start)
        if kind == "prefill":
            state.commit_prefill(output, start + len(tokens))
        else:
            state.commit_decode(output, int32(len(tokens)))
        logits.append(output.logits)
    assert_close(mx.concatenate(logits), expected(ARRAYS[model])["causal.logits"])


def test_hidden_and_recurrent_states_match(backend):
    target, arrays = open_checkpoint(CLOVER, backend).target, expected(ARRAYS[CLOVER])
    calls = record(target.kernels, "add_norm")
    output = run(target, target.new_state(4096), "prefill", IDS, 0)
    assert_hidden_states(calls, output, "causal", int32(*CASES["causal"]["hidden_positions"]))
    for layer, state in enumerate(output.recurrent):
        assert_close(state.memory, arrays[f"causal.layer{layer}.state"])
        assert_close(state.tape[:3, :256], arrays[f"causal.layer{layer}.conv_state"])


def test_a_long_prompt_matches_across_a_growing_cache(backend):
    target, ids = open_checkpoint(CLOVER, backend).target, CASES["causal_long"]["ids"]
    output = run(target, prefilled(target, ids[:200]), "prefill", ids[200:], 200)
    assert_close(output.logits[-2:], expected(ARRAYS[CLOVER])["causal_long.logits"])


@pytest.mark.parametrize(("model", "key"), PREVIEWS)
def test_preview_logits_and_coresets_match(backend, model, key):
    decay, case = key.endswith(".decay"), CASES["preview"][key.split(".")[1]]
    target = open_checkpoint(model, backend, history_decay=decay).target
    state = prefilled(target, IDS[: case["prefix_length"]])
    routes = record(target.kernels, "route")
    output = run(target, state, "block", case["block"], case["prefix_length"])
    assert_close(output.logits, expected(ARRAYS[model])[key])
    if model == CLOVER:
        kept = [moe.coreset(args[0][:, :12], 4, 0.9).tolist() for args, _ in routes]
        experts = [[expert for expert in range(12) if layer[expert]] for layer in kept]
        assert experts == case["coreset_decay" if decay else "coreset"]


def test_preview_hidden_states_match(backend):
    target = open_checkpoint(CLOVER, backend).target
    state = prefilled(target, IDS)
    calls = record(target.kernels, "add_norm")
    output = run(target, state, "block", CASES["preview"]["b8"]["block"], len(IDS))
    assert_hidden_states(calls, output, "preview.b8", slice(None))


@pytest.mark.parametrize("accepted", [1, 2, 5, 8])
def test_rejected_rows_and_previews_leave_no_mark_on_the_state(backend, accepted):
    target, arrays = open_checkpoint(CLOVER, backend).target, expected(ARRAYS[CLOVER])
    start = len(IDS) - accepted
    state = prefilled(target, IDS[:start])
    run(target, state, "block", [300] * 8, start)
    run(target, state, "decode", [7] * 8, start)
    state.commit_decode(
        run(target, state, "decode", IDS[start:] + [7] * (8 - accepted), start), int32(accepted)
    )
    output = run(target, state, "block", CASES["preview"]["b8"]["block"], len(IDS))
    assert_close(output.logits, arrays["preview.b8.logits"])


def test_segments_of_every_kind_give_the_same_in_one_pass_as_alone(backend):
    target, arrays = open_checkpoint(CLOVER, backend).target, expected(ARRAYS[CLOVER])
    block = int32(*CASES["preview"]["b8"]["block"])
    chunk, unread, step, preview = target.run(
        [
            Segment(target, prefilled(target, IDS[:9]), "prefill", int32(*IDS[9:50]), 9, slice(-1, None)),
            Segment(target, target.new_state(4096), "prefill", int32(*IDS[:5]), 0, None),
            Segment(target, prefilled(target, IDS[:30]), "decode", int32(*IDS[30:35]), 30),
            Segment(target, prefilled(target, IDS), "block", block, 70, int32(1, 6)),
        ]
    )
    assert_close(chunk.logits, arrays["causal.logits"][49:50])
    assert unread.logits.shape == (0, 512)
    assert_close(step.logits, arrays["causal.logits"][30:35])
    assert_close(preview.logits, arrays["preview.b8.logits"][int32(1, 6)])


@layouts
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_logits_stay_near(backend, model, dtype):
    target = open_checkpoint(model, backend, dtype=dtype).target
    logits = run(target, target.new_state(4096), "prefill", IDS, 0).logits
    assert logits.dtype == getattr(mx, dtype)
    assert mx.abs(logits - expected(ARRAYS[model])["causal.logits"]).mean() <= 0.08
