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

from clover_serve.frontend.cards import ModelCard
from clover_serve.frontend.embedding import Embedder
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.record import RequestRecord
from clover_serve.store.names import name_key
from clover_serve.store.stored import StoredModel
from clover_serve.util.errors import BusyError, CloverError, RequestError, UnavailableError

log = logging.getLogger(__name__)

ModelState = Literal["ready", "asleep", "loading", "failed"]

MAX_WAITING = 256
RETRY_SECONDS = 5
FAILED_SECONDS = 30
"""How long a failed wake shows in /health. It must end, since a balancer sends no request that could try again."""


class UnknownModelError(CloverError):
    """A request names a model that this server cannot give it."""


class ModelSource(Protocol):
    """Where a manager gets its models. Nothing here may download."""

    def cards(self) -> list[ModelCard]:
        """The models that are whole."""

    def find(self, name: str) -> StoredModel | None:
        """The model of that name, whole or not."""

    def open(self, name: str) -> LoadedModel:
        """A model as if it were asleep: its files are checked, and no weights are read."""

    def reload(self, asleep: LoadedModel) -> LoadedModel:
        """The same model, with a new engine."""


@dataclass(eq=False)
class Lease:
    """A request's claim on a model, which stays in memory until the claim is released."""

    name: str | None  # None: whichever model is current
    idle_seconds: float | None  # how long it asks the model to stay afterwards. None: as before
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
        self.embedder: Embedder | None = None
        self.observers: list[Callable[[RequestRecord], None]] = []  # told of every generation that ends
        self.in_flight: list[Callable[[], RequestRecord]] = []  # each gives a generation's record so far
        self._source: ModelSource | None = None
        self._changed = threading.Condition()  # guards all below
        self._phase: Literal["awake", "unloading", "asleep", "loading"] = "awake"
        self._closed = False
        self._held: set[Lease] = set()
        self._waiting: list[Lease] = []
        self._stay_seconds: float | None = None  # as the last request to say so asked, since the load
        self._last_used = time.monotonic()
        self._failed_until = 0.0
        self._thread: threading.Thread | None = None

    def open(self, loaded: LoadedModel, source: ModelSource) -> None:
        """Take the first model. Until then, requests are refused."""
        with self._changed:
            self.loaded, self._source, self._last_used = loaded, source, time.monotonic()
            loaded.engine.on_memory_pressure = self.sleep
            self._thread = threading.Thread(target=self._run, name="models", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """End every request with an error, and give the memory back. A load in progress is not waited for."""
        if self.embedder:
            self.embedder.close()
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
            self.loaded.in_use.release()

    @property
    def state(self) -> ModelState:
        with self._changed:
            if self.loaded is None or self._phase == "loading":
                return "loading"
            if self._phase == "asleep":
                return "failed" if time.monotonic() < self._failed_until else "asleep"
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
            stay = self.idle_seconds if self._stay_seconds is None else self._stay_seconds
            return max(stay - idle, 0) if self._source else math.inf

    def ready(self) -> LoadedModel:
        """The current model, awake or not. This is no use of it: to generate, take a lease."""
        if self.loaded is None:
            raise UnavailableError("The model is still loading; try again when /health answers 200.")
        return self.loaded

    def cards(self) -> list[ModelCard]:
        """The models that a request may name, the current one first. It reads the disk."""
        current = ModelCard.of(self.ready())
        others = self._source.cards() if self._source and self.switch_models else []
        return [current, *(card for card in others if card.name != current.name)]

    def card(self, name: str) -> ModelCard:
        """That of the model which a request with this name would get."""
        if (proper := self.find(name)) in (None, self.ready().name):
            return ModelCard.of(self.ready())
        if card := next((card for card in self.cards() if card.name == proper), None):
            return card
        raise UnknownModelError(f"{proper} is damaged; `clover-serve list` says how.")

    def named(self, name: str) -> LoadedModel:
        """The model that a request with this name would get, to tokenize with. This loads and wakes none."""
        proper, current = self.find(name), self.ready()
        if not (self._source and proper and proper != current.name):
            return current
        if (path := self.card(proper).path) and path.is_file():
            raise RequestError(
                f"{proper} has yet to be imported; load it first, by asking it for a reply.", param="model"
            )
        return self._source.open(proper)

    def find(self, name: str, *, unloading: bool = False) -> str | None:
        """The proper name of the model that a request asks for, or None if any will do. It may read the disk.

        Raises UnknownModelError, unless the request is only `unloading` a model, which needs none to be loaded.
        """
        current = self.ready()
        if name_key(name) == name_key(current.name):
            return current.name
        if not (name and self._source):
            return None
        stored = self._source.find(name)
        if stored and (
            stored.name == current.name or (current.folder and stored.path == current.folder.absolute())
        ):
            return current.name
        if unloading or not (stored or self.switch_models):
            return None
        if stored and self.switch_models:
            return stored.name
        if stored:
            raise UnknownModelError(
                f"This server runs {current.name}, not {stored.name}. Ask for {current.name}, or start the server "
                "with --switch-models."
            )
        raise UnknownModelError(
            f"There is no stored model called {name[:200]!r}. Choose from "
            f"{', '.join(card.name for card in self.cards())}, or fetch it with `clover-serve pull`."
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
            with self._changed:
                current = self.ready()
                name = (self._waiting[0].name or current.name) if self._waiting else None
            wanted = current if name in (None, current.name) else self._open(str(name))
            with self._changed:  # the swap may have failed, or been withdrawn meanwhile
                if wanted is None or (
                    wanted is not current and all(each.name != name for each in self._waiting)
                ):
                    self._phase = "awake" if self._phase == "unloading" else self._phase
                    continue
            self._unload()
            with self._changed:
                if self._closed or not (name and self._waiting):
                    self._phase = "asleep"
                    continue
                self._phase = "loading"
                stay = self._stay_seconds
            if not self._load(wanted) and wanted is not current and not self._closed:
                self._load(current, stay)  # a failed swap goes back
            del current, wanted  # a swap must free the last model's tokenizer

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

    def _open(self, name: str) -> LoadedModel | None:
        """Check a model before the current one makes way for it. None if its leases had to be refused."""
        assert self._source
        try:
            return self._source.open(name)
        except Exception as error:
            with self._changed:
                self._fail(name, error)
            return None

    def _load(self, asleep: LoadedModel, stay_seconds: float | None = None) -> bool:
        """Load a model, and answer the leases that wait for it."""
        assert self._source
        name, current, start = asleep.name, self.ready(), time.monotonic()
        log.info("Loading %s.", name)
        try:
            loaded = self._source.reload(asleep)
        except Exception as error:
            with self._changed:
                self._fail(name, error)
                if name == current.name:  # the next request tries again
                    self._phase, self._failed_until = "asleep", time.monotonic() + FAILED_SECONDS
            return False
        log.info("Loaded %s in %.1f s.", name, time.monotonic() - start)
        current.in_use.release()
        loaded.engine.on_memory_pressure = self.sleep
        with self._changed:
            self.loaded, self._phase, self._failed_until = loaded, "awake", 0.0
            self._stay_seconds, self._last_used = stay_seconds, time.monotonic()
            # All of them, so that clients of two models cost a swap for each batch and not for each request.
            for lease in [each for each in self._waiting if each.name in (None, name)]:
                self._waiting.remove(lease)
                self._grant(lease)
            if self._closed:
                loaded.engine.close()
        return True

    def _fail(self, name: str, error: Exception) -> None:
        expected = isinstance(error, CloverError)
        message = f"{name} could not be loaded. {error if expected else 'The log has the details.'}"
        log.error("%s", message, exc_info=None if expected else error)
        self._refuse([each for each in self._waiting if (each.name or self.ready().name) == name], message)

    def _grant(self, lease: Lease) -> None:
        self._held.add(lease)
        if lease.idle_seconds is not None:
            self._stay_seconds = lease.idle_seconds
        lease.model.set_result(self.ready())

    def _refuse(self, leases: list[Lease], message: str) -> None:
        for lease in list(leases):
            self._waiting.remove(lease)
            lease.model.set_exception(UnavailableError(message))
