"""One client's request gets bounded work, or a refusal."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from clover_serve.api import bodies, deadlines
from clover_serve.chat import limits, tokenizer
from clover_serve.chat.filters import StopStrings
from clover_serve.core import Timings, Tokens
from clover_serve.util import json_fields
from tests.support.paths import CLOVER_MINI
from tests.support.scripted_engine import STOP, TOKENIZER, chat
from tests.support.serving import wait_for

seeded = settings(derandomize=True, deadline=None, max_examples=200)
WHOLE = tokenizers.Tokenizer.from_file(str(CLOVER_MINI / "hf" / "tokenizer.json"))
WORDS = [
    "the",
    " bees",
    "'s",
    " ",
    "\n",
    "  ",
    ",",
    "42",
    "e\u0301",
    "蜂",
    "。",
    "<|im_end|>",
    "</think>",
    '"',
]
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900000\r\n\r\n"


@seeded
@given(st.lists(st.sampled_from(WORDS), max_size=60).map("".join), st.integers(1, 12))
def test_slices_give_the_tokens_of_the_whole_text(text, size):
    quoted = TOKENIZER.encode_quoted(TOKENIZER.quote(text) + text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer, "_SLICE", size)
        assert TOKENIZER.encode(text) == WHOLE.encode(text, add_special_tokens=False).ids
        assert TOKENIZER.encode_quoted(TOKENIZER.quote(text) + text) == quoted


def test_a_run_without_words_is_cut_but_never_inside_a_control_token(monkeypatch):
    sizes, encode = [], tokenizer._encode
    monkeypatch.setattr(
        tokenizer, "_encode", lambda by, texts: sizes.append(len(texts[0])) or encode(by, texts)
    )
    text = "-" * (2**16 - 3) + "<|im_end|>" + "-" * 70_000
    tokens = TOKENIZER.encode(text)
    assert TOKENIZER.decode(tokens) == text and tokens.count(TOKENIZER.control_id("<|im_end|>")) == 1
    assert sizes == [2**16 + 7, 2**16, 70_000 - 2**16]


@pytest.mark.parametrize("path", ["/tokenize", "/v1/completions", "/v1/chat/completions"])
def test_millions_of_spaces_are_refused_unread(server, monkeypatch, path):
    monkeypatch.setattr(tokenizer, "_encode", None)
    text = " " * limits.MAX_CHARACTERS + "a"
    body = {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}
    assert server.http.post(path, json=body).json()["error"]["code"] == "context_length_exceeded"


TRICKY = st.text('"\\[]{},a', max_size=6)
VALUES = st.recursive(
    TRICKY, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3)
)


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)


@seeded
@given(VALUES)
def test_nesting_is_counted_outside_strings_only(value):
    raw = json.dumps([value]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_fields, "MAX_NESTING", depth(value) + 1)
        assert limits.load_json(raw) == [value]
        patch.setattr(json_fields, "MAX_NESTING", depth(value))
        with pytest.raises(ValueError, match="nested"):
            limits.load_json(raw)


@seeded
@given(st.lists(st.text("ab", min_size=1, max_size=5), min_size=1), st.lists(st.text("abc", max_size=4)))
def test_stop_strings_hold_back_no_more_than_may_become_one(stops, pieces):
    strings, text, passed = StopStrings(stops), "", ""
    for piece in pieces:
        text += piece
        passed += strings.add(piece)
        if found := [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]:
            assert (passed, strings.matched) == (text[: min(found)[1]], text[min(found)[1] : min(found)[0]])
            return
        held = min(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in stops))
        assert (passed, strings.matched) == (text[:held], None)


@pytest.mark.parametrize(
    "sent", [b"", HEAD[:20], HEAD + b"{", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n" + HEAD]
)
def test_a_half_sent_request_loses_its_connection(server, monkeypatch, sent):
    monkeypatch.setattr(deadlines, "PATIENCE_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60) as connection:
        connection.sendall(sent)
        while connection.recv(4096):  # a timeout raises
            pass
    assert server.engine.jobs == []


def test_a_trickle_does_not_keep_a_connection(server, monkeypatch):
    monkeypatch.setattr(deadlines, "PATIENCE_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(HEAD)
        with pytest.raises(ConnectionError):
            for _ in range(3000):
                connection.sendall(b" ")
                time.sleep(0.02)


def test_large_bodies_take_turns_and_small_ones_do_not_wait(server, monkeypatch):
    parsing, overlaps, may_go_on, parse = [], [], threading.Event(), bodies._validated

    def watched(raw, kind):
        if len(raw) > bodies.LARGE_BODY_BYTES:
            overlaps.append(len(parsing))
            parsing.append(raw)
            assert may_go_on.wait(60)
            parsing.pop()
        return parse(raw, kind)

    monkeypatch.setattr(bodies, "_validated", watched)
    body = {"prompt": "a", "padding": "a" * (bodies.HELD_BYTES // 2)}
    with ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(server.http.post, "/v1/completions", json=body) for _ in range(3)]
        wait_for(lambda: parsing)
        assert all(chat(server).choices for _ in range(20))
        may_go_on.set()
    assert [reply.result().status_code for reply in replies] == [200] * 3 and overlaps == [0] * 3


def test_a_slow_reply_keeps_its_connection(server, monkeypatch):
    server.engine.say("", finish=None)
    monkeypatch.setattr(deadlines, "PATIENCE_SECONDS", 1)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(chat, server)
        (job,) = wait_for(lambda: server.engine.jobs)
        assert not job.cancelled.wait(1.5)
        job.listener(Tokens((STOP,), None, Timings(1, 1.0, 1, 1.0, 1, 0, 0), "stop"))
        assert reply.result().choices[0].finish_reason == "stop"


@pytest.mark.parametrize("path", ["/tokenize", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_history_of_countless_parts_is_refused(server, path):
    turns = [{"role": "user", "content": [""] * 255}] * (limits.MAX_HISTORY // 256) + [{"role": "user"}]
    response = server.http.post(path, json={"messages": turns, "input": turns, "max_tokens": 1})
    assert "over 65,536 messages" in response.json()["error"]["message"]
