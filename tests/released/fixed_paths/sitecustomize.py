"""Makes a server see its weights at fixed paths, wherever the test has put them.

The disk cache is keyed by the weights' resolved paths, so stored entries could otherwise never be found again.
Python runs this file at start-up when its folder is on PYTHONPATH.
"""

from pathlib import Path

real_resolve = Path.resolve


def resolve(self, strict=False):
    path = real_resolve(self, strict)
    return Path("/", *path.parts[-2:]) if self.suffix == ".safetensors" else path


Path.resolve = resolve
