"""Limits on which tokens a reply may take: biases, a grammar and a thinking budget.

They act on the target's logits alone. A draft that breaks one differs from the target's draw and is rejected
like any other, so drafting stays on and the reply is the same in every lossless mode.
"""

import math
import threading
import time
from functools import cached_property, partial
from pathlib import Path

import llguidance
import mlx.core as mx
import numpy as np
import numpy.typing as npt

from clover_serve.core import ThinkingBudget
from clover_serve.util.errors import CloverError, RequestError
from .params import ResolvedParams

Allowed = npt.NDArray[np.bool_]  # [rows, vocabulary]

MASK_SECONDS = 0.01
"""Once a cycle's masks have taken this much of the processor, its later drafts are not verified."""

_FUEL = 200_000  # of the lexer, for one mask: about 15 ms
_DETOUR_FUEL = 2_000_000  # a detour is the last resort
_limits = partial(
    llguidance.LLParserLimits,
    initial_lexer_fuel=4_000_000,
    max_items_in_row=10_000,  # an optional property takes four
    step_max_items=200_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_TOO_SLOW = "it is too ambiguous to match"
_FIRST_DETOUR = 16  # tokens
_MOST_SECONDS = 2  # of the processor, for one mask or one rebuild. Every other stream waits meanwhile
_MOST_FORCED = 1024  # tokens in a row that a grammar may dictate, beyond its own length


class ShortTokens:
    """A vocabulary's single bytes and control tokens, which together can spell any reply, under their own ids.

    It has the attributes that llguidance asks of a tokenizer.
    """

    bos_token_id = None

    def __init__(self, whole: llguidance.LLTokenizer, stop_ids: frozenset[int]) -> None:
        self._whole, self.eos_token_id = whole, whole.eos_token
        singles = {byte: whole.tokenize_bytes(bytes([byte])) for byte in range(255)}  # 255 is not in UTF-8
        self._by_byte = {byte: tokens[0] for byte, tokens in singles.items() if len(tokens) == 1}
        self.special_token_ids = list(filter(whole.is_special_token, range(whole.vocab_size)))
        self.ids = sorted({*self._by_byte.values(), *self.special_token_ids, *stop_ids})
        self.tokens = [b""] * whole.vocab_size
        for token in self.ids:
            self.tokens[token] = whole.decode_bytes([token])

    def __call__(self, text: bytes) -> list[int]:
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]

    def spelling(self, token: int) -> list[int]:
        return [token] if self.tokens[token] else self(self._whole.decode_bytes([token]))


class Grammars:
    """A model's compiler of grammars. Any thread may use it.

    The first grammar builds a trie of the vocabulary, which takes about 2 s and 200 MB for Qwen's.
    """

    def __init__(self, tokenizer: Path | None, vocabulary: int, stop_ids: frozenset[int]) -> None:
        self._path, self.vocabulary, self.stop_ids = tokenizer, vocabulary, stop_ids
        self._building = threading.Lock()

    def compile(self, grammar: str, *, bytewise: bool = False) -> llguidance.LLMatcher:
        """Raises RequestError. Other threads run meanwhile. A `bytewise` matcher knows only the short tokens."""
        with self._building:
            tokenizer = self._short_tokenizer if bytewise else self._tokenizer
        limits = _limits(step_lexer_fuel=_DETOUR_FUEL if bytewise else _FUEL)
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise _cannot_follow(_cause(matcher))
        return matcher

    @cached_property
    def short_tokens(self) -> ShortTokens:
        return ShortTokens(self._tokenizer, self.stop_ids)

    @cached_property
    def _short_tokenizer(self) -> llguidance.LLTokenizer:
        wrapper = llguidance.TokenizerWrapper(self.short_tokens)
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self.stop_ids) or None, slices=[])

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        if self._path is None or not self._path.is_file():
            raise CloverError("A grammar needs the model's tokenizer.json, which is missing.")
        text = self._path.read_text(encoding="utf-8")
        return llguidance.LLTokenizer(text, n_vocab=self.vocabulary, eos_token=sorted(self.stop_ids) or None)


class GrammarMatcher:
    """One reply's place in its grammar.

    llguidance gives up for good on a mask that costs too much. The reply then takes a detour, on a new matcher that
    knows only the short tokens and whose masks are cheap. So the reply slows down, and still fits.
    """

    def __init__(
        self, grammar: str, grammars: Grammars, compiled: llguidance.LLMatcher | None = None
    ) -> None:
        self._grammar, self._grammars = grammar, grammars
        self._matcher = compiled.deep_copy() if compiled else grammars.compile(grammar)
        self._tokens: list[int] = []
        self._detour_end: int | None = None  # the length of the reply at which the present detour ends
        self._next_detour = _FIRST_DETOUR
        self._last_choice = 0  # the length of the reply when the grammar last left a choice

    def mask(self) -> npt.NDArray[np.bool_]:
        """Which tokens may come next. Raises RequestError at a dead end, or if finding them takes too long."""
        grammars, length = self._grammars, len(self._tokens)
        if self._detour_end is not None and length >= self._detour_end:
            self._rebuild(detour=False)
        bits = self._bitmask()
        if self._matcher.is_error():
            self._rebuild(detour=True)
            bits = self._bitmask()
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=grammars.vocabulary, bitorder="little")
        if self._matcher.is_error() or not mask.any():
            raise _cannot_follow(
                _TOO_SLOW if "too many" in _cause(self._matcher).lower() else "it has a dead end"
            )
        if np.count_nonzero(mask[grammars.short_tokens.ids]) > 1:
            self._last_choice = length
        elif length - self._last_choice > len(self._grammar) + _MOST_FORCED:
            raise _cannot_follow("it has a dead end, where it dictates text for ever")
        return mask.view(np.bool_)

    def consume(self, token: int) -> None:
        self._tokens.append(token)
        if not self._matcher.consume_tokens(self._spelt([token])):
            self._rebuild(detour=True)

    def roll_back(self, count: int) -> None:
        kept = len(self._tokens) - count
        taken_back = self._spelt(self._tokens[kept:])
        del self._tokens[kept:]
        self._last_choice = min(self._last_choice, kept)
        if count and not self._matcher.rollback(len(taken_back)):
            self._rebuild(detour=True)

    def _bitmask(self) -> bytes:
        """Under an ambiguous grammar each mask costs more than the last, in work that llguidance does not count."""
        deadline = time.thread_time() + _MOST_SECONDS
        bits = self._matcher.compute_bitmask()
        if time.thread_time() > deadline:
            raise _cannot_follow(_TOO_SLOW)
        return bits

    def _spelt(self, tokens: list[int]) -> list[int]:
        """The tokens as the present matcher takes them."""
        if self._detour_end is None:
            return tokens
        return [short for token in tokens for short in self._grammars.short_tokens.spelling(token)]

    def _rebuild(self, *, detour: bool) -> None:
        """Start a new matcher, as a copy would share the failed lexer, and bring it to the same place.

        Until its first mask, a matcher has no limit on its work. So it is given only tokens that a mask has allowed.
        """
        self._matcher = self._grammars.compile(self._grammar, bytewise=detour)
        self._detour_end = len(self._tokens) + self._next_detour if detour else None
        self._next_detour *= 2 if detour else 1
        deadline = time.thread_time() + _MOST_SECONDS
        for token in self._spelt(self._tokens):
            self._matcher.consume_token(token)
            if time.thread_time() > deadline:
                raise _cannot_follow(_TOO_SLOW)


class LogitConstraints:
    """One reply's limits. It follows the reply that it is shown, which may only grow."""

    def __init__(self, settings: ResolvedParams, grammars: Grammars) -> None:
        self._vocabulary, self._stop_ids = grammars.vocabulary, grammars.stop_ids
        self._matcher = None
        if settings.grammar is not None:
            self._matcher = GrammarMatcher(settings.grammar, grammars, settings.matcher)
        self._budget = settings.thinking_budget
        self._followed = 0
        self._bias = None
        if settings.logit_bias:
            ids, values = zip(*settings.logit_bias, strict=True)
            bias = np.zeros(self._vocabulary, dtype=np.float32)
            bias[list(ids)] = values
            self._bias = mx.array(bias)

    def binds(self, length: int) -> bool:
        """Whether any of the reply's first `length` tokens may be restricted. If so, the host must see each."""
        return self._matcher is not None or (self._budget is not None and length > self._budget.tokens)

    def tighten(self, budget: ThinkingBudget) -> None:
        """Close the reasoning, which is still open, no later than this budget does."""
        self._budget = min(budget, self._budget or budget)

    def apply(self, logits: mx.array, allowed: Allowed | None) -> mx.array:
        if self._bias is not None:
            logits = (logits + self._bias).astype(logits.dtype)
        return logits if allowed is None else mx.where(mx.array(allowed.view(np.uint8)), logits, -mx.inf)

    def allowed(self, reply: list[int], drafts: list[int], seconds: float = math.inf) -> Allowed:
        """What may follow the reply, and then each draft. Rows after a forbidden draft allow anything.

        With `seconds`, fewer rows may be returned: none once the masks have taken that long, and none from a dead
        end that only a draft leads to.
        """
        self.follow(reply)
        rows = np.ones((len(drafts) + 1, self._vocabulary), dtype=np.bool_)
        matcher, budget, consumed = self._matcher, self._budget, 0
        deadline = time.thread_time() + seconds
        for index, (row, draft) in enumerate(zip(rows, [*drafts, None], strict=True)):
            try:
                row[:] = matcher.mask() if matcher else True
            except RequestError:
                if not index or seconds == math.inf:
                    raise
                rows = rows[:index]
                break
            if budget and len(reply) + index >= budget.tokens and row[budget.end_id]:
                row[:] = np.arange(row.size) == budget.end_id
            if draft is None or not row[draft] or draft in self._stop_ids:
                break
            if matcher:
                if time.thread_time() > deadline:
                    rows = rows[: index + 1]
                    break
                matcher.consume(draft)
                consumed += 1
            if budget and draft == budget.end_id:
                budget = None
        if matcher:
            matcher.roll_back(consumed)
        return rows

    def follow(self, reply: list[int]) -> None:
        for token in reply[self._followed :]:
            if self._budget and token == self._budget.end_id:
                self._budget = None
            if token in self._stop_ids:  # with `ignore_eos`, what follows is free
                self._matcher = None
            elif self._matcher:
                self._matcher.consume(token)
        self._followed = len(reply)


def _cause(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:200]


def _cannot_follow(cause: str) -> RequestError:
    message = f"The reply cannot follow its grammar: {cause}. Correct the grammar or the schemas, or send smaller ones."
    return RequestError(message, code="invalid_json_schema")
