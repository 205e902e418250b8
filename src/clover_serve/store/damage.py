"""Quick checks that a stored model is whole. Each file is read once, until it changes."""

from functools import lru_cache
from pathlib import Path

from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields, read_small
from clover_serve.weights.index import weight_files
from .ollama import tensor_manifest


def damage_in(model: Path) -> str | None:
    """What is wrong with a model's folder or file, if anything. No weights are read."""
    try:
        files = [model]
        if model.is_dir():
            optional = (model / name for name in ("generation_config.json", "tokenizer_config.json"))
            files = [model / "config.json", model / "tokenizer.json", *filter(Path.exists, optional)]
            files += weight_files(model)
        for path in files:
            status = path.stat()
            if damage := _damage_in_file(path, status.st_size, status.st_ctime_ns):
                return damage
    except CloverError as error:
        return str(error)
    except OSError as error:
        return f"Cannot read {error.filename}: {error.strerror}."
    return None


@lru_cache(4096)
def _damage_in_file(path: Path, _size: int, _changed: int) -> str | None:
    from clover_serve.convert.gguf.header import GgufFile  # these load MLX
    from clover_serve.model.config import TargetConfig
    from clover_serve.weights.files import checked_header

    try:
        if path.name == "config.json":
            TargetConfig.read(JsonFields.read(path))
        elif path.name == "tokenizer.json":  # parsing its 20 MB would stall a running reply
            data = read_small(path).strip()
            if not (data.startswith(b"{") and data.endswith(b"}") and b'"merges"' in data):
                return f"{path} is cut short or damaged."
        elif path.suffix == ".json":
            JsonFields.read(path)
        elif path.suffix == ".safetensors":
            checked_header(path)
        elif not tensor_manifest(path):
            GgufFile.open(path)
    except CloverError as error:
        return str(error)
    return None
