"""What the protocols' lists say of a model. A card never loads or wakes one."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

from clover_serve.chat.infill import SUFFIX, can_infill
from clover_serve.chat.template_files import TemplateSource
from clover_serve.chat.tokenizer import THINK
from clover_serve.core import EngineInfo
from clover_serve.frontend.model import LoadedModel
from clover_serve.util.disk import file_size
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields


@dataclass(frozen=True)
class ModelCard:
    """A model that a request may name, and what it can do."""

    name: str
    context: int
    created: int
    path: Path | None  # its folder, or a GGUF file that has yet to be imported
    chats: bool = True
    thinks: bool = True
    infills: bool = True
    reads_images: bool = False

    @classmethod
    def of(cls, loaded: LoadedModel) -> "ModelCard":
        info, template = loaded.engine.info, loaded.template
        thinks = template is not None and THINK in template.source
        abilities = template is not None, thinks, can_infill(loaded.tokenizer), info.images is not None
        return cls(loaded.name, info.context, loaded.created, loaded.folder, *abilities)

    @classmethod
    def read(cls, name: str, folder: Path, info: EngineInfo) -> "ModelCard":
        """The same card from the model's files, without the second that it takes to build a tokenizer."""
        template, tokenizer = TemplateSource.find(folder), folder / "tokenizer.json"
        thinks = template is not None and THINK in template.default
        infills = f'"{SUFFIX}"'.encode() in tokenizer.read_bytes()
        abilities = template is not None, thinks, infills, info.images is not None
        return cls(name, info.context, int(tokenizer.stat().st_mtime), folder, *abilities)

    @property
    def size(self) -> int:
        files = [self.path, *self.path.glob("*.safetensors")] if self.path else []
        return sum(file_size(file) or 0 for file in files if not file.is_dir())

    @cached_property
    def config(self) -> JsonFields:
        """Empty if it cannot be read: the fault is for the load to report."""
        if self.path:
            with suppress(CloverError):
                top = JsonFields.read(self.path / "config.json")
                return top.section("text_config").over(top)
        return JsonFields({}, "")

    @cached_property
    def parameters(self) -> int:
        """How many weights it has, or 0 if that cannot be told. A quantized matrix has a scale for each group."""
        sizes: dict[str, int] = {}
        with suppress(OSError, SafetensorError):
            for path in self.path.glob("*.safetensors") if self.path else ():
                with safe_open(path, "numpy") as file:
                    sizes |= {name: math.prod(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        quantization = self.config.get("quantization")
        group = quantization.get("group_size", 64) if isinstance(quantization, dict) else 64
        packed = {name.removesuffix(".scales") for name in sizes if name.endswith(".scales")}
        plain = sum(size for name, size in sizes.items() if name.rpartition(".")[0] not in packed)
        return plain + int(group) * sum(sizes[f"{name}.scales"] for name in packed)
