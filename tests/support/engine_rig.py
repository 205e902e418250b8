"""A scheduler that the test steps itself, on a small model, with a budget of the test's choosing."""

import random
from dataclasses import replace
from functools import cache

from clover_serve.core import Failed, PrefillProgress, Tokens
from clover_serve.engine.cache.disk import DiskCache
from clover_serve.engine.cache.files import CacheFolder, Store
from clover_serve.engine.job import Job
from clover_serve.engine.memory import plan_memory
from clover_serve.engine.startup import new_scheduler
from clover_serve.model.segment import PrefillLimits
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.checkpoint import Checkpoint
from tests.support.stack import CLOVER, DFLASH, DFLASH2, QWEN, generate, load_decoders, make_request

CONTEXT = 1024
MODELS = {"clover": (CLOVER, None), "qwen": (QWEN, DFLASH2), "dflash": (QWEN, DFLASH), "mtp": (QWEN, None)}


@cache
def small(name):
    model, drafter = MODELS[name]
    return load_decoders(model, drafter=drafter, context=CONTEXT)


def text(length, seed=0):
    return tuple(random.Random(seed).choices(range(290), k=length))


def ask(prompt, tokens=6, **settings):
    return make_request(
        tuple(prompt), max_tokens=tokens, **{"ignore_eos": True, "seed": 1, "temperature": 0.8} | settings
    )


@cache
def solo(name, request):
    settings = {key: value for key, value in vars(request).items() if key != "prompt"}
    return generate(small(name), request.prompt, **settings).tokens


def without_progress(listener):
    return lambda event: isinstance(event, PrefillProgress) or listener(event)


def cache_bytes(cache):
    buffers = {
        buffer for entry in cache.entries for buffer in (entry.kv, entry.kv.prefix, entry.prefix) if buffer
    }
    points = (point.state for entry in cache.entries for point in entry.points.values())
    return sum(layer.nbytes for buffer in buffers for layer in buffer.layers) + sum(
        each.nbytes for each in points
    )


class Call:
    def __init__(self, decoders, request):
        self.request, self.events, self.progress = request, [], []
        self.job = Job(decoders.resolve(request, "auto"), self.hear)

    def hear(self, event):
        (self.progress if isinstance(event, PrefillProgress) else self.events).append(event)

    @property
    def tokens(self):
        assert not [event for event in self.events if isinstance(event, Failed)]
        return [token for event in self.events if isinstance(event, Tokens) for token in event.ids]

    @property
    def timings(self):
        return self.events[-1].timings


class Rig:
    def __init__(
        self,
        name="clover",
        sequences=None,
        disk=None,
        cap=10**9,
        identity=b"model",
        pipelined=False,
        decoders=None,
    ):
        """`sequences` is the budget, in sequences that fill the context. `disk` is a store, or its folder."""
        self.name, self.decoders = name, decoders or small(name)
        self.decoders.target.kernels.pipelined = pipelined
        checkpoint = Checkpoint(
            self.decoders.target, self.decoders.dflash, JsonFields({}, ""), {}, mtp=self.decoders.mtp
        )
        plan = plan_memory(checkpoint, 10**11, self.decoders.context, False)
        budget = int(sequences * plan.footprint.alone(CONTEXT)) if sequences else plan.sequences
        plan = replace(
            plan, sequences=budget, prefill=PrefillLimits(128, 10**9), mixed=PrefillLimits(96, 10**9)
        )
        self.disk = disk and DiskCache(disk if isinstance(disk, Store) else CacheFolder(disk, cap), identity)
        self.scheduler = new_scheduler(self.decoders, plan, self.disk)
        self.cache = self.scheduler.cache

    @property
    def plan(self):
        return self.scheduler.plan

    def budget(self, nbytes):
        self.scheduler.plan = replace(self.plan, sequences=nbytes)

    def send(self, request):
        call = Call(self.decoders, request)
        self.scheduler.add(call.job)
        return call

    def step(self, count=1):
        for _ in range(count):
            self.scheduler.step()
            assert self.cache.nbytes >= cache_bytes(self.cache)
            assert self.held_bytes() <= self.plan.sequences or self.cache.writing

    def held_bytes(self):
        """Counted from the arrays themselves, and not from the scheduler's accounts."""
        states = (job.seq.state.recurrent for job in self.scheduler.running)
        return cache_bytes(self.cache) + sum(
            array.nbytes for each in states for layer in each for array in layer
        )

    def drain(self):
        while self.scheduler.running or self.scheduler.queued:
            self.step()

    def run(self, *requests):
        """Each reply must be the one that the request gets alone and cold. Returns the last call."""
        calls = [self.send(request) for request in requests]
        self.drain()
        for call in calls:
            assert call.tokens == solo(self.name, call.request)
        self.calls = calls
        return calls[-1]

    def close(self):
        self.scheduler.stop("stopped")
        while self.cache.save_next():
            self.cache.finish_write(None)
        if self.disk:
            self.disk.close()
