"""Asks whether a grammar works, or an answer fits, in a child process that a time limit can end.

Some of llguidance's work has no limit, such as compiling `multipleOf: 2000000000`, and so has a validator's. Neither
can be interrupted in a thread. The child, trials.py, starts at the first question and ends with this process.
"""

import atexit
import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar import trials
from clover_serve.chat.grammar.limits import MAX_TRIAL_SECONDS
from clover_serve.chat.grammar.trials import SHORT_WALK, TOO_SLOW


class _TrialProcess:
    """The child. It takes one question at a time, and is replaced once it has ended."""

    def __init__(self) -> None:
        # Its `seconds` are what a thread's questions have taken of the processor.
        self.spent = threading.local()
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        atexit.register(self._end)

    def ask(self, trial: str, *arguments: Any, overrun: str) -> str | None:
        """What a function of trials.py returns, or `overrun` if it takes too long."""
        question = json.dumps([MAX_TRIAL_SECONDS, trial, arguments]).encode() + b"\n"
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._end()
                command, pipe = [sys.executable, "-P", trials.__file__], subprocess.PIPE
                # In a session of its own, Ctrl-C passes it by. What it prints on failing may quote the grammar.
                self._child = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
                )
            assert self._child.stdin is not None
            assert self._child.stdout is not None
            with suppress(BrokenPipeError):
                self._child.stdin.write(question)
                self._child.stdin.flush()
            if not (line := self._child.stdout.readline()):
                if (status := self._child.wait()) != -signal.SIGPROF:
                    overrun = f"trying it crashed, with status {status}"
                self._end()
        found: str | None
        found, seconds = json.loads(line) if line else (overrun, MAX_TRIAL_SECONDS)
        self.spent.seconds = getattr(self.spent, "seconds", 0) + seconds
        return found

    def _end(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(BrokenPipeError), child:
                child.kill()


_PROCESS = _TrialProcess()


def grammar_error(grammar: str, steps: int = SHORT_WALK) -> str | None:
    """Why the grammar does not compile, or fails on random texts of that many bytes."""
    return _PROCESS.ask("try_grammar", grammar, steps, overrun=TOO_SLOW)


def violation(schema: JsonObject, answer: str | None, *, formats: bool) -> str | None:
    """Why the answer, a JSON text, does not fit or cannot be checked. With no answer, only the schema is read."""
    return _PROCESS.ask("try_answer", schema, answer, formats, overrun="validating it takes too long")


def processor_time() -> float:
    """The seconds that this thread has computed, with those of its questions."""
    return time.thread_time() + getattr(_PROCESS.spent, "seconds", 0.0)
