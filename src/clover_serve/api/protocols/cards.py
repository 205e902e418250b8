"""What the protocols' lists say of a model. Nothing here loads or wakes one."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.model import LoadedModel
from clover_serve.util.disk import file_size
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields


@dataclass(frozen=True)
class ModelCard:
    """A model that a request may name."""

    name: str
    context: int
    created: int
    path: Path | None  # its folder, or a GGUF file that has yet to be imported
    loaded: LoadedModel | None = None  # if it is the current one, awake or not

    @property
    def size(self) -> int:
        files = [self.path, *self.path.glob("*.safetensors")] if self.path else []
        return sum(file_size(file) or 0 for file in files if not file.is_dir())

    @property
    def config(self) -> JsonFields:
        """Empty if it cannot be read: the fault is for the load to report."""
        if self.path:
            with suppress(CloverError):
                top = JsonFields.read(self.path / "config.json")
                return top.section("text_config").over(top)
        return JsonFields({}, "")


def model_cards(manager: ModelManager) -> list[ModelCard]:
    """The current model first. Another's context is known only at its load, so the current one's stands in."""
    loaded = manager.ready()
    current = ModelCard(loaded.name, loaded.engine.info.context, loaded.created, loaded.folder, loaded)
    return [current, *(replace(current, name=m.name, path=m.path, loaded=None) for m in manager.others())]


def model_card(manager: ModelManager, name: str) -> ModelCard:
    """Of the model that a request with this name would get."""
    proper, cards = manager.find(name), model_cards(manager)
    return next((card for card in cards if card.name == proper), cards[0])
