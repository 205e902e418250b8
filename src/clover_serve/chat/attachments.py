"""Turns a conversation's attachments into what the model can take: text, and images if it reads those.

What cannot be read is refused if the user has just sent it. Anywhere else a refusal would end an agent's run
for good, as agents resend their history, so there the model is told that it cannot see it.
"""

import hashlib
import threading
import time
from dataclasses import replace

from cachetools import LRUCache, cached

from clover_serve.chat.conversation import (
    Conversation,
    Message,
    Piece,
    SentFile,
    SentImage,
    UnreadableMedia,
    cannot_see,
    framed,
)
from clover_serve.chat.documents import UnreadableError, document_text
from clover_serve.chat.images import ImageDecoder, count_tokens
from clover_serve.chat.limits import MAX_ATTACHMENT_SECONDS, MAX_CHARACTERS
from clover_serve.core import ImageRules
from clover_serve.util.errors import RequestError

KEPT_CHARACTERS = 4 * MAX_CHARACTERS


def with_attachments_read(
    conversation: Conversation, decoder: ImageDecoder, rules: ImageRules | None, context: int
) -> Conversation:
    """The same conversation, in which all but readable images is text. Raises RequestError."""
    reader, newest = _Reader(decoder, rules, context), _newest_user_message(conversation)
    messages = list(conversation.messages)
    for at, message in reversed(list(enumerate(messages))):
        if message.pieces:
            pieces = [reader.read(piece, message, refuse=at == newest) for piece in message.pieces]
            text = "".join(piece for piece in pieces if isinstance(piece, str))
            has_images = any(isinstance(piece, SentImage) for piece in pieces)
            messages[at] = replace(message, content=text, pieces=tuple(pieces) if has_images else ())
    return replace(conversation, messages=tuple(messages))


def _newest_user_message(conversation: Conversation) -> int | None:
    """The place of the user's message that is still unanswered.

    One that follows a tool's result does not count: in Chat Completions, agents send a tool's images that way.
    """
    turns = [
        (at, message.role) for at, message in enumerate(conversation.messages) if message.role != "system"
    ]
    roles = [role for _, role in turns[-2:]]
    return turns[-1][0] if roles[-1:] == ["user"] and "tool" not in roles else None


class _Reader:
    """Reads one request's attachments, from the newest to the oldest."""

    def __init__(self, decoder: ImageDecoder, rules: ImageRules | None, context: int) -> None:
        self._decoder, self._rules = decoder, rules
        self._image_tokens_left = context
        self._deadline = time.monotonic() + MAX_ATTACHMENT_SECONDS

    def read(self, piece: Piece, message: Message, *, refuse: bool) -> str | SentImage:
        if isinstance(piece, str):
            return piece
        try:
            match piece:
                case SentFile():
                    return self._file(piece)
                case SentImage():
                    return self._image(piece, message)
                case UnreadableMedia():
                    raise UnreadableError("this model reads no audio or video")
        except UnreadableError as error:
            if not refuse:
                return cannot_see(piece.label, str(error))
            code = "invalid_image" if isinstance(piece, SentImage) else "invalid_file"
            fault = f"The attached {piece.label} cannot be read: {error}."
            raise RequestError(fault, param="messages", code=code) from None

    def _file(self, file: SentFile) -> str:
        if file.data is None:
            raise UnreadableError("it is not inline data, and this server fetches no URL and stores no file")
        if time.monotonic() > self._deadline:
            fault = (
                f"The attachments take over {MAX_ATTACHMENT_SECONDS} seconds to read; send fewer at a time."
            )
            raise RequestError(fault, param="messages", code="invalid_file")
        text, cause = _text_or_cause(file.data)
        if cause:
            raise UnreadableError(cause)
        return framed(text, name=file.name, context=file.context)

    def _image(self, image: SentImage, message: Message) -> SentImage:
        if self._rules is None:
            raise UnreadableError("this model reads no images, as it has no vision tower")
        if message.role not in ("user", "tool"):
            raise UnreadableError("only a user or a tool can send an image")
        self._image_tokens_left -= count_tokens(image, self._rules)
        if self._image_tokens_left >= 0:  # older ones cannot fit the context
            self._decoder.decode(image, self._rules)  # which shows any damage, and keeps the result
        return image


@cached(
    LRUCache(KEPT_CHARACTERS, getsizeof=lambda result: len(result[0]) + 256),
    key=lambda data: hashlib.sha256(data.encode(errors="replace")).digest(),
    lock=threading.Lock(),
)
def _text_or_cause(data: str) -> tuple[str, str]:
    """A failure is kept too, so that a slow PDF in the history is not tried again at every turn."""
    try:
        return document_text(data), ""
    except UnreadableError as error:
        return "", str(error)
