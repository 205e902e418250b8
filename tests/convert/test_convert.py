"""The converter, held against the published pack's layout, the checkpoint's values and mlx-lm."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from clover_serve.cli import main
from clover_serve.convert import source
from clover_serve.convert.job import convert
from clover_serve.convert.plan import make_plan
from clover_serve.convert.recipe import RECIPES, QuantizationRecipe
from clover_serve.engine.memory import LEAST_SCRATCH, Footprint
from clover_serve.store.checkpoints import fetch_checkpoint
from clover_serve.util.errors import CloverError
from clover_serve.weights.files import open_tensors
from random_pack import plan as true_size
from tests.support.paths import ROOT
from tests.support.stack import CLOVER, PACK, QWEN, assert_close, open_checkpoint, run

TOKENS = list(range(3, 400, 37))


def read(path):
    return json.loads(path.read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def dense(tensors, module, bits):
    scales, biases = (tensors[f"{module}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
    return mx.dequantize(tensors[f"{module}.weight"], scales, biases, 64, bits)


def original(tensors, module):
    name = module.removeprefix("language_model.")
    mlp, stacked, part = name.partition(".switch_mlp.")
    if not stacked:
        return tensors[f"{name}.weight"]
    if part == "down_proj":
        return tensors[f"{mlp}.experts.down_proj"]
    return mx.split(tensors[f"{mlp}.experts.gate_up_proj"], 2, axis=1)[part == "up_proj"]


def rewritten(folder, change):
    shutil.copytree(CLOVER, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = open_tensors(CLOVER)
    change(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    return folder


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    out = tmp_path_factory.mktemp("convert") / "pack"
    convert(CLOVER, out, QuantizationRecipe())
    return out


def test_the_layout_is_the_published_packs(pack):
    ours, theirs = open_tensors(pack), open_tensors(PACK)
    assert {n: (a.dtype, a.shape) for n, a in ours.items()} == {
        n: (a.dtype, a.shape) for n, a in theirs.items()
    }
    for name in ours:
        if f"{name.rpartition('.')[0]}.scales" not in ours:
            assert mx.array_equal(ours[name], theirs[name]), name
    assert read(pack / "config.json") == read(PACK / "config.json")
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (pack / name).read_bytes() == (PACK / name).read_bytes()
    recipe, published = (read(folder / "conversion.json")["recipe"] for folder in (pack, PACK))
    assert [key for key in published if recipe[key] != published[key]] == ["quantizer"]


def test_every_matrix_is_nearer_than_the_published_packs_and_the_report_is_true(pack):
    ours, theirs, checkpoint = open_tensors(pack), open_tensors(PACK), open_tensors(CLOVER)
    error = norm = 0
    for module in (name.removesuffix(".scales") for name in ours if name.endswith(".scales")):
        values, bits = original(checkpoint, module).astype(mx.float32), 8 if module.endswith("gate") else 4
        new, old = (
            (dense(tensors, module, bits) - values).square().sum().item() for tensors in (ours, theirs)
        )
        assert new < old, module
        if "switch_mlp" in module:
            error, norm = error + new, norm + values.square().sum().item()
    reported = read(pack / "conversion.json")["relative_rms_error"]["experts"]
    assert reported == pytest.approx(math.sqrt(error / norm), rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "widths"),
    [
        ([], (4, 4, 4, 4)),
        (["--recipe", "24gb", "--head-bits", "6", "--embedding-bits", "8"], (4, 3, 6, 8)),
        (["--recipe", "quality"], (4, 4, 5, 6)),
        (["--bits", "5", "--expert-bits", "8"], (5, 8, 5, 5)),
    ],
)
def test_mlx_lm_loads_a_converted_qwen_and_agrees_with_us(tmp_path, capsys, flags, widths):
    assert main(["convert", str(QWEN), str(tmp_path / "out"), *flags]) == 0
    table = {line.split()[0]: line.split()[1] for line in capsys.readouterr().out.splitlines()}
    assert [table[kind] for kind in ("attention", "experts", "head", "embedding", "router")] == [
        *map(str, widths),
        "8",
    ]
    model, _ = load_model(tmp_path / "out", lazy=True)
    text = model.language_model
    layer = text.model.layers[0].mlp
    modules = layer.shared_expert.up_proj, layer.switch_mlp.up_proj, text.lm_head, text.model.embed_tokens
    assert tuple(module.bits for module in modules) == widths
    # mlx-lm adds the norms' 1 in their stored type, so it is given them unrounded.
    stored = open_tensors(tmp_path / "out")
    wide = {
        name: array if array.dtype == mx.uint32 else array.astype(mx.float32)
        for name, array in stored.items()
    }
    model.load_weights(list(model.sanitize(wide).items()))
    target = open_checkpoint(tmp_path / "out").target
    assert_close(
        run(target, target.new_state(256), "prefill", TOKENS, 0).logits, model(mx.array([TOKENS]))[0]
    )


def test_mtp_and_vision_are_kept(tmp_path):
    folder = shutil.copytree(QWEN, tmp_path / "qwen", ignore=shutil.ignore_patterns("*.index.json"))
    vision = {"model.visual.blocks.0.mlp.up_proj.weight": mx.random.normal((8, 64)).astype(mx.bfloat16)}
    mx.save_safetensors(str(folder / "vision.safetensors"), vision)
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "modeling.py").write_text("exit()")
    convert(folder, tmp_path / "out", QuantizationRecipe())
    ours, checkpoint = open_tensors(tmp_path / "out"), open_tensors(QWEN)
    assert all(mx.array_equal(ours[name], vision[name]) for name in vision)
    assert mx.array_equal(ours["language_model.mtp.fc.weight"], checkpoint["mtp.fc.weight"])
    module = "language_model.mtp.layers.0.mlp.switch_mlp.up_proj"
    values = original(checkpoint, module)
    assert (dense(ours, module, 4) - values).square().sum() < 0.01 * values.astype(mx.float32).square().sum()
    assert contents(tmp_path / "out").keys() & {"preprocessor_config.json", "modeling.py"} == {
        "preprocessor_config.json"
    }
    load_model(tmp_path / "out", lazy=True)


def test_the_tool_is_killed_and_then_carries_on_to_the_same_pack(pack, tmp_path):
    kill = """
import os, runpy, sys
from clover_serve.convert import plan
quantize, calls = plan.quantize, iter(range(100))
plan.quantize = lambda *args: quantize(*args) if next(calls, None) is not None else os.kill(os.getpid(), 9)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
    out, tool = tmp_path / "out", ROOT / "tools" / "convert_clover.py"
    assert (
        subprocess.run([sys.executable, "-c", kill, tool, CLOVER, out], capture_output=True).returncode == -9
    )
    assert [path.name for path in tmp_path.iterdir()] == ["out.incomplete"]
    assert not list(tmp_path.rglob("config.json"))
    convert(CLOVER, out, QuantizationRecipe())
    assert contents(out) == contents(pack)


def test_slices_change_nothing(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "SLICE", 64 * 100)
    convert(CLOVER, tmp_path / "out", QuantizationRecipe())
    assert contents(tmp_path / "out") == contents(pack)


def test_what_cannot_be_converted_is_refused_by_name(pack, tmp_path):
    def spoil(tensors):
        tensors["lm_head.weight"][3, 3] = math.nan

    (tmp_path / "m.gguf").touch()
    for model, out, words in [
        (CLOVER, pack, "already exists"),
        (CLOVER, CLOVER, "already exists"),
        (CLOVER, tmp_path / "m.gguf" / "out", "Cannot write"),
        (PACK, tmp_path / "out", "already quantized"),
        (tmp_path / "m.gguf", tmp_path / "out", "clover-serve import"),
        (
            rewritten(tmp_path / "a", lambda t: t.pop("model.norm.weight")),
            tmp_path / "out",
            "norm.weight is missing",
        ),
        (rewritten(tmp_path / "b", spoil), tmp_path / "out", "in language_model.lm_head, a value is NaN"),
    ]:
        with pytest.raises(CloverError, match=words):
            convert(fetch_checkpoint(str(model), out, QuantizationRecipe())[0], out, QuantizationRecipe())
    assert not (tmp_path / "out").exists()


def true_size_bytes(recipe):
    parameters = true_size.model_parameters(true_size.model_config(40))
    stored = {
        p.name + ".weight" * bool(p.bits): source.SourceTensor(Path(), 0, "BF16", p.shape) for p in parameters
    }
    return sum(piece.nbytes for piece in make_plan(stored, recipe).pieces)


def test_the_default_recipe_gives_the_published_size():
    assert true_size_bytes(RECIPES["published"]) == 19_510_267_776


def test_the_24gb_recipe_leaves_room_for_the_drafter_and_a_long_context():
    drafter, recurrent, window = 600_000_000, 66_000_000, 51_000_000
    sequence = Footprint(token=20_480, point=recurrent + window, fixed=2 * recurrent + window).alone(32_768)
    two_thirds = 16 * 2**30
    assert true_size_bytes(RECIPES["24gb"]) + drafter + LEAST_SCRATCH + sequence <= two_thirds


@pytest.mark.parametrize("slice_values", [source.SLICE, 6400])
def test_the_24gb_recipe_starts_from_the_4_bit_pack_and_changes_only_its_experts(
    tmp_path, monkeypatch, slice_values
):
    monkeypatch.setattr(source, "SLICE", slice_values)
    assert main(["convert", str(PACK), str(tmp_path / "out"), "--recipe", "24gb"]) == 0
    convert(CLOVER, tmp_path / "from-bf16", RECIPES["24gb"])
    before, after, direct = map(open_tensors, (PACK, tmp_path / "out", tmp_path / "from-bf16"))
    assert {name: a.shape for name, a in after.items()} == {name: a.shape for name, a in direct.items()}
    assert all(mx.array_equal(after[name], before[name]) for name in before if "switch_mlp" not in name)
    for module in {name.rpartition(".")[0] for name in before if "switch_mlp" in name}:
        parts = [after[f"{module}.{part}"] for part in ("weight", "scales", "biases")]
        wanted = dense(before, module, 4)
        found = mx.dequantize(*parts, wanted.shape[-1] // parts[1].shape[-1], 3)
        assert (found - wanted).square().sum() < 0.05 * wanted.square().sum()  # 3 bits leave about 0.035
    formats = [
        json.loads((tmp_path / name / "config.json").read_text())["quantization"]
        for name in ("out", "from-bf16")
    ]
    assert formats[0] == formats[1]
    open_checkpoint(tmp_path / "out")
