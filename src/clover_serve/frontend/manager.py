"""The model's lifetime, for the server and the Python API alike."""

from collections.abc import Callable
from dataclasses import dataclass, field

from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.record import RequestRecord
from clover_serve.util.errors import UnavailableError


@dataclass
class ModelManager:
    """The owner of the one model in memory. It exists before the model does, to say that one is loading."""

    loaded: LoadedModel | None = None
    keep_alive_seconds: float = 10.0  # agents give up on a silent stream
    # Each is told of every generation that ends.
    observers: list[Callable[[RequestRecord], None]] = field(default_factory=list)

    def open(self, load: Callable[[], LoadedModel]) -> LoadedModel:
        """Load a model in place of any that is held, so that two are never in memory together."""
        self.close()
        self.loaded = load()
        return self.loaded

    def close(self) -> None:
        """End every request with an error, and give the memory back."""
        if self.loaded:
            self.loaded.engine.close()

    def ready(self) -> LoadedModel:
        if self.loaded is None:
            raise UnavailableError("The model is still loading; try again when /health answers 200.")
        return self.loaded
