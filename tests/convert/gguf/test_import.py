"""GGUF files written here, against the checkpoints that they were made from and the library's own decoding."""

import io
import json
import os
from functools import cache

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.cli import main
from clover_serve.convert.gguf import Import, import_once, views
from clover_serve.util.errors import CloverError, RequestError
from tests.support.gguf_files import (
    TYPES,
    converted,
    drafter_file,
    hub_tensors,
    imported,
    pack_values,
    random_blocks,
    target_file,
    target_metadata,
    text_config,
    write_gguf,
)
from tests.support.paths import CLOVER_MINI
from tests.support.stack import (
    CLOVER,
    DFLASH2,
    QWEN,
    assert_close,
    clover_prompt,
    expected,
    generate,
    load_decoders,
    open_checkpoint,
    prefilled,
    qwen_sequence,
    run,
)


def assert_same_values(found, wanted):
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-6, atol=3e-7, err_msg=name)


@pytest.mark.parametrize(
    ("folder", "form", "options"),
    [
        (CLOVER, {"upstream": False}, {}),
        (QWEN, {}, {}),
        (QWEN, {"fused": True}, {"split_max_tensors": 30, "small_first_shard": True}),
    ],
    ids=["preview", "mtp", "fused-and-split"],
)
def test_an_import_gives_back_the_checkpoint(tmp_path, folder, form, options):
    pack = imported(tmp_path, *target_file(folder, **form), **options)
    assert_same_values(pack_values(pack), hub_tensors(folder))
    assert len(list(tmp_path.glob("*.gguf"))) == (4 if options else 1)


def test_a_preview_file_previews_as_the_checkpoint_does(tmp_path):
    pack = imported(tmp_path, *target_file(CLOVER, upstream=False))
    cases, target = expected(CLOVER_MINI / "expected.json"), open_checkpoint(pack).target
    state = prefilled(target, cases["causal"]["ids"])
    logits = run(target, state, "block", cases["preview"]["b8"]["block"], 70).logits
    assert_close(logits, expected(CLOVER_MINI / "expected.safetensors")["preview.b8.logits"])
    assert load_decoders(pack, controls={"max_new_tokens": 256}).defaults == load_decoders(CLOVER).defaults
    ours, theirs = Tokenizer.load(pack), Tokenizer.load(CLOVER)
    text = "<|im_start|>The bee's cafe\u0301 <think>12<|mask|>\n\n</think> 你好<|im_end|>"
    assert ours.encode(text) == theirs.encode(text)
    assert [ours.reply_bytes(id_) for id_ in range(512)] == [theirs.reply_bytes(id_) for id_ in range(512)]


def test_a_causal_only_file_serves_causally_and_says_why_not_otherwise(tmp_path, caplog):
    decoders = load_decoders(imported(tmp_path, *target_file(CLOVER)), controls={"max_new_tokens": 12})
    assert "`spec` and `diffusion` need a Preview GGUF" in caplog.text
    prompt = clover_prompt("think_bees")
    assert generate(decoders, prompt).tokens == generate(load_decoders(CLOVER), prompt, max_tokens=12).tokens
    assert decoders.target.config.mask_id == 300
    for mode in ("spec", "diffusion"):
        with pytest.raises(RequestError, match="preview weights"):
            generate(decoders, prompt, decode=mode)


@pytest.mark.parametrize("preview", [False, True])
def test_raw_decays_are_told_by_the_whole_file(tmp_path, caplog, preview):
    """By one positive entry in the last layer, or else by the preview weights."""
    metadata, tensors = target_file(CLOVER, upstream=not preview)
    tensors |= {f"blk.{layer}.ssm_a": np.full(4, -2, np.float32) for layer in range(3)}
    tensors["blk.2.ssm_a"][3] = -1 if preview else 1
    assert list(pack_values(imported(tmp_path, metadata, tensors))["layers.0.linear_attn.A_log"]) == [-2] * 4
    assert ("like no known release" in caplog.text) == preview


def test_a_file_with_only_the_mtp_block_gives_that_head(tmp_path):
    metadata, tensors = target_file(QWEN)
    tensors = {name: t for name, t in tensors.items() if name.startswith("blk.4") or "blk" not in name}
    head = {name: values for name, values in hub_tensors(QWEN).items() if name.startswith("mtp.")}
    assert_same_values(pack_values(imported(tmp_path, metadata, tensors)), head)


def test_an_imported_drafter_drafts_as_its_checkpoint_does(tmp_path):
    target = import_once(write_gguf(tmp_path / "model.gguf", *target_file(QWEN)))
    drafter = import_once(write_gguf(tmp_path / "drafter.gguf", *drafter_file(DFLASH2)))
    case, decoders = qwen_sequence("long"), load_decoders(target, drafter=drafter)
    reply = generate(
        decoders, case["prompt_ids"], decode="dflash", draft_width=8, temperature=0, max_tokens=24
    )
    assert (reply.tokens, reply.cycles, reply.accepted) == (case["greedy_ids"][:24], 5, 18)


# Rows hold whole K-quant blocks, and 4 key heads with 2 value heads each make an order that is not its own inverse.
WIDE = text_config(CLOVER) | {
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_experts": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}


@cache
def wide_floats():
    """Clover's tensors at WIDE's sizes, in the Hub's form."""
    rng, hub = np.random.default_rng(0), {}
    for name, values in hub_tensors(CLOVER).items():
        if name.startswith(("layers.1", "layers.2")):
            continue
        shape = [{12: 4, 64: 256, 128: 256}.get(size, size) for size in values.shape]
        if "linear_attn" in name:
            shape[0] = {4: 8, 256: 512}.get(len(values), shape[0])
        elif "gate_up" in name:
            shape[1] = 512
        elif "self_attn" in name and "o_proj" not in name:
            shape[0] = len(values)
        hub[name.replace("layers.3", "layers.1")] = rng.normal(0, 0.1, shape).astype(np.float32)
    return hub


def wide_file(type_of):
    """Metadata, tensors with each matrix in random blocks of `type_of(index, name)`, and the same in floats."""
    plain, tensors = converted(wide_floats(), WIDE, upstream=False), {}
    for index, (name, values) in enumerate(sorted(plain.items())):
        if values.ndim == 1 or "conv1d" in name or "gate_inp" in name:
            tensors[name] = values
            continue
        tensors[name] = data, kind = random_blocks(type_of(index, name), values.shape, seed=index)
        plain[name] = gguf.dequantize(data, kind)
        if kind == Type.NVFP4:
            scale = (
                np.random.default_rng(index).uniform(1e-4, 3e-4, values.shape[:-2] or 1).astype(np.float32)
            )
            tensors |= {name.replace("weight", "scale"): scale, name.replace("weight", "input_scale"): scale}
            plain[name] = plain[name] * scale.reshape(*values.shape[:-2], 1, 1)
    return target_metadata(WIDE), tensors, plain


def stored_again(pack):
    return converted(pack_values(pack), WIDE, upstream=False)


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_an_exact_import_of_each_type_loses_nothing(tmp_path, kind):
    metadata, tensors, plain = wide_file(lambda *_: kind)
    pack = imported(tmp_path, metadata, tensors)
    assert_same_values(stored_again(pack), plain)
    keeps_codes = kind not in (Type.Q3_K, Type.Q6_K, Type.F16, Type.BF16)
    assert ("quantization" in json.loads((pack / "config.json").read_text())) == keeps_codes


def test_slices_may_end_anywhere(tmp_path, monkeypatch):
    monkeypatch.setattr(views.TensorView.slices, "__defaults__", (37 * 256,))
    metadata, tensors, plain = wide_file(lambda index, _: (Type.Q4_K, Type.NVFP4, Type.Q6_K)[index % 3])
    assert_same_values(stored_again(imported(tmp_path, metadata, tensors)), plain)


@pytest.mark.parametrize("shift", [0, 7])
def test_any_mix_of_types_runs_as_its_values_do(tmp_path, shift):
    metadata, tensors, plain = wide_file(lambda index, _: TYPES[(index + shift) % len(TYPES)])
    targets = [
        open_checkpoint(imported(tmp_path / name, metadata, each)).target
        for name, each in (("mixed", tensors), ("plain", plain))
    ]
    assert_close(*(run(target, target.new_state(256), "prefill", range(9), 0).logits for target in targets))


def like_the_release(index, name):
    return Type.Q5_K if "qkv" in name else Type.Q6_K if name == "output.weight" else Type.IQ4_XS


@pytest.mark.parametrize(("choice", "bits"), [("default", 5), (4, 4), (8, 8)])
def test_the_stated_size_and_error_are_the_packs(tmp_path, choice, bits):
    metadata, tensors, plain = wide_file(like_the_release)
    job = Import.open(write_gguf(tmp_path / "m.gguf", metadata, tensors))
    pack, estimate = job.write(choice, tmp_path / "pack"), job.estimate(choice)
    index, found = json.loads((pack / "model.safetensors.index.json").read_text()), stored_again(pack)
    assert index["metadata"]["total_size"] == estimate.size
    for kind in (Type.IQ4_XS, Type.Q5_K, Type.Q6_K):
        names = [name for name, tensor in tensors.items() if isinstance(tensor, tuple) and tensor[1] == kind]
        ours, theirs = (np.concatenate([each[name].flatten() for name in names]) for each in (found, plain))
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        assert error == pytest.approx(estimate.errors[kind.name], rel=0.1)
    layer = open_checkpoint(pack, dtype="auto").target.layers[0]
    assert layer.mlp.gate_up.bits == bits
    assert [matrix.bits for matrix in layer.mixer.in_proj] == ([5, 8] if choice == 8 else [5])


def test_a_width_shrinks_matrices_in_floats_but_not_nvfp4_or_routers(tmp_path):
    metadata, tensors, _ = wide_file(lambda _, name: Type.NVFP4 if "ffn" in name else Type.BF16)
    target = open_checkpoint(imported(tmp_path, metadata, tensors, choice=6), dtype="auto").target
    moe = target.layers[0].mlp
    assert (target.head.bits, moe.down.mode, moe.router[0].bits) == (6, "nvfp4", 0)


@pytest.fixture
def lossy(tmp_path, monkeypatch):
    """A small file with one tensor that MLX cannot hold, and an empty home."""
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path / "home"))
    metadata, tensors = drafter_file(DFLASH2)
    tensors["fc.weight"] = random_blocks(Type.IQ4_NL, tensors["fc.weight"].shape)
    return write_gguf(tmp_path / "my [*] drafter.gguf", metadata, tensors)


def width_of(pack):
    return json.loads((pack / "config.json").read_text())["quantization"]["fc"]["bits"]


def test_a_file_is_imported_once_and_again_only_if_it_changes(lossy):
    pack = import_once(lossy)
    (pack / "mine").touch()
    moved = lossy.rename(lossy.with_name("other.gguf"))
    assert (import_once(moved) / "mine").exists()
    os.utime(moved, (1, 1))
    assert import_once(moved) != pack
    assert json.loads((pack / "conversion.json").read_text())["import_format"] == 1


def test_an_import_that_lost_a_file_is_named(lossy):
    pack = import_once(lossy)
    next(pack.glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(CloverError, match="Delete that folder"):
        import_once(lossy)


def test_the_verb_shows_the_choices_and_the_last_one_is_served(lossy, capsys):
    for flags, bits in ([], 5), (["--bits", "4"], 4), (["--exact"], 8), (["--bits", "4"], 4):
        for record in lossy.parent.glob("home/imports/*/conversion.json"):
            os.utime(record, (1, 1))  # the clock may not tick between two of these
        assert main(["import", str(lossy), *flags]) == 0
        out, err = capsys.readouterr()
        assert out == f"{import_once(lossy)}\n" and width_of(import_once(lossy)) == bits
        assert all(word in err for word in ("--bits 6", "--exact", "MB", "IQ4_NL 3."))


def test_at_a_terminal_the_verb_asks(lossy, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdin", Terminal("7\n6\n"))
    monkeypatch.setattr("sys.stderr", Terminal())
    out = lossy.parent / "out"
    assert main(["import", str(lossy), "--out", str(out)]) == 0
    assert width_of(out) == 6
    assert main(["import", str(lossy), "--out", str(out), "--exact"]) == 1  # never overwritten
    assert width_of(out) == 6
