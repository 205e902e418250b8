"""The model's lifetime: it is loaded, put to sleep when idle, woken by a request, or swapped for another.

A request holds a `Lease` while it uses the model. Whatever cannot be granted at once waits in a queue, and one
thread makes every change, only while no lease is held. So no request loses its engine, and two models are never
in memory together.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal, Protocol

from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.record import RequestRecord
from clover_serve.store.stored import StoredModel
from clover_serve.util.errors import BusyError, CloverError, UnavailableError

log = logging.getLogger(__name__)

ModelState = Literal["ready", "asleep", "loading", "failed"]

MAX_WAITING = 256
RETRY_SECONDS = 5


class UnknownModelError(CloverError):
    """A request names a model that is not stored, on a server that switches models."""


class ModelSource(Protocol):
    """Where a manager gets its models. Nothing here may download."""

    def stored(self) -> list[StoredModel]: ...

    def load(self, name: str) -> LoadedModel: ...

    def reload(self, asleep: LoadedModel) -> LoadedModel:
        """The same model, with a new engine."""


@dataclass(eq=False)
class Lease:
    """A request's claim on a model, which stays in memory until the claim is released."""

    name: str | None  # None: whichever model is current
    idle_seconds: float | None  # how long it asks the model to stay afterwards. None: the server's own time
    model: Future[LoadedModel] = field(default_factory=Future)


class ModelManager:
    """The owner of the one model in memory. It exists before the model does, to say that one is loading.

    A model that is given to the constructor stays until `close`. Any thread may call any method.
    """

    def __init__(
        self,
        loaded: LoadedModel | None = None,
        *,
        idle_seconds: float = math.inf,
        switch_models: bool = False,
    ) -> None:
        self.loaded = loaded  # while it is asleep, its engine is closed, and the rest of it still works
        self.idle_seconds = idle_seconds
        self.switch_models = switch_models
        self.keep_alive_seconds = 10.0  # agents give up on a silent stream
        self.observers: list[Callable[[RequestRecord], None]] = []  # told of every generation that ends
        self.in_flight: list[Callable[[], RequestRecord]] = []  # each gives a generation's record so far
        self._source: ModelSource | None = None
        self._changed = threading.Condition()  # guards all below
        self._phase: Literal["awake", "unloading", "asleep", "loading"] = "awake"
        self._closed = False
        self._held: set[Lease] = set()
        self._waiting: list[Lease] = []
        self._stay_seconds = idle_seconds  # as the latest request asked
        self._last_used = time.monotonic()
        self._thread: threading.Thread | None = None

    def open(self, loaded: LoadedModel, source: ModelSource) -> None:
        """Take the first model. Until then, requests are refused."""
        with self._changed:
            self.loaded, self._source, self._last_used = loaded, source, time.monotonic()
            self._thread = threading.Thread(target=self._run, name="models", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """End every request with an error, and give the memory back. A load in progress is not waited for."""
        with self._changed:
            self._closed = True
            self._refuse(self._waiting, "The server is stopping.")
            self._changed.notify_all()
            if self._phase == "loading":
                return
        if self._thread:
            self._thread.join()
        if self.loaded:
            self.loaded.engine.close()

    @property
    def state(self) -> ModelState:
        with self._changed:
            if self.loaded is None or self._phase == "loading":
                return "loading"
            if self._phase == "asleep":
                return "asleep"
            return "ready" if self._phase == "unloading" or self.loaded.engine.healthy else "failed"

    @property
    def serving(self) -> bool:
        """Whether a request would be answered, if need be after a wait."""
        return self.loaded is not None and self.state != "failed"

    @property
    def stopping(self) -> bool:
        return self._closed

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def idle_left(self) -> float:
        """Seconds until the model is put to sleep, if no request comes."""
        with self._changed:
            idle = 0 if self._held else time.monotonic() - self._last_used
            return max(self._stay_seconds - idle, 0) if self._source else math.inf

    def ready(self) -> LoadedModel:
        """The current model, awake or not. This is no use of it: to generate, take a lease."""
        if self.loaded is None:
            raise UnavailableError("The model is still loading; try again when /health answers 200.")
        return self.loaded

    def others(self) -> list[StoredModel]:
        """The models that a request may switch to. It reads the disk."""
        current = self.ready().name
        stored = self._source.stored() if self._source and self.switch_models else []
        return [model for model in stored if model.name != current]

    def find(self, name: str | None) -> str | None:
        """The proper name of the model that a request asks for, or None if any will do. It may read the disk."""
        if not (name and self._source and self.switch_models):
            return None
        spellings = {name, name.removesuffix(":latest")}  # which Ollama's clients add
        if (current := self.ready().name) in spellings:
            return current
        stored = self._source.stored()
        for model in stored:
            if spellings & {model.name, model.other_name}:
                return model.name
        raise UnknownModelError(
            f"There is no stored model called {name[:200]!r}. Choose from {', '.join(m.name for m in stored)}, "
            "or fetch it with `clover-serve pull`."
        )

    def lease(self, name: str | None = None, idle_seconds: float | None = None) -> Lease:
        """Claim the model that `find` named. The lease must be released, whether or not it has been granted."""
        lease = Lease(name, idle_seconds)
        lease.model.set_running_or_notify_cancel()  # so that only `release` withdraws it
        with self._changed:
            current = self.ready()
            if self._closed:
                raise UnavailableError("The server is stopping.")
            if len(self._waiting) >= MAX_WAITING:
                raise BusyError(f"The server is busy: {MAX_WAITING} requests are waiting.", RETRY_SECONDS)
            # Never ahead of one that waits, or a busy model could put off a swap for ever.
            if self._phase == "awake" and not self._waiting and name in (None, current.name):
                self._grant(lease)
            else:
                self._waiting.append(lease)
            self._changed.notify_all()
        return lease

    def release(self, lease: Lease) -> None:
        with self._changed:
            if lease in self._held:
                self._held.remove(lease)
                self._last_used = time.monotonic()
            elif lease in self._waiting:
                self._waiting.remove(lease)
            self._changed.notify_all()

    def sleep(self, name: str | None = None) -> None:
        """Put the model that `find` named to sleep once its requests have ended, if it is the current one."""
        with self._changed:
            if name in (None, self.ready().name):
                self._stay_seconds = 0
                self._changed.notify_all()

    def _run(self) -> None:
        while self._await_change():
            self._unload()
            with self._changed:
                if self._closed or not self._waiting:
                    self._phase = "asleep"
                    continue
                self._phase = "loading"
                name = self._waiting[0].name or self.ready().name
            if not self._load(name) and name != self.ready().name and not self._closed:
                self._load(self.ready().name)  # a failed swap goes back

    def _await_change(self) -> bool:
        """Wait until no lease is held, and the model must be put to sleep, woken or swapped. False once closed."""
        with self._changed:
            while not self._closed:
                awake = self._phase == "awake"
                # The swap that these waited behind may have been withdrawn.
                while awake and self._waiting and self._waiting[0].name in (None, self.ready().name):
                    self._grant(self._waiting.pop(0))
                left = self.idle_left if awake and not self._held else math.inf
                if not self._held and (self._waiting or not left):
                    self._phase = "unloading" if awake else "asleep"
                    return True
                self._changed.wait(min(left, 3600))
            return False

    def _unload(self) -> None:
        if self._phase == "unloading":
            self.ready().unload()
            log.info("Unloaded %s.", self.ready().name)

    def _load(self, name: str) -> bool:
        """Load a model, and answer the leases that wait for it."""
        assert self._source
        current, start = self.ready(), time.monotonic()
        log.info("Loading %s.", name)
        try:
            loaded = self._source.reload(current) if name == current.name else self._source.load(name)
        except Exception as error:
            expected = isinstance(error, CloverError)
            message = f"{name} could not be loaded. {error if expected else 'The log has the details.'}"
            log.error("%s", message, exc_info=not expected)
            with self._changed:
                self._refuse([each for each in self._waiting if (each.name or current.name) == name], message)
                if name == current.name:  # the next request tries again
                    self._phase = "asleep"
            return False
        log.info("Loaded %s in %.1f s.", name, time.monotonic() - start)
        with self._changed:
            self.loaded, self._phase = loaded, "awake"
            self._stay_seconds, self._last_used = self.idle_seconds, time.monotonic()
            # All of them, so that clients of two models cost a swap for each batch and not for each request.
            for lease in [each for each in self._waiting if each.name in (None, name)]:
                self._waiting.remove(lease)
                self._grant(lease)
            if self._closed:
                loaded.engine.close()
        return True

    def _grant(self, lease: Lease) -> None:
        self._held.add(lease)
        self._stay_seconds = self.idle_seconds if lease.idle_seconds is None else lease.idle_seconds
        lease.model.set_result(self.ready())

    def _refuse(self, leases: list[Lease], message: str) -> None:
        for lease in list(leases):
            self._waiting.remove(lease)
            lease.model.set_exception(UnavailableError(message))
