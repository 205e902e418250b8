"""The engine's thread, and the calls that other threads may make."""

import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

import mlx.core as mx
from llguidance import LLMatcher

from clover_serve.core import EngineInfo, EngineOptions, EngineStats, Request
from clover_serve.decoding.decoders import Decoders
from clover_serve.decoding.speculative.lookup import TextCodec
from clover_serve.util.errors import BusyError, CloverError, UnavailableError
from clover_serve.util.machine import SleepGuard
from . import startup
from .carryover import Carryover
from .device import gpu_fault, release_memory, reused_cpu_stream
from .idle import CHECK_SECONDS, Housekeeper
from .job import Job, Listener
from .scheduler import Scheduler
from .startup.autotune import Autotuner
from .watchdog import Watchdog

log = logging.getLogger(__name__)

MAX_QUEUED = 256
RETRY_SECONDS = 5
STALLED = "The engine has stopped making progress. Restart the server."


class Engine:
    """A model that serves requests on a thread of its own, since MLX's streams and traces belong to one thread."""

    def __init__(
        self, options: EngineOptions, codec: TextCodec | None = None, carryover: Carryover | None = None
    ) -> None:
        """`codec` lets prompt lookup copy text into another form."""
        self.options, self._codec = options, codec
        self.carryover = carryover or Carryover()
        # Called on the engine's thread when it is idle and other programs want its memory. It must not wait.
        self.on_memory_pressure: Callable[[], None] = lambda: None
        self._info: Future[EngineInfo] = Future()
        self._scheduler: Scheduler | None = None
        self._decoders: Decoders | None = None  # set while requests are taken
        self._tower = b""  # its identity
        self._unloading = False
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()  # None asks the thread to end
        # No job enters the inbox after it has been emptied for the last time.
        self._inbox_lock = threading.Lock()
        self._awake = SleepGuard()
        self._watchdog = Watchdog()
        self._thread = threading.Thread(target=self._main, name="engine", daemon=True)

    def start(self) -> None:
        """Returns once requests can be served. Raises CloverError if they never can."""
        self._thread.start()
        if error := self._info.exception():
            self._thread.join()
            raise error

    @property
    def info(self) -> EngineInfo:
        return self._info.result(timeout=0)

    @property
    def healthy(self) -> bool:
        """False before the start, after the end, and while the engine's thread is stuck."""
        return self._decoders is not None and not self._watchdog.stalled

    @property
    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        stats = scheduler.stats if scheduler else EngineStats()
        return replace(stats, queued=stats.queued + self._inbox.qsize())

    def compile(self, grammar: str) -> LLMatcher | None:
        """On the caller's thread, so that no stream waits. Raises RequestError. None if `submit` would refuse."""
        decoders = self._decoders
        return decoders.grammars.compile(grammar) if decoders else None

    def submit(self, request: Request, listener: Listener) -> Job:
        """Raises RequestError or UnavailableError. The listener runs on the engine's thread, and must be quick."""
        with self._inbox_lock:
            if self._decoders is None:
                raise UnavailableError(
                    "The engine has stopped." if self._info.done() else "The model is loading."
                )
            if self._watchdog.stalled:
                raise UnavailableError(STALLED)
            job = Job(self._decoders.resolve(request, self.options.decode), listener, self._tower)
            if self.stats.queued >= MAX_QUEUED:
                raise BusyError(f"The server is busy: {MAX_QUEUED} requests are waiting.", RETRY_SECONDS)
            self._inbox.put(job)
        return job

    def unload(self) -> None:
        """As `close`, but the conversations are spilled first, for a later engine with the same `carryover`."""
        self._unloading = True
        self.close()

    def close(self) -> None:
        """End every request with an error. It waits neither for a load in progress nor for a stuck thread."""
        self._inbox.put(None)
        if self._info.done() and threading.current_thread() is not self._thread:  # a finalizer may run there
            while self._thread.is_alive() and not self._watchdog.stalled:
                self._thread.join(0.1)
            if self._thread.is_alive() and (scheduler := self._scheduler):
                log.error(STALLED)
                self._take_inbox(scheduler)
                for job in [*scheduler.running, *scheduler.queued]:
                    job.abort(STALLED)
                self._inbox.put(None)  # in case it wakes

    def _take_inbox(self, scheduler: Scheduler) -> None:
        """For the last time."""
        with self._inbox_lock:
            self._decoders = None
        with suppress(Empty):
            while True:
                if job := self._inbox.get_nowait():
                    scheduler.add(job)

    def _main(self) -> None:
        with reused_cpu_stream():
            try:
                self._load_and_serve()
            finally:
                self._awake.release()
                gc.collect()
                with self._watchdog.watching():
                    release_memory()
        mx.clear_streams()  # left to the thread's exit, this can abort an interpreter that is closing

    def _load_and_serve(self) -> None:
        try:
            scheduler, autotuner, info = startup.start(
                self.options, self.carryover, self._codec, self._watchdog
            )
        except BaseException as error:
            self._info.set_exception(explained(error))
            return
        runner = scheduler.runner
        self._tower = runner.encoder.identity if runner.encoder else b""
        self._scheduler, self._decoders = scheduler, runner.decoders
        self._info.set_result(info)
        try:
            self._serve(scheduler, autotuner)
        except BaseException as error:
            log.exception("The engine stopped.")
            runner.fail(scheduler.running, CloverError(f"The engine failed: {error}"))
            scheduler.running.clear()
            scheduler.cache.clear()
        self._take_inbox(scheduler)
        self._scheduler = None
        try:
            with self._watchdog.watching():
                scheduler.stop("The engine has stopped.")
            self._save_conversations(scheduler)
        finally:
            runner.target.kernels.forget_traces()

    def _serve(self, scheduler: Scheduler, autotuner: Autotuner | None) -> None:
        housekeeper = Housekeeper(scheduler, lambda: self.on_memory_pressure())
        while True:
            idle = not (scheduler.running or scheduler.queued)
            timeout = CHECK_SECONDS if idle and not scheduler.cache.writing else 0.0
            if autotuner and (delay := autotuner.delay) is not None:
                timeout = min(timeout, delay)
            elif timeout and self._inbox.empty():
                self._awake.release()
            with suppress(Empty):
                while job := self._inbox.get(timeout=timeout):
                    scheduler.add(job)
                    self._awake.hold()
                    idle, timeout = False, 0
                return
            with self._watchdog.watching():
                scheduler.step()
                housekeeper.work(idle)
                if autotuner:
                    autotuner.work(scheduler.plan, scheduler.stats, idle)

    def _save_conversations(self, scheduler: Scheduler) -> None:
        """At an exit, only a disk cache that outlasts the process is worth writing to."""
        cache = scheduler.cache
        if not cache.disk:
            return
        with scheduler.using_cache():
            while (self._unloading or cache.disk.store.persistent) and cache.save_next():
                with self._watchdog.watching():
                    cache.finish_write(None)
        with self._watchdog.watching():
            cache.disk.close()


def explained(error: BaseException) -> BaseException:
    """MLX reports a failed allocation as a MemoryError, or as a RuntimeError from its allocator or from Metal."""
    signs = ("[malloc]", "[metal::malloc]", "Insufficient Memory")
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
        return CloverError(
            "Memory ran out while loading the model. Close other programs, or use a smaller pack."
        )
    return CloverError(fault) if (fault := gpu_fault(error)) else error
