"""Our Metal graph at Clover's true shape, counted and timed without a Mac, beside mlx-lm's.

Run `python -m benchmarks.metal_graph`. The real decoders build the real graphs, on weights that take no
memory. Nothing is evaluated: where the device would run, a stand-in gives each result a plausible value.
`--json` gives our counts alone, and does not need mlx-lm.
"""

import argparse
import copy
import json
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import cycle as rotate
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

import clover_serve
from benchmarks.launch_count import Launches, count_launches, hollow, with_metal_kernels
from benchmarks.mlx_lm_graph import CONTEXT, mlx_lm_graph_seconds, mlx_lm_launches, seeming_metal
from clover_serve.core import Event, Failed, Mode, ReplyTags, Request, SamplingParams
from clover_serve.decoding.causal import cycle
from clover_serve.decoding.decoders import Decoders
from clover_serve.decoding.sampling.params import GenerationConfig
from clover_serve.decoding.sampling.sampler import Acceptance, Chain
from clover_serve.decoding.sequence import Sequence
from clover_serve.decoding.speculative.adaptive import AdaptiveDrafter, choose_chain
from clover_serve.decoding.speculative.base import DraftBlock, Drafter, TargetRows
from clover_serve.decoding.speculative.costs import Costs
from clover_serve.decoding.speculative.dflash import DFlashDrafter
from clover_serve.decoding.speculative.lookup import Copier
from clover_serve.decoding.speculative.mtp import MtpDrafter
from clover_serve.decoding.speculative.policy import WIDE_ROWS, WidthPolicy
from clover_serve.engine.job import Job
from clover_serve.engine.memory import MemoryPlan, plan_memory
from clover_serve.engine.scheduler import Scheduler
from clover_serve.engine.startup import new_scheduler
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.kernels import Kernels, metal
from clover_serve.kernels.backend import Backend
from clover_serve.kernels.buckets import PIECEWISE, Bucket
from clover_serve.model.compiling import EARLY_LAUNCHES
from clover_serve.model.draft.dflash_config import DFlashConfig
from clover_serve.model.segment import PrefillLimits, run_alone
from clover_serve.model.state import int32
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.dflash import build_dflash
from clover_serve.weights.mtp import build_mtp
from clover_serve.weights.synthetic import DFLASH2, SHALLOW_DFLASH2, RandomTensors, synthetic_checkpoint

KAPITSA_CYCLE_MS = (7.5, 8.4, 9.4, 10.0, 10.2, 10.8, 11.4, 11.7)
"""Kapitsa's published cycle times for 1 to 8 rows on an M5 Max. Here they only steer the width policy."""

DRAFT_MS, VERIFY_MS, ACCEPTANCE_MS, HAND_OVER_MS = 1.15, 8.3, 0.4, 0.18
ATTENTION_MS_PER_TOKEN, EXTRA_STREAM_SHARE = 2.2 / 32768, 0.4
"""A projection of an M5 Max, from the bytes and launches of a cycle. Each further stream reads other experts."""

LARGE_MAC_BYTES = 103 * 10**9
"""What the GPU of a 128 GB Mac may use."""

STREAMS, SHARED_ROWS = (1, 2, 4, 8, 16), 3
PROMPTS = (4133, 16286, 32768, 131072)

ORIGINAL = {"is_causal": None, "sliding_window": 4096, "block_size": 16}
"""How the current DFlash differs from DFlash2, besides its last layer, which sees the whole context."""

TAGS = (ReplyTags(True, 3, 4, 5), ReplyTags(True, 4, 3, 5), ReplyTags(False, 4, 3, 3))
"""The stand-in device only ever says 3. With these, that ends the reasoning, opens a call, or opens and shuts many."""

Family = Literal["dflash2", "dflash", "mtp", "qwen3.8-27b", "qwen3.5-9b"]
"""A kind of drafter at Clover's shape, or a dense model with its own."""

DENSE: tuple[Family, ...] = ("qwen3.8-27b", "qwen3.5-9b")
FAMILIES: tuple[Family, ...] = ("dflash2", "dflash", "mtp")


BUILT: dict[Family, Decoders] = {}


def true_shape(family: Family = "dflash2") -> Decoders:
    """The one model of that family, which all the counts share."""
    if family not in BUILT:
        BUILT[family] = build(metal.backend(), shallow=False, family=family)
    return BUILT[family]


def build(backend: Backend, shallow: bool, family: Family = "dflash2") -> Decoders:
    """With the other drafters the target is Qwen3.6, which is Clover without its preview."""
    kernels = Kernels(backend)
    kernels.compiling = kernels.pipelined = True
    checkpoint = synthetic_checkpoint(kernels, shallow, family if family in DENSE else "clover")
    target = checkpoint.target
    if family in ("dflash", "mtp"):
        target.config, target.aux_layers, checkpoint.dflash = replace(target.config, preview=None), (), None
    if family == "mtp":
        checkpoint.mtp = build_mtp(RandomTensors(), target, with_one=True)
    if family == "dflash":
        kinds = ["sliding_attention"] * (1 if shallow else 5) + ["full_attention"]
        numbers = (SHALLOW_DFLASH2 if shallow else DFLASH2) | ORIGINAL
        fields = JsonFields(numbers | {"layer_types": kinds, "num_hidden_layers": len(kinds)}, "DFlash")
        checkpoint.dflash = build_dflash(DFlashConfig.read(fields, target.config), RandomTensors(), target)
    defaults = GenerationConfig.read(checkpoint.generation, target.config)
    hollow((target, checkpoint.dflash, checkpoint.mtp))
    return hollow(Decoders.of(checkpoint, defaults, 131072, PrefillLimits(4224, 10**9)))


def sequence(decoders: Decoders) -> Sequence:
    """Sampled as in the benchmark, under the agent controls, and 1,000 tokens in."""
    request = Request(
        tuple(range(CONTEXT)),
        SamplingParams(temperature=0.6, top_k=20, top_p=0.95, ignore_eos=True),
        tags=TAGS[0],
    )
    seq = decoders.sequence(decoders.resolve(request, "auto").settings)
    seq.reply.extend([1], [])
    hollow((seq.state, seq.counts))
    return seq


def fork(seq: Sequence) -> Sequence:
    """Counting builds each graph twice, so it must leave the sequence as it was."""
    twin = copy.copy(seq)
    twin.state = copy.copy(seq.state)
    twin.state.kv = seq.state.kv.alias()
    return twin


@seeming_metal()
def verify_launches(rows: int, streams: int = 1, chosen: bool = True, family: Family = "dflash2") -> Launches:
    """From the drafter's draft to the commit: any choice of width, the pass, the controls, sampling, acceptance."""
    decoders = true_shape(family)
    bases = [sequence(decoders) for _ in range(streams)]

    def verify(*proposals: tuple[DraftBlock, mx.array, Chain, mx.array]) -> Any:
        seqs, results = [fork(base) for base in bases], []
        choose = decoders.target.kernels.compiled(choose_chain)
        chains = [choose(*proposal) if chosen and rows > 1 else proposal[2] for proposal in proposals]
        outputs = decoders.target.run([seq.verify(chain) for seq, chain in zip(seqs, chains, strict=True)])
        sampler, verifies = decoders.sampler, zip(seqs, outputs, chains, strict=True)
        inputs = [seq.rule_inputs(output, chain, seq.state.length) for seq, output, chain in verifies]
        alone = decoders.target.kernels.compiled(sampler.exact)
        acceptances = sampler.exact_batch(inputs) if streams > 1 else [alone(*inputs[0])]
        for seq, output, acceptance in zip(seqs, outputs, acceptances, strict=True):
            seq.state.commit_decode(output, acceptance.size)
            results.append((acceptance, output.aux_hidden, seq.state.arrays))
        return results

    block = decoders.adaptive_rows("dflash")
    draft, chain = (
        DraftBlock(int32(*range(block)), mx.ones(block - 1)),
        Chain(int32(*range(rows)), int32(rows)),
    )
    return count_launches(verify, *[(draft, mx.ones((3, max(rows - 1, 1))), chain, mx.ones(1))] * streams)


@seeming_metal()
def python_calls(rows: int, streams: int, fused: bool = False) -> int:
    """How many calls of Python functions build a verify's pass, once it has been traced."""
    decoders, events = true_shape(), Counter[str]()
    chain = Chain(int32(*range(rows)), int32(rows))
    *earlier, segments = ([sequence(decoders).verify(chain) for _ in range(streams)] for _ in range(3))

    def count() -> None:
        for each in earlier:  # a new thread's first trace is not kept
            decoders.target.run(each)
        sys.setprofile(lambda _frame, event, _argument: events.update([event]))
        try:
            decoders.target.run(segments)
        finally:
            sys.setprofile(None)

    with fused_attention(decoders, fused), mock.patch.object(mx, "async_eval", id):
        with_metal_kernels(count)
    return events["call"]


@contextmanager
def fused_attention(decoders: Decoders, chosen: bool = True) -> Iterator[None]:
    """As on an M5 at long contexts, where MLX's fused attention is expected to win."""
    buckets = [Bucket.of("attend", rows, 4096 << n) for rows in (4, 8) for n in range(6)]
    with mock.patch.dict(
        decoders.target.kernels.choices, {"attend": dict.fromkeys(buckets, PIECEWISE)} if chosen else {}
    ):
        yield


@cache
def large_mac() -> MemoryPlan:
    return plan_memory(synthetic_checkpoint(Kernels(), shallow=False), LARGE_MAC_BYTES, None, True)


def prefill_chunks(length: int) -> int:
    start = chunks = 0
    while start < length:
        start, chunks = large_mac().prefill.end(start, length), chunks + 1
    return chunks


@seeming_metal()
def drafter_launches(family: Family = "dflash2", width: int = 8) -> Launches:
    """From a verify's rows to the next draft."""
    decoders = true_shape(family)
    base = sequence(decoders)
    original = hollow(decoders.drafter(next(iter(decoders.widths)), base, width))

    def draft(rows: TargetRows, kept: mx.array) -> Any:
        drafter = copy.copy(original)
        if isinstance(drafter, MtpDrafter):
            drafter.cache = copy.copy(drafter.cache)
        elif isinstance(drafter, DFlashDrafter):
            drafter.caches = [copy.copy(cache) for cache in drafter.caches]
        drafter.on_verify(base, rows, kept)
        return run_alone(drafter.draft(base))

    hidden, read = decoders.target.config.hidden, len(decoders.target.aux_layers)
    final, aux_hidden = (mx.zeros((5, count * hidden), mx.bfloat16) for count in (1, read))
    return count_launches(draft, TargetRows(int32(*range(5)), final, aux_hidden), int32(3))


@seeming_metal()
def preview_launches(rows: int) -> Launches:
    """From the anchor to sampled drafts."""
    base = sequence(true_shape())
    return count_launches(lambda: run_alone(true_shape().drafter("spec", base, rows).draft(fork(base))))


class StandInDevice:
    """Takes the place of `mx.eval` and `mx.async_eval`, and keeps count of the host's waits."""

    def __init__(self) -> None:
        self.syncs = 0
        self.seconds = 0.0
        self.graphs: list[mx.array] = []  # freed outside the timing, as mlx-lm's graph is

    def queue(self, *trees: Any) -> None:
        start = time.perf_counter()
        arrays = [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]
        for array in arrays:
            self.graphs.append(array.astype(array.dtype))  # the same node, under another name
            array[...] = self._result(array.shape, str(array.dtype).rpartition(".")[2])
        _EVAL(
            arrays
        )  # the assignment leaves a view to make, which the host must not wait for when it reads one
        del self.graphs[:-2000]
        self.seconds += time.perf_counter() - start

    def wait(self, *trees: Any) -> None:
        self.syncs += 1
        self.queue(*trees)

    @staticmethod
    @cache
    def _result(shape: tuple[int, ...], dtype: str) -> mx.array:
        """Three tokens a cycle, from confident drafts."""
        array = mx.broadcast_to(mx.array(3 if dtype == "int32" else 0.9, getattr(mx, dtype)), shape)
        _EVAL(array)
        return array

    @contextmanager
    def installed(self) -> Iterator[None]:
        with mock.patch.multiple(mx, eval=self.wait, synchronize=self.wait, async_eval=self.queue):
            yield


_EVAL = mx.eval


@contextmanager
def unrepeated_text() -> Iterator[None]:
    """The stand-in device says one token for ever. Prompt lookup searches a text with no repeats instead."""
    follow = Copier.follow
    with mock.patch.object(
        Copier, "follow", lambda self, history: follow(self, np.arange(history.size, dtype=np.int32))
    ):
        yield


def serving(decoders: Decoders, settings: list[dict[str, Any]]) -> Scheduler:
    """A scheduler with a request for each of the settings."""
    scheduler = new_scheduler(decoders, large_mac())
    for index, own in enumerate(settings):
        request = Request((10 + index,) * 7, SamplingParams(temperature=0.6, ignore_eos=True, **own))
        scheduler.add(Job(decoders.resolve(request, "auto"), raise_failure))
    return scheduler


def raise_failure(event: Event) -> None:
    assert not isinstance(event, Failed), event


@seeming_metal()
@unrepeated_text()
def run_shared_cycles(streams: int, cycles: int = 20) -> tuple[float, float]:
    """As `run_cycles`, for `auto` requests that share the scheduler's passes on a large Mac."""
    decoders, device = true_shape(), StandInDevice()
    decoders.policies = {source: kapitsa_policy() for source in decoders.widths}

    def measure() -> tuple[float, float]:
        scheduler = serving(decoders, [{"max_tokens": 4000}] * streams)

        def seconds() -> float:
            device.graphs.clear()
            start, before, done = time.perf_counter(), device.seconds, scheduler.running[0].reply.cycles
            while scheduler.running[0].reply.cycles == done:
                scheduler.step()
            return time.perf_counter() - start - (device.seconds - before)

        scheduler.step()
        seconds()
        device.syncs = 0
        median = statistics.median(seconds() for _ in range(cycles))
        assert len(scheduler.running) == streams
        return median, device.syncs / cycles

    with device.installed(), mock.patch.object(decoders.target, "most_pending", large_mac().most_pending):
        return with_metal_kernels(measure)


@seeming_metal()
@unrepeated_text()
def run_cycles(mode: Mode, cycles: int = 200, family: Family = "dflash2") -> tuple[float, float]:
    """The median host seconds of a cycle, and its syncs on average. Any other read would run Metal, and fail."""
    decoders = true_shape(family)
    seq, device = sequence(decoders), StandInDevice()
    drafter = Drafter()
    if mode != "causal":
        source = next(iter(decoders.widths)) if mode == "auto" else mode
        policy = policy_for(family)
        drafter = AdaptiveDrafter(decoders.drafter(source, seq, policy.rows), policy, optional=mode == "auto")

    def seconds() -> float:
        device.graphs.clear()
        start, before = time.perf_counter(), device.seconds
        run_alone(cycle(seq, drafter, decoders.sampler.exact))
        return time.perf_counter() - start - (device.seconds - before)

    def measure() -> tuple[float, float]:
        seconds()  # the first cycle has none before it to read
        device.syncs = 0
        return statistics.median(seconds() for _ in range(cycles)), device.syncs / cycles

    with device.installed():
        return with_metal_kernels(measure)


class DeviceEvent(NamedTuple):
    """A launch or a wait in a cycle."""

    work: str
    host: float  # measured: the seconds since the last event
    device: float  # projected: the seconds that it takes an M5 Max


@seeming_metal()
@unrepeated_text()
def timeline(context: int, streams: int, cycles: int = 30) -> list[DeviceEvent]:
    """Steady `auto` cycles. The context decides only the device's times, and whether attention is fused."""
    decoders, device, events = true_shape(), StandInDevice(), list[DeviceEvent]()
    decoders.policies = {source: kapitsa_policy() for source in decoders.widths}
    sharing = 1 + EXTRA_STREAM_SHARE * (streams - 1)
    verify = (VERIFY_MS * sharing + ATTENTION_MS_PER_TOKEN * context * streams) / 1000
    early, last = iter(EARLY_LAUNCHES), time.perf_counter()
    launched = 0  # layers of this verify

    def holds(tree: object, kind: type) -> bool:
        return isinstance(tree, kind) or (
            isinstance(tree, list | tuple) and any(holds(x, kind) for x in tree)
        )

    def note(waits: bool, *trees: Any) -> None:
        nonlocal last, launched, early
        host = time.perf_counter() - last
        if waits:
            work, seconds = "wait", 0.0
        elif holds(trees, DraftBlock):
            work, seconds = "draft", DRAFT_MS * sharing / 1000
        elif holds(trees, Acceptance):
            work, seconds, launched, early = "acceptance", ACCEPTANCE_MS / 1000, 0, iter(EARLY_LAUNCHES)
        else:
            layers = next(early) if isinstance(trees[0], mx.array) else len(decoders.target.layers)
            work, seconds, launched = (
                "verify",
                verify * (layers - launched) / len(decoders.target.layers),
                layers,
            )
        events.append(DeviceEvent(work, host, seconds))
        device.queue(*trees)
        last = time.perf_counter()

    def measure() -> None:
        scheduler = serving(decoders, [{"max_tokens": 4000}] * streams)
        with device.installed():
            while not scheduler.running or scheduler.running[0].reply.cycles < 3:
                scheduler.step()
        with mock.patch.multiple(mx, eval=partial(note, True), async_eval=partial(note, False)):
            while scheduler.running[0].reply.cycles < 4 + cycles:
                scheduler.step()

    with (
        fused_attention(decoders, context > 4096),
        mock.patch.object(decoders.target, "most_pending", large_mac().most_pending),
    ):
        with_metal_kernels(measure)
    return events[[event.work for event in events].index("acceptance") + 1 :]


def idle_ms(events: list[DeviceEvent]) -> float:
    """The median time in a cycle for which the device has no work. A wait ends with the last acceptance."""
    host = busy_until = accepted = idle = 0.0
    idles = []
    for event in events:
        host += event.host
        if event.work == "wait":
            host = max(host, accepted + HAND_OVER_MS / 1000)
            continue
        idle += max(host - busy_until, 0)
        busy_until = max(host, busy_until) + event.device
        if event.work == "acceptance":
            idles.append(idle)
            accepted, idle = busy_until, 0.0
    return 1000 * statistics.median(idles[1:])


def print_timelines() -> None:
    print("\nContext  streams  host ms  device ms  idle ms   (the host is measured; an M5 Max is projected)")
    for context, streams in product((1024, 32768, 131072), (1, 4)):
        events = timeline(context, streams)
        cycles = sum(event.work == "acceptance" for event in events) / 1000
        host, device = (sum(times) / cycles for times in zip(*(event[1:] for event in events), strict=True))
        print(f"{context:7}  {streams:7}  {host:7.2f}  {device:9.2f}  {idle_ms(events):7.2f}")


def cycle_python_calls(mode: Mode, cycles: int = 16) -> float:
    """The calls of our Python functions in a steady cycle: a measure of host time that does not vary."""
    package, calls = str(Path(clover_serve.__file__).parent), Counter[bool]()

    def count(more: int) -> int:
        calls.clear()
        threading.setprofile(
            lambda frame, event, _: calls.update([event == "call" and package in frame.f_code.co_filename])
        )
        try:
            run_cycles(mode, 4 + more)
        finally:
            threading.setprofile(None)
        return calls[True]

    run_cycles(mode, 4)  # the first run also reads the kernels' sources
    return (count(cycles) - count(0)) / cycles


@seeming_metal()
def first_start() -> tuple[int, int]:
    """How many traces the warm-up makes, and how many kernel variants it has Metal compile."""
    variants: set[object] = set()
    decoders = build(recording_variants(variants), shallow=True)
    with StandInDevice().installed():
        with_metal_kernels(Warmup(decoders).every_shape)
    return decoders.target.kernels.traces, len(variants)


def recording_variants(variants: set[object]) -> Backend:

    def recording(**definition: Any) -> Any:
        kernel = mx.fast.metal_kernel(**definition)

        def launch(**call: Any) -> Any:
            # MLX writes a source for each template, and for each input's type and address space.
            spaces = [(array.dtype, array.ndim == 0, array.size < 8) for array in call["inputs"]]
            variants.add(repr((definition["name"], call["template"], spaces, call["output_dtypes"])))
            return kernel(**call)

        return launch

    return metal.backend(recording)


@seeming_metal()
def new_after_warm_up(family: Family = "dflash2") -> tuple[int, set[object]]:
    """The traces made, and the kernel variants first met, by requests of every kind, alone and together."""
    variants: set[object] = set()
    decoders = build(recording_variants(variants), True, family)  # further layers bring no new shapes
    kernels = decoders.target.kernels
    drafted: list[dict[str, Any]] = [{"decode": mode} for mode in decoders.available]
    for source, widths in decoders.widths.items():
        rules = ("exact", "threshold") if source == "spec" else ("exact",)
        drafted += [
            {"decode": source, "draft_width": w, "accept": rule} for w, rule in product(widths, rules)
        ]
    drafted += [{"decode": "diffusion", "block_size": size} for size in (1, 4, 16) if decoders.preview]

    def serve() -> tuple[int, set[object]]:
        Warmup(decoders).every_shape()
        decoders.policies = {source: policy_for(family) for source in decoders.widths}
        traces, known = kernels.traces, set(variants)
        prompts = rotate(
            [(7,), (200_000,) * 9, (7,) * 33, (7,) * 120, (200_000,) * 700, (7,) * 3000, (7,) * 7]
        )
        agents = [{"tags": tags} for tags in TAGS] + [{"tags": TAGS[0], "presence_penalty": 0.5}]
        controls = rotate(
            [*agents[:2], {}, {}, *agents[2:], {}]
        )  # an odd number, so each meets both temperatures
        for settings, temperature in product(drafted, (0, 0.9)):
            settings = settings | ({} if settings.get("accept") == "threshold" else next(controls))
            prompt, tags = next(prompts), settings.pop("tags", None)
            request = Request(
                prompt,
                SamplingParams(
                    logprobs=len(prompt) % 3 or None,
                    max_tokens=12,
                    temperature=temperature,
                    top_p=0.8,
                    **settings,
                ),
                tags=tags,
            )
            order = decoders.resolve(request, "auto")
            run_alone(order.decoder(decoders.sequence(order.settings)))

        # In company: streams of every width, which leave one by one.
        widths = [{"draft_width": width} for width in (2, 8, 3, 1, 5, 4)]
        scheduler = serving(
            decoders, [{"max_tokens": 5 + 6 * i, **own} for i, own in enumerate([*widths, {}, {}])]
        )
        while scheduler.queued or scheduler.running:
            scheduler.step()
        return kernels.traces - traces, variants - known

    with StandInDevice().installed():
        return with_metal_kernels(serve)


def kapitsa_policy() -> WidthPolicy:
    return WidthPolicy(Costs(np.tile(KAPITSA_CYCLE_MS, (8, 1)) / 1000 - 1e-3, 1e-3), 8)


def policy_for(family: Family) -> WidthPolicy:
    """A dense model's rows are taken to be free, so that it verifies all that it may."""
    free_rows = Costs(np.ones((WIDE_ROWS, WIDE_ROWS)), 0.1)
    return WidthPolicy(free_rows, WIDE_ROWS) if family in DENSE else kapitsa_policy()


def print_host_times(rounds: int = 5) -> None:
    """A machine's speed drifts, so each short run is set against mlx-lm's from just before it."""
    print("\nHost time   ms a cycle  mlx-lm's ms  share (range)     syncs a cycle")
    runs: list[tuple[str, Mode, Family]] = [(mode, mode, "dflash2") for mode in true_shape().available[:-1]]
    for label, mode, family in [*runs, ("original", "dflash", "dflash"), ("mtp", "mtp", "mtp")]:
        theirs, ours, syncs = np.transpose(
            [(mlx_lm_graph_seconds(1, 10), *run_cycles(mode, 40, family)) for _ in range(rounds)]
        )
        least, share, most = np.quantile(ours / theirs, (0, 0.5, 1))
        times = f"{np.median(ours) * 1000:10.2f}  {np.median(theirs) * 1000:11.2f}"
        print(f"{label:10}  {times}  {share:.2f} ({least:.2f}-{most:.2f})  {syncs.mean():13.2f}")


def counts() -> dict[str, Any]:
    return {
        "launches_by_rows": {rows: verify_launches(rows).total() for rows in range(1, 9)},
        "launches_by_streams": {n: verify_launches(SHARED_ROWS, n, False).total() for n in STREAMS},
        "python_calls_by_streams": {n: python_calls(SHARED_ROWS, n) for n in STREAMS},
        "waits_by_streams": {n: run_shared_cycles(n, 4)[1] for n in STREAMS},
        "python_calls_by_mode": {mode: cycle_python_calls(mode) for mode in ("causal", "auto")},
        "new_traces": new_after_warm_up()[0],
        "prefill_chunks": {length: prefill_chunks(length) for length in PROMPTS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print our counts as JSON, and time nothing")
    parser.add_argument("--timeline", action="store_true", help="print only how long the device would idle")
    if (args := parser.parse_args()).timeline:
        print_timelines()
        return
    if args.json:
        print(json.dumps(counts(), indent=1))
        return

    print("Launches           ours  mlx-lm")
    for rows in range(1, 9):
        print(f"verify, {rows} rows    {verify_launches(rows).total():5}  {mlx_lm_launches(rows).total():6}")
    for family, width in (("dflash2", 8), ("dflash", 8), ("dflash", 16), ("mtp", 2), ("mtp", 4), ("mtp", 8)):
        print(f"{f'{family}, {width} rows':18}{drafter_launches(family, width).total():5}")
    for rows in (8, 32):
        print(f"preview, {rows:2} rows  {preview_launches(rows).total():5}")

    print("\nDense models: launches in a verify of 1, 4, 8 and 16 rows, and in a draft of 8 and 16")
    for family in DENSE:
        verifies = [verify_launches(rows, family=family).total() for rows in (1, 4, 8, WIDE_ROWS)]
        print(f"{family:13}", *verifies, "and", *(drafter_launches(family, rows).total() for rows in (8, 16)))

    print(f"\nStreams of {SHARED_ROWS} rows  launches  Python calls  waits a cycle")
    for n in STREAMS:
        launches, calls = verify_launches(SHARED_ROWS, n, False).total(), python_calls(SHARED_ROWS, n)
        print(f"{n:17}  {launches:8}  {calls:12}  {run_shared_cycles(n, 4)[1]:13.2f}")
    print("\nPrefill chunks:", ", ".join(f"{prefill_chunks(n)} for {n:,} tokens" for n in PROMPTS))

    print("\nThe warm-up makes {} traces and meets {} kernel variants".format(*first_start()))
    for family in (*FAMILIES, *DENSE):
        traces, variants = new_after_warm_up(family)
        print(f"After warm-up with {family}: {traces} new traces, {len(variants)} new kernel variants")

    print_timelines()
    print_host_times()


if __name__ == "__main__":
    main()
