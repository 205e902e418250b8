"""Start-up: from options to a model that is loaded, checked and warmed up."""

import copy
import gc
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import mlx.core as mx

from clover_serve.core import EngineInfo, EngineOptions
from clover_serve.decoding.decoders import WHY_NOT, Decoders
from clover_serve.decoding.sampling.params import GenerationConfig
from clover_serve.decoding.speculative.lookup import PromptLookup, TextCodec
from clover_serve.engine import device
from clover_serve.engine.cache.disk import DiskCache, identity
from clover_serve.engine.cache.files import CacheFolder, Store
from clover_serve.engine.cache.manager import CacheManager
from clover_serve.engine.carryover import Carryover, WarmModel
from clover_serve.engine.encoder import EncoderRunner
from clover_serve.engine.memory import GB, MemoryPlan, plan_memory, smallest_scratch
from clover_serve.engine.runner import ModelRunner
from clover_serve.engine.scheduler import Scheduler
from clover_serve.engine.watchdog import Watchdog
from clover_serve.kernels import Kernels, reference
from clover_serve.kernels.backend import on_gpu
from clover_serve.kernels.check import Call, brief, check_piecewise, checking
from clover_serve.kernels.check_calls import call_long_attention, call_sampling
from clover_serve.kernels.choose import choose_backend
from clover_serve.offload.cache import ExpertCache
from clover_serve.offload.on_demand import read_on_demand
from clover_serve.util.disk import amount
from clover_serve.util.errors import CloverError
from clover_serve.util.home import clover_home
from clover_serve.weights.checkpoint import Checkpoint
from clover_serve.weights.vision import TowerFiles
from .autotune import Autotuner, autotune_kernels
from .warmup import Warmup

log = logging.getLogger(__name__)

COMPILED_TOLERANCE = 0.3
"""Rounding can send a row to other experts, which moves its logits a little. A fault makes them unrelated."""


def start(
    options: EngineOptions, carryover: Carryover, codec: TextCodec | None, watchdog: Watchdog
) -> tuple[Scheduler, Autotuner | None, EngineInfo]:
    """A model that this process has warmed up before is only read again."""
    earlier = carryover.warm.get(options)
    kernels = earlier.kernels if earlier else start_kernels(options)
    checkpoint = Checkpoint.open(options, kernels)
    target, encoder, room = checkpoint.target, None, 0
    if tower := TowerFiles.find(options, target):
        encoder = EncoderRunner(tower, smallest_scratch(checkpoint) // 2)
        room = encoder.room(tower.rules(options.image_tokens, target.config.context).max_tokens)
    decoders, plan = load(checkpoint, options, room)
    decoders.lookup = PromptLookup(codec)
    numerics = str(target.dtype), target.kv_bits, kernels.backend.name, options.history_decay
    model = identity((options.model, options.drafter), *numerics)

    if earlier and (earlier.model, earlier.on_demand) == (model, bool(plan.experts)):
        decoders.set_costs(copy.deepcopy(earlier.costs))
        watchdog.slowest = earlier.seconds
        autotuner = Autotuner(Warmup(decoders)) if kernels.pipelined else None
    else:
        kernels.compiling = kernels.replaying = kernels.pipelined = False
        with watchdog.watching():
            autotuner = warm_up(decoders)
        costs = {source: copy.deepcopy(policy.costs) for source, policy in decoders.policies.items()}
        carryover.warm[options] = WarmModel(model, bool(plan.experts), kernels, costs, watchdog.slowest)
    count_expert_reads(decoders)
    gc.collect()
    device.free_spare_buffers()

    store = open_store(options, carryover)
    images = tower.rules(options.image_tokens, plan.context) if tower else None
    dtype, chip = str(target.dtype).rpartition(".")[2], device.device_name()
    info = EngineInfo(
        plan.context, target.config.vocabulary, decoders.available, kernels.backend.name, dtype, chip, images
    )
    return new_scheduler(decoders, plan, DiskCache(store, model) if store else None, encoder), autotuner, info


def new_scheduler(
    decoders: Decoders, plan: MemoryPlan, disk: DiskCache | None = None, encoder: EncoderRunner | None = None
) -> Scheduler:
    empty = decoders.target.new_state(plan.context).kv
    empty.move(0, None, 0)
    return Scheduler(ModelRunner(decoders, encoder), CacheManager(empty, plan.footprint.point, disk), plan)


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


def load(checkpoint: Checkpoint, options: EngineOptions, tower: int = 0) -> tuple[Decoders, MemoryPlan]:
    """`tower` is the memory that a vision tower needs."""
    target = checkpoint.target
    defaults = GenerationConfig.read(checkpoint.generation, target.config, checkpoint.advice)
    limit = min(device.memory_limit(), options.memory_limit or sys.maxsize)
    threshold = device.memory_threshold()
    plan = plan_memory(checkpoint, limit, options.context, on_gpu(), options.expert_cache, tower, threshold)
    target.most_pending = plan.most_pending
    decoders = Decoders.of(checkpoint, defaults, plan.context, plan.prefill)
    if options.decode not in decoders.available:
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
    return decoders, plan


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


def open_store(options: EngineOptions, carryover: Carryover) -> Store | None:
    if not options.disk_cache:
        return carryover.spill if options.disk_cache is None else None
    store = CacheFolder(clover_home() / "conversations", options.disk_cache)
    log.info("Conversations are kept in %s, up to %.1f GB.", store.folder, store.most / GB)
    return store


def check_kernels(decoders: Decoders) -> list[Call]:
    """Run every shape of call beside `reference`. Returns those that passed; other kernels are disabled."""
    target, kernels, warmup = decoders.target, decoders.target.kernels, Warmup(decoders)
    shape = target.config.attention
    if not kernels.tuned:
        return []
    with phase("Checked the kernels"), checking(kernels, decoders.target.dtype) as passed:
        if kernels.backend.lazy:
            warmup.every_shape()
            warmup.other_prefills()
            call_sampling(kernels)
            call_long_attention(
                kernels, shape.heads, shape.kv_heads, shape.head_dim, target.dtype, target.kv_bits
            )
        else:
            warmup.every_kernel()
    if on_gpu():
        check_piecewise(kernels, shape.heads, shape.kv_heads, shape.head_dim, decoders.target.dtype)
    return passed


def speed_up(decoders: Decoders, autotune: bool = True) -> Autotuner | None:
    """Compile and pipeline the cycles, as suits a GPU. If that fails here, plain ones serve instead."""
    kernels, warmup = decoders.target.kernels, Warmup(decoders)
    autotuner = None
    try:
        plain = warmup.sample_logits()
        kernels.compiling = kernels.pipelined = True
        if autotune:
            with phase("Chose the fastest kernels"):
                autotuner = autotune_kernels(warmup)
        with phase("Compiled the cycles"):
            warmup.every_shape()
        if not mx.linalg.norm(warmup.sample_logits() - plain) <= COMPILED_TOLERANCE * mx.linalg.norm(plain):
            raise CloverError("their logits differ from those of plain ones")
        price_drafts(decoders)  # the first long runs of overlapping cycles
    except Exception as error:
        log.warning(
            "Compiled cycles failed at warm-up (%s). Serving without them, more slowly.", brief(error)
        )
        kernels.compiling = kernels.pipelined = False
        kernels.choices.clear()
        kernels.forget_traces()
        return None
    return autotuner


def warm_up(decoders: Decoders) -> Autotuner | None:
    """On a GPU it returns the autotuner, which may have work left for idle time."""
    kernels = decoders.target.kernels
    log.info("Checking the %s kernels and warming up.", kernels.backend.name)
    if cache := ExpertCache.of(decoders.target):
        warm_up_on_demand(decoders, cache)
        return None
    check_kernels(decoders)
    kernels.replaying = kernels.backend.replay is not None
    autotuner = speed_up(decoders) if on_gpu() else None
    if not kernels.pipelined:
        price_drafts(decoders)
    return autotuner


def price_drafts(decoders: Decoders) -> None:
    with phase("Measured the cost of drafting"):
        decoders.set_costs(Warmup(decoders).costs())


def warm_up_on_demand(decoders: Decoders, cache: ExpertCache) -> None:
    """The warm-up reads nothing, so the costs that it finds lack the reads. The cache times those."""
    if on_gpu():
        log.info("Each layer waits for its routes and experts, so cycles are not compiled or pipelined.")
    with cache.warmup():
        check_kernels(decoders)
        price_drafts(decoders)


def count_expert_reads(decoders: Decoders) -> None:
    if cache := ExpertCache.of(decoders.target):
        for source, policy in decoders.policies.items():
            preview_rows = policy.rows if source == "spec" else 0  # only it uses the target's experts
            policy.count_reads(partial(cycle_reads, cache, preview_rows))


def cycle_reads(cache: ExpertCache, preview_rows: int) -> tuple[float, float]:
    return cache.row_seconds("decode"), preview_rows * cache.row_seconds("block")
