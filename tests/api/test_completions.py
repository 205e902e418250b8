"""Raw prompts on the real engine: scoring, several prompts at once, and filling in the middle."""

from dataclasses import replace

import pytest

from clover_serve.core import EngineOptions
from clover_serve.frontend.loading import load_model
from clover_serve.frontend.manager import ModelManager
from tests.support.infill import INFILL_TOKENIZER
from tests.support.paths import CLOVER_MINI
from tests.support.scripted_engine import sent_events, server_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says this of /v1/completions

CODE = "".join(f"x{line} = the(x)\n" for line in range(20))
# As llama.vim sends it.
EDITOR = {
    "input_extra": [{"filename": "a.py", "text": CODE.upper(), "time": [1, 2]}],
    "id_slot": 0,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stop": [],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 1000,
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_per_second", "tokens_cached"],
}


@pytest.fixture(scope="module")
def real():
    loaded = load_model(
        "mini", EngineOptions(CLOVER_MINI / "hf", kernels="reference", dtype="float32", context=1024)
    )
    with server_of(ModelManager(replace(loaded, tokenizer=INFILL_TOKENIZER))) as server:
        yield server
    loaded.engine.close()


def complete(server, prompt, **fields):
    return server.client.completions.create(model="m", prompt=prompt, temperature=0, **fields)


def test_scoring_a_reply_gives_the_logprobs_that_it_was_generated_with(real):
    extras = {"return_token_ids": True, "ignore_eos": True}
    [written] = complete(real, [5, 6, 7], max_tokens=40, logprobs=1, extra_body=extras).choices
    tokens = [5, 6, 7, *written.token_ids]
    reply = complete(
        real, [tokens, tokens[:1], tokens], max_tokens=1, logprobs=1, echo=True
    )  # as the harness asks
    assert [len(choice.logprobs.token_logprobs) for choice in reply.choices] == [44, 2, 44]
    assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (87, 0)
    for scores in (reply.choices[0].logprobs, reply.choices[2].logprobs):
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        assert scores.token_logprobs[3:-1] == pytest.approx(written.logprobs.token_logprobs, abs=1e-4)
        greedy = [len(top) == 1 for top in scores.top_logprobs[1:]]
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert (
            any(greedy) and [a == b for a, b in zip(scores.token_logprobs[1:], best, strict=True)] == greedy
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_limit_of_0_only_echoes_and_scores_the_prompt(real, stream):
    text = "<|im_start|>Café the"
    reply = complete(real, text, max_tokens=0, logprobs=0, echo=True, stream=stream)
    *_, last = reply if stream else [reply]
    [choice] = last.choices
    assert (choice.text, choice.finish_reason, last.timings["predicted_n"]) == (text, "length", 0)
    offsets = choice.logprobs.text_offset
    assert len(offsets) == len(INFILL_TOKENIZER.encode(text)) and offsets[:2] == [0, 12]
    assert text[offsets[-1] :] == choice.logprobs.tokens[-1]


def test_each_prompts_replies_follow_the_last_ones(real):
    together = complete(real, ["a", "the b"], n=2, max_tokens=3, echo=True)
    alone = [complete(real, prompt, max_tokens=3) for prompt in ("a", "the b")]
    texts = [prompt + reply.choices[0].text for prompt, reply in zip(("a", "the b"), alone, strict=True)]
    assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(sorted(texts * 2)))
    assert together.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone)


def test_typing_computes_only_the_cursors_line_and_what_follows_it(real):
    def infill(prefix, line, suffix, **fields):
        body = EDITOR | {"input_prefix": prefix, "prompt": line, "input_suffix": suffix, "n_predict": 2}
        return real.http.post("/infill", json=body | fields).raise_for_status().json()

    def length(text):
        return len(INFILL_TOKENIZER.encode(text))

    assert infill("", "", "", n_predict=0, response_fields=[""]) == {}
    first = infill(CODE, "y", "\nz\n")
    assert list(first) == EDITOR["response_fields"] and first["tokens_cached"] > length(CODE.upper())
    for prefix, line, new in [(CODE, "y =", "y ="), (CODE, "", ""), (f"{CODE}y = 1\n", "w", "y = 1\nw")]:
        assert infill(prefix, line, "\nz\n")["timings/prompt_n"] == length(f"\n{new}") + length("\nz\n") + 2


def test_the_three_routes_fill_a_gap_alike(real):
    choice = complete(real, "a = ", suffix="\nb", max_tokens=4).choices[0]
    body = {
        "prompt": "a = ",
        "suffix": "\nb",
        "stream": False,
        "options": {"num_predict": 4, "temperature": 0},
    }
    generated = real.http.post("/api/generate", json=body).json()
    assert generated["response"] == choice.text
    assert generated["prompt_eval_count"] == len(
        INFILL_TOKENIZER.encode("<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>")
    )
    shown = real.http.post("/api/show", json={}).json()
    assert "insert" in shown["capabilities"] and ".Suffix" in shown["template"]

    body = {"input_prefix": "a = ", "input_suffix": "\nb", "n_predict": 4, "temperature": 0}
    one, other = real.http.post("/infill", json=body | {"n_cmpl": 2}).json()
    events = sent_events(real.http.post("/infill", json=body | {"stream": True}))
    assert one["content"] == other["content"] == "".join(event["content"] for event in events)
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
