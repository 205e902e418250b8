"""Scoring a prompt: in chunks, beside other requests, and whatever the cache holds."""

import mlx.core as mx
import pytest

from clover_serve.core import MAX_WIDTH
from tests.support.engine_rig import Rig, ask, text
from tests.support.stack import run

PROMPT = text(300)


@pytest.mark.parametrize(("model", "mode"), [("clover", "diffusion"), ("clover", "causal"), ("qwen", "auto")])
def test_a_prompts_logprobs_are_those_of_one_plain_pass(model, mode, monkeypatch):
    rig = Rig(model)
    target = rig.decoders.target
    logits = run(target, target.new_state(len(PROMPT)), "prefill", PROMPT, 0).logits[:-1]
    expected = logits[mx.arange(len(PROMPT) - 1), mx.array(PROMPT[1:])] - mx.logsumexp(logits, axis=-1)
    rig.run(ask(PROMPT, 1))  # which leaves it all in the cache

    rows, read_out = [], target.read_out
    monkeypatch.setattr(target, "read_out", lambda hidden: rows.append(hidden.shape[0]) or read_out(hidden))
    call = rig.send(ask(PROMPT, 3, prompt_logprobs=True, logprobs=2, decode=mode, block_size=8))
    rig.step()
    rig.scheduler._preempt(call.job)
    rig.step()
    rig.send(ask(text(20, seed=1), decode="causal"))
    rig.drain()
    first, *later = call.events
    assert [entry.chosen for entry in first.prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    assert {len(entry.top) for entry in first.prompt_logprobs} == {2}
    assert max(rows) <= MAX_WIDTH and not any(event.prompt_logprobs for event in later)
