"""What the real command keeps of a conversation, under its default settings."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.agent_replay import gauges
from tests.support.paths import CLOVER_MINI, with_built_kernels
from tests.support.serving import serve, wait_for

DOCUMENT = "the red dog sat on the mat " * 250


def ask(server, *texts, **fields):
    """The prompt's tokens, and how many of them were cached. The first text is the system message."""
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    body = {
        "model": "demo",
        "temperature": 0,
        "max_tokens": 1,
        "reasoning_effort": "none",
        "messages": messages,
    }
    usage = server.http.post("/v1/chat/completions", json=body | fields).raise_for_status().json()["usage"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def server(home):
    flags = "--dtype", "float32", "--memory-limit", 0.045, "--offer", CLOVER_MINI / "hf"
    with serve("--model", "demo", *flags, env={"CLOVER_HOME": with_built_kernels(home)}) as server:
        yield server


def test_a_second_question_about_a_long_document_finds_nine_tenths_of_it_cached(server):
    ask(server, "Be brief.", DOCUMENT + "Sort: fig, pear")
    for question in ("Add 1 and 2", "Sort: plum, lime"):
        prompt, cached = ask(server, "Be brief.", DOCUMENT + question)
        assert cached >= 0.9 * prompt > 1500


def test_two_conversations_that_memory_cannot_hold_together_are_cached_at_every_turn(server):
    def converse(word):
        texts = ["Be brief.", f"{word} " * 4200]
        turns = [ask(server, *texts, *["ok", "Go on"] * turn) for turn in range(4)]
        return [prompt - cached for prompt, cached in turns[1:]]

    stats = gauges(server)
    assert stats["clover_state_budget_bytes"] < 2 * 4200 * 2048  # a token takes 2 KB
    with ThreadPoolExecutor(2) as pool:
        assert max(max(computed) for computed in pool.map(converse, ("red", "dog"))) < 40


def test_a_conversation_outlives_an_unload_and_a_switch_and_leaves_no_file(server, home):
    texts = ["Be kind.", DOCUMENT]
    ask(server, *texts)
    server.http.post("/api/generate", json={"model": "demo", "keep_alive": 0}).raise_for_status()
    wait_for(lambda: not server.http.get("/api/ps").json()["models"])
    prompt, cached = ask(server, *texts, "ok", "Go on")
    assert prompt - cached < 40
    ask(server, "Be kind.", "Hi", model="hf")
    prompt, cached = ask(server, *texts, *["ok", "Go on"] * 2)
    assert prompt - cached < 40

    assert (
        sum(path.stat().st_size for path in home.rglob("*") if path.is_file() and not path.is_symlink())
        < 10**5
    )
