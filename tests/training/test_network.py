"""The drafter that is trained is the drafter that serves."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.core import EngineOptions
from clover_serve.decoding.speculative.dflash2 import EdgeSelector
from clover_serve.kernels.operands import SamplingArrays
from clover_serve.model.draft.dflash import DraftState
from clover_serve.model.segment import Segment
from clover_serve.model.state import int32
from clover_serve.training.batches import make_batch
from clover_serve.training.network import DrafterForward
from clover_serve.training.objective import score_drafts
from clover_serve.training.samples import Sample
from clover_serve.training.student import Student
from tests.support.paths import DRAFTERS_MINI
from tests.support.stack import DFLASH2, QWEN, assert_close, expected, open_checkpoint, qwen_sequence, run

CASES = expected(DRAFTERS_MINI / "expected" / "cases.json")
DRAFTS = expected(DRAFTERS_MINI / "expected" / "dflash2.safetensors")
NO_PENALTIES = mx.array([0.0, 0.0, 1.0])


class Unrounded(Sample):
    """Holds float32 hidden states where the path would be, as the vectors were made with those."""

    def aux_hidden(self, start, end):
        return self.path[start:end]


@pytest.fixture(scope="module")
def samples():
    target, made = open_checkpoint(QWEN, drafter=DFLASH2).target, {}
    for name in ("short", "long"):
        case = qwen_sequence(name)
        tokens = case["prompt_ids"] + case["greedy_ids"]
        aux_hidden = run(target, target.new_state(4096), "prefill", tokens, 0).aux_hidden
        made[name] = Unrounded(aux_hidden, np.array(tokens, dtype=np.int32), len(case["prompt_ids"]))
    return made


def student_of(samples, drafter=DFLASH2):
    return Student(EngineOptions(QWEN, drafter, dtype="float32"), samples)


def anchors_of(cycles):
    return np.array([cycle["anchor_position"] for cycle in cycles], dtype=np.int32)


def served_block(network, sample, position):
    windows = network.absorb([network.groups[0].new_window(0, 0)], sample.aux_hidden(0, position), int32(0))
    state = DraftState(windows, int32(position), network.full_head)
    block = int32(int(sample.tokens[position]), *[network.config.mask_id] * 7)
    return network.run([Segment(network, state, "block", block, position)])[0]


def test_one_padded_pass_gives_the_authors_logits_for_every_block(samples):
    student = student_of(samples.values())
    cycles = {
        name: {
            i: cycle for i, cycle in enumerate(CASES["cycles"]["dflash2"][name]) if cycle["block_size"] == 8
        }
        for name in samples
    }
    batch = make_batch(student, samples.values(), [anchors_of(each.values()) for each in cycles.values()])
    hidden = DrafterForward(student, student.initial_deltas(4, 0), batch).hidden()
    for row, name in enumerate(samples):
        assert len(cycles[name]) > 1
        for block, index in enumerate(cycles[name]):
            assert_close(hidden[row, block], DRAFTS[f"{name}.{index}.hidden"])
            assert_close(
                hidden[row, block] @ student.head.T, DRAFTS[f"{name}.{index}.logits"][:, student.tokens]
            )


def test_the_accepted_drafts_are_those_of_the_authors_free_runs(samples):
    student = student_of(samples.values())
    for name, sample in samples.items():
        cycles = [
            c for c in CASES["free_run"]["dflash2"][name] if c["anchor_position"] + 8 <= sample.tokens.size
        ]
        batch = make_batch(student, [sample], [anchors_of(cycles)])
        accepted = score_drafts(student, student.initial_deltas(4, 0), batch, NO_PENALTIES).accepted
        assert accepted[0].tolist() == [cycle["accepted"] for cycle in cycles]
        assert accepted.max() > 1


@pytest.mark.parametrize(("rank", "causal"), [(4, False), (None, True)])
def test_a_saved_drafter_serves_the_chains_that_training_saw(samples, tmp_path, rank, causal):
    base = shutil.copytree(DFLASH2, tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"is_causal": causal}))
    sample, penalties = samples["long"], mx.array([0.9, 0.3, 1.05])
    student = student_of([sample], base)
    student.stored_types = dict.fromkeys(student.stored_types, mx.float32)
    deltas = {
        name: array + 0.05 * mx.random.normal(array.shape, key=mx.random.key(index))
        for index, (name, array) in enumerate(student.initial_deltas(rank, 0).items())
    }
    student.save(deltas, tmp_path / "saved")
    network = open_checkpoint(QWEN, drafter=tmp_path / "saved").dflash

    sampling = SamplingArrays(mx.array([0.0, 0, 1, 0]), penalties, mx.zeros(2, mx.uint32))
    anchors = np.array(sample.anchors[:-7:3], dtype=np.int32)
    batch = make_batch(student, [sample], [anchors])
    hidden = DrafterForward(student, deltas, batch).hidden()
    served = []
    for block, position in enumerate(anchors.tolist()):
        output = served_block(network, sample, position)
        assert_close(hidden[0, block], output.hidden)
        counts = np.bincount(sample.tokens[sample.reply_start : position + 1], minlength=512).astype(np.int32)
        anchor, tokens = int32(int(sample.tokens[position])), network.full_head.tokens
        chain, _ = EdgeSelector(network).select(
            output.logits, output.hidden, [], tokens, anchor, int32(position), mx.array(counts), sampling
        )
        served.append(
            int(np.cumprod(np.array(chain.tokens) == sample.tokens[position : position + 8]).sum()) - 1
        )
    assert score_drafts(student, deltas, batch, penalties).accepted[0].tolist() == served
    assert score_drafts(student, deltas, batch, NO_PENALTIES).accepted[0].tolist() != served


def test_drafts_past_the_end_of_a_reply_and_padding_cost_nothing(samples):
    student, short = student_of(samples.values()), samples["short"]
    deltas, last = student.initial_deltas(4, 0), np.array(short.anchors[-1:], dtype=np.int32)
    alone = make_batch(student, [short], [last])
    assert alone.real.tolist() == [[[True] + [False] * 6]]
    padded = make_batch(
        student, [short, samples["long"]], [last, np.array(samples["long"].anchors[::9], np.int32)]
    )
    padded = padded._replace(real=padded.real & mx.array([True, False])[:, None, None])
    assert_close(
        *(score_drafts(student, deltas, batch, mx.array([0.9, 0, 1.05])).loss for batch in (alone, padded))
    )
