"""What a file is: a model, its MTP head alone, a drafter or a vision tower. Every fault shows before any work."""

from dataclasses import dataclass, field, replace

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.model.config import TargetConfig
from clover_serve.model.vision import VisionConfig
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.index import adapter_alone
from clover_serve.weights.target import LayerBuilder, build_target, target_tensors
from clover_serve.weights.tensors import Tensors
from clover_serve.weights.vision import build_tower
from . import ollama
from .header import GgufFile, inconsistent, unsupported
from .names import MTP, TargetNames, dflash_parts, vision_parts
from .settings import Json, dflash_config, generation_config, target_config, vision_config
from .views import TensorView
from .vocabulary import Vocabulary

CAUSAL_ONLY = (
    "This file lacks Clover's preview weights, which llama.cpp's converter drops. It decodes causally, with or "
    "without a drafter; `spec` and `diffusion` need a Preview GGUF or the MLX pack."
)
UNKNOWN_CONVENTION = (
    "This file has Clover's preview weights but no positive `ssm_a`, like no known release. It is read as raw "
    "A_log; if replies are nonsense, use another file."
)


@dataclass(frozen=True)
class GgufContents:
    """A file's contents in the Hub's terms: its configs, tensors and vocabulary."""

    config: Json
    parts: list[TensorView]
    generation: Json | None = None
    vocabulary: Vocabulary | None = None
    warnings: list[str] = field(default_factory=list)


def contents_of(file: GgufFile) -> GgufContents:
    if rotated := next((key for key in file.fields.values if "hadamard" in key.lower()), None):
        raise unsupported(file.path, f"has rotated weights ({rotated[:80]!r})")
    if file.fields.get("general.type") == "adapter":
        raise adapter_alone(file.path)
    match architecture := file.fields.get("general.architecture"):
        case "qwen35" | "qwen35moe" | "clover_moe":
            contents = with_ollamas_extras(target_contents(ollama.trunk_of(file), architecture), file)
        case "dflash" | "dflash-draft":
            config = dflash_config(file, architecture)
            second_version = "selector_rank" in config["dflash_config"]
            contents = GgufContents(config, dflash_parts(file, config["num_hidden_layers"], second_version))
        case "clip":
            config = vision_config(file)
            contents = GgufContents(config, vision_parts(file, config["vision_config"]["depth"]))
        case _:
            raise CloverError(
                f"{file.path} has the architecture {str(architecture)[:80]!r}. "
                "Give a GGUF of Clover (clover_moe), Qwen3.5 to 3.8 (qwen35, qwen35moe) or their drafter (dflash)."
            )
    if len({part.name for part in contents.parts}) < len(contents.parts):
        raise inconsistent(file.path, "it holds the same weights under two names")
    return contents


def target_contents(file: GgufFile, architecture: str) -> GgufContents:
    if "token_embd.weight" not in file.tensors:
        raise inconsistent(file.path, "tensor 'token_embd.weight' is missing")
    vocabulary = Vocabulary(file.fields, file.tensors["token_embd.weight"].shape[0])
    config = target_config(file, architecture, vocabulary)
    shapes = TargetConfig.read(JsonFields(config, str(file.path)))
    names = TargetNames(file, shapes)
    parts = list(names.parts())
    head = [part for part in parts if part.name.startswith(MTP)]
    if head:
        check_head(file, shapes, head)
    if head and not any(".model.layers." in part.name for part in parts):
        return GgufContents(config | {"model_type": "qwen3_5_mtp"}, head)
    check_trunk(file, shapes, parts)
    warnings = [CAUSAL_ONLY] if config.get("causal_only") else []
    warnings += [UNKNOWN_CONVENTION] if shapes.preview and not names.positive_decay else []
    generation = generation_config(file.fields, architecture, vocabulary)
    return GgufContents(config, parts, generation, vocabulary, warnings)


def with_ollamas_extras(contents: GgufContents, file: GgufFile) -> GgufContents:
    """The head and the tower of Ollama's file. A fault in either does not keep the model from serving text."""
    config, parts, warnings = dict(contents.config), list(contents.parts), list(contents.warnings)
    try:
        if not any(part.name.startswith(MTP) for part in parts) and (head := ollama.head_parts(file)):
            check_head(file, TargetConfig.read(JsonFields(config, str(file.path))), head)
            parts += head
    except CloverError as error:
        warnings.append(f"The file's MTP head is left out. {error}")
    try:
        if ollama.section(file, ollama.TOWER).tensors:
            settings, tower = ollama.tower_of(file)
            check_tower(file, settings, tower)
            config["vision_config"] = settings
            parts += tower
    except CloverError as error:
        warnings.append(f"The file's vision tower is left out. {error}")
    return replace(contents, config=config, parts=parts, warnings=warnings)


def check_tower(file: GgufFile, settings: Json, parts: list[TensorView]) -> None:
    arrays = {part.name.removeprefix("model.visual."): mx.zeros(part.shape) for part in parts}
    config = VisionConfig.read(JsonFields(settings, str(file.path)))
    build_tower(config, Tensors(file.path, arrays, mx.float32), Kernels())


def check_trunk(file: GgufFile, config: TargetConfig, parts: list[TensorView]) -> None:
    """The loader does the checking: it builds the network from arrays that are never evaluated."""
    tensors = target_tensors(file.path, {part.name: mx.zeros(part.shape) for part in parts}, "auto")
    build_target(config, tensors, Kernels(), history_decay=False)


def check_head(file: GgufFile, config: TargetConfig, parts: list[TensorView]) -> None:
    """An MTP head is a full-attention layer of the trunk's kind, with three norms and a matrix."""
    tensors = Tensors(
        file.path, {part.name.removeprefix(MTP): mx.zeros(part.shape) for part in parts}, mx.float32
    )
    LayerBuilder(replace(config, full_attention=(True,)), tensors, history_decay=False).layer(0)
    tensors.matrix("fc", config.hidden, 2 * config.hidden)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors.float32(f"{norm}.weight", config.hidden)
    tensors.finish()
