"""Ollama's own layout gives the pack that llama.cpp's does."""

import re

import numpy as np
import pytest

from clover_serve.convert.gguf import Import
from clover_serve.core import EngineOptions
from clover_serve.util.errors import CloverError
from clover_serve.weights.vision import TowerFiles
from tests.support.dense_models import write_dense
from tests.support.gguf_files import (
    gguf_name,
    hub_tensors,
    imported,
    pack_values,
    target_file,
    text_config,
    write_gguf,
)
from tests.support.images import encoded, picture, seeing_model, tower_weights
from tests.support.stack import QWEN, assert_close, assert_first_cycles, load_decoders, open_checkpoint

CONFIG = text_config(QWEN)
VISION = {
    "block_count": 1,
    "embedding_length": 64,
    "attention.head_count": 2,
    "patch_size": 16,
    "spatial_merge_size": 2,
}


def trunk():
    metadata, tensors = target_file(QWEN)
    keys = {
        "block_count": 4,
        "nextn_predict_layers": None,
        "full_attention_interval": None,
        "attention.head_count_kv": [
            CONFIG["num_key_value_heads"] * ("full" in kind) for kind in CONFIG["layer_types"]
        ],
        "ssm.v_head_reordered": True,
        **{f"vision.{key}": value for key, value in VISION.items()},
    }
    tensors = {
        name.replace("ssm_dt.bias", "ssm_dt"): a
        for name, a in tensors.items()
        if not name.startswith("blk.4.")
    }
    return metadata | {f"qwen35moe.{key}": value for key, value in keys.items()}, tensors


def head():
    tensors = {}
    for name, values in hub_tensors(QWEN).items():
        if name.startswith("mtp.") and ".experts." in name:
            parts = (
                {"down": values}
                if "down" in name
                else dict(zip(("gate", "up"), np.split(values, 2, 1), strict=True))
            )
            for part, bank in parts.items():
                tensors |= {
                    f"mtp.layers.0.mlp.experts.{n}.{part}_proj.weight": each for n, each in enumerate(bank)
                }
        elif name.startswith("mtp."):
            tensors[
                gguf_name(name, CONFIG).replace("blk.4", "mtp.layers.0") if "layers" in name else name
            ] = values
    return tensors


def tower():
    tensors = {}
    for name, array in tower_weights().items():
        values = np.array(array.tolist(), np.float32)
        name = "v." + name.replace("blocks", "blk").replace("embed.proj", "embed").replace(
            "attn.proj", "attn_out"
        )
        if "qkv" in name:
            thirds = zip("qkv", np.split(values, 3), strict=True)
            tensors |= {re.sub(r"attn\.qkv", f"attn_{part}", name): third for part, third in thirds}
        else:
            tensors[name] = values.reshape(-1, 2, 16, 16) if values.ndim == 5 else values
    return tensors


def test_the_trunk_the_head_and_the_tower_are_all_imported(tmp_path):
    metadata, tensors = trunk()
    pack = imported(tmp_path, metadata, tensors | head() | tower())
    assert_first_cycles(decoders := load_decoders(pack), "mtp")
    towers = [
        TowerFiles.find(EngineOptions(folder), decoders.target).tower() for folder in (pack, seeing_model())
    ]
    assert_close(*(encoded(each, picture(2, 3)) for each in towers))


def test_a_faulty_head_or_tower_is_left_out(tmp_path, caplog):
    metadata, tensors = trunk()
    stray = dict.fromkeys(("v.pos_embed.weight", "mtp.fc.weight"), np.zeros((4, 4), np.float32))
    pack = imported(tmp_path, metadata, tensors | stray)
    assert "MTP head is left out" in caplog.text and "vision tower is left out" in caplog.text
    assert pack_values(pack).keys() == {name for name in hub_tensors(QWEN) if not name.startswith("mtp.")}
    assert (
        open_checkpoint(pack).target.config.full_attention
        == open_checkpoint(QWEN).target.config.full_attention
    )


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("ssm.v_head_reordered", False, "another order"),
        ("attention.head_count_kv", [0, 1, 0, 2], "the same for"),
    ],
)
def test_a_layout_that_would_give_nonsense_is_refused(tmp_path, key, value, words):
    metadata, tensors = trunk()
    with pytest.raises(CloverError, match=words):
        Import.open(write_gguf(tmp_path / "m.gguf", metadata | {f"qwen35moe.{key}": value}, tensors))


def test_a_tensor_stored_in_pieces_can_be_read_in_slices(tmp_path):
    """The import samples its error from a middle slice, and the real towers' have many."""
    metadata, tensors = trunk()
    job = Import.open(write_gguf(tmp_path / "m.gguf", metadata, tensors | tower()))
    [part] = [part for part in job.contents.parts if part.name.endswith("qkv.weight") and part.siblings]
    pieces = [part.values(rows) for rows in part.slices(1000)]
    assert len(pieces) > 1
    np.testing.assert_array_equal(
        np.concatenate(pieces), tower_weights()["blocks.0.attn.qkv.weight"].tolist()
    )


def test_a_dense_file_brings_its_head_and_tower_too(tmp_path):
    folder = write_dense(tmp_path / "hub", "3-untied")
    metadata, tensors = target_file(folder)
    keys = {"block_count": 4, "nextn_predict_layers": None} | {
        f"vision.{key}": value for key, value in VISION.items()
    }
    tensors = {name: values for name, values in tensors.items() if not name.startswith("blk.4.")} | tower()
    own_head = {name: values for name, values in hub_tensors(folder).items() if name.startswith("mtp.")}
    for name, values in own_head.items():
        tensors[gguf_name(name, CONFIG).replace("blk.4", "mtp.layers.0") if "layers" in name else name] = (
            values
        )
    pack = imported(tmp_path, metadata | {f"qwen35.{key}": value for key, value in keys.items()}, tensors)
    checkpoint, found = open_checkpoint(pack), pack_values(pack)
    assert checkpoint.mtp and TowerFiles.find(EngineOptions(pack), checkpoint.target)
    assert all(np.array_equal(found[name], values) for name, values in own_head.items())
