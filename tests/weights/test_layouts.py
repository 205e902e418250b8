"""Ordinary MLX packs, made and run by mlx-lm as the oracle."""

import json

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5, qwen3_5_moe

from clover_serve.model.config import TargetConfig
from clover_serve.model.draft.dflash_config import DFlash2Config
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.files import open_tensors
from clover_serve.weights.shapes import CLOVER as CLOVER_NUMBERS
from clover_serve.weights.shapes import DFLASH2 as DFLASH2_NUMBERS
from tests.support.paths import CLOVER_MINI, shared
from tests.support.stack import BACKENDS, CLOVER, DFLASH2, QWEN, assert_close, expected, open_checkpoint, run

TOKENS = list(range(3, 400, 37))
CONFIG = json.loads((QWEN / "config.json").read_text())


def mixed(path, module):
    """No two neighbours alike, and some not quantized at all."""
    widths = {"q_proj": 3, "k_proj": 8, "in_proj_z": 6, "up_proj": 5, "gate": 8, "down_proj": 2}
    name = path.rpartition(".")[2]
    if name in ("in_proj_a", "shared_expert_gate") or path.endswith("0.mlp.shared_expert.gate_proj"):
        return False
    bits = 8 if "shared_expert" in path and name == "down_proj" else widths.get(name, 4)
    return hasattr(module, "to_quantized") and {"bits": bits, "group_size": 32 if name == "up_proj" else 64}


def mxfp8_routers(path, module):
    bits = 8 if path.endswith(("mlp.gate", "shared_expert_gate")) else 4
    return hasattr(module, "to_quantized") and {"mode": f"mxfp{bits}", "bits": bits, "group_size": 32}


def mlx_lm_pack(folder, family, config, **quantization):
    """Writes the pack, and returns mlx-lm's logits for it."""
    mx.random.seed(0)
    model = family.Model(family.ModelArgs.from_dict(json.loads(json.dumps(config))))
    if family is qwen3_5_moe:
        stored = {name: array.astype(mx.float32) for name, array in open_tensors(QWEN).items()}
        model.load_weights(list(model.sanitize(stored).items()))
    if quantization:
        nn.quantize(model, **quantization)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    return model.eval()(mx.array([TOKENS]))[0]


def assert_same_logits(folder, wanted):
    for backend in BACKENDS:
        target = open_checkpoint(folder, backend).target
        assert_close(run(target, target.new_state(256), "prefill", TOKENS, 0).logits, wanted)


@pytest.mark.parametrize(
    "quantization",
    [{}, {"class_predicate": mixed}]
    + [{"bits": b, "group_size": g} for b, g in [(2, 32), (3, 64), (4, 32), (5, 64), (6, 64), (8, 64)]]
    + [{"mode": "nvfp4"}, {"mode": "mxfp4"}, {"mode": "mxfp8"}, {"class_predicate": mxfp8_routers}],
    ids=lambda each: "-".join(
        f"{key}" if callable(value) else f"{key}{value}" for key, value in each.items()
    ),
)
def test_an_mlx_pack_of_any_width_gives_mlx_lms_logits(tmp_path, quantization):
    assert_same_logits(tmp_path, mlx_lm_pack(tmp_path, qwen3_5_moe, CONFIG, **quantization))


@pytest.mark.parametrize("tied", [False, True])
def test_a_dense_model_gives_mlx_lms_logits(tmp_path, tied):
    text = {
        key: value for key, value in CONFIG["text_config"].items() if "expert" not in key and "moe" not in key
    }
    text |= {"model_type": "qwen3_5_text", "intermediate_size": 256, "tie_word_embeddings": tied}
    config = {"model_type": "qwen3_5", "text_config": text}
    assert_same_logits(tmp_path, mlx_lm_pack(tmp_path, qwen3_5, config, bits=4, group_size=128))


def test_a_clover_pack_with_the_norms_one_added_gives_the_same_previews(tmp_path):
    tensors = open_tensors(CLOVER)
    for name, array in tensors.items():
        if name.endswith("conv1d.weight"):
            tensors[name] = array.swapaxes(1, 2)
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            tensors[name] = array.astype(mx.float32) + 1
    mx.save_safetensors(str(tmp_path / "model.safetensors"), tensors)
    (tmp_path / "config.json").write_text((CLOVER / "config.json").read_text())
    cases, target = expected(CLOVER_MINI / "expected.json"), open_checkpoint(tmp_path).target
    state = target.new_state(256)
    state.commit_prefill(run(target, state, "prefill", cases["causal"]["ids"], 0), 70)
    logits = run(target, state, "block", cases["preview"]["b8"]["block"], 70).logits
    assert_close(logits, expected(CLOVER_MINI / "expected.safetensors")["preview.b8.logits"])


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 0), ("auto", 4)])
def test_the_drafter_is_quantized_unless_float32_is_asked_for(dtype, bits):
    drafter = open_checkpoint(QWEN, drafter=DFLASH2, dtype=dtype).dflash
    layer = drafter.layers[0]
    matrices = [
        drafter.fc,
        *drafter.context_keys[0].kv,
        *layer.qkv,
        layer.out_proj,
        layer.mlp.gate_up,
        layer.mlp.down,
    ]
    assert [matrix.bits for matrix in matrices] == [bits] * 6


@pytest.mark.parametrize("name", ["config.json", "config.mlx-4bit.reconstructed.json"])
def test_the_real_configs_give_the_shapes_that_the_checks_use(name):
    config = TargetConfig.read(JsonFields.read(shared(f"real/clover/{name}")))
    assert config == TargetConfig.read(JsonFields(CLOVER_NUMBERS, "ours"))
    drafter = DFlash2Config.read(JsonFields.read(shared("real/drafters/dflash2.config.json")), config)
    assert drafter == DFlash2Config.read(JsonFields(DFLASH2_NUMBERS, "ours"), config)
    qwen = TargetConfig.read(JsonFields.read(shared("real/qwen3.6/config.json")))
    assert (qwen.attention, qwen.delta, qwen.moe, qwen.preview) == (
        config.attention,
        config.delta,
        config.moe,
        None,
    )
