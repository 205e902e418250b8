"""Qwen's multi-token prediction (MTP) head: one more layer of the target's kind, which drafts a token a pass.

Its *entry* t joins the target's final row at position t with the token at t + 1, and predicts the token at t + 2.
To draft further, its own output stands in for the target's row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import Matrix
from clover_serve.model.attention import Attention
from clover_serve.model.kv_cache import KVCache
from clover_serve.model.layers import Mlp, Moe, project
from clover_serve.model.segment import ForwardOutput, Segment, join_rows, split_rows
from .common import Head, KVCacheGroup, Window, read_out


class MtpInputs(NamedTuple):
    """A draft so far, as a compiled pass takes it."""

    cache: KVCache
    length: mx.array  # int32 [1]: the cache's rows that precede the draft's first entry
    position: mx.array  # int32 [1]: that entry's
    hidden: mx.array  # [1, hidden]: what the next entry joins with its token
    projected: list[mx.array]  # the draft's entries so far, as [q | k | v] rows in one array, or none


@dataclass
class MtpState:
    """A sequence's state in the MTP head. It lasts for one cycle, and each pass adds an entry to it.

    Those entries never enter the cache: MLX would copy all of it rather than write while the device reads.
    """

    entries: MtpInputs
    head: Head


@dataclass(eq=False)
class Mtp:
    """The MTP head's network."""

    kernels: Kernels
    dtype: mx.Dtype
    eps: float
    group: KVCacheGroup
    embedding: Matrix
    embedding_norm: mx.array
    hidden_norm: mx.array
    fc: Matrix
    input_norm: mx.array
    attention: Attention
    post_norm: mx.array
    mlp: Mlp | Moe
    final_norm: mx.array
    full_head: Head
    trimmed_head: Head

    def enter(self, tokens: mx.array, hidden: mx.array) -> tuple[mx.array, mx.array]:
        """The entries' residual stream, and their [q | k | v]. With one layer, these depend on no other entry."""
        kernels = self.kernels
        embedded = kernels.embed(tokens, self.embedding, self.dtype)
        _, embedded = kernels.add_norm(embedded, None, self.embedding_norm, self.eps)
        _, hidden = kernels.add_norm(hidden, None, self.hidden_norm, self.eps)
        joined = kernels.linear(mx.concatenate([embedded, hidden], axis=-1), self.fc)
        x, u = kernels.add_norm(joined, None, self.input_norm, self.eps)
        return x, project(kernels, u, self.attention.in_proj)

    def remember(self, window: Window, tokens: mx.array, hidden: mx.array, position: mx.array) -> Window:
        """Add the entries from `position` on. Only their keys and values are needed, so the layer does not run."""
        _, projected = self.enter(tokens, hidden)
        return window.written(
            self.kernels.split_heads(projected, position, self.attention.heads)[1], position
        )

    def absorb(
        self,
        window: Window,
        last: mx.array,
        tokens: mx.array,
        final: mx.array,
        position: mx.array,
        kept: mx.array,
    ) -> tuple[Window, mx.array, mx.array]:
        """Add a verify's rows, which start at `position` and follow the final row `last`.

        Also returns all those final rows, and the last one that is kept.
        """
        recent = mx.concatenate([last, final])
        return self.remember(window, tokens, recent[:-1], position - 1), recent, recent[kept]

    def run(self, segments: Sequence[Segment]) -> list[ForwardOutput]:
        """Each segment is one token: the anchor, or the latest draft."""
        drafts: list[MtpState] = [segment.state for segment in segments]
        alone = len(segments) == 1
        forward = self.kernels.compiled(self.forward) if alone else self.forward
        results = forward(join_rows([s.tokens for s in segments]), [draft.entries for draft in drafts])
        for draft, (hidden, projected) in zip(drafts, results, strict=True):
            draft.entries = draft.entries._replace(hidden=hidden, projected=[projected])
        finals = [hidden for hidden, _ in results]
        logits = read_out(self.kernels, finals, [draft.head for draft in drafts])
        return [ForwardOutput(*rows, alone=alone) for rows in zip(logits, finals, strict=True)]

    def forward(self, tokens: mx.array, drafts: list[MtpInputs]) -> list[tuple[mx.array, mx.array]]:
        """For each draft, the new entry's output, and the projections of all its entries."""
        kernels, ones = self.kernels, [1] * len(drafts)
        x, new = self.enter(tokens, join_rows([draft.hidden for draft in drafts]))
        projected = [
            join_rows([*d.projected, row]) for d, row in zip(drafts, split_rows(new, ones), strict=True)
        ]
        mixed = []
        for draft, rows in zip(drafts, projected, strict=True):
            q, fresh = kernels.split_heads(rows, draft.position, self.attention.heads)
            mixed.append(kernels.attend(q, fresh, draft.cache.array, draft.length, rows, 0, True, None)[-1:])
        x, u = kernels.add_norm(
            x, kernels.linear(join_rows(mixed), self.attention.out_proj), self.post_norm, self.eps
        )
        _, hidden = kernels.add_norm(x, self.mlp(kernels, u), self.final_norm, self.eps)
        return list(zip(split_rows(hidden, ones), projected, strict=True))
