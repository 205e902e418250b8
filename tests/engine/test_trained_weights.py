"""The engine on trained weights, where a fault changes words and activations have real outliers.

Each stand-in pass takes tens of milliseconds, so the replies are short.
"""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from clover_serve.bench.quality.material import MATERIAL
from clover_serve.bench.quality.scoring import token_logprobs
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.decoding.speculative.policy import COPY_WIDTHS, WidthPolicy
from clover_serve.engine.memory import plan_memory
from clover_serve.engine.startup import new_scheduler
from clover_serve.kernels import metal, reference
from clover_serve.kernels.check import disagreement
from clover_serve.kernels.operands import SamplingArrays
from clover_serve.model.segment import PrefillLimits
from clover_serve.model.state import int32
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.checkpoint import Checkpoint
from tests.support.emulator import kernel_factory
from tests.support.engine_rig import Call
from tests.support.stack import (
    TOLERANCE,
    cheap_rows,
    generate,
    load_decoders,
    make_request,
    prefilled,
    record,
    run,
)

CONTEXT = 1024
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 3, "max_tokens": 10}


@pytest.fixture(scope="module")
def decoders(standin_with_penalties):
    return load_decoders(standin_with_penalties, context=CONTEXT)


@pytest.fixture(scope="module")
def tokenizer(standin):
    return Tokenizer.load(standin)


@pytest.fixture(scope="module")
def turn(tokenizer):
    return lambda text: tuple(
        tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
    )


@pytest.fixture(scope="module")
def prose(tokenizer):
    return tokenizer.encode(MATERIAL["prose"])


@pytest.fixture(scope="module")
def llama(smollm2):
    model, _ = load_model(smollm2)
    model.set_dtype(mx.float32)
    return model


@pytest.fixture
def serve(decoders):
    """Runs requests together on one scheduler, which keeps its prefix cache between calls."""
    plan = plan_memory(Checkpoint(decoders.target, None, JsonFields({}, ""), {}), 10**11, CONTEXT, False)
    scheduler = new_scheduler(
        decoders, replace(plan, prefill=PrefillLimits(128, 10**9), mixed=PrefillLimits(96, 10**9)), None
    )

    def together(*prompts):
        calls = [Call(decoders, make_request(prompt, decode="causal", **SAMPLED)) for prompt in prompts]
        for call in calls:
            scheduler.add(call.job)
        while scheduler.running or scheduler.queued:
            scheduler.step()
        return calls

    yield together
    scheduler.stop("stopped")


def alone(decoders, prompt):
    return generate(decoders, prompt, decode="causal", **SAMPLED).tokens


@pytest.mark.parametrize(
    ("question", "words"),
    [("What is the capital of France?", "Paris"), ("Add a and b in Python.", "```python")],
)
def test_a_greedy_reply_is_that_of_mlx_lms_llama(decoders, llama, tokenizer, turn, question, words):
    prompt, off = turn(question), {"presence_penalty": 0.0, "repetition_penalty": 1.0}
    reply = generate(decoders, prompt, decode="causal", temperature=0, max_tokens=16, **off).tokens
    logits = llama(mx.array([[*prompt, *reply[:-1]]]), cache=make_prompt_cache(llama))[0, len(prompt) - 1 :]
    assert reply == mx.argmax(logits, axis=-1).tolist()
    assert words in tokenizer.decode(reply)


def test_evals_logprobs_are_those_of_mlx_lms_llama(decoders, llama, prose):
    tokens = prose[:60]
    logits = llama(mx.array([tokens[:-1]]))[0]
    wanted = logits[mx.arange(59), mx.array(tokens[1:])] - mx.logsumexp(logits, axis=-1)
    np.testing.assert_allclose(
        token_logprobs(decoders.target, tokens), np.array(wanted), rtol=0, atol=TOLERANCE
    )


def test_a_follow_up_from_the_cache_is_the_cold_reply(decoders, serve, tokenizer, turn, prose):
    opening = turn(f"{tokenizer.decode(prose[:140])}\nWhat is this about?")
    [first] = serve(opening)
    longer = (*opening, *first.tokens, *turn("Who owns the cafe?"))
    [second] = serve(longer)
    assert second.timings.cache_n >= len(opening)
    assert second.tokens == alone(decoders, longer)


def test_requests_that_share_passes_get_their_solo_replies(decoders, serve, turn, monkeypatch):
    prompts = [
        turn(text) for text in ("Describe a river.", "Write a haiku about snow.", "How do I boil an egg?")
    ]
    solo, sizes, run_pass = [alone(decoders, prompt) for prompt in prompts], [], decoders.target.run
    monkeypatch.setattr(
        decoders.target, "run", lambda segments: sizes.append(len(segments)) or run_pass(segments)
    )
    assert [call.tokens for call in serve(*prompts)] == solo
    assert max(sizes) == 3


def test_accepted_drafts_leave_the_reply_as_it_was(decoders, turn):
    prompt = turn("Repeat this exactly: The quick brown fox jumps over the lazy dog near the old mill.")
    causal, auto = (generate(decoders, prompt, decode=mode, max_tokens=16) for mode in ("causal", "auto"))
    assert auto.tokens == causal.tokens
    assert auto.accepted > 0


def test_auto_repeats_code_whose_lines_are_alike_at_ten_tokens_a_cycle(standin, tokenizer, turn):
    decoders = load_decoders(standin, dtype="auto", chunk=512, context=CONTEXT)
    decoders.policies = {"spec": WidthPolicy(cheap_rows(COPY_WIDTHS[0]), 8)}
    code = "".join(
        f"def scale_{i}(values):\n    return [value * {i + 2} for value in values]\n\n" for i in range(8)
    )
    prompt = (*turn(f"Repeat this code exactly:\n```python\n{code}```"), *tokenizer.encode("```python\n"))
    reply = generate(decoders, prompt, temperature=0, max_tokens=len(tokenizer.encode(code)))
    assert tokenizer.decode(reply.tokens).strip() == code.strip()
    assert len(reply.tokens) - 1 >= 10 * reply.cycles


def test_kv_bits_move_the_predictions_little_and_8_less_than_4(decoders, prose):
    def predictions(bits):
        target = replace(decoders.target, kv_bits=bits)
        logits = run(target, prefilled(target, prose[:96]), "decode", prose[96:112], 96).logits
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)

    exact = predictions(None)
    kl = {bits: float((mx.exp(exact) * (exact - predictions(bits))).sum(axis=-1).mean()) for bits in (8, 4)}
    assert 0 < kl[8] < 0.002 < kl[4] < 0.2


@pytest.fixture(scope="module")
def on_metal():
    return metal.backend(kernel_factory()).operations


@pytest.mark.parametrize("bits", [None, 4])
def test_metal_attention_agrees_on_real_activations(decoders, on_metal, prose, monkeypatch, bits):
    target = replace(decoders.target, kv_bits=bits)
    state = prefilled(target, prose[:70])
    monkeypatch.setattr(target.kernels, "attend", target.kernels.attend)  # so that `record` is undone
    calls = record(target.kernels, "attend")
    mx.eval(run(target, state, "decode", prose[70:75], 70).logits)
    assert len(calls) == 30
    for args, _ in calls[::7]:
        assert disagreement(on_metal["attend"](*args), reference.attend(*args), mx.float32) is None


@pytest.mark.parametrize("filters", [(0.7, 20, 0.95, 0), (1.0, 0, 0.9, 0), (1.2, 0, 1, 0.02)])
def test_the_metal_sampler_draws_the_same_tokens_from_real_logits(decoders, on_metal, prose, filters):
    logits = run(decoders.target, decoders.target.new_state(CONTEXT), "prefill", prose[:8], 0).logits
    sampling = SamplingArrays(
        seed=mx.array([5, 9], mx.uint32), filters=mx.array(filters), penalties=mx.array([0.0, 0, 1])
    )
    args = logits, int32(*range(8)), sampling
    drawn = on_metal["draw"](*args).tolist()
    assert drawn == reference.draw(*args).tolist()
    assert drawn != mx.argmax(logits, axis=-1).tolist()
