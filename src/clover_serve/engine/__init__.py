"""The one thread that touches MLX: it loads the model, admits requests and packs their segments into passes."""

from .engine import Engine

__all__ = ["Engine"]
