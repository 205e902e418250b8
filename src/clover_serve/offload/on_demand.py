"""Leaves a checkpoint's routed experts on disk, and gives its layers a cache of them instead."""

from dataclasses import dataclass, replace

import mlx.core as mx
from tqdm import tqdm

from clover_serve.kernels.check import signature
from clover_serve.kernels.operands import Matrix
from clover_serve.model.layers import Moe
from clover_serve.model.target import Target
from clover_serve.weights.checkpoint import Checkpoint
from .cache import CachedMoe, ExpertBank, ExpertCache
from .reader import EXPERT_TENSOR, ExpertFiles, ExpertReader
from .slots import SlotTable


@dataclass(frozen=True)
class ExpertSizes:
    """The sizes of a model's experts, for planning the memory of their cache."""

    experts: int  # in a layer
    top_k: int
    slot: int  # the bytes of one expert in every layer
    overhead: int  # what reading on demand takes beside the slots: the whole bank, and FP4's row scales

    @classmethod
    def of(cls, target: Target) -> "ExpertSizes | None":
        if not (moes := mixtures(target)):
            return None
        banks = [bank for moe in moes.values() for bank in (moe.gate_up, moe.down)]
        slot = sum(array.nbytes // array.shape[0] for bank in banks for array in bank.arrays)
        whole = {signature(bank): sum(array.nbytes for array in bank.arrays) for bank in banks}
        row_scales = sum(bank.row_scales.nbytes for bank in banks if bank.row_scales is not None)
        return cls(moes[0].experts, moes[0].top_k, slot, sum(whole.values()) + row_scales)

    def saved(self, slots: int) -> int:
        """Bytes, against the resident model."""
        return (self.experts - slots) * self.slot - self.overhead


def mixtures(target: Target) -> dict[int, Moe]:
    return {index: layer.mlp for index, layer in enumerate(target.layers) if isinstance(layer.mlp, Moe)}


def read_on_demand(checkpoint: Checkpoint, slots: int) -> None:
    """In place of `checkpoint.read`. Each layer gets that many slots."""
    target, tensors = checkpoint.target, checkpoint.unread["model"]
    moes, files = mixtures(target), ExpertFiles(tensors.folder)
    banks = [bank for moe in moes.values() for bank in (moe.gate_up, moe.down)]
    tensors.leave_unread(is_routed, [array for bank in banks for array in bank.arrays])
    checkpoint.read(on_disk=banks)

    cache = ExpertCache(len(moes))
    wholes: dict[object, Matrix] = {}  # layers may differ in format
    for index, moe in tqdm(moes.items(), desc="Filling the expert cache", unit="layer", delay=0.5):
        pair, entries = (moe.gate_up, moe.down), moe.down.weight.shape[0]
        held = ExpertBank(*(empty_like(bank, slots + entries - moe.experts) for bank in pair))
        cached = CachedMoe(
            **vars(replace(moe, gate_up=held.gate_up, down=held.down)),
            cache=cache,
            slots=SlotTable(moe.experts, slots),
            held=held,
            whole=ExpertBank(
                *(wholes.setdefault(signature(bank), empty_like(bank, entries)) for bank in pair)
            ),
            read=ExpertReader(files, index, moe, target.dtype),
            interleave=target.kernels.backend.interleave_expert,
        )
        checkpoint.interleave({held.gate_up, held.down, cached.whole.gate_up, cached.whole.down})
        cached.fill()
        target.layers[index] = replace(target.layers[index], mlp=cached)


def is_routed(name: str) -> bool:
    match = EXPERT_TENSOR.fullmatch(name)
    return match is not None and match[2] != "shared_expert"


def empty_like(bank: Matrix, entries: int) -> Matrix:
    return bank.with_arrays([mx.zeros((entries, *array.shape[1:]), array.dtype) for array in bank.arrays])
