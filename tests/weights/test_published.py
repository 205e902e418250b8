"""Folders as people publish them: each gives the plain folder's results, or a message that says what it is."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.core import EngineOptions
from clover_serve.model.config import TargetConfig
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.files import open_tensors
from clover_serve.weights.index import INDEX
from clover_serve.weights.special_tokens import generation_settings
from clover_serve.weights.vision import TowerFiles
from tests.support.images import tower_weights
from tests.support.stack import (
    BACKENDS,
    PACK,
    QWEN,
    assert_close,
    clover_prompt,
    generate,
    load_decoders,
    open_checkpoint,
    run,
)
from tests.weights.test_mtp import pack, split
from tests.weights.test_refusals import SHARD, edit_json, refusal

END_OF_TEXT, END_OF_TURN = 503, 505


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(PACK, tmp_path / "model")


def save(path, tensors):
    path.parent.mkdir(exist_ok=True)
    mx.save_safetensors(str(path), tensors)


def assert_same_tensors(folder, wanted):
    found = open_tensors(folder)
    assert found.keys() == wanted.keys()
    assert all(mx.array_equal(found[name], wanted[name]) for name in wanted)


def test_a_reply_ends_with_its_turn_without_a_generation_config(folder):
    (folder / "generation_config.json").unlink()
    settings = {
        "decode": "causal",
        "max_tokens": 100,
        "temperature": 0,
        "presence_penalty": 0.9,
        "repetition_penalty": 1.05,
    }
    reply, wanted = (
        generate(load_decoders(each), clover_prompt("think_bees"), **settings) for each in (folder, PACK)
    )
    assert (reply.tokens, reply.finish) == (wanted.tokens, "stop")


def test_end_tokens_are_gathered_from_every_file(folder):
    def ends():
        return set(generation_settings(folder, 512).get("eos_token_id"))

    edit_json(folder / "generation_config.json", eos_token_id=7)
    assert ends() == {7, END_OF_TEXT, END_OF_TURN}
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<|mask|>"})
    assert ends() == {7, 300, END_OF_TEXT, END_OF_TURN}
    (folder / "tokenizer_config.json").unlink()
    assert ends() == {7, END_OF_TEXT, END_OF_TURN}
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</think>"}')
    assert ends() == {7, END_OF_TEXT, END_OF_TURN, 511}


def test_a_shard_may_lie_in_a_subfolder(folder):
    (folder / "optiq").mkdir()
    (folder / SHARD).rename(folder / "optiq" / SHARD)
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(SHARD, f"optiq/{SHARD}"))
    assert_same_tensors(folder, open_tensors(PACK))


def test_a_stale_index_gives_way_but_a_missing_shard_is_named(folder, caplog):
    save(folder / "model.safetensors", open_tensors(PACK))
    assert_same_tensors(folder, open_tensors(PACK))  # a stray file
    (folder / SHARD).unlink()
    assert f"{SHARD} is missing" in refusal(folder)
    assert not caplog.text
    (folder / SHARD.replace("00002-of", "00001-of")).unlink()
    assert_same_tensors(folder, open_tensors(PACK))
    assert "names shards that are not there" in caplog.text
    (folder / "model.safetensors").rename(folder / "model-00002-of-00003.safetensors")
    assert "model-00001-of-00003.safetensors is missing" in refusal(folder)


def test_optiqs_head_and_tower_are_found_outside_the_index(tmp_path, caplog):
    trunk, head = split()
    folder = pack(tmp_path / "model", trunk)
    edit_json(
        folder / "config.json",
        mtp_file="extra/head.safetensors",
        optiq_vision={"sidecar": "extra/v.safetensors"},
    )
    checkpoint = open_checkpoint(folder)
    assert not checkpoint.mtp and not TowerFiles.find(EngineOptions(folder), checkpoint.target)
    assert "head.safetensors is missing" in caplog.text and "v.safetensors is missing" in caplog.text

    save(folder / "extra/head.safetensors", {f"mtp.{name}": array for name, array in head.items()})
    save(
        folder / "extra/v.safetensors",
        {f"vision_tower.{name}": array for name, array in tower_weights().items()},
    )
    assert_close(open_checkpoint(folder).mtp.final_norm, open_checkpoint(QWEN).mtp.final_norm)
    assert TowerFiles.find(EngineOptions(folder), checkpoint.target)

    edit_json(folder / "config.json", mtp_file="../model/extra/head.safetensors")
    assert "not a file below it" in refusal(folder, decode="mtp")


@pytest.mark.parametrize("indexed", [True, False])
def test_an_adapter_is_said_to_be_unused(folder, caplog, indexed):
    (folder / "adapter_config.json").write_text("{}")
    save(folder / "adapters.safetensors", {"layers.3.self_attn.o_proj.lora_a": mx.zeros((128, 2))})
    if not indexed:
        (folder / INDEX).unlink()
    open_checkpoint(folder)
    assert "is not used" in caplog.text and "mlx_lm.fuse" in caplog.text


def compressed(**weights):
    group = {"weights": {"type": "int", "num_bits": 4, "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq"}, "AWQ"),
        ({"quant_method": "gptq"}, "GPTQ"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "FP8 other than"),
        (compressed(symmetric=False), "compressed-tensors (zero points)"),
        (compressed(num_bits=8), "compressed-tensors (int8"),
        (compressed(actorder="group"), "activation order"),
        (compressed() | {"transform_config": {"a": 1}}, "rotated"),
    ],
)
def test_a_format_that_cannot_be_read_is_named_and_not_called_damaged(tmp_path, settings, name):
    edit_json(shutil.copy(QWEN / "config.json", tmp_path / "config.json"), quantization_config=settings)
    message = refusal(tmp_path)
    assert name in message and "sound" in message and "Use an MLX pack" in message and "again" not in message


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


@pytest.mark.parametrize(
    ("key", "settings", "wanted"),
    [
        ("rope_parameters", YARN, [1.4435, 0.5619, 2.2644, -3.1395, 0.1834, 0.1366]),
        (
            "rope_scaling",
            YARN
            | {"rope_type": None, "type": "yarn", "beta_fast": 8, "beta_slow": 2, "attention_factor": 1.5},
            [1.3385, 0.3846, 2.2716, -3.1483, -0.0625, 0.5309],
        ),
    ],
)
def test_yarn_gives_transformers_logits_and_the_longer_context(tmp_path, key, settings, wanted):
    """`wanted` is the start of the last row, from transformers 5.27.1 in float32."""
    folder, config = shutil.copytree(QWEN, tmp_path / "model"), json.loads((QWEN / "config.json").read_text())
    config["text_config"][key] = config["text_config"].get(key, {}) | settings
    config["text_config"]["max_position_embeddings"] = 2048
    (folder / "config.json").write_text(json.dumps(config))
    assert TargetConfig.read(JsonFields(config, "")).longest_context == 8192
    tokens = [(7 * i * i + 3) % 400 for i in range(96)]
    for backend in BACKENDS:
        target = open_checkpoint(folder, backend).target
        assert_close(
            run(target, target.new_state(256), "prefill", tokens, 0).logits[-1, :6], np.array(wanted)
        )
