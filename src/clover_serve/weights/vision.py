"""Finds the vision tower in a Hub checkpoint, an MLX pack or an imported mmproj, and builds it."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from clover_serve.core import EngineOptions, ImageRules
from clover_serve.kernels import Kernels
from clover_serve.kernels.backend import on_gpu
from clover_serve.kernels.operands import Matrix
from clover_serve.model.config import TargetConfig
from clover_serve.model.target import Target
from clover_serve.model.vision import (
    CHANNELS,
    FRAMES,
    LayerNorm,
    Linear,
    PatchMerger,
    VisionBlock,
    VisionConfig,
    VisionTower,
)
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields
from .files import open_file, open_tensors
from .index import side_file
from .target import PREFIX
from .tensors import Tensors

log = logging.getLogger(__name__)

NAMES = ("visual", "vision_tower")
LEAST_PIXELS, MOST_PIXELS = 2**16, 2**24
"""Qwen3.6's limits on an image's area. An mmproj file does not hold them."""

DEFAULT_TOKENS = 2048
"""Enough for a 1920 x 1080 screenshot at its own size. The tower's work grows with the square of this."""


@dataclass(frozen=True)
class TowerFiles:
    """A vision tower's files, checked against the target and not yet read."""

    folder: Path
    config: VisionConfig
    dtype: mx.Dtype
    kernels: Kernels
    least_tokens: int
    most_tokens: int

    @classmethod
    def find(cls, options: EngineOptions, target: Target) -> "TowerFiles | None":
        if options.mmproj and target.config.mask_id is not None:
            log.warning("Clover was not trained with a vision tower, so its accuracy on images is unknown.")
        files = cls.of_model(options)
        # float16 is too narrow for the tower's activations.
        dtype = mx.float32 if target.dtype == mx.float32 else mx.bfloat16
        return files and replace(files, dtype=dtype, kernels=target.kernels)

    @classmethod
    def of_model(cls, options: EngineOptions) -> "TowerFiles | None":
        """A fault in a tower that nobody asked for must not stop the model from serving text."""
        if options.mmproj:
            return cls.open(options.mmproj, options.model)
        declared = JsonFields.read(options.model / "config.json").get("vision_config")
        try:
            if declared and tower_arrays(options.model):
                return cls.open(options.model, options.model)
        except CloverError as error:
            log.warning("Images will be left out, as the vision tower cannot be used. %s", error)
        if options.image_tokens:
            raise CloverError("This model has no vision tower. Give --mmproj, or leave out --image-tokens.")
        return None

    @classmethod
    def open(cls, folder: Path, model: Path) -> "TowerFiles":
        config = VisionConfig.read(JsonFields.read(folder / "config.json").section("vision_config"))
        if config.out != (hidden := TargetConfig.read(JsonFields.read(model / "config.json")).hidden):
            raise CloverError(
                f"The vision tower in {folder} is for a model of width {config.out}, and this "
                f"one's is {hidden}. Use the tower that was published with the model."
            )
        fields = JsonFields.read_optional(model / "preprocessor_config.json")
        for key in ("image_mean", "image_std"):
            fields.one_of(key, [0.5] * CHANNELS)
        size, area = fields.section("size"), (config.patch * config.merge) ** 2
        least = fields.integer("min_pixels", size.integer("shortest_edge", LEAST_PIXELS))
        most = fields.integer("max_pixels", size.integer("longest_edge", MOST_PIXELS))
        files = cls(folder, config, mx.bfloat16, Kernels(), max(least // area, 1), max(most // area, 1))
        files.tower()  # every fault shows now, though nothing is read
        return files

    def rules(self, cap: int | None, context: int) -> ImageRules:
        if cap and cap > self.most_tokens:
            raise CloverError(f"--image-tokens must be at most this model's {self.most_tokens}.")
        most = cap or min(DEFAULT_TOKENS, self.most_tokens, context // 2)
        return ImageRules(self.config.patch * self.config.merge, min(self.least_tokens, most), most)

    def tower(self) -> VisionTower:
        """Each weight is read when it is first used."""
        tensors = Tensors(self.folder, tower_arrays(self.folder), self.dtype)
        return build_tower(self.config, tensors, self.kernels)


def image_rules(options: EngineOptions, context: int) -> ImageRules | None:
    """Those of a model that is not loaded, or None if it has no usable tower. No weights are read."""
    files = TowerFiles.of_model(options)
    return files.rules(options.image_tokens, context) if files else None


def tower_arrays(folder: Path) -> dict[str, mx.array]:
    """Those among the model's tensors, or else in a file that its config names."""
    if (arrays := _of_tower(open_tensors(folder))) or not (path := side_file(folder, "vision")):
        return arrays
    return _of_tower(open_file(path))


def _of_tower(stored: dict[str, mx.array]) -> dict[str, mx.array]:
    named = ((PREFIX.sub("", name).partition("."), array) for name, array in stored.items())
    return {name: array for (part, _, name), array in named if part in NAMES}


def build_tower(config: VisionConfig, tensors: Tensors, kernels: Kernels) -> VisionTower:
    hidden, side, joined = config.hidden, config.table_side, config.merge**2 * config.hidden

    def vector(name: str, size: int) -> mx.array:
        return tensors.take(name, (size,)).astype(tensors.dtype)

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        return Linear(tensors.matrix(name, outputs, inputs), vector(f"{name}.bias", outputs))

    def norm(name: str) -> LayerNorm:
        return LayerNorm(vector(f"{name}.weight", hidden), vector(f"{name}.bias", hidden))

    def block(name: str) -> VisionBlock:
        return VisionBlock(
            norm(f"{name}.norm1"),
            linear(f"{name}.attn.qkv", 3 * hidden, hidden),
            linear(f"{name}.attn.proj", hidden, hidden),
            norm(f"{name}.norm2"),
            linear(f"{name}.mlp.linear_fc1", config.mlp_width, hidden),
            linear(f"{name}.mlp.linear_fc2", hidden, config.mlp_width),
        )

    frames = (FRAMES, config.patch, config.patch)
    patch = tensors.take("patch_embed.proj.weight", (hidden, CHANNELS, *frames), (hidden, *frames, CHANNELS))
    if patch.shape[1] != CHANNELS:  # an MLX pack has them last
        patch = mx.moveaxis(patch, -1, 1)
    tower = VisionTower(
        config,
        kernels,
        tensors.dtype,
        on_gpu(),
        Linear(Matrix(tensors.narrowed(patch.reshape(hidden, -1))), vector("patch_embed.proj.bias", hidden)),
        tensors.matrix("pos_embed", side * side, hidden).dense(tensors.dtype).reshape(side, side, hidden),
        [block(f"blocks.{index}") for index in range(config.depth)],
        PatchMerger(
            norm("merger.norm"),
            linear("merger.linear_fc1", joined, joined),
            linear("merger.linear_fc2", config.out, joined),
        ),
    )
    tensors.finish()
    return tower
