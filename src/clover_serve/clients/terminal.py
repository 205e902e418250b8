"""The chat in a terminal. Answers go to stdout and all else to stderr, so that a pipe gets only the answer."""

import math
import os
import re
import sys
import time
from contextlib import closing
from typing import NoReturn, TextIO

from tqdm import tqdm

from clover_serve.clients.connection import Connection
from clover_serve.clients.terminal_history import ChatHistory, saved_names
from clover_serve.clients.terminal_input import message_reader
from clover_serve.util.errors import CloverError
from clover_serve.util.http import Json, RefusedError
from clover_serve.util.streams import discard_output

HELP = '''\
/new            start a new conversation
/system [TEXT]  show or set the system prompt; /system off removes it
/mode NAME      decode in another mode
/think on|off   reason before answering, or do not
/save [NAME]    keep this conversation on disk, from now on
/resume [NAME]  go on with a saved conversation; /list shows them
/trim           stop showing the model the older half of the conversation
/quit           leave, as Ctrl-D does. Ctrl-C stops a reply
"""             start and end a message of several lines. Alt-Enter also starts a line
'''
_COMMAND = re.compile(r"\s*(/[a-z?]+( +\S+)?|/(system\s|save |resume ).*)\s*", re.DOTALL)
# With these a reply could rewrite the screen, retitle the window or set the clipboard.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Chat:
    """A conversation with the server, shown as it streams."""

    def __init__(self, connection: Connection, history: ChatHistory, settings: Json) -> None:
        if not math.isfinite(settings.get("temperature") or 0):
            raise CloverError("--temperature is not a number; give one like 0.7.")
        self._connection = connection
        # The model is named, since another client may swap it.
        self._settings = settings | {"model": connection.served.model, "return_progress": True}
        self._history = history
        history.system = _text(history.system)

    def converse(self) -> None:
        read = message_reader(_COMMAND.fullmatch)
        _inform(f"{self._connection.served.model} at {self._connection.root}. /help lists the commands.\n")
        if self._history.name:
            _inform(self._recap())
        while True:
            try:
                message = _text(read())
                if message.strip() in ("/quit", "/exit"):
                    return
                if _COMMAND.fullmatch(message):
                    _inform(self._run_command(message.strip().split(maxsplit=1)))
                elif message.strip():
                    self.ask(message)
            except EOFError:
                return
            except KeyboardInterrupt:
                _inform("\n")
            except CloverError as error:
                _inform(f"error: {error}\n")

    def ask(self, message: str) -> None:
        """Show the reply as it comes. What arrived of one that is stopped stays in the conversation."""
        question = {"role": "user", "content": _text(message)}
        reply = {"role": "assistant", "reasoning_content": "", "content": ""}
        try:
            last = self._stream(self._history.prompt(*self._history.shown, question), reply)
        except RefusedError as error:
            if error.code != "context_length_exceeded":
                raise
            raise CloverError(self._why_too_long(question)) from error
        finally:
            if reply["content"] or reply["reasoning_content"]:
                self._history.turns += [question, reply]
                _show("\n", sys.stdout)
                self._keep()
        if timings := last.get("timings"):
            _inform(f"[{_statistics(timings)}]\n")
            if last["choices"][0]["finish_reason"] == "length":
                what = (
                    "The answer was cut" if reply["content"] else "There is no answer: the reasoning was cut"
                )
                _show(f"{what} {self._why_cut(timings)}\n", sys.stderr)

    def _stream(self, messages: list[Json], reply: dict[str, str]) -> Json:
        """Show the reply and fill `reply` with it. Returns its last chunk."""
        chunk: Json = {}
        with closing(_PrefillBar()) as bar:
            for chunk in self._connection.stream({"messages": messages, **self._settings}):
                delta = chunk["choices"][0]["delta"] if chunk["choices"] else {}
                if progress := chunk.get("prompt_progress"):
                    bar.show(progress)
                if thought := delta.get("reasoning_content"):
                    bar.close()
                    reply["reasoning_content"] += thought
                    _inform(thought)
                if text := delta.get("content"):
                    bar.close()
                    if reply["reasoning_content"] and not reply["content"]:
                        _inform("\n\n")
                    reply["content"] += text
                    _show(text, sys.stdout)
        return chunk

    def _why_too_long(self, question: Json) -> str:
        context = self._connection.served.context
        alone = self._connection.count_tokens(self._history.prompt(question))
        if alone is None or alone >= context or not self._history.shown:
            return (
                f"This message is too long for the model's context of {context:,} tokens. "
                "Shorten it, or serve with a larger --context."
            )
        return (
            f"The conversation has filled the model's context of {context:,} tokens, so this message was not sent. "
            "/trim leaves out the older half, and /new starts again. The up arrow brings the message back."
        )

    def _why_cut(self, timings: Json) -> str:
        context = self._connection.served.context
        if timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"] < context:
            return "at the token limit. Raise --max-tokens."
        advice = "Use /trim or /new" if len(self._history.shown) > 2 else "Send less"
        return f"because the model's context of {context:,} tokens is full. {advice}, or serve with a larger --context."

    def _run_command(self, words: list[str]) -> str:
        modes, history = self._connection.served.modes, self._history
        match words:
            case ["/new"]:
                self._history = ChatHistory(history.system)
                return "A new conversation.\n"
            case ["/system"]:
                return f"{history.system or 'There is no system prompt.'}\n"
            case ["/system", text]:
                history.system = "" if text == "off" else text
                self._keep()
                return f"The system prompt is {'set' if history.system else 'removed'}.\n"
            case ["/mode", mode] if mode in modes:
                self._settings["decode"] = mode
                return f"The mode is {mode}.\n"
            case ["/mode", *_]:
                return f"The modes are {', '.join(modes)}.\n"
            case ["/think", "on" | "off" as switch]:
                self._settings["reasoning_effort"] = "none" if switch == "off" else "high"
                return f"Thinking is {switch}.\n"
            case ["/save", *name]:
                history.save(_file_name(name) or history.name or time.strftime("%Y-%m-%d-%H%M"))
                return f"Saved, with every later turn. To go on: clover-serve chat --resume {history.name}\n"
            case ["/resume", *name]:
                self._history = ChatHistory.load(_file_name(name))
                return self._recap()
            case ["/list"]:
                return "\n".join(saved_names() or ["No conversation has been saved."]) + "\n"
            case ["/trim"]:
                history.left_out += 2 * math.ceil(len(history.shown) / 4)
                self._keep()
                return f"The model now sees the last {len(history.shown)} of {len(history.turns)} messages.\n"
        return HELP

    def _keep(self) -> None:
        """Bring the file of a saved conversation up to date."""
        if name := self._history.name:
            self._history.save(name)
            if self._history.name != name:
                _inform(f"{name} was changed elsewhere, so this conversation is now {self._history.name}.\n")

    def _recap(self) -> str:
        turns = self._history.turns
        last = "".join(f"{'> ' * (turn['role'] == 'user')}{turn['content']}\n" for turn in turns[-2:])
        return f"Resumed {self._history.name}, of {len(turns)} messages.\n{last}"


class _PrefillBar:
    """How far the server has read the prompt. Only a terminal shows it, and only if there is more to read."""

    def __init__(self) -> None:
        self._bar: tqdm[NoReturn] | None = None

    def show(self, progress: Json) -> None:
        done, total = progress["processed"], progress["total"]
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif done < total:
            shape = "Reading the prompt: {n:,} of {total:,} tokens |{bar}| {remaining} left"
            self._bar = tqdm(
                total=total, initial=done, bar_format=shape, leave=False, disable=None, mininterval=0
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _file_name(words: list[str]) -> str:
    return "-".join("".join(words).split())


def _text(typed: str) -> str:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which cannot be sent."""
    return typed.encode(errors="replace").decode()


def _statistics(timings: Json) -> str:
    tokens, cached = timings["predicted_n"], timings["cache_n"]
    parts = [f"{tokens} tokens"]
    if timings["cycles"] and timings["predicted_ms"]:
        decoded = tokens - timings.get("first_n", 0)
        parts.append(f"{decoded / timings['predicted_ms'] * 1000:.1f} tok/s")
        parts.append(f"{decoded / timings['cycles']:.2f} per cycle")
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
