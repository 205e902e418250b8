"""The operations that the networks are made of, on three back ends: `reference`, `metal` and `cpu`."""

from .dispatch import Kernels

__all__ = ["Kernels"]
