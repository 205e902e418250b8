"""Every form in which an MTP head or the original DFlash arrives."""

import json
import shutil

import mlx.core as mx
import pytest

from clover_serve.convert.gguf import Import, import_once
from clover_serve.convert.job import convert
from clover_serve.convert.recipe import QuantizationRecipe
from clover_serve.model.config import TargetConfig
from clover_serve.model.draft.dflash_config import read_drafter_config
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.files import open_tensors
from tests.support.gguf_files import drafter_file, target_file, write_gguf
from tests.support.paths import shared
from tests.support.stack import (
    DFLASH,
    QWEN,
    assert_first_cycles,
    generate,
    load_decoders,
    open_checkpoint,
    qwen_sequence,
)
from tests.weights.test_refusals import edit_json, refusal


def split():
    """The checkpoint's trunk, and its head without the prefix."""
    stored = open_tensors(QWEN)
    head = {name.removeprefix("mtp."): stored.pop(name) for name in list(stored) if name.startswith("mtp.")}
    return stored, head


def with_ones(tensors):
    return {
        name: array.astype(mx.float32) + 1 if "norm" in name and "linear_attn" not in name else array
        for name, array in tensors.items()
    }


def as_mlx_converts(trunk):
    return {name: a.swapaxes(1, 2) if "conv1d" in name else a for name, a in with_ones(trunk).items()}


def prefixed(head):
    return {f"language_model.mtp.{name}": array for name, array in head.items()}


def pack(folder, tensors):
    shutil.copytree(QWEN, folder, ignore=shutil.ignore_patterns("model*"))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize("place", ["inside", "beside", "apart"])
def test_a_head_whose_norms_hold_their_one_drafts_the_same(tmp_path, place):
    trunk, head = split()
    head, drafter = with_ones(head), None
    model = pack(tmp_path / "model", as_mlx_converts(trunk) | (prefixed(head) if place == "inside" else {}))
    if place == "beside":
        mx.save_safetensors(str(model / "mtp.safetensors"), prefixed(head))
    if place == "apart":
        assert load_decoders(model).available == ("auto", "causal")
        drafter = pack(tmp_path / "head", head)
        edit_json(drafter / "config.json", model_type="qwen3_5_mtp")
    assert_first_cycles(load_decoders(model, drafter=drafter), "mtp")


def test_a_head_that_was_copied_raw_into_a_converted_pack_is_told_by_its_negative_norm(tmp_path):
    trunk, head = split()
    head["pre_fc_norm_embedding.weight"] = mx.full((128,), -0.75)
    mtp = open_checkpoint(pack(tmp_path / "model", as_mlx_converts(trunk) | prefixed(head))).mtp
    assert mtp.embedding_norm.tolist() == [0.25] * 128
    assert mx.array_equal(mtp.final_norm, with_ones(head)["norm.weight"])


def test_a_faulty_head_stops_the_start_only_if_it_was_asked_for(tmp_path, caplog):
    trunk, head = split()
    del head["fc.weight"]
    model = pack(tmp_path / "model", trunk | prefixed(head))
    assert open_checkpoint(model).mtp is None
    assert "Going on without the MTP head" in caplog.text
    assert "tensor fc.weight is missing" in refusal(model, decode="mtp")


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 0), ("auto", 4)])
def test_the_head_but_for_its_router_is_quantized_unless_float32_is_asked_for(dtype, bits):
    mtp = open_checkpoint(QWEN, dtype=dtype).mtp
    matrices = [mtp.fc, *mtp.attention.in_proj, mtp.attention.out_proj, mtp.mlp.gate_up, mtp.mlp.down]
    assert [matrix.bits for matrix in (*matrices, *mtp.mlp.router)] == [bits] * 5 + [0]


def test_a_converted_pack_drafts_with_its_head(tmp_path):
    convert(QWEN, tmp_path / "pack", QuantizationRecipe(8, 8, 8, embedding_bits=8))
    decoders, prompt = load_decoders(tmp_path / "pack"), qwen_sequence("long")["prompt_ids"]
    reply = generate(decoders, prompt, decode="mtp", draft_width=4, temperature=0, max_tokens=7)
    assert reply.tokens == generate(decoders, prompt, decode="causal", temperature=0, max_tokens=7).tokens
    assert reply.accepted >= 3


def test_imported_ggufs_draft_as_their_checkpoints_do(tmp_path):
    metadata, tensors = target_file(QWEN)
    alone = {name: t for name, t in tensors.items() if name.startswith("blk.4") or "blk" not in name}
    model = import_once(write_gguf(tmp_path / "model.gguf", metadata, tensors))
    head = import_once(write_gguf(tmp_path / "mtp.gguf", metadata, alone))
    dflash = import_once(write_gguf(tmp_path / "dflash.gguf", *drafter_file(DFLASH)))
    for kind, drafter in (("mtp", None), ("mtp", head), ("dflash", dflash)):
        assert_first_cycles(load_decoders(model, drafter=drafter), kind)


def test_the_nvfp4_ggufs_head_and_drafter_give_its_causal_reply():
    model, drafter = (
        Import.open(shared(f"vectors/gguf-mini/{name}.gguf")).write("default")
        for name in ("qwen35moe-NVFP4-MTP", "dflash-BF16")
    )
    decoders = load_decoders(model, drafter=drafter, decode="mtp", dtype="auto", context=256)
    plain, *fast = (
        generate(decoders, (5, 6, 7), max_tokens=8, seed=1, decode=mode)
        for mode in ("causal", "mtp", "dflash")
    )
    assert [(reply.tokens, reply.drafted > 0) for reply in fast] == [(plain.tokens, True)] * 2


def test_the_real_dflash_configs_are_read():
    target = TargetConfig.read(JsonFields.read(shared("real/qwen3.6/config.json")))
    current, legacy = (
        read_drafter_config(JsonFields.read(shared(f"real/drafters/{name}.json")), target)
        for name in ("dflash.config.reconstructed", "dflash-legacy.config")
    )
    assert (current.sliding, current.window, current.yarn) == ((True,) * 5 + (False,), 4096, None)
    assert (current.causal, current.full_causal, current.block_size) == (True, False, 16)
    assert (legacy.sliding, legacy.full_causal, legacy.yarn.factor) == ((False,) * 8, False, 64)
    assert (legacy.block_size, legacy.mask_id, legacy.aux_layers) == (16, 248070, (1, 10, 19, 28, 37))
