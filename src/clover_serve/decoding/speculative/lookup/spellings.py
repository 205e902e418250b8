"""What prompt lookup knows about tokens: their text, and which of them are words."""

import string
import zlib
from typing import Protocol

import numpy as np
import numpy.typing as npt

Tokens = npt.NDArray[np.int32]

MOST_IDS = 2**20
NOT_LETTERS = bytes(byte for byte in range(128) if chr(byte) not in string.ascii_letters)


class TextCodec(Protocol):
    """The part of a tokenizer that lookup uses."""

    def encode(self, text: str, /) -> list[int]: ...

    def spelling(self, token: int, /) -> bytes: ...


class Ciphers:
    """The codec of a model with no tokenizer. Each token is a character, so only verbatim copies are found."""

    FIRST = 0x10000

    def encode(self, text: str) -> list[int]:
        return [ord(character) - self.FIRST for character in text]

    def spelling(self, token: int) -> bytes:
        return chr(self.FIRST + token).encode()


class Spellings:
    """Tables by token id. A token is entered when `decode` first meets it, which spares the start-up."""

    def __init__(self, codec: TextCodec) -> None:
        self._codec = codec
        self._texts: dict[int, bytes] = {}
        self.lengths = np.zeros(MOST_IDS, dtype=np.int32)
        self.words = np.zeros(MOST_IDS, dtype=np.uint32)  # a hash of the letters alone; 0 if it is no word
        self.ends_line = bytearray(MOST_IDS)

    def encode(self, text: bytes) -> list[int]:
        """The tokens of as much of the text as is whole characters."""
        return self._codec.encode(text.decode(errors="ignore"))

    def decode(self, tokens: list[int]) -> bytes:
        try:
            return b"".join(map(self._texts.__getitem__, tokens))
        except KeyError:
            for token in set(tokens).difference(self._texts):
                self._enter(token)
            return self.decode(tokens)

    def _enter(self, token: int) -> None:
        text = self._texts[token] = self._codec.spelling(token)
        letters = text.translate(None, NOT_LETTERS)
        self.lengths[token] = len(text)
        self.words[token] = zlib.crc32(letters) if len(letters) > 1 else 0
        self.ends_line[token] = b"\n" in text or text.endswith((rb"\n", b"\\"))
