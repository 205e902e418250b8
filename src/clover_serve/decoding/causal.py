"""Left-to-right decoding, with or without drafts: the `causal`, `dflash`, `spec` and `auto` modes."""

import mlx.core as mx

from ..model.segment import Passes, Trace
from ..model.state import int32
from .drafters.base import Drafter
from .sampler import Chain, Rule
from .sequence import Sequence

LAST_ROW = slice(-1, None)


def decode_causal(seq: Sequence, drafter: Drafter, rule: Rule, first_rule: Rule) -> Passes[None]:
    yield from first_token(seq, drafter, first_rule)
    while not seq.reply.finish:
        yield from cycle(seq, drafter, rule)


def cycle(seq: Sequence, drafter: Drafter, rule: Rule) -> Passes[None]:
    """Draft, verify, and keep what the target agrees with."""
    chain = yield from drafter.propose(seq)
    trace = yield seq.verify(chain)
    verdict = seq.judge(rule, trace, chain, seq.state.length)
    # So far this cycle is only a graph. The last one must end before it starts: MLX would copy a whole
    # KV cache rather than write to one that the device is still reading.
    seq.reply.collect()
    if not seq.reply.finish:
        absorbed = drafter.absorb_step(seq, trace)
        seq.state.commit_step(trace, verdict.size)
        seq.advance(trace, chain, verdict, absorbed)


def first_token(seq: Sequence, drafter: Drafter, rule: Rule) -> Passes[None]:
    trace = yield from prefill(seq, drafter, LAST_ROW)
    chain = Chain(seq.anchor, int32(1))
    seq.advance(trace, chain, seq.judge(rule, trace, chain, int32(seq.least_position)))
    seq.reply.collect()


def prefill(seq: Sequence, drafter: Drafter, last_logits: slice | None) -> Passes[Trace]:
    """Commit the prompt, chunk by chunk. Returns the last chunk's trace."""
    prompt, start = seq.settings.prompt, 0
    while True:
        end = seq.chunking.end(start, len(prompt))
        last = end == len(prompt)
        trace = yield seq.segment("chunk", int32(*prompt[start:end]), start, last_logits if last else None)
        seq.state.commit_chunk(trace, end)
        drafter.absorb_chunk(trace, start)
        if last:
            return trace
        mx.eval(seq.state.arrays)
        start = end
