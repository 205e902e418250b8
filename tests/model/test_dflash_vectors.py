"""A Qwen3.6 target and DFlash2 against transformers and the drafter's authors' code."""

import mlx.core as mx
import pytest

from clover_serve.decoding.causal import first_token
from clover_serve.decoding.sampling.controls import SamplingMetadata
from clover_serve.decoding.speculative.base import TargetRows
from clover_serve.kernels.reference import sampling
from clover_serve.model.draft.dflash import DraftState
from clover_serve.model.segment import Segment, run_alone
from clover_serve.model.state import int32
from tests.support.paths import DRAFTERS_MINI
from tests.support.stack import (
    BACKENDS,
    DFLASH2,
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
TARGET = expected(DRAFTERS_MINI / "expected" / "target.safetensors")
DRAFTS = expected(DRAFTERS_MINI / "expected" / "dflash2.safetensors")


@pytest.fixture(params=BACKENDS)
def decoders(request):
    return load_decoders(QWEN, request.param, drafter=DFLASH2, chunk=19)


sequences = pytest.mark.parametrize("name", ["short", "long"])


@sequences
def test_the_targets_aux_hidden_states_and_logits_match(decoders, name):
    case, target = CASES["sequences"][name], decoders.target
    output = run(target, target.new_state(4096), "prefill", case["prompt_ids"] + case["greedy_ids"], 0)
    aux_hidden = TARGET[f"{name}.layer_out"]
    assert_close(output.aux_hidden[: aux_hidden.shape[1]], mx.concatenate(list(aux_hidden), axis=-1))
    assert_close(output.hidden[: aux_hidden.shape[1]], TARGET[f"{name}.final_hidden"])
    assert_close(output.logits[int32(*case["logit_positions"])], TARGET[f"{name}.logits"])
    top2 = mx.sort(output.logits[len(case["prompt_ids"]) - 1 : -1], axis=-1)[:, :-3:-1]
    assert_close(top2, TARGET[f"{name}.top2_logits"])


@sequences
def test_teacher_forced_cycles_match(decoders, name):
    network, prompt = decoders.dflash, CASES["sequences"][name]["prompt_ids"]
    settings = decoders.resolve(make_request(tuple(prompt), temperature=0), "auto").settings
    seq, sampling = decoders.sequence(settings), SamplingMetadata.of(settings).sampling
    drafter = decoders.drafter("dflash", seq, 8)
    output = run(decoders.target, seq.state, "prefill", prompt, 0)
    seq.state.commit_prefill(output, len(prompt))
    drafter.on_prefill(TargetRows.of(int32(*prompt), output), 0, len(prompt))

    for index, cycle in enumerate(CASES["cycles"]["dflash2"][name]):
        position, anchor, key = cycle["anchor_position"], int32(cycle["anchor_id"]), f"{name}.{index}"
        block = int32(cycle["anchor_id"], *[505] * (cycle["block_size"] - 1))
        state = DraftState(drafter.windows, seq.state.length, network.full_head)
        [draft] = network.run([Segment(network, state, "block", block, position)])
        assert_close(draft.hidden, DRAFTS[f"{key}.hidden"])
        assert_close(draft.logits, DRAFTS[f"{key}.logits"])
        assert draft.logits.argmax(axis=-1).tolist() == cycle["argmax_ids"]
        columns, _ = network.kernels.shortlist(draft.logits, 16)
        assert mx.array_equal(mx.sort(columns), mx.sort(DRAFTS[f"{key}.candidates"]))

        guess, _ = drafter.selector.select(
            draft.logits,
            draft.hidden,
            [],
            network.full_head.tokens,
            anchor,
            state.position,
            seq.counts,
            sampling,
        )
        assert guess.tokens[1:].tolist() == cycle["draft_ids"]
        assert_close(guess.confidence, mx.softmax(path_scores(key, cycle["draft_ids"]), axis=-1).max(axis=-1))
        assert_edges(network, draft.hidden, cycle, key)

        output = run(decoders.target, seq.state, "decode", cycle["verify_ids"], position)
        drafter.on_verify(
            seq, TargetRows.of(int32(*cycle["verify_ids"]), output), int32(cycle["accepted"] + 1)
        )
        seq.state.commit_decode(output, int32(cycle["accepted"] + 1))


def path_scores(key, path):
    """The expected score of each row's candidates, given the path's token in the row before."""
    candidates, edges = DRAFTS[f"{key}.candidates"], DRAFTS[f"{key}.edges"]
    before = [0] + [candidates[row].tolist().index(token) for row, token in enumerate(path[:-1])]
    return (
        mx.take_along_axis(DRAFTS[f"{key}.logits"], candidates, axis=-1)
        + edges[mx.arange(len(path)), int32(*before)]
    )


def assert_edges(network, hidden, cycle, key):
    candidates = DRAFTS[f"{key}.candidates"]
    previous = mx.concatenate([mx.full((1, 16), cycle["anchor_id"]), candidates[:-1]])
    wanted = (
        network.codebooks.predecessor[previous]
        * network.kernels.linear(hidden, network.hidden_projection)[:, None]
    )
    assert_close(wanted @ network.codebooks.successor[candidates].swapaxes(1, 2), DRAFTS[f"{key}.edges"])
    assert_close(
        mx.softmax(path_scores(key, cycle["sampled_ids"]) / 0.7, axis=-1), DRAFTS[f"{key}.sampled_q"]
    )


def first_guess(decoders, **settings):
    seq = decoders.sequence(
        decoders.resolve(
            make_request(tuple(CASES["sequences"]["short"]["prompt_ids"]), **settings), "auto"
        ).settings
    )
    drafter = decoders.drafter("dflash", seq, 8)
    run_alone(first_token(seq, drafter, decoders.sampler.exact))
    return seq, drafter


def test_the_context_and_the_first_layer_match(decoders):
    kernels = decoders.target.kernels
    norms, filtered, streams = (record(kernels, name) for name in ("add_norm", "conv_in", "conv_out_norm"))
    seq, drafter = first_guess(decoders, temperature=0)
    assert_close(norms[-1][1][1], DRAFTS["short.context"])
    run_alone(drafter.draft(seq))
    assert_close(filtered[0][1][0], DRAFTS["short.0.layer0_attn_in"])
    assert_close(streams[1][1][0], DRAFTS["short.0.layer0_out"])


def test_a_sampled_chain_uses_the_noise_of_the_positions_that_it_drafts(decoders):
    seq, drafter = first_guess(decoders, temperature=0)
    seq.metadata = SamplingMetadata.of(
        decoders.resolve(make_request((1,), temperature=0.7, seed=5), "auto").settings
    )
    path = run_alone(drafter.draft(seq)).tokens[1:].tolist()
    candidates = DRAFTS["short.0.candidates"]
    noise = sampling.gumbel(seq.metadata.sampling.seed, mx.arange(8, 15)[:, None], candidates)
    best = (path_scores("short.0", path) / 0.7 + noise).argmax(axis=-1)
    assert path == candidates[mx.arange(7), best].tolist()
    assert path != CASES["cycles"]["dflash2"]["short"][0]["draft_ids"]


@sequences
@pytest.mark.parametrize("pipelined", [False, True])
def test_a_free_run_has_the_expected_drafts_and_accept_counts(decoders, name, pipelined):
    case, cycles, segments = CASES["sequences"][name], CASES["free_run"]["dflash2"][name], []
    decoders.target.kernels.pipelined = pipelined
    settings = {"temperature": 0, "max_tokens": 48, "decode": "dflash", "draft_width": 8}
    reply = generate(decoders, case["prompt_ids"], segments, **settings)
    assert reply.tokens == case["greedy_ids"]

    verified = [segment.tokens.tolist() for segment in segments if segment.kind == "decode"]
    sequence = case["prompt_ids"] + case["greedy_ids"]
    assert verified[: len(cycles)] == [[sequence[c["anchor_position"]], *c["draft_ids"]] for c in cycles]
    settings["max_tokens"] = 1 + sum(cycle["accepted"] + 1 for cycle in cycles)
    timings = generate(decoders, case["prompt_ids"], **settings).timings
    assert (timings.cycles, timings.draft_n) == (len(cycles), 7 * len(cycles))
    assert timings.draft_n_accepted == sum(cycle["accepted"] for cycle in cycles)
