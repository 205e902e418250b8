"""The original DFlash, in both configs, and the MTP head, against their reference implementations."""

import shutil
from functools import cache

import mlx.core as mx
import pytest

from clover_serve.decoding.prefill import prefill
from clover_serve.decoding.speculative.base import TargetRows
from clover_serve.model.draft.dflash import DraftState
from clover_serve.model.segment import Segment, run_alone
from clover_serve.model.state import int32
from tests.support.paths import DRAFTERS_MINI
from tests.support.stack import (
    BACKENDS,
    DFLASH,
    QWEN,
    assert_close,
    expected,
    generate,
    load_decoders,
    make_request,
    record,
    run,
)

CASES = expected(DRAFTERS_MINI / "expected" / "cases.json")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    legacy = shutil.copytree(DFLASH, tmp_path_factory.mktemp("legacy") / "drafter")
    (legacy / "config.legacy.json").replace(legacy / "config.json")
    folders = {"dflash": DFLASH, "dflash_legacy": legacy, "mtp": None}
    return cache(lambda kind, backend="cpu": load_decoders(QWEN, backend, drafter=folders[kind], chunk=19))


def prefilled(decoders, name, width):
    prompt = CASES["sequences"][name]["prompt_ids"]
    seq = decoders.sequence(decoders.resolve(make_request(tuple(prompt), temperature=0), "auto").settings)
    drafter = decoders.drafter(next(iter(decoders.widths)), seq, width)
    run_alone(prefill(seq, drafter, len(prompt)))
    return seq, drafter


def block_draft(seq, drafter, cycle):
    """The vectors have blocks of sizes that are never served."""
    network, head = drafter.network, drafter.network.full_head
    block = seq.behind_anchor(network.config.mask_id, cycle["block_size"])
    state = DraftState(drafter.windows, seq.state.length, head)
    [output] = network.run([Segment(network, state, "block", block, cycle["anchor_position"])])
    guess, _ = drafter.selector.select(
        output.logits,
        output.hidden,
        [],
        head.tokens,
        seq.anchor,
        state.position,
        seq.counts,
        seq.metadata.sampling,
    )
    return guess, [output]


def chained_draft(seq, drafter, cycle):
    passes, outputs = drafter.draft(seq), [None]
    try:
        while True:
            outputs += drafter.network.run([passes.send(outputs[-1])])
    except StopIteration as end:
        return end.value, outputs[1:]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "name"), [(k, name) for k in ("dflash", "dflash_legacy", "mtp") for name in CASES["cycles"][k]]
)
def test_teacher_forced_cycles_match(load, kind, name, backend):
    decoders, drafts = load(kind, backend), expected(DRAFTERS_MINI / "expected" / f"{kind}.safetensors")
    seq, drafter = prefilled(decoders, name, 4)
    assert CASES["cycles"][kind][name]
    for index, cycle in enumerate(CASES["cycles"][kind][name]):
        seq.anchor = int32(cycle["anchor_id"])
        guess, outputs = (chained_draft if kind == "mtp" else block_draft)(seq, drafter, cycle)
        assert_close(mx.concatenate([output.hidden for output in outputs]), drafts[f"{name}.{index}.hidden"])
        assert_close(mx.concatenate([output.logits for output in outputs]), drafts[f"{name}.{index}.logits"])
        assert guess.tokens[1:].tolist() == cycle["draft_ids"]

        output = run(decoders.target, seq.state, "decode", cycle["verify_ids"], cycle["anchor_position"])
        kept = int32(cycle["accepted"] + 1)
        drafter.on_verify(seq, TargetRows.of(int32(*cycle["verify_ids"]), output), kept)
        seq.state.commit_decode(output, kept)


def test_dflashs_context_and_first_layer_match():
    decoders = load_decoders(QWEN, drafter=DFLASH)
    drafts = expected(DRAFTERS_MINI / "expected" / "dflash.safetensors")
    norms, cycle = record(decoders.target.kernels, "add_norm"), CASES["cycles"]["dflash"]["short"][0]
    seq, drafter = prefilled(decoders, "short", 16)
    assert_close(norms[-1][1][1], drafts["short.context"])
    norms.clear()
    seq.anchor = int32(cycle["anchor_id"])
    block_draft(seq, drafter, cycle)
    assert_close(norms[2][1][0], drafts["short.0.layer0_out"])


@pytest.mark.parametrize(("name", "pipelined"), [("short", False), ("long", True)])
@pytest.mark.parametrize(("kind", "width"), [("dflash", 16), ("mtp", 4)])
def test_a_free_run_has_the_expected_drafts_and_accept_counts(load, kind, width, name, pipelined):
    decoders, case, cycles = load(kind), CASES["sequences"][name], CASES["free_run"][kind][name]
    decoders.target.kernels.pipelined, segments = pipelined, []
    settings = {"temperature": 0, "max_tokens": 49, "decode": kind, "draft_width": width}
    reply = generate(decoders, case["prompt_ids"], segments, **settings)
    assert reply.tokens[:48] == case["greedy_ids"]

    verified = [s.tokens.tolist() for s in segments if s.kind == "decode" and s.network is decoders.target]
    sequence = case["prompt_ids"] + case["greedy_ids"]
    assert verified[: len(cycles)] == [[sequence[c["anchor_position"]], *c["draft_ids"]] for c in cycles]
    restore_positions = [False] + [drafted for c in cycles for drafted in [True] * c["accepted"] + [False]]
    assert reply.were_drafts[: len(restore_positions)] == restore_positions
