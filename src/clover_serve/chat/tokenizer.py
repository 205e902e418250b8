"""Text to tokens and back, with the model's own tokenizer.json."""

import codecs
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import tokenizers

from clover_serve.chat.limits import LONG_PROMPT, MAX_COUNTED_TOKENS, check_characters
from clover_serve.util.errors import CloverError, too_long

THINK, END_THINK = "<think>", "</think>"
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
TURN = "<|im_start|>"
IMAGE = "<|image_pad|>"

_SLICE, _LONGEST_SLICE = 2**14, 2**16  # characters
_WORD_END = re.compile(r'(?<=[^\W_])[ \n,.":\uff0c\u3002]|(?<=[a-z])[0-9]')
_SURROGATE = re.compile("[\ud800-\udfff]")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible byte as itself, and the others as the characters from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()


class Tokenizer:
    """A byte-level tokenizer that can tell a template's control tokens from a user's look-alikes.

    Every added token counts as a control token, since `<think>` and `<tool_call>` are not flagged special.
    """

    def __init__(self, full: tokenizers.Tokenizer) -> None:
        self._full = full
        self._plain = tokenizers.Tokenizer(full.model)  # the same pipeline, without the added tokens
        self._plain.normalizer = full.normalizer
        self._plain.pre_tokenizer = full.pre_tokenizer

        added = full.get_added_tokens_decoder()
        self._control_ids: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self._added = frozenset(added)
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._controls = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._longest_control = max(map(len, longest_first), default=0)
        # Lone surrogates are not text, so no quoted string can hold one of these by itself.
        initials = sorted({control[0] for control in self._control_ids})
        self._stand_ins = {initial: chr(0xD800 + n) for n, initial in enumerate(initials)}

        self._bytes: dict[int, bytes] = {id_: token.content.encode() for id_, token in added.items()}
        markup = (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL)
        self._silent = {id_ for id_, token in added.items() if token.special and token.content not in markup}
        # The tokens that may be part of a code fence.
        self.fence_marks = tuple(
            sorted(id_ for text, id_ in full.get_vocab().items() if "``" in text or "~~" in text)
        )

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        # transformers would rebuild the pipeline from the class named in tokenizer_config.json.
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise CloverError(f"{path} is missing; copy it from the model's own repository.")
        try:
            full = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise CloverError(f"{path} cannot be read ({error}); download it again.") from error
        if not isinstance(full.decoder, tokenizers.decoders.ByteLevel):
            raise CloverError(f"{path} is not a byte-level tokenizer; use the one that came with the model.")
        full.no_truncation()
        full.no_padding()
        return cls(full)

    def control_id(self, control: str) -> int | None:
        return self._control_ids.get(control)

    def is_control(self, token: int) -> bool:
        return token in self._added

    def is_plain(self, text: str) -> bool:
        """Whether no control token can begin inside it, whatever follows."""
        tails = [text[start:] for start in range(len(text))]
        return not any(
            tail.startswith(control) or control.startswith(tail)
            for tail in tails
            for control in self._control_ids
        )

    def encode(self, text: str, context: int | None = None) -> list[int]:
        """Encode a raw prompt, in which the spelling of a control token is that token."""
        return self._in_slices(text, context, lambda piece: _encode(self._full, [_well_formed(piece)])[0])

    def quote(self, text: str) -> str:
        """Hide each character that could begin a control token, even one that a template would complete."""
        text = _well_formed(text)
        for initial, stand_in in self._stand_ins.items():
            text = text.replace(initial, stand_in)
        return text

    def encode_quoted(self, text: str, context: int | None = None) -> list[int]:
        """Encode a rendered template: its own control tokens count, and what was quoted is plain text."""
        return self._in_slices(text, context, self._encode_quoted)

    def _in_slices(self, text: str, context: int | None, encode: Callable[[str], list[int]]) -> list[int]:
        """Encoding takes over 200 times a text's memory. Given a `context`, it stops once far beyond it."""
        most = math.inf
        if context:
            check_characters(len(text))
            most = 2 * context if len(text) > LONG_PROMPT else max(2 * context, MAX_COUNTED_TOKENS)
        tokens: list[int] = []
        start = 0
        while start < len(text):
            end = self._slice_end(text, start)
            tokens += encode(text[start:end])
            if context and len(tokens) > most:
                raise too_long(len(tokens) * len(text) // end, context)
            start = end
        return tokens

    def _slice_end(self, text: str, start: int) -> int:
        """The end of a word, which no token crosses. Only a run with no such end is cut elsewhere."""
        word_end = _WORD_END.search(text, start + _SLICE, start + _LONGEST_SLICE)
        end = word_end.start() if word_end else min(start + _LONGEST_SLICE, len(text))
        nearby = self._controls.finditer(text, end - self._longest_control, end + self._longest_control)
        return next((control.end() for control in nearby if control.start() < end < control.end()), end)

    def _encode_quoted(self, text: str) -> list[int]:
        pieces = self._controls.split(text)  # text, control, text, ... text
        first, *rest = _encode(self._plain, [self._unquote(piece) for piece in pieces[::2]])
        for control, ids in zip(pieces[1::2], rest, strict=True):
            first.append(self._control_ids[control])
            first.extend(ids)
        return first

    def _unquote(self, text: str) -> str:
        for initial, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, initial)
        return text

    def decode(self, tokens: Sequence[int]) -> str:
        """The text that would encode to these tokens, control tokens included."""
        return b"".join(map(self.spelling, tokens)).decode(errors="replace")

    def spelling(self, token: int) -> bytes:
        """The token's bytes, which may be part of a character. An id with no token has none."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = bytes(_BYTE_OF[c] for c in self._full.id_to_token(token) or "")
        return known

    def reply_bytes(self, token: int) -> bytes:
        """What the token adds to a reply: nothing if it is special, unless the reply's parser needs it."""
        return b"" if token in self._silent else self.spelling(token)

    def silent_text(self, token: int) -> str | None:
        """The spelling of a special token, which adds no text to a reply."""
        return self._bytes[token].decode() if token in self._silent else None

    def last_thinking_tag(self, prompt: Sequence[int]) -> str | None:
        tags = {self._control_ids.get(tag): tag for tag in (THINK, END_THINK)}
        return next((tags[token] for token in reversed(prompt) if token in tags), None)


class Detokenizer:
    """Decodes a reply as it grows. The bytes of an unfinished character wait for the rest."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.reply_bytes(token))

    @property
    def unfinished(self) -> bool:
        """Whether the last token ended inside a character."""
        return bool(self._utf8.getstate()[0])

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def _encode(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    # The batch call releases the GIL, which the engine's thread needs.
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def _well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, as when a client cuts a tool's output inside an emoji."""
    return _SURROGATE.sub("\ufffd", text)
