"""A folder through which mlx-lm can load a Clover pack: links to the weights, and a config of its own."""

import json
import shutil
from pathlib import Path

from clover_serve.core import Precision
from clover_serve.kernels.backend import on_gpu
from clover_serve.model.config import TargetConfig
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields

MODEL_FILE = Path(__file__).with_name("mlx_lm_model.py")
LINKED = ("model*.safetensors", "tokenizer.json", "chat_template.jinja", "generation_config.json")


def require_runnable(model: Path, dtype: Precision) -> None:
    """Refuses what mlx-lm would load, and then fail on."""
    config = JsonFields.read(model / "config.json")
    target = TargetConfig.read(config)
    interval = config.section("text_config").over(config).integer("full_attention_interval", 4)
    if any(full != (number % interval == 0) for number, full in enumerate(target.full_attention, 1)):
        raise CloverError(f"mlx-lm cannot run {model}, whose layer_types are irregular. Leave out --compare.")
    if target.moe and not config.get("quantization") and dtype != "float32" and not on_gpu():
        raise CloverError(
            "Without a GPU, mlx-lm runs unquantized experts only in float32. Add --dtype float32 to --compare."
        )


def write_view(model: Path, view: Path, dtype: Precision = "auto") -> None:
    """Fill the empty folder `view`. Load it with `trust_remote_code`, which then runs MODEL_FILE alone."""
    for pattern in LINKED:
        for path in model.glob(pattern):
            (view / path.name).symlink_to(path.resolve())
    shutil.copy(MODEL_FILE, view)

    # The config stays flat, which keeps `quantization` and its 8-bit entries where mlx-lm looks for them.
    config = json.loads((model / "config.json").read_bytes())
    config.get("text_config", config)["compute_dtype"] = dtype
    config["model_file"] = MODEL_FILE.name
    config["model_type"] = config["model_type"].replace("clover_moe", "qwen3_5_moe")

    configs = {"config.json": config}
    if (tokenizer := model / "tokenizer_config.json").exists():
        configs[tokenizer.name] = json.loads(tokenizer.read_bytes())
    for name, values in configs.items():
        values.pop("auto_map", None)  # it names code that came with the model
        (view / name).write_text(json.dumps(values))
