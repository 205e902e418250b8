"""What the terminal chat reads: a person's messages, or a pipe."""

import select
import sys
from collections.abc import Callable
from contextlib import suppress

from clover_serve.util.errors import CloverError
from clover_serve.util.files import as_text

PIPE_SECONDS = 3
_FENCE = '"""'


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
            note = f"No input came in {PIPE_SECONDS} s, so it is left out. To wait for it, add --stdin."
            print(note, file=sys.stderr)
            return ""
    return as_text(sys.stdin.buffer.read(), errors="replace")


def message_reader(is_command: Callable[[str], object]) -> Callable[[], str]:
    """A function that reads the next message, with editing keys and history. It raises EOFError for Ctrl-D."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.keys import Keys
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    @keys.add("c-j")
    def enter(event: KeyPressEvent) -> None:
        text = event.current_buffer.text
        # A terminal marks a paste only while the prompt is shown. Of any other, the next line is already here.
        pasting = any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue)
        unclosed = text.startswith(_FENCE) and not text[len(_FENCE) :].endswith(_FENCE)
        if unclosed or (pasting and not is_command(text)):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab")
    def tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    session: PromptSession[str] = PromptSession(
        "> ", multiline=True, prompt_continuation=". ", key_bindings=keys, output=create_output(sys.stderr)
    )

    def read() -> str:
        text = session.prompt()
        return text[len(_FENCE) : -len(_FENCE)].strip("\n") if text.startswith(_FENCE) else text

    return read
