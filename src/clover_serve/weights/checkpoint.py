"""A model and its drafters, validated and sized before any weight is read."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from clover_serve.core import EngineOptions, SamplingAdvice
from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import Matrix
from clover_serve.model.config import TargetConfig
from clover_serve.model.draft.common import KVCacheGroup
from clover_serve.model.draft.dflash import DFlash
from clover_serve.model.draft.dflash_config import read_drafter_config
from clover_serve.model.draft.mtp import Mtp
from clover_serve.model.target import Target
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields
from .catalogue import identify
from .dflash import build_dflash, drafter_tensors
from .files import open_tensors
from .formats import require_known_format
from .index import warn_of_adapters
from .mtp import MODEL_TYPE, Stored, build_mtp, find_head, head_tensors, norms_hold_their_one
from .special_tokens import generation_settings
from .target import build_target, target_tensors
from .tensors import Tensors, arrays_in, instances_in

log = logging.getLogger(__name__)

PRODUCTS = {"linear", "gated_linear", "precise_linear", "experts"}


@dataclass
class Checkpoint:
    """The networks of one model, built from arrays that stay on disk until `read`."""

    target: Target
    dflash: DFlash | None
    generation: JsonFields  # generation_config.json, with every file's end tokens
    unread: dict[str, Tensors]
    tokenizer: Path | None = None
    mtp: Mtp | None = None
    advice: SamplingAdvice | None = None  # the catalogue's

    @classmethod
    def open(cls, options: EngineOptions, kernels: Kernels) -> "Checkpoint":
        fields = JsonFields.read(options.model / "config.json")
        require_known_format(fields, options.model)
        config, stored = TargetConfig.read(fields), open_tensors(options.model)
        warn_of_adapters(options.model)
        tensors = target_tensors(options.model, stored, options.dtype)
        target = build_target(config, tensors, kernels, options.history_decay)
        target.kv_bits = options.kv_bits
        checkpoint = cls(
            target,
            None,
            generation_settings(options.model, config.vocabulary),
            {"model": tensors},
            options.model / "tokenizer.json",
            advice=row.advice if (row := identify(options.model)) else None,
        )
        if options.drafter:
            checkpoint._open_drafter(options.drafter)
        # DFlash drafts as well as the model's own head, in one pass. Beside it, the head would only take memory.
        if not checkpoint.mtp and (options.decode == "mtp" or options.keep_mtp or not checkpoint.dflash):
            checkpoint._open_own_head(options.model, stored, needed=options.decode == "mtp")
        return checkpoint

    def _open_drafter(self, folder: Path) -> None:
        fields = JsonFields.read(folder / "config.json")
        if fields.get("model_type") == MODEL_TYPE:
            self._open_mtp(folder, open_tensors(folder), trunk={})
            return
        config = read_drafter_config(fields, self.target.config)
        self.unread["drafter"] = drafter_tensors(folder, open_tensors(folder), self.target.dtype)
        self.dflash = build_dflash(config, self.unread["drafter"], self.target)

    def _open_own_head(self, folder: Path, stored: Stored, needed: bool) -> None:
        """A faulty head stops the start only if the user asked for it."""
        try:
            if head := find_head(folder, stored):
                self._open_mtp(folder, head, stored)
        except CloverError as error:
            if needed:
                raise CloverError(f"The MTP head cannot be loaded. {error}") from None
            log.warning("Going on without the MTP head, so replies will be slower. %s", error)

    def _open_mtp(self, folder: Path, head: Stored, trunk: Stored) -> None:
        tensors = head_tensors(folder, head, self.target.dtype)
        self.mtp = build_mtp(tensors, self.target, norms_hold_their_one(head, trunk))
        self.unread["MTP head"] = tensors

    @property
    def nbytes(self) -> int:
        """The memory that the weights take once read. Borrowed ones count once."""
        return sum(
            {id(array): array.nbytes for array in arrays_in((self.target, self.dflash, self.mtp))}.values()
        )

    @property
    def groups(self) -> list[KVCacheGroup]:
        """The caches that a sequence may keep for its drafter."""
        return [*(self.dflash.groups if self.dflash else []), *([self.mtp.group] if self.mtp else [])]

    def read(self, on_disk: Sequence[Matrix] = ()) -> None:
        """`on_disk` are the matrices that were left unread, and are not to be touched."""
        for part in list(self.unread):
            self.unread.pop(part).read(f"Loading the {part}")
        # This comes last, as a drafter's trimmed head is read from the target's.
        matrices = instances_in((self.target, self.dflash, self.mtp), Matrix)
        self.interleave(matrix for matrix in matrices if matrix not in (self.target.embedding, *on_disk))

    def interleave(self, matrices: Iterable[Matrix]) -> None:
        """Give the matrices the back end's own layout, unless stock MLX is to multiply them."""
        kernels = self.target.kernels
        if kernels.backend.interleave and not PRODUCTS & kernels.disabled.keys():
            kernels.backend.interleave(matrices)
