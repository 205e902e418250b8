"""An MLX inference server for Clover-35B-A3B.

The command line, the HTTP routes and the names in `__all__` are the public surface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .util.errors import CloverError

if TYPE_CHECKING:
    from .frontend.python import Model, Reply, StreamEvent, load

__version__ = "0.2.0"
__all__ = ["CloverError", "Model", "Reply", "StreamEvent", "__version__", "load"]


def __getattr__(name: str) -> object:
    """Imported on first use, so that `clover-serve --help` answers at once."""
    if name in __all__:
        return getattr(import_module(".frontend.python", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
