"""The parts of a message, in every protocol's spelling: text, images, files and search results."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from clover_serve.chat.conversation import (
    Message,
    Piece,
    Role,
    SentFile,
    SentImage,
    UnreadableMedia,
    cannot_see,
    framed,
)
from clover_serve.frontend.inputs.base import BodyObject, Many, or_text, spelled

IMAGE_TYPES = ("image_url", "input_image", "image")
FILE_TYPES = ("file", "input_file", "document", "container_upload")
_DATA_URL = re.compile(r"\s*data:([^,]{0,256});base64,", re.IGNORECASE)


class Source(BodyObject):
    """Where an image or a file is. A string stands for its `url`. Only inline data is read."""

    type: str = Field(default="base64", description="`text` if `data` is plain text.")
    data: str | None = spelled("data", "file_data", "url", description="Base64, bare or in a `data:` URL.")
    filename: str = Field(default="", description="The file's name, which the model is shown.")
    content: "ContentParts" = Field(default=[], description="A document that is given as parts.")

    def as_piece(self, *, image: bool, name: str, context: str) -> SentImage | SentFile:
        """What a `data:` URL says of itself counts for more than the part that it came in."""
        data = self.data
        if head := _DATA_URL.match(data or ""):
            kind, data = head[1].lower(), head.string[head.end() :]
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
        elif self.text is not None or self.type in self.known_types:
            yield self.text or text_of(self.content)
        elif media := re.search("audio|video", self.type):
            yield UnreadableMedia(media[0])
        else:
            yield cannot_see(f"part of the type {self.type!r:.80}", "this server does not know that type")


ContentParts = Annotated[
    Many[
        Annotated[
            ContentPart, BeforeValidator(lambda part: {"text": part} if isinstance(part, str) else part)
        ]
    ],
    or_text(list[ContentPart], "text"),
]
Source.model_rebuild()
ContentPart.model_rebuild()


def message_of(role: Role, parts: Sequence[ContentPart], separator: str = "\n", **more: Any) -> Message:
    """`separator` goes between two texts."""
    sent = [piece for part in parts for piece in part.pieces()]
    pieces = sent[:1]
    for before, piece in pairwise(sent):
        pieces.append(separator + piece if isinstance(before, str) and isinstance(piece, str) else piece)
    text = "".join(piece if isinstance(piece, str) else cannot_see(piece.label) for piece in pieces)
    all_text = all(isinstance(piece, str) for piece in pieces)
    return Message(role, text, pieces=() if all_text else tuple(pieces), **more)


def text_of(parts: Sequence[ContentPart], separator: str = "\n") -> str:
    return message_of("assistant", parts, separator).content
