import io
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

from clover_serve.cli import main
from clover_serve.frontend.defaults import RequestDefaults
from clover_serve.util.errors import RequestError
from tests.support.scripted_engine import TOKENIZER, scripted_server
from tests.support.serving import launch, wait_for


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("clover_serve.cli._show_log", lambda: None)
    with scripted_server() as endpoint:
        yield endpoint


def prompts(server):
    return [b"".join(map(TOKENIZER.spelling, job.request.prompt)).decode() for job in server.engine.jobs]


def converse(server, monkeypatch, *typed):
    lines = iter(typed)

    def read(_prompt):
        while callable(line := next(lines, None)):
            line()
        if line is None:
            raise EOFError
        return line

    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", read)
    assert main(["chat", "--url", server.base_url]) == 0


def test_a_pipe_gets_only_the_answer_and_no_escape_code(server, monkeypatch, capsys):
    server.engine.say("Hm.\n</think>\n\nHi\x1b]0;title\x07.")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9 notes")))
    flags = ["--system", "Be brief.", "--decode", "causal", "--temperature", "0.5", "--max-tokens", "99"]
    assert main(["chat", "--url", server.base_url, *flags, "Sum up"]) == 0
    out, err = capsys.readouterr()
    assert out == "Hi]0;title.\n"
    assert err.startswith("Hm.") and "tok/s" in err
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nSum up\n\ncaf\ufffd notes" in prompts(server)[0]
    request = server.engine.jobs[0].request
    assert (request.sampling.decode, request.sampling.temperature, request.sampling.max_tokens) == (
        "causal",
        0.5,
        99,
    )


def test_an_idle_pipe_is_not_waited_for_and_a_cut_answer_says_so(server, monkeypatch, capsys):
    server.engine.say("</think>So far", finish="length")
    monkeypatch.setattr("clover_serve.clients.terminal.PIPE_SECONDS", 0)
    reading, writing = os.pipe()
    with os.fdopen(reading) as pipe, os.fdopen(writing, "w"):
        monkeypatch.setattr("sys.stdin", pipe)
        assert main(["chat", "--url", server.base_url, "Hello"]) == 0
    out, err = capsys.readouterr()
    assert (out, "--stdin" in err) == ("So far\n", True)
    assert err.splitlines()[-1].startswith("The answer was cut at the token limit.")


def test_a_conversation_keeps_its_history_and_obeys_commands(server, monkeypatch, capsys):
    typed = (
        "one",
        "/mode x",
        "/mode causal",
        '"""/etc',
        'two"""',
        "/new",
        "/think off",
        "three",
        "/quit",
        "four",
    )
    converse(server, monkeypatch, *typed)
    _, second, third = prompts(server)
    assert "Hm.\n</think>\n\nHi.<|im_end|>\n<|im_start|>user\n/etc\ntwo<|im_end|>" in second
    assert "one" not in third
    settings = [(job.request.sampling.decode, job.request.thinking_off) for job in server.engine.jobs]
    assert settings == [(None, False), ("causal", False), ("causal", True)]
    assert "The modes are auto, causal." in capsys.readouterr().err


def test_a_refusal_does_not_end_the_conversation(server, monkeypatch, capsys):
    def refuse():
        server.engine.refusal = RequestError("prompt is too long")

    converse(server, monkeypatch, refuse, "one", server.engine.reset, "two")
    assert "prompt is too long" in capsys.readouterr().err
    assert ["one" in prompt for prompt in prompts(server)] == [False]


def test_ctrl_c_cancels_the_reply(server):
    server.engine.say("</think>So far", finish=None)
    with launch("chat", "--url", server.base_url, "Hello") as command:
        wait_for(lambda: "So far" in command.stdout)
        command.process.send_signal(signal.SIGINT)
        assert command.process.wait(60) == 130
        assert server.engine.jobs[0].cancelled.wait(60)
        assert "Traceback" not in command.stderr


def test_think_on_overrides_a_server_whose_default_is_not_to(server, monkeypatch):
    unthinking = replace(server.manager.loaded, defaults=RequestDefaults(reasoning_effort="none"))
    monkeypatch.setattr(server.manager, "loaded", unthinking)
    converse(server, monkeypatch, "one", "/think on", "two")
    assert [job.request.thinking_off for job in server.engine.jobs] == [True, False]
