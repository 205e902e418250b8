"""The text that `convert --calibrate` runs through the model: the user's files, or built-in material."""

import ast
import logging
import random
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from clover_serve.chat.conversation import Conversation, Message, ToolCall
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.util.errors import CloverError, RequestError
from .builtin import AGENT, TOOLS
from .data import JSON_SUFFIXES, json_records, read_conversation, read_text

log = logging.getLogger(__name__)

PASSAGE_TOKENS = 2048
FEW_TOKENS, MOST_TOKENS = 2**13, 2**18  # a token holds 16 KB of Clover's activations
MOST_BYTES = 2**26
DOCUMENT_CHARACTERS = 2**16  # a longer text is cut up, so that only the parts that are used get tokenized

PACKAGE = Path(__file__).parents[1]
SOURCE_FILES = {"*.py": 10, "*.c": 2, "*.metal": 1, "*.js": 2, "*.html": 1, "*.css": 1}
SOURCE_CHARACTERS = 2500


class Document(NamedTuple):
    """A text or a whole conversation, and where it came from."""

    content: str | Conversation
    place: str


def calibration_documents(paths: Sequence[Path]) -> list[Document]:
    return read_documents(paths) if paths else builtin_documents()


def tokenize_passages(model: Path, documents: Sequence[Document]) -> list[list[int]]:
    """The documents as the server would encode them, in passages. Too many tokens are sampled down."""
    tokenizer = Tokenizer.load(model)
    template = ChatTemplate.load(model, tokenizer)
    passages: list[list[int]] = []
    room = MOST_TOKENS
    for document in random.Random(0).sample(documents, len(documents)):
        if not room:
            log.info("Taking a sample of %d tokens from the files.", MOST_TOKENS)
            break
        tokens = _encode(document, tokenizer, template)[:room]
        passages += [tokens[at : at + PASSAGE_TOKENS] for at in range(0, len(tokens), PASSAGE_TOKENS)]
        room -= len(tokens)
    if (count := MOST_TOKENS - room) < FEW_TOKENS:
        log.warning(
            "%d tokens are few to calibrate on. Give more files, or none for the built-in text.", count
        )
    log.info("Calibrating on %d tokens.", count)
    return passages


def _encode(document: Document, tokenizer: Tokenizer, template: ChatTemplate | None) -> list[int]:
    content = document.content
    if isinstance(content, Conversation):
        if template:
            try:
                return list(template.encode(content).tokens)
            except RequestError as error:
                raise CloverError(f"{document.place}: {error}") from None
        content = "\n\n".join(message.content for message in content.messages)
    return tokenizer.encode_quoted(tokenizer.quote(content))


def read_documents(paths: Sequence[Path]) -> list[Document]:
    """A JSON file holds conversations as `tune-drafter` takes them, or {"text": ...}. Any other file is text."""
    if sum(path.stat().st_size for path in paths if path.is_file()) > MOST_BYTES:
        raise CloverError(
            f"The calibration files hold over {MOST_BYTES >> 20} MB, of which about 1 MB would be used. Give fewer."
        )
    documents = [document for path in paths for document in _documents_in(path)]
    if not documents:
        raise CloverError("The calibration files hold no text. Give others, or none for the built-in text.")
    return documents


def _documents_in(path: Path) -> Iterator[Document]:
    text = read_text(path)
    is_json = path.suffix.lower() in JSON_SUFFIXES
    for line, record in json_records(path, text) if is_json else [(1, text)]:
        place = f"{path}, line {line}"
        content = record.get("text") if isinstance(record, dict) else record
        if not isinstance(content, str):
            try:
                yield Document(read_conversation(record, place), place)
            except CloverError as error:
                raise CloverError(
                    f'{error} Plain text goes in {{"text": "..."}}, or in a .txt file.'
                ) from None
        elif content := content.strip():
            for at in range(0, len(content), DOCUMENT_CHARACTERS):
                yield Document(content[at : at + DOCUMENT_CHARACTERS], place)


def builtin_documents() -> list[Document]:
    """Prose, data and chats from calibration.toml, `tune-drafter`'s requests, and an agent at work on our source."""
    material, prompts = (
        tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))
        for name in ("calibration.toml", "prompts.toml")
    )
    contents = [
        *material["documents"],
        *map(_chat, material["chats"]),
        *("\n\n".join(prompts[name]) for name in ("code", "reasoning", "writing", "agent")),
        *_source_files(),
    ]
    return [Document(content, "The built-in calibration text") for content in contents]


def _chat(chat: dict[str, Any]) -> Conversation:
    messages = tuple(
        Message(
            turn["role"],
            turn.get("content", ""),
            turn.get("reasoning", ""),
            (ToolCall(**turn["call"]),) if "call" in turn else (),
        )
        for turn in chat["messages"]
    )
    return Conversation(messages, TOOLS if chat.get("tools") else ())


def _source_files() -> Iterator[str | Conversation]:
    """The starts of files from all over this package. Some of the Python is read through a tool."""
    for pattern, count in SOURCE_FILES.items():
        paths = sorted(
            path for path in PACKAGE.rglob(pattern) if path.stat().st_size > SOURCE_CHARACTERS // 2
        )
        for index in range(count):
            path = paths[index * len(paths) // count]
            name, text = path.relative_to(PACKAGE).as_posix(), path.read_text(encoding="utf-8")
            if index % 3 < 2:
                yield text[:SOURCE_CHARACTERS]
                continue
            messages = (
                Message("system", AGENT),
                Message("user", f"What is {name} for?"),
                Message("assistant", tool_calls=(ToolCall("read", {"path": name}),)),
                Message("tool", text[:SOURCE_CHARACTERS]),
                Message("assistant", ast.get_docstring(ast.parse(text)) or ""),
            )
            yield Conversation(messages, TOOLS)
