"""Validates and opens a folder's safetensors files."""

from pathlib import Path

import mlx.core as mx
from safetensors import SafetensorError, safe_open

from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import LARGEST_FILE
from .index import weight_files

AGAIN = "Download or convert the model again."
"""Only for a file that is missing, cut or corrupt. A whole one would come back the same."""

FOREIGN = {
    b"version https://git-lfs": "cut short or damaged: it is a Git LFS pointer. Run `git lfs pull` in its folder.",
    b"GGUF": "GGUF, not safetensors. End its name in .gguf, and give the file itself.",
    b"PK\x03\x04": "a zip file, as PyTorch writes. Use the model's safetensors release.",
    **dict.fromkeys((b"<!", b"<html"), f"a web page, not weights. {AGAIN}"),
}


def open_tensors(folder: Path) -> dict[str, mx.array]:
    """Every tensor in the folder, by its stored name. Nothing is read until an array is evaluated."""
    tensors: dict[str, mx.array] = {}
    for path in weight_files(folder):
        found = open_file(path)
        if twice := found.keys() & tensors.keys():
            raise CloverError(f"{path} holds {min(twice)!r}, and so does another file. Remove the stray one.")
        tensors |= found
    return tensors


def open_file(path: Path) -> dict[str, mx.array]:
    checked_header(path)
    try:
        tensors = mx.load(str(path), format="safetensors")
    except (OSError, RuntimeError, ValueError) as error:
        raise CloverError(
            f"{path} holds tensors that MLX cannot read ({error}). Use another model."
        ) from None
    assert isinstance(tensors, dict)
    return tensors


def checked_header(path: Path) -> bytes:
    """The file's JSON header, once it is known to account for every byte after it."""
    try:
        if not path.is_file():
            raise CloverError(f"{path} is missing. {AGAIN}")
        with path.open("rb") as file:
            start = file.read(64)
            for sign, kind in FOREIGN.items():
                if start.lstrip().startswith(sign) and start[8:9] != b"{":
                    raise CloverError(f"{path} is {kind}")
            if (length := int.from_bytes(start[:8], "little")) > LARGEST_FILE:
                raise ValueError(f"its header claims {length:,} bytes")
            file.seek(8)
            header = file.read(length)
        # MLX would notice a cut file only on reading that far; this checks the header against the size.
        with safe_open(path, framework="numpy"):
            return header
    except OSError as error:
        raise CloverError(f"Cannot read {path}: {error.strerror or error}. Check the folder.") from None
    except (SafetensorError, ValueError) as error:
        raise CloverError(f"{path} is cut short or damaged ({str(error)[:200]}). {AGAIN}") from None
