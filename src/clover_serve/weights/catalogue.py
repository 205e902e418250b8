"""The catalogue: each model that has a name, with its pack, its drafter and its advised sampling.

To add a model of this architecture, add a row.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clover_serve.core import SamplingAdvice, SamplingParams
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields, read_small
from . import shapes


@dataclass(frozen=True)
class Published:
    """A model's or a drafter's files."""

    source: str  # as `--model` takes it
    gigabytes: float = 0  # to download
    shape: shapes.Shape | None = None


@dataclass(frozen=True)
class NamedModel:
    """A row of the catalogue."""

    pack: Published
    drafter: Published | None = None
    advice: SamplingAdvice | None = None  # None: as its generation_config.json says

    @property
    def gigabytes(self) -> float:
        """To download, with the drafter."""
        return self.pack.gigabytes + (self.drafter.gigabytes if self.drafter else 0)


def _sampling(temperature: float, top_p: float, presence: float) -> SamplingParams:
    return SamplingParams(temperature=temperature, top_p=top_p, top_k=20, presence_penalty=presence)


# From Qwen's model cards. Where a card advises on coding apart, that advice is taken.
_NOT_THINKING = _sampling(0.7, 0.8, 1.5)
_QWEN_3_5 = SamplingAdvice(_sampling(0.6, 0.95, 0), _NOT_THINKING)
_QWEN_3_5_SMALL = SamplingAdvice(_sampling(1.0, 0.95, 1.5), _sampling(1.0, 1.0, 2.0))

DFLASH2 = Published(
    "incoai/Qwen3.6-35B-A3B-DFlash2@51ef7b6923ad6c14cb1bb41c37a9041446496ab6", 1.1, shapes.DFLASH2
)

CATALOGUE = {
    "clover": NamedModel(
        Published(
            "kapitsaprime/Clover-35B-A3B-Preview-MLX-4bit@5eb76824edaad168c420621feb9c6cb6648e47bf",
            19.5,
            shapes.CLOVER,
        ),
        DFLASH2,
    ),
    "qwen3.8-27b": NamedModel(
        Published(
            "mlx-community/Qwen3.8-27B-4bit@10c35caafbb80f7dc6a7a432cdd11af10a6d4818", 16.05, shapes.QWEN_27B
        ),
        Published(
            "nace-ai/Qwen3.8-27B-DFlash2-Kapitsa@4f950469095a4c799ca2297b1f444b349e672b71",
            3.85,
            shapes.DFLASH2_27B,
        ),
        SamplingAdvice(_sampling(1.0, 0.95, 0), _NOT_THINKING),
    ),
    "qwen3.6-35b-a3b": NamedModel(
        Published("mlx-community/Qwen3.6-35B-A3B-4bit", 20.4, shapes.QWEN_35B),
        DFLASH2,
        SamplingAdvice(_sampling(1.0, 0.95, 0), _NOT_THINKING),
    ),
    "qwen3.6-35b-a3b-nvfp4": NamedModel(Published("mudler/Qwen3.6-35B-A3B-NVFP4-GGUF:NVFP4"), DFLASH2),
    "qwen3.6-27b": NamedModel(
        Published(
            "mlx-community/Qwen3.6-27B-4bit@c000ac2c2057d94be3fa931000c31723aac53282", 16.05, shapes.QWEN_27B
        ),
        Published(
            "z-lab/Qwen3.6-27B-DFlash@0919688658996800f86b895034249700e9481106", 3.46, shapes.DFLASH_27B
        ),
        SamplingAdvice(_sampling(1.0, 0.95, 1.5), _NOT_THINKING),
    ),
    "qwen3.5-9b": NamedModel(
        Published(
            "mlx-community/Qwen3.5-9B-4bit@8b2b98c00a6b4d291155e4890773ca8f769aee53", 5.95, shapes.QWEN_9B
        ),
        Published("z-lab/Qwen3.5-9B-DFlash@5fc3b3d474760f18c516db87d84c37edbfd3ede6", 2.58, shapes.DFLASH_9B),
        _QWEN_3_5,
    ),
    "qwen3.5-4b": NamedModel(
        Published(
            "mlx-community/Qwen3.5-4B-4bit@0e7ffd5c629ef7719d4cbc04069232580bfa9d9c", 3.06, shapes.QWEN_4B
        ),
        Published("z-lab/Qwen3.5-4B-DFlash@9a1996ccf887b79ab3af4fcbf8c1d1f4b5658bcf", 1.27, shapes.DFLASH_4B),
        _QWEN_3_5,
    ),
    "qwen3.5-2b": NamedModel(
        Published(
            "mlx-community/Qwen3.5-2B-4bit@674aaa7240b91e8012fcad5d791b7dfe5ba90207", 1.75, shapes.QWEN_2B
        ),
        advice=_QWEN_3_5_SMALL,
    ),
    "qwen3.5-0.8b": NamedModel(
        Published(
            "mlx-community/Qwen3.5-0.8B-4bit@da28692b5f139cb0ec58a356b437486b7dac7462", 0.65, shapes.QWEN_0_8B
        ),
        advice=_QWEN_3_5_SMALL,
    ),
}
"""The most capable come first. Those with a shape are 4-bit MLX packs, and are offered as what fits a machine."""

TEMPLATE_MARKS = {b"reasoning_effort": "3.8", b"preserve_thinking": "3.6"}
"""The variable that each generation added to the chat template, the newest first."""


def identify(folder: Path) -> NamedModel | None:
    """The row of the model that a folder holds, in any quantization, or that it was tuned from."""
    with suppress(CloverError):
        top = JsonFields.read(folder / "config.json")
        fields = {
            **top.section("text_config").over(top).values,
            "model_type": str(top.get("model_type")).removesuffix("_text"),
        }
        keys = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
        alike = {
            name: row
            for name, row in CATALOGUE.items()
            if (shape := row.pack.shape) and all(fields.get(key) == shape[key] for key in keys)
        }
        if len(alike) > 1:  # the 27Bs
            prefix = f"qwen{_generation(folder)}-"
            alike = {name: row for name, row in alike.items() if name.startswith(prefix)}
        return next(iter(alike.values()), None)
    return None


def _generation(folder: Path) -> str:
    """Qwen's version, from the folder's name or its repository's, or else from the chat template."""
    name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    if match := re.search(r"qwen[-_ ]?3[._](\d)(?![\db])", name, re.IGNORECASE):
        return f"3.{match[1]}"
    paths = (folder / "chat_template.jinja", folder / "tokenizer_config.json")
    template = next((read_small(path) for path in paths if path.is_file()), b"")
    return next((version for mark, version in TEMPLATE_MARKS.items() if mark in template), "3.5")
