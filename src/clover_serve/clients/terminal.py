"""The chat in a terminal. Answers go to stdout and all else to stderr, so that a pipe gets only the answer."""

import math
import os
import re
import select
import sys
from contextlib import suppress
from typing import TextIO

from clover_serve.clients.connection import Connection
from clover_serve.util.errors import CloverError
from clover_serve.util.files import as_text
from clover_serve.util.http import Json
from clover_serve.util.streams import discard_output

HELP = '''\
/new           forget the conversation
/mode NAME     decode in another mode
/think on|off  reason before answering, or do not
/quit          leave, as Ctrl-D does. Ctrl-C stops a reply
"""            start and end a message of several lines
'''
PIPE_SECONDS = 3
_FENCE = '"""'
# With these a reply could rewrite the screen, retitle the window or set the clipboard.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def opening_message(argument: str | None, wait: bool) -> str | None:
    """The one message to answer, or None if there is a person to talk to. `wait`: for piped input, however late."""
    person = sys.stdin is not None and sys.stdin.isatty()
    piped = "" if person or sys.stdin is None else _piped_input(wait or not argument)
    if message := "\n\n".join(part for part in (argument, piped) if part and part.strip()):
        return message
    if not person:
        raise CloverError("The input is empty; give a message, or run this in a terminal.")
    return None


def _piped_input(wait: bool) -> str:
    """Editors and task runners give a command a pipe that they never write to, and never close."""
    with suppress(OSError):  # not something that can be waited on
        if not wait and not select.select([sys.stdin], [], [], PIPE_SECONDS)[0]:
            _inform(f"No input came in {PIPE_SECONDS} s, so it is left out. To wait for it, add --stdin.\n")
            return ""
    return as_text(sys.stdin.buffer.read(), errors="replace")


class Chat:
    """A conversation with the server, shown as it streams."""

    def __init__(self, connection: Connection, system: str | None, settings: Json) -> None:
        if not math.isfinite(settings.get("temperature") or 0):
            raise CloverError("--temperature is not a number; give one like 0.7.")
        self._connection = connection
        self._settings = settings | {"model": connection.served.model}  # another client may swap it
        self._system: list[Json] = [{"role": "system", "content": _text(system)}] if system else []
        self._turns: list[Json] = []

    def converse(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` its editing keys and history)
        _inform(f"{self._connection.served.model} at {self._connection.root}. /help lists the commands.\n")
        while True:
            try:
                message = _read()
                if message.strip() in ("/quit", "/exit"):
                    return
                if re.fullmatch(r"/[a-z?]+( +\S+)?", message.strip()):
                    _inform(self._run_command(message.split()))
                elif message.strip():
                    self.ask(message)
            except EOFError:
                _inform("\n")
                return
            except KeyboardInterrupt:
                _inform("\n")
            except CloverError as error:
                _inform(f"error: {error}\n")

    def ask(self, message: str) -> None:
        """Show the reply as it comes. What arrived of one that is stopped stays in the conversation."""
        question = {"role": "user", "content": _text(message)}
        reply = {"role": "assistant", "reasoning_content": "", "content": ""}
        body = {"messages": [*self._system, *self._turns, question], **self._settings}
        last: Json = {}
        try:
            for last in self._connection.stream(body):
                delta = last["choices"][0]["delta"]
                if thought := delta.get("reasoning_content"):
                    reply["reasoning_content"] += thought
                    _inform(thought)
                if text := delta.get("content"):
                    if reply["reasoning_content"] and not reply["content"]:
                        _inform("\n\n")
                    reply["content"] += text
                    _show(text, sys.stdout)
        finally:
            if reply["content"] or reply["reasoning_content"]:
                self._turns += [question, reply]
                _show("\n", sys.stdout)
        if "timings" in last:
            _inform(f"[{_statistics(last['timings'])}]\n")
        if last and last["choices"][0]["finish_reason"] == "length":
            what = "The answer was cut" if reply["content"] else "There is no answer: the reasoning was cut"
            _show(f"{what} at the token limit. Raise --max-tokens, or the server's --context.\n", sys.stderr)

    def _run_command(self, words: list[str]) -> str:
        modes = self._connection.served.modes
        match words:
            case ["/new"]:
                self._turns = []
                return "A new conversation.\n"
            case ["/mode", mode] if mode in modes:
                self._settings["decode"] = mode
                return f"The mode is {mode}.\n"
            case ["/mode", *_]:
                return f"The modes are {', '.join(modes)}.\n"
            case ["/think", "on" | "off" as switch]:
                self._settings["reasoning_effort"] = "none" if switch == "off" else "high"
                return f"Thinking is {switch}.\n"
        return HELP


def _read() -> str:
    text = input("> ")
    if not text.startswith(_FENCE):
        return text
    text = text.removeprefix(_FENCE)
    while not text.endswith(_FENCE):
        text += "\n" + input(". ")
    return text.removesuffix(_FENCE).strip("\n")


def _text(typed: str) -> str:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which cannot be sent."""
    return typed.encode(errors="replace").decode()


def _statistics(timings: Json) -> str:
    tokens, cached = timings["predicted_n"], timings["cache_n"]
    parts = [f"{tokens} tokens"]
    if timings["cycles"] and timings["predicted_ms"]:
        parts.append(f"{tokens / timings['predicted_ms'] * 1000:.1f} tok/s")
        parts.append(f"{tokens / timings['cycles']:.2f} per cycle")
    return ", ".join([*parts, f"{cached} of {cached + timings['prompt_n']} prompt tokens cached"])


def _inform(text: str) -> None:
    _show(text, sys.stderr, dim=sys.stderr.isatty() and not os.environ.get("NO_COLOR"))


def _show(text: str, stream: TextIO, dim: bool = False) -> None:
    text = _CONTROLS.sub("", text)
    try:
        print(f"\x1b[2m{text}\x1b[0m" if dim else text, end="", file=stream, flush=True)
    except BrokenPipeError:  # the reader has all that it wants, as `head` does
        discard_output(stream)
        raise SystemExit(0) from None
