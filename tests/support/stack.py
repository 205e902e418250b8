"""Small models loaded in the test's own thread, and decoders run on them without an engine."""

import json
from dataclasses import replace
from functools import cache

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.core import EngineOptions, Request, SamplingParams
from clover_serve.decoding.decoders import Decoders
from clover_serve.decoding.sampling.params import GenerationConfig
from clover_serve.decoding.speculative.costs import Costs
from clover_serve.decoding.speculative.policy import WidthPolicy
from clover_serve.kernels import Kernels, cpu
from clover_serve.kernels.backend import Backend
from clover_serve.kernels.dispatch import REFERENCE
from clover_serve.model.segment import PrefillLimits, Segment, Wait
from clover_serve.model.state import int32
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.checkpoint import Checkpoint
from tests.support.paths import CLOVER_MINI, DRAFTERS_MINI

CLOVER, PACK = CLOVER_MINI / "hf", CLOVER_MINI / "pack-kapitsa"
QWEN, DFLASH2, DFLASH = (DRAFTERS_MINI / name for name in ("target", "dflash2", "dflash"))
BACKENDS = ["reference", "cpu"]
TOLERANCE = 1e-3
exact_sizes = pytest.mark.skipif(mx.metal.is_available(), reason="Metal's allocator rounds buffers up")
WIDTHS = {"dflash": 16, "mtp": 4}  # of the vectors' free runs, with the original DFlash and the MTP head
FIRST_CYCLES = {"dflash": (0, 0, 0, 5, 3), "mtp": (1, 3, 1, 0, 3)}  # their accept counts


@cache
def expected(path):
    return json.loads(path.read_text()) if path.suffix == ".json" else mx.load(str(path))


def clover_prompt(name):
    return tuple(expected(CLOVER_MINI / "expected.json")["prompts"][name]["ids"])


def qwen_sequence(name):
    return expected(DRAFTERS_MINI / "expected" / "cases.json")["sequences"][name]


def assert_close(actual, wanted):
    np.testing.assert_allclose(np.array(actual.astype(mx.float32)), np.array(wanted), rtol=0, atol=TOLERANCE)


def open_checkpoint(model, backend="cpu", drafter=None, dtype="float32", history_decay=False, decode="auto"):
    if not isinstance(backend, Backend):
        backend = cpu.backend() if backend == "cpu" else REFERENCE
    options = EngineOptions(model, drafter, decode, dtype=dtype, history_decay=history_decay)
    checkpoint = Checkpoint.open(options, Kernels(backend))
    checkpoint.read()
    return checkpoint


def cheap_rows(rows=8):
    """Costs at which drafting pays."""
    return FixedCosts(np.tile(1 + 0.08 * np.arange(rows), (rows, 1)), 0.15)


class FixedCosts(Costs):
    """Deaf to the clock, so that a test's choices are the same on every run."""

    def observe(self, rows, live, drafted, seconds):
        pass


def load_decoders(model, backend="cpu", controls=None, chunk=64, context=4096, **options):
    checkpoint = open_checkpoint(model, backend, **options)
    generation = JsonFields({**checkpoint.generation.values, **(controls or {})}, "test")
    defaults = GenerationConfig.read(generation, checkpoint.target.config, checkpoint.advice)
    decoders = Decoders.of(checkpoint, defaults, context, PrefillLimits(chunk, 10**9))
    decoders.policies = {
        source: WidthPolicy(cheap_rows(), decoders.adaptive_blocks(source)[0]) for source in decoders.widths
    }
    return decoders


def make_request(prompt, **settings):
    """A Request from its own fields and those of SamplingParams, mixed."""
    sampling = {name: settings.pop(name) for name in vars(SamplingParams()) if name in settings}
    return Request(tuple(prompt), **{"sampling": SamplingParams(**sampling)} | settings)


def resampled(request, **changes):
    return replace(request, sampling=replace(request.sampling, **changes))


def generate(decoders, prompt, segments=None, **settings):
    """The finished reply. Each segment that was run is added to `segments`."""
    order = decoders.resolve(make_request(prompt, **settings), "auto")
    seq = decoders.sequence(order.settings)
    drive(order.decoder(seq), seq, segments)
    return seq.reply


def assert_first_cycles(decoders, kind):
    """The drafter of that kind starts the long sequence as the vectors have it."""
    case, counts = qwen_sequence("long"), FIRST_CYCLES[kind]
    tokens = 1 + sum(counts) + len(counts)
    reply = generate(
        decoders, case["prompt_ids"], decode=kind, draft_width=WIDTHS[kind], temperature=0, max_tokens=tokens
    )
    assert (reply.tokens, reply.cycles, reply.accepted) == (
        case["greedy_ids"][:tokens],
        len(counts),
        sum(counts),
    )


def drive(decoder, seq, segments=None):
    output = None
    while not seq.reply.finish:
        try:
            segment, output = decoder.send(output), None
        except StopIteration:
            return
        if not isinstance(segment, Segment):
            (mx.eval if isinstance(segment, Wait) else mx.async_eval)(segment.arrays)
            continue
        if segments is not None:
            segments.append(replace(segment, state=None))
        [output] = segment.network.run([segment])


def run(target, state, kind, tokens, start):
    return target.run([Segment(target, state, kind, int32(*tokens), start)])[0]


def prefilled(target, tokens):
    state = target.new_state(4096)
    state.commit_prefill(run(target, state, "prefill", tokens, 0), len(tokens))
    return state


def record(kernels, name):
    """Collects the arguments and results of an operation's calls."""
    calls, operation = [], getattr(kernels, name)

    def recording(*args):
        calls.append((args, operation(*args)))
        return calls[-1][1]

    setattr(kernels, name, recording)
    return calls
