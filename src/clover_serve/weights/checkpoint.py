"""A model and its drafter, validated and sized before any weight is read."""

from dataclasses import dataclass
from pathlib import Path

from ..core import EngineOptions
from ..kernels import Kernels
from ..model.config import TargetConfig
from ..model.dflash import DFlash
from ..model.dflash_config import DrafterConfig
from ..model.drafting import Span
from ..model.fields import Fields
from ..model.target import Target
from .dflash import build_dflash, drafter_tensors
from .files import open_tensors
from .target import build_target, target_tensors
from .tensors import Tensors, arrays_in


@dataclass
class Checkpoint:
    target: Target
    drafter: DFlash | None
    generation: Fields  # generation_config.json, empty if there is none
    unread: dict[str, Tensors]
    tokenizer: Path | None = None

    @classmethod
    def open(cls, options: EngineOptions, kernels: Kernels) -> "Checkpoint":
        config = TargetConfig.read(Fields.read(options.model / "config.json"))
        tensors = target_tensors(options.model, open_tensors(options.model), options.dtype)
        target = build_target(config, tensors, kernels, options.history_decay)
        target.kv_bits = options.kv_bits
        checkpoint = cls(
            target,
            None,
            read_optional(options.model / "generation_config.json"),
            {"model": tensors},
            options.model / "tokenizer.json",
        )
        if folder := options.drafter:
            drafter_config = DrafterConfig.read(Fields.read(folder / "config.json"), config)
            checkpoint.unread["drafter"] = drafter_tensors(folder, open_tensors(folder), target.dtype)
            checkpoint.drafter = build_dflash(drafter_config, checkpoint.unread["drafter"], target)
        return checkpoint

    @property
    def nbytes(self) -> int:
        """The memory that the weights take once read. Borrowed ones count once."""
        return sum({id(array): array.nbytes for array in arrays_in((self.target, self.drafter))}.values())

    @property
    def spans(self) -> list[Span]:
        """The caches that a sequence may keep for its drafter."""
        if not (drafter := self.drafter):
            return []
        return [
            Span(
                "dflash", len(drafter.layers), drafter.config.attention, drafter.config.window, drafter.dtype
            )
        ]

    def read(self) -> None:
        for part in list(self.unread):
            self.unread.pop(part).read(f"Loading the {part}")


def read_optional(path: Path) -> Fields:
    return Fields.read(path) if path.exists() or path.is_symlink() else Fields({}, str(path))
