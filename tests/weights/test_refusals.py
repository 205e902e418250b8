"""A faulty model ends in one line that names the cause."""

import json
import shutil

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.model.config import TargetConfig
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.files import open_tensors
from tests.support.stack import CLOVER, DFLASH2, PACK, QWEN, open_checkpoint

SHARD = "model-00002-of-00002.safetensors"
LAYER = "language_model.model.layers.0."


def refusal(model, **options):
    with pytest.raises(CloverError) as error:
        open_checkpoint(model, "reference", **options)
    assert "\n" not in str(error.value)
    return str(error.value)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing"),
        (
            lambda folder: (folder / "bd_gdn_softmax_scalars.safetensors").unlink(),
            "scalars.safetensors is missing",
        ),
        (
            lambda folder: (folder / SHARD).write_bytes((CLOVER / SHARD).read_bytes()[:-9]),
            f"{SHARD} is cut short",
        ),
        (
            lambda folder: (folder / SHARD).write_text("version https://git-lfs"),
            f"{SHARD} is cut short or damaged",
        ),
        (lambda folder: (folder / SHARD).write_bytes(b""), f"{SHARD} is cut short"),
        (lambda folder: (folder / "config.json").unlink(), "config.json: No such file"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "generation_config.json").write_text("[]"), "not hold a JSON object"),
        (lambda folder: edit_json(folder / "config.json", model_type="llama"), 'model_type is "llama"'),
        (lambda folder: edit_json(folder / "config.json", hidden_size="128"), "hidden_size"),
        (lambda folder: edit_json(folder / "config.json", num_experts=13), "has shape [12, 128, 128]"),
        (lambda folder: edit_json(folder / "config.json", model_type="qwen3_5_moe"), "unknown tensor"),
        (
            lambda folder: edit_json(folder / "model.safetensors.index.json", weight_map={"a": "../x"}),
            "same folder",
        ),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, damage, cause):
    folder = shutil.copytree(CLOVER, tmp_path / "model")
    damage(folder)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("linear_attn.conv_right_weight", None, "conv_right_weight is missing"),
        ("mlp.gate.biases", None, "mlp.gate.biases is missing"),
        ("mlp.extra", mx.zeros(1), "unknown tensor 'layers.0.mlp.extra'"),
        ("linear_attn.A_log", mx.zeros(5), "A_log has shape [5]"),
        ("linear_attn.A_log", mx.zeros(4, mx.int32), "not floats"),
        ("mlp.gate.weight", mx.zeros((12, 28), mx.uint32), "does not pack [12, 128]"),
        ("mlp.gate.scales", mx.zeros((12, 3)), "scales has shape [12, 3]"),
        ("mlp.gate.scales", mx.zeros((12, 8), mx.uint8), "do not pack [12, 128] as NVFP4"),
    ],
)
def test_a_faulty_tensor_is_refused(tmp_path, name, value, cause):
    tensors = open_tensors(PACK) | {LAYER + name: value}
    mx.save_safetensors(str(tmp_path / "m.safetensors"), {k: v for k, v in tensors.items() if v is not None})
    shutil.copy(PACK / "config.json", tmp_path)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["Eagle3DraftModel"]}, "architectures"),
        ({"architectures": ["DFlashDraftModel"]}, "unknown tensor 'candidate_selector."),
        ({"num_target_layers": 40}, "4 for a drafter of this model"),
        ({"output_multiplier": 2}, "output_multiplier"),
        ({"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, "unknown tensor 'layers.1."),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(tmp_path, changes, cause):
    folder = shutil.copytree(DFLASH2, tmp_path / "drafter")
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(QWEN, drafter=folder)


CONFIG = json.loads((CLOVER / "config.json").read_text())
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(sorted(CONFIG)), json_values, min_size=1, max_size=3))
def test_any_edit_of_a_config_is_read_or_refused_by_name(changes):
    try:
        config = TargetConfig.read(JsonFields(CONFIG | changes, "config.json"))
    except CloverError as error:
        assert str(error).startswith("config.json: ")
    else:
        assert config.hidden > 0 and config.attention.heads % config.attention.kv_heads == 0
