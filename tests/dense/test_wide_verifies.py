"""A dense model verifies 16 rows where they are cheap, and replies as it does without drafts."""

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.decoding.speculative.base import DraftBlock
from clover_serve.decoding.speculative.dflash import DFlashDrafter
from clover_serve.engine.startup import check_kernels
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.model.state import int32
from tests.support.dense_models import PROMPT, write_dense
from tests.support.stack import DFLASH, QWEN, FixedCosts, generate, load_decoders

SETTINGS = {"max_tokens": 70, "ignore_eos": True, "temperature": 1.0, "seed": 3, "presence_penalty": 0.5}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_dense(tmp_path_factory.mktemp("dense") / "model", "3-untied")


def priced(model, row, pipelined=False):
    """Each further row takes that share of a plain cycle's time. In a pipeline, dead rows do too."""
    decoders = load_decoders(model, drafter=DFLASH)
    verify = np.tile(1 + row * np.arange(24), (24, 1))
    decoders.set_costs({"dflash": FixedCosts(verify.T if pipelined else verify, 0.15)})
    decoders.target.kernels.pipelined = pipelined
    return decoders


def rows_of(segments, network):
    return {each.tokens.size for each in segments if each.network is network and each.kind != "prefill"}


def know_the_reply(monkeypatch, reply, right):
    """The real drafter runs, but then its first `right` drafts are the reply's, and the next is not."""
    real = DFlashDrafter.draft

    def draft(self, seq):
        size = (yield from real(self, seq)).confidence.size
        ahead = (reply[seq.state.length.item() - len(PROMPT) + 1 :] + [0] * size)[:size]
        drafts = [token if depth < right else token ^ 1 for depth, token in enumerate(ahead)]
        confidence = mx.where(mx.arange(size) < right, 0.99, 0.05)
        return DraftBlock(int32(seq.anchor.item(), *drafts), confidence)

    monkeypatch.setattr(DFlashDrafter, "draft", draft)


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("mode", ["auto", "dflash"])
@pytest.mark.parametrize("right", [0, 7, 8, 11, 15])
def test_wide_verifies_give_the_causal_reply(model, monkeypatch, pipelined, mode, right):
    decoders, segments = priced(model, 0.01, pipelined), []
    causal = generate(decoders, PROMPT, decode="causal", **SETTINGS).tokens
    know_the_reply(monkeypatch, causal, right)
    reply = generate(decoders, PROMPT, segments, decode=mode, **SETTINGS)
    assert reply.tokens == causal
    assert rows_of(segments, decoders.dflash) == {16}
    assert right < 8 or reply.cycles <= len(causal) // (right + 1) + 2 < len(causal) / 8 + 1
    assert not pipelined or rows_of(segments, decoders.target) <= {*range(1, 9), 16, 24}


@pytest.mark.parametrize(("dense", "row"), [(True, 0.2), (False, 0.0)], ids=["dear rows", "experts"])
def test_other_drafts_stay_within_8_rows(model, dense, row):
    decoders, segments = priced(model if dense else QWEN, row), []
    generate(decoders, PROMPT, segments, decode="dflash", **SETTINGS)
    assert rows_of(segments, decoders.dflash) == {8}


@pytest.mark.parametrize(("streams", "rows"), [(1, 16), (2, 16), (3, 8)])
def test_wide_verifies_share_a_pass_only_in_pairs(model, streams, rows):
    decoders = priced(model, 0.0, pipelined=True)
    decoders.share(streams)
    assert decoders.policies["dflash"].plan(True, None, must_draft=True).rows == rows


def test_the_start_up_checks_and_prices_a_dense_models_drafter(model):
    decoders = load_decoders(model, drafter=DFLASH)
    assert {8, 16} <= {call.rows for call in check_kernels(decoders) if call.name == "gated_linear"}
    decoders.set_costs(Warmup(decoders).costs())
    replies = [generate(decoders, PROMPT, decode=mode, **SETTINGS).tokens for mode in ("auto", "causal")]
    assert replies[0] == replies[1]
    assert not decoders.target.kernels.disabled
