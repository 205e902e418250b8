"""Sleeping, waking, swapping and server-wide defaults, over HTTP, with scripted engines."""

import json
import math
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from clover_serve.api import deadlines
from clover_serve.api.address import base_url, listen
from clover_serve.api.app import create_app
from clover_serve.api.server import HttpServer
from clover_serve.chat.template import ChatTemplate
from clover_serve.core import Failed, SamplingParams
from clover_serve.frontend.cards import ModelCard
from clover_serve.frontend.defaults import NO_LIMIT, RequestDefaults
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.model import LoadedModel
from clover_serve.store.names import name_key
from clover_serve.store.stored import StoredModel
from clover_serve.util.errors import CloverError, UnavailableError
from tests.support.paths import CLOVER_MINI
from tests.support.scripted_engine import BASH_SCHEMA, HELLO, TOKENIZER, ScriptedEngine
from tests.support.serving import Endpoint, wait_for

TEMPLATE = ChatTemplate.load(CLOVER_MINI / "hf", TOKENIZER)
CHAT = "/v1/chat/completions"


class ClosingEngine(ScriptedEngine):
    def close(self):
        if self.healthy:
            self.cut_short = any(not job.cancelled.is_set() for job in self.jobs)
        self.healthy, self.refusal = False, UnavailableError("The engine has stopped.")


class Source:
    """Models `a` and `b`. It notes each load, and whether another engine was open then."""

    def __init__(self):
        self.engines, self.loads, self.broken, self.overlapped = [], [], set(), False
        self.damaged = set()
        self.may_load = threading.Event()
        self.may_load.set()

    def cards(self):
        return [ModelCard(name, 4096, 0, None) for name in "ab"]

    def find(self, name):
        return StoredModel(name_key(name), CLOVER_MINI / "hf") if name_key(name) in ("a", "b") else None

    def open(self, name):
        if name in self.damaged:
            raise CloverError("A shard is cut short.")
        return LoadedModel(name, ScriptedEngine(), TOKENIZER, TEMPLATE)

    def load(self, name):
        self.loads.append(name)
        self.overlapped |= any(engine.healthy for engine in self.engines)
        assert self.may_load.wait(60)
        if name in self.broken:
            raise CloverError("Memory ran out.")
        self.engines.append(engine := ClosingEngine())
        engine.say(f"</think>I am {name}.")
        return LoadedModel(name, engine, TOKENIZER, TEMPLATE)

    def reload(self, asleep):
        return self.load(asleep.name)


@pytest.fixture(scope="module")
def shared():
    manager = ModelManager(switch_models=True)
    with ExitStack() as stack:
        port = stack.enter_context(listen("127.0.0.1", 0, allow_remote=False))
        stack.enter_context(HttpServer(create_app(manager, origins=["tauri://"]), port))
        endpoint = stack.enter_context(closing(Endpoint(base_url(port))))
        endpoint.manager = manager
        yield endpoint


@pytest.fixture
def server(shared):
    shared.source = Source()
    shared.manager.__init__(switch_models=True)
    shared.manager.open(shared.source.load("a"), shared.source)
    with closing(shared.manager):
        yield shared
        shared.source.may_load.set()
    assert not shared.source.overlapped


def ask(server, model=None, **fields):
    return server.http.post(CHAT, json={"model": model, "messages": HELLO, **fields})


def said(response):
    assert response.status_code == 200, response.text
    return response.json()["model"], response.json()["choices"][0]["message"]["content"]


def put_to_sleep(server):
    server.manager.sleep()
    wait_for(lambda: server.manager.state == "asleep")


def test_looking_at_a_model_neither_wakes_it_nor_counts_as_use(server):
    def look():
        assert server.http.get("/v1/models").json()["data"][0]["id"] == "a"
        assert server.http.post("/tokenize", json={"prompt": "Hi"}).is_success
        assert "clover_ready 1.0" in server.http.get("/metrics").text
        return server.http.get("/health").raise_for_status().json()

    server.manager.idle_seconds = 0.2
    said(ask(server))
    health = wait_for(lambda: (report := look())["state"] == "asleep" and report)
    assert (health["status"], health["model"], health["context"]) == ("ok", "a", 4096)
    assert ask(server, temperature="hot").status_code == 400
    assert server.source.loads == ["a"]
    assert said(ask(server)) == ("a", "I am a.")
    assert server.source.loads == ["a", "a"]


@pytest.mark.parametrize(("path", "filler"), [(CHAT, ": loading"), ("/v1/messages", "event: ping")])
@pytest.mark.parametrize("broken", [False, True])
def test_a_stream_is_kept_alive_while_its_model_loads(server, path, filler, broken):
    put_to_sleep(server)
    server.manager.keep_alive_seconds, server.source.broken = 0.01, {"a"} if broken else set()
    server.source.may_load.clear()
    body = {"messages": HELLO, "max_tokens": 99, "stream": True}
    with server.http.stream("POST", path, json=body) as response:
        lines = response.iter_lines()
        assert next(lines) == filler
        wait_for(lambda: server.http.get("/health").raise_for_status().json()["state"] == "loading")
        server.source.may_load.set()
        rest = "\n".join(lines)
    assert ("Memory ran out" in rest, "usage" in rest or "timings" in rest) == (broken, not broken)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        (CHAT, '"code":"context_length_exceeded"'),
        ("/v1/responses", '"code":"context_length_exceeded"'),
        ("/v1/messages", '"type":"invalid_request_error"'),
    ],
)
def test_a_refusal_after_a_slow_load_keeps_its_kind(server, path, kind):
    put_to_sleep(server)
    server.manager.keep_alive_seconds = 0.01
    server.source.may_load.clear()
    long = [{"role": "user", "content": " the" * 2**19}]
    body = {"messages": long, "input": long, "max_tokens": 99, "stream": True}
    with server.http.stream("POST", path, json=body) as response:
        server.source.may_load.set()
        assert response.status_code == 200
        assert kind in response.read().decode()


def test_a_client_that_stops_reading_does_not_hold_up_a_swap(server, monkeypatch):
    monkeypatch.setattr(deadlines, "UNREAD_SECONDS", 0.2)
    first = server.source.engines[0]
    first.say("</think>" + " the" * 4000, finish=None, width=1)
    body = json.dumps({"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20, "n": 2})
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)  # keeps the server's buffer small
        connection.connect(("127.0.0.1", server.http.base_url.port))
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_for(lambda: first.jobs)
        assert said(ask(server, "b")) == ("b", "I am b.")


def test_a_swap_waits_for_running_replies_and_later_requests_wait_for_it(server):
    first = server.source.engines[0]
    first.say("</think>So far", finish=None)
    with ThreadPoolExecutor() as pool:
        with server.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}):
            swap = pool.submit(ask, server, "b:latest")
            wait_for(lambda: server.manager.waiting == 1)
            later = pool.submit(ask, server, "a")
            wait_for(lambda: server.manager.waiting == 2)
            assert (first.healthy, len(first.jobs)) == (True, 1)
        assert (said(swap.result()), said(later.result())) == (("b", "I am b."), ("a", "I am a."))
    assert server.source.loads == ["a", "b", "a"]


def test_a_swap_whose_client_has_left_is_not_made(server):
    running, server.manager.keep_alive_seconds = server.manager.lease(), 0.01
    with server.http.stream("POST", CHAT, json={"model": "b", "messages": HELLO, "stream": True}):
        behind = server.manager.lease("a")
        assert not behind.model.done()
    assert behind.model.result(60) is running.model.result()
    assert server.source.loads == ["a"]


def test_a_swap_that_is_withdrawn_while_its_model_is_checked_is_not_made(server, monkeypatch):
    opened, leases = server.source.open, []

    def withdrawing(name):
        server.manager.release(wait_for(lambda: leases)[0])
        leases.append(server.manager.lease("a"))
        return opened(name)

    monkeypatch.setattr(server.source, "open", withdrawing)
    leases.append(server.manager.lease("b"))
    assert wait_for(lambda: leases[1:])[0].model.result(60).name == "a"
    assert server.source.loads == ["a"]


def test_a_failed_swap_goes_back_and_a_failed_wake_is_tried_again(server):
    server.source.broken = {"b"}
    refusal = ask(server, "b")
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (
        503,
        "b could not be loaded. Memory ran out.",
    )
    wait_for(lambda: server.manager.state == "ready")
    assert said(ask(server)) == ("a", "I am a.")
    put_to_sleep(server)
    server.source.broken = {"a"}
    assert ask(server).status_code == server.http.get("/health").status_code == 503
    server.source.broken = set()
    assert said(ask(server)) == ("a", "I am a.")


def test_only_a_stored_name_swaps_and_without_the_flag_only_an_unknown_one_is_answered(server):
    for name in ("clover", "some/repo", str(CLOVER_MINI / "hf")):
        assert (ask(server, name).status_code, ask(server, name).json()["error"]["code"]) == (
            404,
            "model_not_found",
        )
    server.manager.switch_models = False
    assert said(ask(server, "A:latest")) == said(ask(server, "gpt-5")) == ("a", "I am a.")
    for path in (CHAT, "/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/api/chat", "/api/show"):
        refusal = server.http.post(path, json={"model": "B", "messages": HELLO, "max_tokens": 9})
        assert refusal.status_code == 404 and "--switch-models" in refusal.text
    assert server.source.loads == ["a"]


def test_a_damaged_model_does_not_cost_the_loaded_one_its_place(server):
    server.source.damaged = {"b"}
    assert "cut short" in ask(server, "b").json()["error"]["message"]
    assert said(ask(server, "a")) == ("a", "I am a.")
    assert server.source.loads == ["a"]


@pytest.mark.parametrize("switches", [False, True])
def test_stopping_another_model_leaves_this_one_loaded(server, switches):
    server.manager.switch_models = switches
    for name in ("b", "llama3"):
        assert server.http.post("/api/generate", json={"model": name, "keep_alive": 0}).status_code == 200
    server.http.post("/api/generate", json={"model": "llama3", "prompt": "Hi", "keep_alive": 0})
    assert server.manager.idle_left == math.inf


def test_a_time_to_stay_holds_until_a_request_gives_another(server):
    server.manager.idle_seconds = 600
    server.http.post("/api/generate", json={"model": "a", "keep_alive": -1}).raise_for_status()
    said(ask(server))
    assert server.manager.idle_left == math.inf
    put_to_sleep(server)
    said(ask(server))
    assert 0 < server.manager.idle_left <= 600


@pytest.mark.parametrize(
    ("failed", "healthy", "status"),
    [(Failed("x", bad_request=True), True, 400), (Failed("x"), True, 500), (Failed("x"), False, 503)],
)
def test_a_failures_status_says_whether_to_try_again(server, failed, healthy, status):
    [engine] = server.source.engines
    engine.say("", finish=None)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, server)
        [job] = wait_for(lambda: engine.jobs)
        engine.healthy = healthy
        job.listener(failed)
        assert reply.result().status_code == status


def test_requests_that_race_unloads_and_swaps_are_all_answered_by_their_own_model(server):
    server.manager.idle_seconds = 0
    names = random.Random(1).choices(["a", "b", None], k=200)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda name: said(ask(server, name)), names))
    assert all(
        text == f"I am {model}." and name in (model, None)
        for name, (model, text) in zip(names, replies, strict=True)
    )
    wait_for(lambda: server.manager.state == "asleep")
    assert len(server.source.loads) > 20
    assert not any(engine.cut_short for engine in server.source.engines)


def test_stopping_answers_those_that_wait(server):
    server.manager.lease()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, server, "b")
        wait_for(lambda: server.manager.waiting)
        server.manager.close()
        assert waiting.result().status_code == 503


LOW = RequestDefaults(SamplingParams(temperature=0.5, max_tokens=77, seed=3), "low")


@pytest.mark.parametrize(
    ("defaults", "fields", "expected"),
    [
        (LOW, {}, (0.5, 77, 3, 1024)),
        (
            LOW,
            {"temperature": 0, "max_tokens": -1, "seed": -1, "reasoning_effort": "high"},
            (0, NO_LIMIT, None, None),
        ),
        (LOW, {"max_completion_tokens": 5, "thinking_budget": 9}, (0.5, 5, 3, 9)),
        (RequestDefaults(reasoning_effort="none"), {}, (None, None, None, "off")),
        (RequestDefaults(reasoning_effort="none"), {"reasoning_effort": "low"}, (None, None, None, 1024)),
        (RequestDefaults(chat_template_kwargs={"enable_thinking": False}), {}, (None, None, None, "off")),
        (RequestDefaults(thinking_budget=50), {"enable_thinking": True}, (None, None, None, 50)),
    ],
)
def test_a_request_overrides_the_servers_defaults(server, defaults, fields, expected):
    server.manager.loaded = replace(server.manager.loaded, defaults=defaults)
    ask(server, **fields).raise_for_status()
    request = server.source.engines[0].jobs[0].request
    thinking = "off" if request.thinking_off else request.thinking_budget and request.thinking_budget.tokens
    assert (
        request.sampling.temperature,
        request.sampling.max_tokens,
        request.sampling.seed,
        thinking,
    ) == expected
    assert server.http.post("/tokenize", json={"messages": HELLO, **fields}).json()["tokens"] == [
        *request.prompt
    ]


def test_a_server_that_does_not_think_by_default_does_not_for_an_agents_tools(server):
    server.manager.loaded = replace(server.manager.loaded, defaults=RequestDefaults(reasoning_effort="none"))
    body = {"messages": HELLO, "max_tokens": 8000, "tools": [{"name": "bash", "input_schema": BASH_SCHEMA}]}
    for thinking in (None, {"type": "enabled"}):
        server.http.post("/v1/messages", json=body | {"thinking": thinking}).raise_for_status()
    assert [job.request.thinking_off for job in server.source.engines[0].jobs] == [True, False]


@pytest.mark.parametrize(
    ("origin", "allowed"),
    [("tauri://localhost", True), ("app://x", False), ("http://tauri", False), ("null", False)],
)
def test_an_apps_scheme_lets_in_its_origins_and_no_others(server, origin, allowed):
    response = server.http.get("/v1/models", headers={"origin": origin})
    assert (response.is_success, response.headers.get("access-control-allow-origin") == origin) == (
        allowed,
        allowed,
    )
