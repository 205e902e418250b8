"""DFlash2's selector, as it learns from replies."""

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.decoding.speculative import dflash2
from clover_serve.decoding.speculative.dflash2 import Lattice, Learnt, descend
from tests.support.stack import DFLASH2, QWEN, generate, load_decoders, qwen_sequence

BEFORE, TRUTH = mx.array([1, 2]), mx.array([5, 8])
CANDIDATES = mx.array([[4, 5, 6], [7, 8, 9]])


def example(scale=1.0):
    """The scores are the same at any scale."""
    books, hidden = mx.random.normal((2, 10, 16), key=mx.random.key(0)), mx.full((2, 16), 0.1)
    learnt = Learnt(*(books * scale), mx.ones(10), mx.ones(10))
    return learnt, Lattice(CANDIDATES, mx.array([[2.0, 0, 1]] * 2), hidden / scale**2)


def chances(learnt, lattice):
    wanted = learnt.predecessor[BEFORE] * lattice.hidden
    scores = lattice.logits + (learnt.successor[CANDIDATES] * wanted[:, None]).sum(axis=-1)
    return np.array(mx.softmax(scores, axis=-1)[:, 1])


def test_a_step_favours_the_true_token_as_much_at_any_scale_of_the_weights():
    after = [chances(descend(*example(scale), BEFORE, TRUTH), example(scale)[1]) for scale in (1.0, 0.01)]
    assert (after[0] > 2 * chances(*example())).all()
    assert after[1] == pytest.approx(after[0], rel=1e-3)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_faulty_row_teaches_nothing_and_spoils_nothing(fault):
    learnt, lattice = example()
    after = descend(learnt, lattice._replace(hidden=lattice.hidden * mx.array([[fault], [1]])), BEFORE, TRUTH)
    assert mx.array_equal(after.successor[:7], learnt.successor[:7])
    assert all(mx.isfinite(array).all() for array in after)
    assert chances(after, lattice)[1] > chances(learnt, lattice)[1]


@pytest.mark.parametrize("pipelined", [False, True])
def test_a_served_reply_is_drafted_better_next_time_and_stays_the_same(monkeypatch, pipelined):
    monkeypatch.setattr(dflash2, "BATCH", 8)
    decoders = load_decoders(QWEN, drafter=DFLASH2)
    decoders.target.kernels.pipelined = pipelined

    prompt = qwen_sequence("short")["prompt_ids"]

    def reply(**settings):
        return generate(decoders, prompt, max_tokens=40, ignore_eos=True, temperature=0, **settings)

    before = reply(decode="dflash", draft_width=8)
    assert reply(decode="dflash", draft_width=8).accepted == before.accepted  # a fixed width teaches nothing
    served = [reply(decode="dflash") for _ in range(3)]
    after = reply(decode="dflash", draft_width=8)
    assert after.accepted >= before.accepted + 3
    assert {tuple(each.tokens) for each in (before, *served, after)} == {tuple(reply(decode="causal").tokens)}
