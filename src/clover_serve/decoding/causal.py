"""Left-to-right decoding, with or without drafts: every mode but `diffusion`."""

from clover_serve.model.compiling import fuses_attention
from clover_serve.model.segment import Launch, Passes
from clover_serve.model.state import int32
from .prefill import LAST_ROW, prefill
from .sampling.sampler import Chain, Rule
from .sequence import Sequence
from .speculative.base import Drafter, TargetRows


def decode_causal(seq: Sequence, drafter: Drafter, rule: Rule, first_rule: Rule) -> Passes[None]:
    if seq.reply.tokens:  # it was preempted, and has its anchor
        yield from prefill(seq, drafter, seq.min_position)
    else:
        yield from first_token(seq, drafter, first_rule)
    while not seq.reply.finish:
        yield from cycle(seq, drafter, rule)


def cycle(seq: Sequence, drafter: Drafter, rule: Rule) -> Passes[None]:
    """Draft, verify, and keep what the target agrees with."""
    chain = yield from drafter.propose(seq)
    verify = seq.verify(chain)
    if seq.alone and not verify.settled and fuses_attention(seq.kernels, verify):
        yield from seq.reply.collect(seq.before_verify(chain))
        if seq.reply.finish:
            return
        verify = seq.verify(chain)
    output = yield verify
    # So far the verify is only a graph. The last cycle must end before it starts: MLX would copy a whole
    # KV cache rather than write to one that the device is still reading.
    yield from seq.reply.collect(seq.before_verify(chain))
    if not seq.reply.finish:
        yield Launch(output.logits)
        acceptance = yield from seq.accept(rule, output, chain, seq.state.length)
        absorbed = drafter.on_verify(seq, TargetRows.of(chain.tokens, output), acceptance.size)
        seq.state.commit_decode(output, acceptance.size)
        yield from seq.advance(output, chain, acceptance, absorbed)


def first_token(seq: Sequence, drafter: Drafter, rule: Rule) -> Passes[None]:
    output = yield from prefill(seq, drafter, seq.reply.history.size, LAST_ROW)
    assert output is not None
    chain = Chain(seq.anchor, int32(1))
    acceptance = yield from seq.accept(rule, output, chain, int32(seq.min_position))
    yield from seq.advance(output, chain, acceptance)
    yield from seq.reply.collect()
    yield Launch([point.arrays for point in seq.points])  # the first token is sent meanwhile
