"""Reads a user's prompts: JSON Lines in its common layouts, a JSON array, or plain text."""

import io
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from clover_serve.chat.conversation import Conversation
from clover_serve.frontend.inputs.messages import SentMessage
from clover_serve.frontend.inputs.tools import SentTool, declared
from clover_serve.util.errors import CloverError
from clover_serve.util.files import as_text

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
LOOKS_LIKE_JSON = re.compile(r"""\s*(\{\s*["']|\[\s*["{\[])""")
BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff]|(?:#|//|```).*)*")
SEPARATOR = re.compile(r"-{3,}\s*")
DECODER = json.JSONDecoder(strict=False)  # people type tabs inside strings

TURNS_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question", "input", "text", "content")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
EXPECTED = 'Write it as {"prompt": "..."} or {"messages": [...]}, or remove it.'


class PromptEntry(NamedTuple):
    """One prompt of the training data."""

    conversation: Conversation  # it ends where the target is to answer
    place: str  # for messages: the file and the line


def read_entries(path: Path) -> list[PromptEntry]:
    text = read_text(path)
    is_json = path.suffix.lower() in JSON_SUFFIXES or LOOKS_LIKE_JSON.match(text)
    entries = []
    for line, record in json_records(path, text) if is_json else text_records(path, text):
        place = f"{path}, line {line}"
        entries.append(PromptEntry(unanswered(read_conversation(record, place)), place))
    if not entries:
        raise CloverError(f"{path} holds no prompts. Write one on each line, as plain text or as JSON.")
    return entries


def read_conversation(record: Any, place: str) -> Conversation:
    try:
        return as_conversation(record)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"])) or "a message or tool"
        raise CloverError(f"{place}: {field}: {fault['msg']}. {EXPECTED}") from None
    except (ValueError, CloverError) as error:
        raise CloverError(f"{place}: {str(error).rstrip('.')}. {EXPECTED}") from None


def unanswered(conversation: Conversation) -> Conversation:
    """Without its closing replies: the drafter must learn the target's own."""
    messages = list(conversation.messages)
    while messages[-1].role == "assistant":
        messages.pop()
    return replace(conversation, messages=tuple(messages))


def read_text(path: Path) -> str:
    try:
        text = as_text(path.read_bytes())
    except OSError as error:
        raise CloverError(f"Cannot read {path}: {error.strerror}. Give a file of text.") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise CloverError(f"{path}, line {line}: not UTF-8 text. Save it as plain text, in UTF-8.") from None
    if "\0" in text or text.startswith(("{\\rtf", "%PDF")) or path.suffix.lower() in TABLE_SUFFIXES:
        raise CloverError(f"{path} is not plain text or JSON Lines. Save it as one of those, in UTF-8.")
    return io.StringIO(text, newline=None).read().removesuffix("\x1a")


def text_records(path: Path, text: str) -> Iterator[tuple[int, str]]:
    """A prompt on each line, unless lines of dashes divide the file."""
    lines = text.split("\n")
    if not any(map(SEPARATOR.fullmatch, lines)):
        if re.search(r"\S\s*\n\s*\n\s*\S", text) and re.search(r"\S[ \t]*\n[ \t]*\S", text):
            log.warning(
                "%s: each line is taken as a prompt. If some span lines, put --- between prompts.", path
            )
        yield from ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
        return
    start = 0
    for end, line in enumerate([*lines, "---"]):
        if SEPARATOR.fullmatch(line):
            if prompt := "\n".join(lines[start:end]).strip():
                yield start + 1, prompt
            start = end + 1


def json_records(path: Path, text: str, line: int = 1) -> Iterator[tuple[int, Any]]:
    """Each value and the line where it starts. An array that is not a conversation gives its items."""
    end = 0
    while (gap := BETWEEN_RECORDS.match(text, end)) and (start := gap.end()) < len(text):
        line += text.count("\n", end, start)
        try:
            record, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too large or too deep").removesuffix(" at")
            later = text.count("\n", start, getattr(error, "pos", start))
            seen = f", seen on line {line + later}" if later else ""
            raise CloverError(
                f"{path}, line {line}: not valid JSON ({cause}{seen}). Mend it, or remove it."
            ) from None
        if isinstance(record, list) and not any(map(is_message, record)) and not too_deep(record):
            yield from json_records(path, text[start + 1 : end - 1], line)
        else:
            yield line, record
        line += text.count("\n", start, end)


def too_deep(array: list[Any]) -> bool:
    """A file's array may hold conversations, which are arrays, but those hold none."""
    return any(isinstance(item, list) and not any(map(is_message, item)) for item in array)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or ("from" in value and "value" in value))


def as_conversation(record: Any) -> Conversation:
    if is_message(record):
        raise ValueError("this is one message, but a line must hold its whole conversation")
    if not isinstance(record, dict):
        record = {"prompt": record}
    if isinstance(record.get("body"), dict):  # a line of OpenAI's Batch API
        record = record["body"]
    fields = {key.strip().lower(): value for key, value in record.items() if value not in (None, "", [])}
    turns = turns_of(fields)
    if "system" in fields:
        turns = [{"role": "system", "content": fields["system"]}, *turns]
    messages = [SentMessage.model_validate(from_sharegpt(turn)).as_message() for turn in turns]
    if not any(message.role == "user" and message.content.strip() for message in messages):
        raise ValueError("there is nothing from the user to answer")
    tools, variables = fields.get("tools", []), fields.get("chat_template_kwargs", {})
    if not isinstance(tools, list) or not isinstance(variables, dict):
        raise ValueError("tools must be a list, and chat_template_kwargs an object")
    return Conversation(tuple(messages), declared(map(SentTool.model_validate, tools)), variables)


def turns_of(fields: dict[str, Any]) -> list[Any]:
    key = next((key for key in (*TURNS_KEYS, *PROMPT_KEYS) if key in fields), None)
    if key is None:
        raise ValueError("there is no prompt here")
    if isinstance(value := fields[key], list):
        return value
    if key in TURNS_KEYS or not isinstance(value, str):
        raise ValueError(f"{key} must be " + ("a list of messages" if key in TURNS_KEYS else "text"))
    if key == "instruction" and "input" in fields:  # Alpaca's layout
        value = f"{value}\n\n{fields['input']}"
    return [{"role": "user", "content": value}]


def from_sharegpt(turn: Any) -> Any:
    if not is_message(turn):
        return turn
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    return {"content": turn.get("value"), **turn, "role": SHAREGPT_ROLES.get(role, role)}
