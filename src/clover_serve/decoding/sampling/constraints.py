"""Limits on which tokens a reply may take: biases, a grammar and a thinking budget.

They act on the target's logits alone. A draft that breaks one differs from the target's draw and is rejected
like any other, so drafting stays on and the reply is the same in every lossless mode.
"""

from functools import cached_property
from pathlib import Path

import llguidance
import mlx.core as mx
import numpy as np
import numpy.typing as npt

from clover_serve.util.errors import CloverError
from .params import ResolvedParams

Allowed = npt.NDArray[np.bool_]  # [rows, vocabulary]


class Grammars:
    """A model's factory of grammar matchers. Its token trie takes a second to build, so it is built at first use."""

    def __init__(self, tokenizer: Path | None, vocabulary: int, stop_ids: frozenset[int]) -> None:
        self._path, self.vocabulary, self.stop_ids = tokenizer, vocabulary, stop_ids

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        if self._path is None or not self._path.is_file():
            raise CloverError("A grammar needs the model's tokenizer.json, which is missing.")
        text = self._path.read_text(encoding="utf-8")
        return llguidance.LLTokenizer(text, n_vocab=self.vocabulary, eos_token=sorted(self.stop_ids) or None)

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)


class LogitConstraints:
    """One reply's limits. It follows the reply that it is shown, which may only grow."""

    def __init__(self, settings: ResolvedParams, grammars: Grammars) -> None:
        self._vocabulary, self._stop_ids = grammars.vocabulary, grammars.stop_ids
        self._matcher = None if settings.grammar is None else grammars.matcher(settings.grammar)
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

    def apply(self, logits: mx.array, allowed: Allowed | None) -> mx.array:
        if self._bias is not None:
            logits = (logits + self._bias).astype(logits.dtype)
        return logits if allowed is None else mx.where(mx.array(allowed.view(np.uint8)), logits, -mx.inf)

    def allowed(self, reply: list[int], drafts: list[int]) -> Allowed:
        """What may follow the reply, and then each draft. Rows after a forbidden draft allow anything."""
        self.follow(reply)
        rows = np.ones((len(drafts) + 1, self._vocabulary), dtype=np.bool_)
        matcher, budget, consumed = self._matcher, self._budget, 0
        for index, (row, draft) in enumerate(zip(rows, [*drafts, None], strict=True)):
            if matcher:
                bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
                check(matcher)
                row[:] = np.unpackbits(bits, count=row.size, bitorder="little")
            if budget and len(reply) + index >= budget.tokens and row[budget.end_id]:
                row[:] = np.arange(row.size) == budget.end_id
            if draft is None or not row[draft] or draft in self._stop_ids:
                break
            if matcher:
                consumed += matcher.consume_token(draft)
            if budget and draft == budget.end_id:
                budget = None
        if matcher and consumed:
            matcher.rollback(consumed)
        return rows

    def follow(self, reply: list[int]) -> None:
        for token in reply[self._followed :]:
            if self._budget and token == self._budget.end_id:
                self._budget = None
            if self._matcher:
                self._matcher.consume_token(token)
                check(self._matcher)
                if token in self._stop_ids:  # with `ignore_eos`, what follows is free
                    self._matcher = None
        self._followed = len(reply)


def check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        raise CloverError(f"The reply cannot follow its grammar: {matcher.get_error().splitlines()[0]}")
