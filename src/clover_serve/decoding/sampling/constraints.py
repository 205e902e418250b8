"""Limits on which tokens a reply may take: biases, a grammar and a thinking budget.

They act on the target's logits alone. A draft that breaks one differs from the target's draw and is rejected
like any other, so drafting stays on and the reply is the same in every lossless mode.
"""

import math
import threading
import time
from functools import cached_property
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

_LIMITS = llguidance.LLParserLimits(  # with the default fuel, they stop a mask at about 15 ms
    initial_lexer_fuel=4_000_000,  # what compiling leaves of it pays for a rebuilt matcher's catching up
    max_items_in_row=10_000,  # an optional property takes four
    step_max_items=200_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_TOO_SLOW = "it is too ambiguous to match"
_FIRST_DETOUR = 16  # tokens
_MOST_SECONDS = 2  # of the processor, that following a grammar may take for one token
_MOST_FORCED = 1024  # tokens in a row that a grammar may dictate, beyond its own length


class Grammars:
    """A model's compiler of grammars. Any thread may use it.

    The first grammar builds a trie of the vocabulary, which takes about 2 s and 200 MB for Qwen's.
    """

    def __init__(self, tokenizer: Path | None, vocabulary: int, stop_ids: frozenset[int]) -> None:
        self._path, self.vocabulary, self.stop_ids = tokenizer, vocabulary, stop_ids
        self._building = threading.Lock()

    def load(self) -> None:
        """Build the token trie now. That holds Python's lock for a second or two, which would freeze every stream."""
        if self._path and self._path.is_file():
            _ = self._tokenizer

    def compile(self, grammar: str) -> llguidance.LLMatcher:
        """Raises RequestError. Other threads run meanwhile."""
        with self._building:
            tokenizer = self._tokenizer
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            message = (
                f"The reply cannot follow its grammar: {_cause(matcher)}. Send fewer or smaller schemas."
            )
            raise RequestError(message, code="invalid_json_schema")
        return matcher

    @cached_property
    def short_tokens(self) -> list[int]:
        """The single bytes and the control tokens, which together can spell any reply."""
        tokenizer = self._tokenizer
        singles = (tokenizer.tokenize_bytes(bytes([byte])) for byte in range(255))  # 255 is not in UTF-8
        controls = filter(tokenizer.is_special_token, range(self.vocabulary))
        return sorted({*(tokens[0] for tokens in singles if len(tokens) == 1), *controls} - self.stop_ids)

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        if self._path is None or not self._path.is_file():
            raise CloverError("A grammar needs the model's tokenizer.json, which is missing.")
        text = self._path.read_text(encoding="utf-8")
        return llguidance.LLTokenizer(text, n_vocab=self.vocabulary, eos_token=sorted(self.stop_ids) or None)


class GrammarMatcher:
    """One reply's place in its grammar.

    llguidance gives up for good on a mask that costs too much. The matcher is then rebuilt, and for a while offers
    only short tokens, which are cheap to try one by one. So the reply slows down, and still fits.
    """

    def __init__(
        self, grammar: str, grammars: Grammars, compiled: llguidance.LLMatcher | None = None
    ) -> None:
        self._grammar, self._grammars = grammar, grammars
        self._matcher = compiled.deep_copy() if compiled else grammars.compile(grammar)
        self._tokens: list[int] = []
        self._detour, self._detour_end = _FIRST_DETOUR, 0
        self._deadline = math.inf
        self._last_choice = 0  # how many tokens there were when the grammar last left a choice

    def mask(self) -> npt.NDArray[np.bool_]:
        """Which tokens may come next. Raises RequestError at a dead end, or if finding them takes too long."""
        self._deadline = time.thread_time() + _MOST_SECONDS
        mask, grammars = self._mask(), self._grammars
        self._check_time()
        if np.count_nonzero(mask[grammars.short_tokens]) > 1 or mask[list(grammars.stop_ids)].any():
            self._last_choice = len(self._tokens)
        if len(self._tokens) - self._last_choice > len(self._grammar) + _MOST_FORCED:
            raise _cannot_follow("it has a dead end, where it dictates text for ever")
        if not mask.any():
            raise _cannot_follow(
                _TOO_SLOW if "too many" in _cause(self._matcher).lower() else "it has a dead end"
            )
        return mask

    def _mask(self) -> npt.NDArray[np.bool_]:
        size = self._grammars.vocabulary
        if len(self._tokens) >= self._detour_end:
            bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
            if not self._matcher.is_error():
                return np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
            self._rebuild()
        mask = self._short_mask()
        if self._matcher.is_error():
            self._rebuild()
            mask = self._short_mask()
        return mask

    def consume(self, token: int) -> None:
        self._tokens.append(token)
        if not self._matcher.consume_token(token):
            self._rebuild()

    def roll_back(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        self._last_choice = min(self._last_choice, len(self._tokens))
        if count and not self._matcher.rollback(count):
            self._rebuild()

    def _short_mask(self) -> npt.NDArray[np.bool_]:
        """The short tokens that fit, or as many as there is time to find."""
        grammars, matcher = self._grammars, self._matcher
        mask = np.zeros(grammars.vocabulary, dtype=np.bool_)
        mask[list(grammars.stop_ids)] = found = matcher.is_accepting()
        deadline = time.thread_time() + MASK_SECONDS
        for token in grammars.short_tokens:
            if matcher.validate_tokens([token]):
                mask[token] = found = True
            self._check_time()
            if found and time.thread_time() > deadline:
                break
        return mask

    def _rebuild(self) -> None:
        """A copy would share the failed lexer, and its states, of which a long reply can make too many."""
        self._deadline = time.thread_time() + _MOST_SECONDS
        self._matcher = self._grammars.compile(self._grammar)
        for token in self._tokens:
            self._matcher.consume_token(token)
            self._check_time()
        self._detour_end = len(self._tokens) + self._detour
        self._detour *= 2

    def _check_time(self) -> None:
        """Every other stream waits meanwhile."""
        if time.thread_time() > self._deadline:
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
    message = f"The reply cannot follow its grammar: {cause}. Correct the grammar or the schema."
    return RequestError(message, code="invalid_json_schema")
