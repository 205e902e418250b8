"""Quantization recipes: how many bits each kind of matrix gets."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "experts", "shared expert", "attention", "deltanet", "mlp", "router", "embedding", "head", "other"
]

GROUP_SIZE = 64
ROUTER_BITS = 8  # a small error here picks another expert


@dataclass(frozen=True)
class QuantizationRecipe:
    """The widths of a pack's matrices. `bits` is for those that have no field of their own."""

    bits: int = 4
    expert_bits: int = 4
    head_bits: int = 4
    expert_group_size: int = GROUP_SIZE
    embedding_bits: int = 4

    def format_of(self, kind: Kind) -> tuple[int, int]:
        """Bits and group size."""
        if kind == "experts":
            return self.expert_bits, self.expert_group_size
        own = {"router": ROUTER_BITS, "head": self.head_bits, "embedding": self.embedding_bits}
        return own.get(kind, self.bits), GROUP_SIZE

    def changed(
        self, bits: int | None, expert_bits: int | None, head_bits: int | None, embedding_bits: int | None
    ) -> "QuantizationRecipe":
        """A width of its own wins over `bits`, which wins over the recipe."""
        return QuantizationRecipe(
            bits or self.bits,
            expert_bits or bits or self.expert_bits,
            head_bits or bits or self.head_bits,
            self.expert_group_size,
            embedding_bits or bits or self.embedding_bits,
        )


RECIPES = {
    "published": QuantizationRecipe(),
    # One more bit wins most of what the head loses. The embedding's width costs memory, but no speed.
    "quality": QuantizationRecipe(head_bits=5, embedding_bits=6),
    # A 24 GB Mac lends its GPU 17.2 GB. In groups of 64, 3-bit experts would leave no room for the drafter.
    "24gb": QuantizationRecipe(expert_bits=3, expert_group_size=128),
}
