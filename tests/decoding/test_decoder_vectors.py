"""The three decoders and the controls against the results of DiffuSpace's own code."""

from itertools import pairwise

import mlx.core as mx
import pytest

from clover_serve.core import Request
from clover_serve.decoding.causal import decode_causal
from clover_serve.decoding.sampling.sampler import Sampler, following
from clover_serve.model.state import int32
from tests.support.paths import CLOVER_MINI
from tests.support.stack import (
    BACKENDS,
    CLOVER,
    PACK,
    assert_close,
    drive,
    expected,
    generate,
    load_decoders,
    make_request,
)

FILES = {CLOVER: CLOVER_MINI / "expected.json", PACK: CLOVER_MINI / "expected-pack.json"}
MASK = 300

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def cases(kind):
    found = [
        pytest.param(model, case, id=f"{model.name}-{index}")
        for model, path in FILES.items()
        for index, case in enumerate(expected(path)[kind])
    ]
    return pytest.mark.parametrize(("model", "case"), found)


def set_up(model, backend, case):
    data = expected(FILES[model])
    controls, decay = data["controls"][case["controls"]], case.get("history_decay", False)
    return load_decoders(model, backend, controls, history_decay=decay), data["prompts"][case["prompt"]][
        "ids"
    ]


@cases("greedy")
@pytest.mark.parametrize("decode", ["causal", "spec"])
def test_greedy_replies_match(backend, model, case, decode):
    decoders, prompt = set_up(model, backend, case)
    reply = generate(decoders, prompt, decode=decode, max_tokens=case["max_new_tokens"])
    assert (reply.tokens, reply.finish) == (case["tokens"], case["finish"])


@cases("diffusion")
def test_diffusion_fixes_the_same_rows_in_the_same_passes(backend, model, case):
    (decoders, prompt), segments = set_up(model, backend, case), []
    settings = {"block_size": case["block_size"], "threshold": case["threshold"]}
    reply = generate(
        decoders, prompt, segments, decode="diffusion", max_tokens=case["max_new_tokens"], **settings
    )
    assert (reply.tokens, reply.finish) == (case["tokens"], case["finish"])
    assert reply.cycles == sum(case["passes_per_block"])

    previews = [segment for segment in segments if segment.kind == "block"]
    assert [segment.tokens.tolist() for segment in previews] == [
        [
            token if fixed <= done else MASK
            for token, fixed in zip(block["tokens"], block["filled_at_pass"], strict=True)
        ]
        for block, passes in zip(case["blocks"], case["passes_per_block"], strict=True)
        for done in range(passes)
    ]
    for segment in previews:  # the head runs on the undecided rows alone
        assert segment.logit_rows.tolist() == [
            row for row, t in enumerate(segment.tokens.tolist()) if t == MASK
        ]


class FrozenExact(Sampler):
    """SGLang's `exact` freezes the counts for a cycle. Ours does not, so that it equals plain decoding."""

    def plausible(self, logits, drafts):
        return logits.argmax(axis=-1) == drafts


@cases("self_speculative")
def test_self_speculation_drafts_and_accepts_the_same(backend, model, case):
    (decoders, prompt), segments = set_up(model, backend, case), []
    settings = {"decode": "spec", "draft_width": case["width"], "max_tokens": case["max_new_tokens"]}
    if case["rule"] == "threshold" or case["controls"] == "off":
        reply = generate(decoders, prompt, segments, accept=case["rule"], **settings)
    else:
        seq = decoders.sequence(decoders.resolve(make_request(tuple(prompt), **settings), "auto").settings)
        sampler, reply = FrozenExact(seq.kernels, decoders.sampler.controls), seq.reply
        drafter = decoders.drafter("spec", seq, case["width"], lossy=True)
        drive(decode_causal(seq, drafter, sampler.threshold, sampler.uncontrolled), seq, segments)
    assert (reply.tokens, reply.finish) == (case["tokens"], case["finish"])

    steps = [segment for segment in segments if segment.kind == "decode"]
    assert [step.tokens.tolist() for step in steps] == [[c["pending"], *c["drafts"]] for c in case["cycles"]]
    starts = [step.start for step in steps]
    assert [b - a - 1 for a, b in pairwise(starts)] == [cycle["accepted"] for cycle in case["cycles"][:-1]]


@pytest.mark.parametrize("name", ["early", "late"])
def test_the_controls_change_each_kind_of_pass_as_expected(backend, name):
    data, arrays = expected(FILES[CLOVER]), expected(CLOVER_MINI / "expected.safetensors")
    case, logits = data["control_rows"]["cases"][name], arrays["preview.b8.logits"]
    decoders = load_decoders(CLOVER, backend, data["controls"]["stress"])
    seq, controls = (
        decoders.sequence(decoders.resolve(Request((1, 2, 3)), "auto").settings),
        decoders.sampler.controls,
    )
    counts = seq.counts.at[int32(*case["reply"])].add(1)
    positions = following(int32(2 + len(case["reply"])), 8)

    in_block = controls.in_block(logits, positions, counts, seq.metadata, case["block"])
    assert_close(in_block, arrays[f"controls.{name}.diffusion"])
    assert_close(controls.frozen(logits, positions, counts, seq.metadata), arrays[f"controls.{name}.verify"])
    drafts = controls.frozen(
        logits[1:], positions[:-1], counts, seq.metadata
    )  # row 0's logits are never made
    assert_close(drafts, arrays[f"controls.{name}.draft"][1:])
    assert mx.isneginf(drafts[:, MASK]).all()
