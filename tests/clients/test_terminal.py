import io
import os
import re
import signal
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace

import pytest
from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from clover_serve.cli import main
from clover_serve.clients.terminal_history import ChatHistory
from clover_serve.core import PrefillProgress, Timings, Tokens
from clover_serve.frontend.defaults import RequestDefaults
from clover_serve.util.errors import RequestError, too_long
from tests.support.scripted_engine import STOP, TOKENIZER, scripted_server
from tests.support.serving import launch, wait_for


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path))
    monkeypatch.setattr("clover_serve.cli._show_log", lambda: None)
    with scripted_server() as endpoint:
        yield endpoint


def prompts(server):
    return [b"".join(map(TOKENIZER.spelling, job.request.prompt)).decode() for job in server.engine.jobs]


def converse(server, monkeypatch, *typed, flags=()):
    """Each string is typed at a prompt, with Enter after it. A function is called in between."""
    steps = iter(typed)

    def type_next():
        while callable(step := next(steps, None)):
            step()
        keyboard.send_text("\x04" if step is None else f"{step}\r")

    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True))
    with create_pipe_input() as keyboard, create_app_session(keyboard), monkeypatch.context() as patch:
        patch.setattr(PromptSession, "prompt", partialmethod(PromptSession.prompt, pre_run=type_next))
        assert main(["chat", "--url", server.base_url, *flags]) == 0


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
    monkeypatch.setattr("clover_serve.clients.terminal_input.PIPE_SECONDS", 0)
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
        '"""/etc\rtwo"""',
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


@pytest.mark.parametrize("marks", [("\x1b[200~", "\x1b[201~"), ("", "")], ids=["bracketed", "bare"])
def test_a_pasted_block_is_one_message(server, monkeypatch, marks):
    converse(server, monkeypatch, "def f():\r\treturn 1\r\r/new".join(marks))
    [prompt] = prompts(server)
    assert "user\ndef f():\n\treturn 1\n\n/new<|im_end|>" in prompt


def test_a_terminal_is_shown_how_far_the_prompt_has_been_read(server, monkeypatch, capsys):
    def play(job, *_):
        job.listener(PrefillProgress(35_000, 0, 12_288, 10.0))
        job.listener(
            Tokens((*TOKENIZER.encode("</think>Hi"), STOP), None, Timings(9, 1, 4, 6, 3, 0, 0, 0, 1), "stop")
        )

    monkeypatch.setattr(server.engine, "_play", play)
    for is_terminal in (False, True):
        monkeypatch.setattr("sys.stderr.isatty", lambda answer=is_terminal: answer)
        converse(server, monkeypatch, flags=["Hello"])
        out, err = capsys.readouterr()
        assert (out, "12,288 of 35,000" in err, "1.00 per cycle" in err) == ("Hi\n", is_terminal, True)


def test_the_system_prompt_is_set_shown_and_removed(server, monkeypatch, capsys):
    converse(server, monkeypatch, "/system Be very brief.", "/new", "one", "/system", "/system off", "two")
    assert ["system\nBe very brief.<|im_end|>" in prompt for prompt in prompts(server)] == [True, False]
    assert "\nBe very brief.\n" in capsys.readouterr().err


def test_a_conversation_is_on_disk_only_once_saved_and_then_resumes_whole(server, monkeypatch, tmp_path):
    converse(server, monkeypatch, "secret")
    assert not (tmp_path / "chats").exists()
    converse(server, monkeypatch, "/system Be brief.", "one", "/save my work", "two", "/new", "other")
    converse(server, monkeypatch, "three", flags=["--resume"])
    converse(server, monkeypatch, "/resume my work", "four")
    assert re.findall(r"(?:system|user)\n(.*?)<", prompts(server)[-1]) == [
        "Be brief.",
        "one",
        "two",
        "three",
        "four",
    ]
    assert [(path.name, path.stat().st_mode & 0o777) for path in (tmp_path / "chats").iterdir()] == [
        ("my-work.json", 0o600)
    ]


def test_a_save_replaces_nothing_that_another_chat_wrote(server, monkeypatch):
    def another_terminal():
        other = ChatHistory.load("work")
        other.system = "theirs"
        other.save("work")

    converse(server, monkeypatch, "one", "/save work", another_terminal, "two", "/new", "three", "/save work")
    kept = [ChatHistory.load(name) for name in ("work", "work-2", "work-3")]
    assert [(each.system, [turn["content"] for turn in each.turns[::2]]) for each in kept] == [
        ("theirs", ["one"]),
        ("", ["one", "two"]),
        ("", ["three"]),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{torn", "Cannot read"), ("[]", "not a saved conversation"), ('{"format": 2}', "newer")],
)
def test_a_saved_file_that_cannot_be_read_is_named_and_left(server, tmp_path, capsys, text, cause):
    (tmp_path / "chats").mkdir()
    (path := tmp_path / "chats" / "work.json").write_text(text)
    assert main(["chat", "--url", server.base_url, "--resume", "work", "Hello"]) == 1
    assert (cause in capsys.readouterr().err, path.read_text()) == (True, text)


def test_a_full_context_is_told_from_a_message_that_is_too_long(server, monkeypatch, capsys):
    def fill():
        server.engine.refusal = too_long(300, 256)

    def make_room():
        server.engine.refusal = None

    server.engine.info = replace(server.engine.info, context=256)
    converse(
        server, monkeypatch, "one", "two", fill, "word " * 400, "three", make_room, "/trim", "\x1b[A\x1b[A"
    )
    errors = re.findall("error: (.*)", capsys.readouterr().err)
    assert [("message is too long" in error, "/trim" in error) for error in errors] == [
        (True, False),
        (False, True),
    ]
    assert re.findall(r"user\n(.*?)<", prompts(server)[-1]) == ["two", "three"]
