"""Start-up: from options to a model that is loaded, checked and warmed up."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import mlx.core as mx

from clover_serve.core import EngineOptions
from clover_serve.decoding.modes import WHY_NOT, Modes
from clover_serve.decoding.sampling.params import GenerationConfig
from clover_serve.engine import device
from clover_serve.engine.cache.disk import DiskCache, identity
from clover_serve.engine.cache.files import FileCache
from clover_serve.engine.memory import GB, MemoryPlan, best_plan
from clover_serve.kernels import Kernels, reference
from clover_serve.kernels.backend import on_gpu
from clover_serve.kernels.check import Call, brief, check_piecewise, checking
from clover_serve.kernels.choose import choose_backend
from clover_serve.offload.cache import ExpertCache
from clover_serve.offload.on_demand import read_on_demand
from clover_serve.util.disk import amount
from clover_serve.util.errors import CloverError
from clover_serve.util.home import clover_home
from clover_serve.weights.checkpoint import Checkpoint
from .autotune import Autotuner, autotune_kernels
from .warmup import Warmup

log = logging.getLogger(__name__)


def start_kernels(options: EngineOptions) -> Kernels:
    device.configure(options.dtype, options.wire_memory)
    kernels = Kernels(choose_backend(options.kernels))
    for name in options.disabled_kernels:
        if name not in reference.__all__:
            raise CloverError(
                f"There is no kernel named {name!r}. The kernels are {', '.join(reference.__all__)}."
            )
        kernels.disable(name, "switched off")
    return kernels


def load(checkpoint: Checkpoint, options: EngineOptions, tower: int = 0) -> tuple[Modes, MemoryPlan]:
    """`tower` is the memory that a vision tower needs."""
    target = checkpoint.target
    defaults = GenerationConfig.read(checkpoint.generation, target.config)
    limit = min(device.memory_limit(), options.memory_limit or sys.maxsize)
    threshold = device.memory_threshold()
    plan = best_plan(checkpoint, limit, threshold, options.context, on_gpu(), options.expert_cache, tower)
    target.most_pending = plan.most_pending
    modes = Modes.of(checkpoint, defaults, plan.context, plan.chunking)
    if options.decode not in modes.available:
        raise CloverError(f"--decode {options.decode} is unavailable: {WHY_NOT[options.decode]}.")
    log.info(
        "Of %s, weights take %s, scratch %s, and requests and their cache %s. The context is %d tokens%s.",
        *map(amount, (plan.total, plan.weights, plan.scratch, plan.sequences)),
        plan.context,
        ", as no more fit" if options.context is None and plan.context < target.config.context else "",
    )
    if plan.experts:
        announce_expert_cache(plan, options)
    advise(plan, target.config.context, threshold, tower)
    device.limit_memory(plan.total)
    mx.set_cache_limit(plan.scratch)  # each layer is read into the buffers that the last one left
    with phase("Read the weights"):
        if plan.experts:
            read_on_demand(checkpoint, plan.experts.slots)
        else:
            checkpoint.read()
        if options.wire_memory:
            device.wire_weights()
    mx.set_cache_limit(plan.scratch // (1 if on_gpu() else 8))
    return modes, plan


@contextmanager
def phase(done: str) -> Iterator[None]:
    """Logs how long a part of the start took."""
    start = time.perf_counter()
    yield
    log.info("%s in %.1f s.", done, time.perf_counter() - start)


def advise(plan: MemoryPlan, stated_context: int, threshold: int, tower: int) -> None:
    if plan.context > stated_context:
        log.warning(
            "Clover's authors state a context of %d tokens. Its quality beyond that is not established.",
            stated_context,
        )
    if plan.tower:
        log.info(
            "Of the requests' share, %s is kept for the vision tower, unless --context needs it.",
            amount(plan.tower),
        )
    elif tower:
        log.warning(
            "There is no room to keep %s for the vision tower, so an image in a long prompt may be refused. "
            "--kv-bits 8, or a lower --context or --image-tokens, makes more.",
            amount(tower),
        )
    if plan.total > threshold:
        log.warning(
            "This takes nearly all the memory that macOS gives the GPU, which can slow long conversations. "
            "--kv-bits 8 needs less, and `sudo sysctl iogpu.wired_limit_mb=%d` gives more until the next restart.",
            -(-(plan.total + 2 * GB) // 2**30) * 1024,
        )


def announce_expert_cache(plan: MemoryPlan, options: EngineOptions) -> None:
    if options.expert_cache is not None:
        log.info("Serving with %s.", plan.experts)
        return
    log.warning(
        "The model does not fit in memory, so it is served with %s. Replies are the same, but slower. "
        "--expert-cache and --context divide the memory otherwise.",
        plan.experts,
    )


def open_disk_cache(modes: Modes, options: EngineOptions) -> DiskCache | None:
    if options.disk_cache is None:
        return None
    file_cache, target = FileCache(clover_home() / "conversations", options.disk_cache), modes.target
    log.info("Conversations are kept in %s, up to %.1f GB.", file_cache.folder, file_cache.cap / GB)
    numerics = str(target.dtype), target.kv_bits, target.kernels.backend.name, options.history_decay
    return DiskCache(file_cache, identity((options.model, options.drafter), *numerics))


def check_kernels(modes: Modes) -> list[Call]:
    """Run every shape of call beside `reference`. Returns those that passed; other kernels are disabled."""
    kernels, warmup = modes.target.kernels, Warmup(modes)
    if not kernels.tuned:
        return []
    with phase("Checked the kernels"), checking(kernels, modes.target.dtype) as passed:
        if kernels.backend.lazy:
            warmup.every_shape()
        else:
            warmup.every_kernel()
    if on_gpu():
        shape = modes.target.config.attention
        check_piecewise(kernels, shape.heads, shape.kv_heads, shape.head_dim, modes.target.dtype)
    return passed


def speed_up(modes: Modes, autotune: bool = True) -> Autotuner | None:
    """Compile and pipeline the cycles, as suits a GPU. If that fails here, plain ones serve instead."""
    kernels, warmup = modes.target.kernels, Warmup(modes)
    kernels.compiling = kernels.pipelined = True
    autotuner = None
    try:
        if autotune:
            with phase("Chose the fastest kernels"):
                autotuner = autotune_kernels(warmup)
        with phase("Compiled the cycles"):
            warmup.every_shape()
        price_drafts(modes)  # the first long runs of overlapping cycles
    except Exception as error:
        log.warning(
            "Compiled cycles failed at warm-up (%s). Serving without them, more slowly.", brief(error)
        )
        kernels.compiling = kernels.pipelined = False
        kernels.choices.clear()
        kernels.forget_traces()
        return None
    return autotuner


def warm_up(modes: Modes) -> Autotuner | None:
    """On a GPU it returns the autotuner, which may have work left for idle time."""
    log.info("Checking the %s kernels and warming up.", modes.target.kernels.backend.name)
    if cache := ExpertCache.of(modes.target):
        warm_up_on_demand(modes, cache)
        return None
    check_kernels(modes)
    autotuner = speed_up(modes) if on_gpu() else None
    if not modes.target.kernels.pipelined:
        price_drafts(modes)
    return autotuner


def price_drafts(modes: Modes) -> None:
    with phase("Measured the cost of drafting"):
        modes.policies = Warmup(modes).policies()


def warm_up_on_demand(modes: Modes, cache: ExpertCache) -> None:
    """The warm-up reads nothing, so the costs that it finds lack the reads. The cache times those."""
    if on_gpu():
        log.info("Each layer waits for its routes and experts, so cycles are not compiled or pipelined.")
    with cache.warmup():
        check_kernels(modes)
        price_drafts(modes)
    for source, policy in modes.policies.items():
        preview_rows = policy.rows if source == "spec" else 0  # no other drafter uses the target's experts
        policy.count_reads(partial(cycle_reads, cache, preview_rows))


def cycle_reads(cache: ExpertCache, preview_rows: int) -> tuple[float, float]:
    return cache.row_seconds("step"), preview_rows * cache.row_seconds("block")
