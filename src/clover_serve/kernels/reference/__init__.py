"""Every operation in stock MLX. This is the specification of the tuned back ends, and their fallback.

Activations are [rows, features] in one float type. Norms, gates, softmaxes and sums inside an operation are
float32. Counts and positions are int32 arrays of shape [1], as they may not have been computed yet.
"""

from .attention import attend, attend_chunk, pack_heads, split_context, split_heads
from .batched import attend_batch, attend_shared, delta_batch, draw_batch, split_batch
from .dense import add_norm, embed, gated_linear, linear, precise_linear, router_linear
from .drafting import conv_in, conv_out_norm, select_chain
from .moe import experts, route
from .recurrence import delta_chunk, delta_preview, delta_step
from .sampling import draw, logsumexp, penalize, shortlist

__all__ = [
    "add_norm",
    "attend",
    "attend_batch",
    "attend_chunk",
    "attend_shared",
    "conv_in",
    "conv_out_norm",
    "delta_batch",
    "delta_chunk",
    "delta_preview",
    "delta_step",
    "draw",
    "draw_batch",
    "embed",
    "experts",
    "gated_linear",
    "linear",
    "logsumexp",
    "pack_heads",
    "penalize",
    "precise_linear",
    "route",
    "router_linear",
    "select_chain",
    "shortlist",
    "split_batch",
    "split_context",
    "split_heads",
]
