"""A scheduler that the test steps itself, on a small model, with a budget of the test's choosing."""

import random
from dataclasses import replace
from functools import cache

from clover_serve.core import Failed, PrefillProgress, Tokens
from clover_serve.decoding.sequence import ChunkLimits
from clover_serve.engine.cache.disk import DiskCache
from clover_serve.engine.cache.files import FileCache
from clover_serve.engine.job import Job
from clover_serve.engine.memory import plan_memory
from clover_serve.engine.scheduler import Scheduler
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.checkpoint import Checkpoint
from tests.support.stack import CLOVER, DFLASH, DFLASH2, QWEN, generate, load_modes, make_request

CONTEXT = 1024
MODELS = {"clover": (CLOVER, None), "qwen": (QWEN, DFLASH2), "dflash": (QWEN, DFLASH), "mtp": (QWEN, None)}


@cache
def small(name):
    model, drafter = MODELS[name]
    return load_modes(model, drafter=drafter, context=CONTEXT)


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


class Call:
    def __init__(self, modes, request):
        self.request, self.events, self.progress = request, [], []
        self.job = Job(modes.resolve(request, "auto"), self.hear)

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
        self, name="clover", sequences=None, disk=None, cap=10**9, identity=b"model", pipelined=False
    ):
        """`sequences` is the budget, in sequences that fill the context."""
        self.name, self.modes = name, small(name)
        self.modes.target.kernels.pipelined = pipelined
        checkpoint = Checkpoint(
            self.modes.target, self.modes.dflash, JsonFields({}, ""), {}, mtp=self.modes.mtp
        )
        plan = plan_memory(checkpoint, 10**11, CONTEXT, False)
        budget = int(sequences * plan.footprint.alone(CONTEXT)) if sequences else plan.sequences
        self.plan = replace(plan, sequences=budget, chunking=ChunkLimits(128, 10**9), shared_rows=96)
        self.disk = disk and DiskCache(FileCache(disk, cap), identity)
        self.scheduler = Scheduler(self.modes, self.plan, self.disk)
        self.cache = self.scheduler.caches.cache

    def send(self, request):
        call = Call(self.modes, request)
        self.scheduler.add(call.job)
        return call

    def step(self, count=1):
        for _ in range(count):
            self.scheduler.step()
            if self.disk:
                self.disk.work()
            assert self.cache.nbytes == sum(node.nbytes for node in self.cache.nodes())
            assert self.held_bytes() <= self.plan.sequences

    def held_bytes(self):
        """Counted from the arrays themselves, and not from the scheduler's accounts."""
        held = sum(node.nbytes for node in self.cache.nodes())
        for seq in (job.seq for job in self.scheduler.running):
            held += sum(cache.nbytes for cache in seq.state.caches) + sum(
                point.nbytes for point in seq.points
            )
            held += 2 * sum(
                array.nbytes for layer in seq.state.recurrent for array in layer
            )  # before and after
        return held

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
        if self.disk:
            self.disk.close()
