"""`convert --calibrate` on the demo, which is trained, and has a recurrence, routed experts and a preview."""

import json
import shutil
from collections import defaultdict
from random import Random

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model

from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.cli import main
from clover_serve.convert import activations, plan
from clover_serve.convert.activations import Calibrator, with_open_block
from clover_serve.convert.job import convert
from clover_serve.convert.plan import HEAD, MODEL
from clover_serve.convert.recipe import QuantizationRecipe
from clover_serve.convert.source import stored_tensors
from clover_serve.util.errors import CloverError
from clover_serve.weights.files import open_tensors
from tests.support.paths import ROOT
from tests.support.stack import CLOVER, QWEN, open_checkpoint, prefilled, run
from tools.demo import tasks

DEMO = ROOT / "src" / "clover_serve" / "demo" / "model"
RECIPE = QuantizationRecipe()


def exchanges(count, unseen):
    random, template = Random(0), ChatTemplate.load(DEMO, Tokenizer.load(DEMO))
    drawn = (tasks.draw(random, dict.fromkeys(tasks.TASKS, 1), unseen) for _ in range(count))
    whole = (tasks.Conversation((*each.messages, each.reply), each.tools) for each in drawn)
    return [list(template.encode(conversation).tokens) for conversation in whole]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def passages():
    return exchanges(60, unseen=False)


@pytest.fixture(scope="module")
def packs(tmp_path_factory, passages):
    folder = tmp_path_factory.mktemp("calibrate")
    for name, tokens in {"searched": [], "calibrated": passages, "starved": [passages[0][:1]]}.items():
        convert(DEMO, folder / name, RECIPE, None, tokens)
    return folder


@pytest.fixture(scope="module")
def divergence():
    """A model's mean KL from the demo's, on problems that calibration has not seen."""
    unseen = exchanges(24, unseen=True)

    def logprobs(model):
        target = open_checkpoint(model).target
        logits = mx.concatenate(
            [run(target, target.new_state(1024), "prefill", each, 0).logits for each in unseen]
        )
        return logits - mx.logsumexp(logits, axis=1, keepdims=True)

    truth = logprobs(DEMO)
    return lambda model: (truth.exp() * (truth - logprobs(model))).sum(axis=1).mean().item()


def with_only(part, pack, folder):
    """The demo, with only the modules that have `part` in their names taken from the pack."""
    shutil.copytree(pack, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: array for name, array in open_tensors(pack).items() if part in name}
    for tensor in plan.pack_tensors(stored_tensors(DEMO)):
        if part not in tensor.name:
            values = np.concatenate([each.matrix().ravel() for each in tensor.runs])
            tensors[tensor.name] = mx.array(values).reshape(tensor.shape)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    return folder


def test_the_layout_is_unchanged_and_the_predictions_are_nearer(packs, divergence):
    ours, searched = (open_tensors(packs / name) for name in ("calibrated", "searched"))
    assert {n: (a.dtype, a.shape) for n, a in ours.items()} == {
        n: (a.dtype, a.shape) for n, a in searched.items()
    }
    assert contents(packs / "calibrated")["config.json"] == contents(packs / "searched")["config.json"]
    new, old = divergence(packs / "calibrated"), divergence(packs / "searched")
    assert new < 0.7 * old


@pytest.mark.parametrize("part", ["linear_attn", "switch_mlp"])
def test_the_recurrence_and_the_experts_each_gain(packs, divergence, tmp_path, part):
    new, old = (
        divergence(with_only(part, packs / name, tmp_path / name)) for name in ("calibrated", "searched")
    )
    assert new < 0.8 * old


def test_experts_that_one_token_or_none_reaches_are_about_as_good_as_searched(packs, divergence, tmp_path):
    new, old = (divergence(with_only("switch_mlp", packs / n, tmp_path / n)) for n in ("starved", "searched"))
    assert new < 1.2 * old


def test_the_hessians_are_of_what_the_engine_computes(monkeypatch):
    monkeypatch.setattr(activations, "ROWS", 16)
    passages = [list(range(3, 30)), [7], [9, 4, 8], list(range(100, 140))]
    target, read = open_checkpoint(CLOVER, "reference").target, defaultdict(list)
    linear, experts = target.kernels.linear, target.kernels.experts
    target.kernels.linear = lambda x, matrix: read[id(matrix)].append(np.array(x)) or linear(x, matrix)

    def routed(x, ids, weights, gate_up, down):
        read[id(gate_up)].append(np.array(x * (weights * (ids == 5)).sum(axis=1, keepdims=True)))
        return experts(x, ids, weights, gate_up, down)

    target.kernels.experts = routed
    for passage in passages:
        run(target, target.new_state(256), "prefill", passage, 0)
    calibrator, (*_, delta, attention) = Calibrator(CLOVER, stored_tensors(CLOVER), passages), target.layers
    for module, index, matrix in [
        (f"{MODEL}.layers.2.linear_attn.in_proj_z", 0, delta.mixer.in_proj[0]),
        (f"{MODEL}.layers.2.linear_attn.out_proj", 0, delta.mixer.out_proj),
        (f"{MODEL}.layers.3.mlp.switch_mlp.gate_proj", 5, attention.mlp.gate_up),
        (f"{MODEL}.layers.3.self_attn.o_proj", 0, attention.mixer.out_proj),
        (HEAD, 0, target.head),
    ]:
        rows = np.concatenate(read[id(matrix)])
        wanted, found = rows.T @ rows, list(calibrator.hessians(module))[index].moments
        assert np.abs(found - wanted).max() < 1e-3 * wanted.max(), module


def test_a_long_passage_ends_in_a_block_as_the_preview_sees_it(passages):
    target = open_checkpoint(DEMO).target
    segments = with_open_block(passages[0], target.config)
    assert target.config.preview.mask_id in segments["block"]
    for layer in target.layers:  # calibration routes a block's rows as it does any others
        object.__setattr__(layer.mlp, "coreset_top_p", None)
    chunk = run(target, target.new_state(1024), "prefill", segments["prefill"], 0)
    block = run(
        target, prefilled(target, segments["prefill"]), "block", segments["block"], len(segments["prefill"])
    )
    rows = np.concatenate([chunk.hidden, block.hidden])
    [found] = Calibrator(DEMO, stored_tensors(DEMO), passages[:1]).hessians(HEAD)
    np.testing.assert_allclose(found.moments, rows.T @ rows, atol=1e-3 * found.moments.max())


def test_it_carries_on_to_the_same_pack_but_not_with_other_text(packs, passages, tmp_path, monkeypatch):
    made, real = [], plan.Gptq

    def counted(hessian):
        made.append(None)
        if len(made) == 40:
            raise KeyboardInterrupt
        return real(hessian)

    monkeypatch.setattr(plan, "Gptq", counted)
    with pytest.raises(KeyboardInterrupt):
        convert(DEMO, tmp_path / "out", RECIPE, None, passages)
    for other in ([], passages[1:]):
        with pytest.raises(CloverError, match="other calibration text"):
            convert(DEMO, tmp_path / "out", RECIPE, None, other)
    convert(DEMO, tmp_path / "out", RECIPE, None, passages)
    assert contents(tmp_path / "out") == contents(packs / "calibrated")
    whole = (
        4 * (2 * 4 + 2 + 2) + 2 * 5 + 2 * 4 + 1
    )  # feed-forward layers, recurrences, attentions and the head
    assert len(made) <= whole + 4  # at most one matrix of each expert was made twice


@pytest.mark.parametrize("flag_first", [False, True])
def test_the_users_file_makes_a_pack_that_mlx_lm_loads(tmp_path, flag_first):
    source, out, notes = tmp_path / "qwen", tmp_path / "out", tmp_path / "private.txt"
    shutil.copytree(QWEN, source)
    shutil.copy(CLOVER / "tokenizer.json", source)
    notes.write_text("a secret, and more words")
    places, flag = [str(source), str(out)], ["--calibrate", str(notes)]
    assert main(["convert", *(flag + places if flag_first else places + flag)]) == 0
    record = (out / "conversion.json").read_text()
    assert json.loads(record)["calibration"]["tokens"] == len(
        Tokenizer.load(source).encode_quoted(notes.read_text())
    )
    assert "private" not in record
    assert "language_model.mtp.layers.0.self_attn.q_proj.scales" in open_tensors(out)
    load_model(out, lazy=True)


def test_a_tied_head_is_calibrated(passages, tmp_path):
    tied = shutil.copytree(DEMO, tmp_path / "tied", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {name: array for name, array in open_tensors(DEMO).items() if "lm_head" not in name}
    mx.save_safetensors(str(tied / "model.safetensors"), tensors)
    config = json.loads((DEMO / "config.json").read_text())
    (tied / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    convert(tied, tmp_path / "out", RECIPE, None, passages[:8])
    [hessian] = Calibrator(tied, stored_tensors(tied), passages[:8]).hessians(HEAD)
    [values] = (tensor.matrix() for name, tensor in stored_tensors(tied).items() if "embed" in name)
    wanted = plan.Gptq(hessian).quantize(values, 4, 64, "BF16").weight
    assert np.array_equal(open_tensors(tmp_path / "out")[f"{plan.EMBEDDING}.weight"], wanted)


def test_faulty_calibration_is_refused_before_anything_is_fetched_or_written(tmp_path, capsys):
    assert main(["convert", str(tmp_path / "absent"), str(tmp_path / "out"), "--calibrate", "typo.txt"]) != 0
    assert "typo.txt" in capsys.readouterr().err
    with pytest.raises(CloverError, match="tokens that the model lacks"):
        convert(DEMO, tmp_path / "out", RECIPE, None, [[1, 10**6]])
    assert not list(tmp_path.iterdir())
