"""The warm-up: dummy requests that meet every shape before a user does, and time cycles."""

import random
import timeit
from functools import partial

import mlx.core as mx
import numpy as np

from clover_serve.core import Mode, Request, SamplingParams
from clover_serve.decoding.causal import cycle, first_token
from clover_serve.decoding.decoders import Decoders
from clover_serve.decoding.diffusion import next_block
from clover_serve.decoding.output import LogprobArrays
from clover_serve.decoding.prefill import LAST_ROW, prefill
from clover_serve.decoding.sampling.params import ResolvedParams
from clover_serve.decoding.sampling.sampler import MOST_BATCHED_ROWS, Chain, Rule
from clover_serve.decoding.sequence import Sequence
from clover_serve.decoding.speculative.adaptive import choose_chain
from clover_serve.decoding.speculative.base import BlockDrafter, Drafter, TargetRows
from clover_serve.decoding.speculative.calibration import Floats
from clover_serve.decoding.speculative.costs import Costs
from clover_serve.decoding.speculative.policy import ADAPTIVE_ROWS, COPY_WIDTHS
from clover_serve.kernels.check_calls import normal
from clover_serve.kernels.operands import TAPE_ROWS
from clover_serve.model.attention import attend_in_tiles
from clover_serve.model.compiling import COMPILED_SHARED_TOKENS
from clover_serve.model.config import BLOCK_SIZES
from clover_serve.model.draft.dflash import COMPILED_STREAMS
from clover_serve.model.kv_cache import CAPACITY_MULTIPLE
from clover_serve.model.scratch import ScratchBudget
from clover_serve.model.segment import ForwardOutput, Passes, PrefillLimits, Segment, run_alone
from clover_serve.model.state import int32

WIDEST = COPY_WIDTHS[-1]

ROOM = 4096
"""More tokens than a dummy request takes. It ignores the served context, which may be smaller."""

TIMED_TOKENS = 600
"""More than the cycles of one timing add."""

LONG_PREFILL_TOKENS = 2100
TIMED_PREFILL_TOKENS = 1024
GPU_TIMED_KEYS, CPU_TIMED_KEYS = 16384, 4096
"""The context at which attention is priced."""

COMPANIES = ((1, 1), (2, 1, 2), (1, 3, 2, 1), (4, 1, 8, 3, 5))
"""The rows of streams that share a pass. These meet each number of streams in a launch, and each tiling of queries."""


class DummyDrafter(Drafter):
    """A drafter that proposes arbitrary tokens. Another may absorb their rows."""

    def __init__(self, rows: int, live: int, absorbing: Drafter | None = None) -> None:
        self.rows, self.live, self.absorbing = rows, live, absorbing or Drafter()
        self._random = random.Random(0)

    def propose(self, seq: Sequence) -> Passes[Chain]:
        yield from ()
        tokens = self._random.choices(range(seq.target.config.vocabulary), k=self.rows)
        return Chain(int32(*tokens), int32(self.live))

    def on_verify(self, seq: Sequence, rows: TargetRows, kept: mx.array) -> object:
        return self.absorbing.on_verify(seq, rows, kept)


class Warmup:
    """A runner of dummy requests, straight on the decoders."""

    def __init__(self, decoders: Decoders) -> None:
        self.decoders = decoders
        self.kernels = decoders.target.kernels

    def sequence(self, prompt_length: int, sampled: bool = False) -> Sequence:
        """The sampled one uses every feature, and ids from all over the vocabulary, so the drafter's full head."""
        vocabulary = self.decoders.target.config.vocabulary
        prompt = random.Random(0).choices(
            range(vocabulary if sampled else min(vocabulary, 4096)), k=prompt_length
        )
        request = Request(
            tuple(prompt),
            SamplingParams(
                max_tokens=ROOM,
                ignore_eos=True,
                logprobs=1 if sampled else None,
                seed=0,
                temperature=0.7 if sampled else 0,
                top_k=20,
                top_p=0.95,
                presence_penalty=0.5,
                repetition_penalty=1.05,
            ),
        )
        context = prompt_length + 2 * ROOM
        return self.decoders.sequence(
            ResolvedParams.resolve(request, self.decoders.defaults, vocabulary, context)
        )

    def every_shape(self) -> None:
        """Everything that a GPU would compile or trace on first meeting."""
        sampler = self.decoders.sampler
        for prompt_length, sampled in ((1030, True), (70, False)):
            self.drafted_cycles(prompt_length, sampled)
            seq = self.started(5, sampled, Drafter(), sampler.uncontrolled)
            for width in self.decoders.widths.get("spec", ()):
                for lossy, rule in ((False, sampler.exact), (True, sampler.threshold)):
                    self.cycles(seq, self.decoders.drafter("spec", seq, width, lossy), 2, rule)
                    self.cycles(seq, Drafter(), 1)  # a wide verify leaves a longer tape; this ends it
            self.blocks(BLOCK_SIZES, sampled)
        self.shared_passes()
        self.shared_prefix()
        for rows in range(1, BLOCK_SIZES[-1]):  # the undecided rows of a block
            mx.eval(
                self.decoders.target.read_out(
                    mx.ones((rows, self.decoders.target.config.hidden), seq.target.dtype)
                )
            )

    def every_kernel(self) -> None:
        """Enough for a back end that compiles nothing per shape."""
        self.drafted_cycles(40, sampled=True)
        self.blocks(BLOCK_SIZES[-1:], sampled=False)
        self.shared_prefix()
        mx.eval(
            LogprobArrays.of(self.kernels, normal(0, 1, self.decoders.target.config.vocabulary), int32(0))
        )

    def shared_passes(self) -> None:
        """A pass commits nothing, so two sequences can stand for any number, in the memory of two."""
        decoders, compiling = self.decoders, self.kernels.compiling
        pair = [self.started(length, False, Drafter(), decoders.sampler.exact) for length in (5, 70)]
        for seq, rows in zip(pair, (1, 3), strict=True):  # so that they differ in what their tapes hold, too
            self.cycles(seq, DummyDrafter(rows, rows), rows)

        def verify(company: tuple[int, ...]) -> list[ForwardOutput]:
            chains = [run_alone(DummyDrafter(rows, max(rows - 1, 1)).propose(pair[0])) for rows in company]
            return decoders.target.run([pair[index % 2].verify(chain) for index, chain in enumerate(chains)])

        pipelined, self.kernels.pipelined = self.kernels.pipelined, True  # only then are there dead rows
        try:
            for company in COMPANIES:
                mx.eval([output.logits for output in verify(company)])
        finally:
            self.kernels.pipelined = pipelined
        self.shared_draws()
        if not compiling:
            return
        for rows in range(1, COMPILED_SHARED_TOKENS):  # traced, and not run
            verify((rows, 1))
        for rows in decoders.adaptive_blocks("dflash") if decoders.dflash else ():
            block = next(decoders.drafter("dflash", pair[0], rows).draft(pair[0]))
            assert isinstance(block, Segment)
            for streams in range(2, COMPILED_STREAMS + 1):
                block.network.run([block] * streams)

    def shared_draws(self) -> None:
        """Each width of verify, greedy and sampled, in full and partly filled launches."""
        sampler, verifies = self.decoders.sampler, []
        pair = [self.started(5, sampled, Drafter(), sampler.exact) for sampled in (False, True)]
        for rows in range(1, MOST_BATCHED_ROWS + 1):
            seq = pair[rows % 2]
            chain = run_alone(DummyDrafter(rows, rows).propose(seq))
            [output] = self.decoders.target.run([seq.verify(chain)])
            verifies.append(seq.rule_inputs(output, chain, seq.state.length))
        mx.eval(sampler.exact_batch(verifies))

    def other_prefills(self) -> None:
        """One of more rows than `every_shape` gives any, and one that follows a reply, as an agent's next turn does."""
        seq = self.started(LONG_PREFILL_TOKENS, False, Drafter(), self.decoders.sampler.exact)
        self.cycles(seq, Drafter(), 1)
        turn = seq.segment("prefill", int32(*range(11)), seq.min_position, LAST_ROW)
        mx.eval(self.decoders.target.run([turn])[0].logits)

    def sample_logits(self) -> mx.array:
        """Of fixed verifies after a committed one, alone and in company, each row less its mean."""
        seq = self.sequence(70)
        run_alone(prefill(seq, Drafter(), 70))
        chain = Chain(int32(*range(10, 14)), int32(4))
        seq.state.commit_decode(self.decoders.target.run([seq.verify(chain)])[0], int32(3))
        outputs = [
            each for company in (1, 2) for each in self.decoders.target.run([seq.verify(chain)] * company)
        ]
        logits = mx.concatenate([output.logits for output in outputs]).astype(mx.float32)
        mx.eval(centred := logits - logits.mean(axis=-1, keepdims=True))
        return centred

    def shared_prefix(self) -> None:
        """A sequence that has a prefix: alone, beside itself, and in a preview."""
        seq = self.started(12, False, Drafter(), self.decoders.sampler.exact)
        kv = seq.state.kv
        kv.freeze(CAPACITY_MULTIPLE, CAPACITY_MULTIPLE)
        kv.move(CAPACITY_MULTIPLE, kv.prefix, 8)
        segments = [seq.verify(Chain(int32(*range(rows)), int32(rows))) for rows in (1, 3)]
        for company in (segments[:1], segments):
            mx.eval([output.logits for output in self.decoders.target.run(company)])
        if self.decoders.preview:
            run_alone(self.decoders.drafter("spec", seq, 2).queue_draft(seq))

    def drafted_cycles(self, prompt_length: int, sampled: bool) -> None:
        decoders = self.decoders
        for source in decoders.selectors or [next(iter(decoders.widths), None)]:
            seq = self.sequence(prompt_length, sampled)
            seq.prefill_limits = PrefillLimits(min(1024, seq.prefill_limits.tokens), seq.prefill_limits.area)
            drafter = decoders.drafter(source, seq, decoders.adaptive_rows(source)) if source else None
            run_alone(first_token(seq, drafter or Drafter(), decoders.sampler.exact))
            self.verifies(seq)
            if source and drafter:
                for rows in COPY_WIDTHS:
                    self.cycles(seq, DummyDrafter(rows, 1, drafter), 1)
                for drafter.width in decoders.adaptive_blocks(source):
                    self.cycles(seq, drafter, 1)
                    self.choices(seq, drafter)
                self.widths(seq, drafter, decoders.widths[source] if decoders.selectors else (drafter.width,))

    def verifies(self, seq: Sequence) -> None:
        """Each width that `auto` chooses. A copy leaves a longer tape, which any width may meet."""
        for rows in (*COPY_WIDTHS, *range(1, ADAPTIVE_ROWS + 1)):
            drafter = DummyDrafter(rows, max(rows - 1, 1))
            for wide in COPY_WIDTHS if self.kernels.backend.lazy else ():
                self.cycles(seq, DummyDrafter(wide, wide - 1), 1)
                self.cycles(seq, drafter, 1)
            self.cycles(seq, drafter, 1)

    def choices(self, seq: Sequence, drafter: BlockDrafter) -> None:
        """The device's choice of a chain, in each verify that a policy plans for this drafter."""
        draft = run_alone(drafter.queue_draft(seq))
        for rows in (*range(2, min(drafter.width, ADAPTIVE_ROWS + 1)), drafter.width):
            fallback = Chain(draft.tokens[:rows], int32(1))
            mx.eval(self.kernels.compiled(choose_chain)(draft, mx.ones((3, rows - 1)), fallback, mx.zeros(1)))

    def widths(self, seq: Sequence, drafter: BlockDrafter, widths: tuple[int, ...]) -> None:
        for drafter.width in widths if self.kernels.backend.lazy else widths[-1:]:
            self.cycles(seq, drafter, 1)
            if drafter.width > TAPE_ROWS:  # it leaves a longer tape, which is met once and then ended
                self.cycles(seq, drafter, 1)
                self.cycles(seq, Drafter(), 1)

    def blocks(self, sizes: tuple[int, ...], sampled: bool) -> None:
        if preview := self.decoders.preview:
            seq = self.sequence(5, sampled)
            run_alone(prefill(seq, Drafter(), seq.reply.history.size))
            for size in sizes:
                run_alone(next_block(seq, preview.mask_id, size, threshold=-1))  # one pass fixes every row

    def started(self, prompt_length: int, sampled: bool, drafter: Drafter, rule: Rule) -> Sequence:
        seq = self.sequence(prompt_length, sampled)
        run_alone(first_token(seq, drafter, rule))
        return seq

    def filling(self, context: int) -> Sequence:
        """A sequence that nearly fills a cache of that size: stock attention reads all of one, ours what it holds."""
        return self.sequence(max(min(context, self.decoders.context) - TIMED_TOKENS, 8))

    def skip_prefill(self, seq: Sequence, drafter: Drafter) -> None:
        """Go on as if the prompt had been read. The caches hold zeros, which take as long to attend to."""
        drafter.attach(seq)
        seq.state.length = int32(length := seq.reply.history.size)
        seq.reach(length)
        seq.reply.extend([int(seq.anchor)], [])
        mx.eval(seq.state.arrays)

    def prefill_attention_seconds(self, context: int) -> float:
        """One layer's, at the far end of a bucket, where tiles are smallest. It is bound by arithmetic."""
        target = self.decoders.target
        rows = min(TIMED_PREFILL_TOKENS, self.decoders.prefill_limits.tokens)
        context = max(context, min(2 * context - 1, self.decoders.context) - rows)
        cache = target.new_state(context + rows, context + rows).caches[0]
        queries, gates = self.attention_inputs(rows)
        mx.eval(cache, queries, gates)

        def attend() -> None:
            budget = ScratchBudget(target.most_pending)
            mx.eval(attend_in_tiles(self.kernels, queries, cache, gates, context, budget))

        return min(timeit.repeat(attend, number=1, repeat=2))

    def attention_inputs(self, rows: int) -> tuple[mx.array, mx.array]:
        """Queries, and the projection that holds their gates."""
        shape, dtype = self.decoders.target.config.attention, self.decoders.target.dtype
        width = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
        return mx.ones((shape.heads, rows, shape.head_dim), dtype), mx.ones((rows, width), dtype)

    def cycles(self, seq: Sequence, drafter: Drafter, count: int, rule: Rule | None = None) -> list[float]:
        """Run cycles back to back, as a request would. Returns the seconds of each."""
        times: dict[int, float] = {}
        before = seq.reply.cycles
        for step in range(count + 1):
            if step < count:
                run_alone(cycle(seq, drafter, rule or self.decoders.sampler.exact))
            else:
                run_alone(seq.reply.collect())
            if seq.reply.cycles > before and (last := seq.reply.last_cycle) and last.seconds:
                times[seq.reply.cycles] = last.seconds
        return list(times.values())

    def seconds(self, seq: Sequence, drafter: Drafter) -> float:
        """A typical cycle. In a pipeline, the first and last of a run are not typical."""
        if not self.kernels.pipelined:
            return min(self.cycles(seq, drafter, 2))
        return float(np.median(self.cycles(seq, drafter, 7)[1:-1]))

    def costs(self) -> dict[Mode, Costs]:
        """This machine's, for each drafter. With no drafter, those of copies, under "auto"."""
        seq = self.started(5, False, Drafter(), self.decoders.sampler.exact)
        verify, attention = self.verify_seconds(seq), self.attention_seconds()
        costs: dict[Mode, Costs] = {}
        for source in self.decoders.widths:
            rows = self.decoders.adaptive_rows(source, verify)
            draft = self.draft_seconds(
                seq, self.decoders.drafter(source, seq, rows), verify[rows - 1, rows - 1]
            )
            costs[source] = Costs(verify, max(draft, 0.05 * verify[0, 0]), attention)
        return costs or {"auto": Costs(verify, 0.0, attention)}

    def draft_seconds(self, seq: Sequence, drafter: BlockDrafter, verify: float) -> float:
        """In a pipeline, only whole cycles can be timed. Elsewhere a wide verify's noise would swamp a draft."""
        if self.kernels.pipelined:
            return self.seconds(seq, drafter) - verify
        return min(timeit.repeat(lambda: mx.eval(run_alone(drafter.draft(seq))), number=1, repeat=2))

    def verify_seconds(self, seq: Sequence) -> Floats:
        """[rows, live]. Without a pipeline the dead rows are cut off; with one, only their experts are skipped."""
        pipelined = self.kernels.pipelined
        timed = (
            *COPY_WIDTHS[::-1],
            *(range(ADAPTIVE_ROWS, 0, -1) if pipelined else (ADAPTIVE_ROWS, 4, 2, 1)),
        )
        full = by_rows({rows: self.seconds(seq, DummyDrafter(rows, rows)) for rows in timed})
        if not pipelined:
            return np.tile(full, (WIDEST, 1))
        saved = full[ADAPTIVE_ROWS - 1] - self.seconds(seq, DummyDrafter(ADAPTIVE_ROWS, 1))
        dead_row, widths = max(saved, 0) / (ADAPTIVE_ROWS - 1), np.arange(WIDEST)
        table: Floats = np.maximum(full[:, None] - dead_row * (widths[:, None] - widths), full)
        return table

    def attention_seconds(self) -> Floats:
        """[rows, live]: what each token of context adds to a verify. In a pipeline, dead rows attend too."""
        keys = min(GPU_TIMED_KEYS if self.kernels.pipelined else CPU_TIMED_KEYS, self.decoders.context)
        keys = max(keys, 2 * CAPACITY_MULTIPLE)
        added = self.attending(keys) - self.attending(CAPACITY_MULTIPLE)
        table = np.tile(np.maximum(added, 0) / (keys - CAPACITY_MULTIPLE), (WIDEST, 1))
        return table.T if self.kernels.pipelined else table

    def attending(self, keys: int) -> Floats:
        """[rows]: the seconds of all attention layers in a chain. Beside a whole cycle's noise they would be lost."""
        caches = self.decoders.target.new_state(keys, keys).caches

        def chain(rows: int) -> None:
            queries, gates = self.attention_inputs(rows)
            for cache in caches:
                fresh = cache.copy(0, rows).array
                out = self.kernels.attend(queries, fresh, cache.array, int32(keys), gates, 0, True, None)
                queries = out.reshape(queries.shape)
            mx.eval(queries)

        timed = (1, 4, ADAPTIVE_ROWS, *COPY_WIDTHS)
        return by_rows({rows: min(timeit.repeat(partial(chain, rows), number=1, repeat=2)) for rows in timed})


def by_rows(seconds: dict[int, float]) -> Floats:
    """[WIDEST], from the times of a few widths. Noise only adds time, and fewer rows never take more."""
    widths = sorted(seconds)
    least = np.minimum.accumulate([seconds[rows] for rows in reversed(widths)])[::-1]
    return np.interp(np.arange(1, WIDEST + 1), widths, least)
