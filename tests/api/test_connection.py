import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from clover_serve.core import Failed
from tests.support.scripted_engine import HELLO, TOKENIZER, chat
from tests.support.serving import wait_for


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_a_silent_job(server, monkeypatch, caplog, stream):
    monkeypatch.setattr(server.manager, "keep_alive_seconds", 3600)
    server.engine.say("", finish=None)
    body = json.dumps({"messages": HELLO, "stream": stream})
    with caplog.at_level(logging.INFO, "clover_serve"):
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
            connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n")
            connection.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
            (job,) = wait_for(lambda: server.engine.jobs)
            assert not job.cancelled.is_set()
        assert job.cancelled.wait(60)
        wait_for(lambda: "cancelled" in caplog.text)
        server.http.get("/health")
    assert [record.levelname for record in caplog.records if "httpx" not in record.name] == ["INFO"]


def test_a_silent_stream_gets_real_chunks(server, monkeypatch):
    monkeypatch.setattr(server.manager, "keep_alive_seconds", 0.01)
    server.engine.say("", finish=None)
    with chat(server, stream=True) as stream:
        first, second, third = next(stream), next(stream), next(stream)
    assert first.id == second.id == third.id
    assert first.choices[0].delta.role == "assistant"
    assert third.choices[0].delta.model_dump(exclude_none=True) == {}


@pytest.mark.parametrize("stream", [False, True])
def test_an_engine_failure_reaches_the_client_as_an_error(server, stream):
    server.engine.say("", finish=None)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(lambda: list(chat(server, stream=stream)))
        wait_for(lambda: server.engine.jobs)[0].listener(Failed("out of memory"))
        with pytest.raises(openai.APIError, match="out of memory"):
            reply.result()


def test_the_server_answers_while_a_prompt_is_being_tokenized(server, monkeypatch):
    entered, release = threading.Event(), threading.Event()

    def slow(_text, _context):
        entered.set()
        release.wait()
        return [1]

    monkeypatch.setattr(TOKENIZER, "encode_quoted", slow)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(chat, server)
        try:
            assert entered.wait(60)
            assert server.http.get("/health", timeout=60).status_code == 200
        finally:
            release.set()
        assert reply.result().usage.prompt_tokens == 1


def test_health_is_200_only_while_requests_can_be_served(server, monkeypatch):
    report = server.http.get("/health").json()
    assert (report["status"], report["context"], report["modes"]) == ("ok", 4096, ["auto", "causal"])
    assert 0 < report["memory"]["current_bytes"] <= report["memory"]["peak_bytes"]
    server.engine.healthy = False
    assert server.http.get("/health").status_code == 503
    monkeypatch.setattr(server.manager, "loaded", None)
    assert server.http.get("/health").status_code == 503
    assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503


def test_each_request_logs_one_line_without_its_text(server, caplog):
    with caplog.at_level(logging.INFO, "clover_serve"):
        server.http.post("/v1/completions", json={"prompt": "secret"})
        server.http.post("/v1/chat/completions", json={"messages": [{"role": "secret"}]})
    lines = [record.getMessage() for record in caplog.records if record.name.startswith("clover_serve")]
    assert [line.split(":")[0] for line in lines] == ["/v1/completions stop", "/v1/chat/completions refused"]
    assert "secret" not in "".join(lines)
