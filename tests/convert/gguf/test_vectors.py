"""Files that llama.cpp's own tools wrote, against transformers' results and a probe of every tensor."""

import json
from functools import cache

import gguf
import mlx.core as mx
import numpy as np
import pytest

from clover_serve.chat.conversation import Conversation, Message
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.convert.gguf import Import
from clover_serve.convert.gguf.header import GgufFile
from clover_serve.weights.target import PREFIX
from tests.support.gguf_files import pack_values
from tests.support.paths import shared
from tests.support.stack import expected, open_checkpoint, run

MODELS = [
    "qwen35moe-IQ4_XS",
    "qwen35moe-Q4_0",
    "qwen35moe-NVFP4-MTP",
    "qwen35moe-NVFP4-head",
    "clover-preview-IQ4_XS",
    "clover-upstream-Q4_0",
]


def vector(name):
    return shared(f"vectors/gguf-mini/{name}")


@cache
def job(name):
    return Import.open(vector(f"{name}.gguf"))


def pack(name, choice):
    return job(name).write(choice)


def differences(name, choice, backend, dtype="float32", prompts=("text", "chat", "long")):
    cases = expected(vector("expected.json"))
    target = open_checkpoint(pack(name, choice), backend, dtype=dtype).target
    found = []
    for prompt in prompts:
        case = cases["files"][f"{name}.gguf"]["transformers"][prompt]
        ids = cases["prompts"][prompt]["ids"] + case["greedy"][:-1]
        logits = run(target, target.new_state(256), "prefill", ids, 0).logits[-8:].astype(mx.float32)
        steps = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
        found += [
            step[id_] - wanted for step, top in zip(steps, case["top5"], strict=True) for id_, wanted in top
        ]
    return np.abs(found)


def assert_probes(name, choice, tolerance):
    values = pack_values(pack(name, choice))
    probes = {
        PREFIX.sub("", key): probe for key, probe in expected(vector("tensors.json"))[f"{name}.gguf"].items()
    }
    assert values.keys() == probes.keys()
    for key, probe in probes.items():
        flat = values[key].astype(np.float64).flatten()
        found = np.linalg.norm(flat), np.sum(flat * waves()[: flat.size])
        assert list(values[key].shape) == probe["shape"], key
        assert found == pytest.approx((probe["norm"], probe["probe"]), abs=tolerance * probe["norm"]), key


@cache
def waves():
    return np.sin(1 + np.arange(2**19) ** 2 % 10007)


@pytest.mark.parametrize("name", [*MODELS, "dflash-BF16", "mmproj-BF16"])
def test_an_exact_import_matches_every_tensors_probe(name):
    assert_probes(name, "exact", 1e-4)


def test_the_default_import_matches_the_probes_within_the_error_that_it_states():
    name = "clover-preview-IQ4_XS"
    assert_probes(name, "default", 3 * max(job(name).estimate("default").errors.values()))


@pytest.mark.parametrize("name", MODELS)
def test_an_exact_import_gives_transformers_log_probabilities(name):
    assert differences(name, "exact", "cpu").max() <= 0.002


def test_nvfp4_gives_them_on_stock_mlx_too():
    assert differences("qwen35moe-NVFP4-head", "default", "reference", prompts=["chat"]).max() <= 0.002


@pytest.mark.parametrize(
    ("name", "choice"),
    [("clover-preview-IQ4_XS", 8), ("clover-upstream-Q4_0", "default"), ("qwen35moe-NVFP4-head", "default")],
)
def test_rounded_scales_stay_close_in_bfloat16(name, choice):
    assert differences(name, choice, "cpu", dtype="auto").mean() <= 0.15


def test_the_tokenizer_and_template_give_the_expected_ids():
    folder, prompts = pack("clover-preview-IQ4_XS", "exact"), expected(vector("expected.json"))["prompts"]
    tokenizer = Tokenizer.load(folder)
    assert tokenizer.encode(prompts["text"]["text"]) == prompts["text"]["ids"]
    assert tokenizer.encode("<|mask|>") == [377]
    conversation = Conversation(tuple(Message(m["role"], m["content"]) for m in prompts["chat"]["messages"]))
    assert list(ChatTemplate.load(folder, tokenizer).encode(conversation).tokens) == prompts["chat"]["ids"]


def test_the_original_dflash_gets_the_hubs_config():
    config = json.loads((pack("dflash-BF16", "exact") / "config.json").read_text())
    assert (
        config.keys()
        <= json.loads(shared("real/drafters/dflash.config.reconstructed.json").read_text()).keys()
    )
    assert config["architectures"] == ["DFlashDraftModel"]
    assert config["dflash_config"] == {"block_size": 8, "mask_token_id": 377, "target_layer_ids": [0, 2]}
    assert (config["layer_types"], config["sliding_window"]) == (["sliding_attention", "full_attention"], 64)


def test_the_header_reads_as_the_library_reads_it():
    path = vector("qwen35moe-NVFP4-head.gguf")
    ours, theirs = GgufFile.open(path), gguf.GGUFReader(path)
    values = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.fields.values == {k: pytest.approx(v) if type(v) is float else v for k, v in values.items()}
    assert [(t.name, t.type, t.start, t.end) for t in ours.tensors.values()] == [
        (t.name, t.tensor_type, t.data_offset, t.data_offset + t.n_bytes) for t in theirs.tensors
    ]
