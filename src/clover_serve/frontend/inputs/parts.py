"""The parts of a message, in every protocol's spelling: text, images, files and search results."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar
from urllib.parse import unquote_to_bytes

from pydantic import BeforeValidator, Field

from clover_serve.chat.conversation import (
    JsonObject,
    Message,
    Piece,
    Role,
    SentFile,
    SentImage,
    UnreadableMedia,
    cannot_see,
    framed,
)
from clover_serve.frontend.inputs.base import BodyObject, Many, or_text, spelled, text_within

IMAGE_TYPES = ("image_url", "input_image", "image")
FILE_TYPES = ("file", "input_file", "document", "container_upload")
_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)


class Source(BodyObject):
    """Where an image or a file is. A string stands for its `url`. Only inline data is read."""

    type: str = Field(default="base64", description="`text` if `data` is plain text.")
    data: str | None = spelled(
        "data", "file_data", "url", "text", description="Base64, bare or in a `data:` URL."
    )
    filename: str = Field(default="", description="The file's name, which the model is shown.")
    content: "ContentParts" = Field(default=[], description="A document that is given as parts.")

    def as_piece(self, *, image: bool, name: str, context: str) -> SentImage | SentFile:
        """What a `data:` URL says of itself counts for more than the part that it came in."""
        data = self.data
        if head := _DATA_URL.match(data or ""):
            kind, data = head[1].lower(), head.string[head.end() :]
            if not kind.endswith(";base64"):
                data = base64.b64encode(unquote_to_bytes(data.encode(errors="replace"))).decode()
            if kind.startswith(("image/", "text/", "application/pdf")):
                image = kind.startswith("image/") and not kind.startswith("image/svg")
        elif data and (":" in data[:256] or "." in data[:256]):  # a URL or a path: base64 has neither
            data = None
        return SentImage(data) if image else SentFile(data, name or self.filename, context)


SourceOrUrl = Annotated[
    Source,
    BeforeValidator(
        lambda sent: {"url": sent} if isinstance(sent, str) else sent, json_schema_input_type=str | Source
    ),
]


class ContentPart(BodyObject):
    """A piece of a message. The model is told of one whose type is unknown, and that it cannot see it."""

    known_types: ClassVar[tuple[str, ...]] = (
        *("text", "refusal", "search_result", "tool_reference", "compaction"),
        *IMAGE_TYPES,
        *FILE_TYPES,
    )

    type: str = Field(default="text", description="`text`, an image, a file, or a `search_result`.")
    text: str | None = spelled("text", "refusal", "tool_name", description="The text.")
    source: SourceOrUrl = spelled(
        *("source", "image_url", "file", "file_data"),
        default=None,
        description="An image or a file; or where a search result is from.",
    )
    title: str = spelled("title", "filename", default="", description="The name of a file or a result.")
    context: str = Field(default="", description="What the model should know about a document.")
    content: "ContentParts" = Field(
        default=[], description="The parts of a search result or a tool's result."
    )

    @classmethod
    def _unknown(cls, kind: str, sent: JsonObject) -> JsonObject:
        has_text = (text := text_within(sent)) or sent.get("text") == ""
        return {"type": kind} | ({"text": text} if has_text else {})

    @property
    def is_opaque(self) -> bool:
        """Whether its type is unknown, and it holds no text."""
        return self.text is None and self.type not in self.known_types

    def pieces(self) -> Iterator[Piece]:
        source = self.source or Source()
        if self.type == "search_result":
            yield framed(text_of(self.content), name=self.title, source=source.data or "")
        elif self.type in FILE_TYPES and source.type in ("text", "content"):
            inner = [piece for part in source.content for piece in part.pieces()]
            texts = [source.data] if source.data else [piece for piece in inner if isinstance(piece, str)]
            yield framed("\n".join(texts), name=self.title, context=self.context)
            yield from (piece for piece in inner if not isinstance(piece, str))
        elif self.type in IMAGE_TYPES + FILE_TYPES:
            yield source.as_piece(image=self.type in IMAGE_TYPES, name=self.title, context=self.context)
        elif not self.is_opaque:
            yield self.text or text_of(self.content)
        elif media := re.search("audio|video", self.type):
            yield UnreadableMedia(media[0])
        else:
            yield cannot_see(f"part of the type {self.type!r:.80}", "this server does not know that type")


def _as_part(sent: Any) -> Any:
    """A part with its type, which a string or an object with one telling key may leave out. Other data is text."""
    if not isinstance(sent, dict):
        return {"text": sent} if isinstance(sent, str) else sent
    if sent.get("type") or not sent or "text" in sent:
        return sent
    kind = next(
        (key for key in ("image_url", "file", "input_audio", "video_url", "refusal") if key in sent), None
    )
    return sent | {"type": kind} if kind else {"text": json.dumps(sent, ensure_ascii=False)}


ContentParts = Annotated[
    Many[Annotated[ContentPart, BeforeValidator(_as_part)]], or_text(list[ContentPart], "text")
]
Source.model_rebuild()
ContentPart.model_rebuild()


def message_of(role: Role, parts: Sequence[ContentPart], separator: str = "\n", **more: Any) -> Message:
    """`separator` goes between two texts."""
    # A note in the assistant's own turn would teach it to write such notes.
    sent = [
        piece for part in parts if not (role == "assistant" and part.is_opaque) for piece in part.pieces()
    ]
    pieces = sent[:1]
    for before, piece in pairwise(sent):
        pieces.append(separator + piece if isinstance(before, str) and isinstance(piece, str) else piece)
    text = "".join(piece if isinstance(piece, str) else cannot_see(piece.label) for piece in pieces)
    all_text = all(isinstance(piece, str) for piece in pieces)
    return Message(role, text, pieces=() if all_text else tuple(pieces), **more)


def text_of(parts: Sequence[ContentPart], separator: str = "\n") -> str:
    return message_of("assistant", parts, separator).content
