import json

import gguf
import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model
from tokenizers import Tokenizer

from clover_serve.bench.mlx_lm_view import write_view
from random_pack import folders, plan, q4_0, text
from tests.support.paths import shared

TRUE = plan.model_config(40)
NARROW = plan.model_config(4) | {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_experts": 16,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "num_attention_heads": 2,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
}


def stored(parameters):
    return {name: tensor for parameter in parameters for name, tensor in parameter.stored().items()}


def real(name):
    return json.loads(shared(f"real/{name}").read_text())


def test_the_plan_has_the_published_totals():
    model = list(plan.model_parameters(TRUE))
    assert (len(stored(model)), folders.stored_bytes(model)) == (1877, 19_510_267_776)
    assert len(folders.split_into_shards(model)) == 4
    drafter = list(plan.drafter_parameters(plan.drafter_config(TRUE)))
    assert (len(stored(drafter)), folders.stored_bytes(drafter)) == (96, 1_052_503_040)


def test_every_tensor_has_its_published_name_and_shape():
    listing = real("clover/tensors.json")
    layers = listing["layers"] | {"top": [0], "every_layer": range(40)}
    assert stored(plan.model_parameters(TRUE)) == {
        name.format(i=index): (tensor["dtype"], tuple(tensor["shape"]))
        for group, tensors in listing["mlx_4bit"]["tensors"].items()
        for name, tensor in tensors.items()
        for index in layers[group]
    }
    drafter = real("drafters/tensors.json")["dflash2"]["tensors"]
    expected = {name: ("BF16", tuple(shape)) for name, shape in drafter.items()}
    assert stored(plan.drafter_parameters(plan.drafter_config(TRUE))) == expected


def test_the_configs_agree_with_the_published_ones():
    assert TRUE.items() <= real("clover/config.json").items()
    assert plan.generation_config().items() <= real("clover/generation_config.json").items()
    assert plan.drafter_config(TRUE).items() <= real("drafters/dflash2.config.json").items()


@pytest.mark.parametrize("layers", [4, 8, 13])
def test_the_drafter_taps_layers_that_a_shorter_model_has(layers):
    config = plan.drafter_config(plan.model_config(layers))
    assert config["num_target_layers"] == layers
    assert len(set(config["dflash_config"]["target_layer_ids"]) & set(range(layers))) == min(layers, 8)


def test_the_gguf_holds_exactly_the_weights_of_the_pack(tmp_path):
    folders.write_model(tmp_path, NARROW, seed=3)
    tokenizer = {"model": {"vocab": {"a": 0, "aa": 1}, "merges": [["a", "a"]]}, "added_tokens": []}
    q4_0.write_gguf(tmp_path / "model.gguf", NARROW, tokenizer, text.CHATML, seed=3)
    pack = mx.load(str(tmp_path / "model-00001-of-00001.safetensors"))
    tensors = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    theirs = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}

    def ours(name, bits=4):
        name = f"language_model.model.layers.{name}"
        if name in pack:
            return np.array(pack[name].astype(mx.float32)).squeeze()
        scales, biases = (pack[f"{name}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
        return np.array(mx.dequantize(pack[f"{name}.weight"], scales, biases, group_size=64, bits=bits))

    heads = [0, 2, 4, 1, 3, 5]
    values = np.arange(6 * 128).reshape(6, 128)[heads].ravel()
    channels = np.concatenate([np.arange(768), 768 + values])
    for name, expected in {
        "blk.3.attn_q.weight": ours("3.self_attn.q_proj"),
        "blk.3.attn_k_norm.weight": 1 + ours("3.self_attn.k_norm.weight"),
        "blk.1.ffn_down_exps.weight": ours("1.mlp.switch_mlp.down_proj"),
        "blk.1.ffn_gate_inp.weight": ours("1.mlp.gate", bits=8),
        "blk.0.attn_qkv.weight": ours("0.linear_attn.in_proj_qkv")[channels],
        "blk.0.attn_gate.weight": ours("0.linear_attn.in_proj_z")[values],
        "blk.0.ssm_conv1d.weight": ours("0.linear_attn.conv1d.weight")[channels],
        "blk.0.ssm_out.weight": ours("0.linear_attn.out_proj")[:, values],
        "blk.0.ssm_beta.weight": ours("0.linear_attn.in_proj_b")[heads],
        "blk.0.ssm_a": -np.exp(ours("0.linear_attn.A_log"))[heads],
        "blk.0.ssm_norm.weight": ours("0.linear_attn.norm.weight"),
    }.items():
        np.testing.assert_array_equal(theirs[name], expected, err_msg=name)


def test_after_forty_layers_logits_and_routing_still_follow_the_text(tmp_path):
    depth = {key: TRUE[key] for key in ("num_hidden_layers", "layer_types")}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    folders.write_model(tmp_path / "pack", NARROW | depth | heads | {"num_experts": 64}, seed=0)
    write_view(tmp_path / "pack", tmp_path)
    model, _ = load_model(tmp_path, trust_remote_code=True)
    router, scores = model.layers[-1].mlp.gate, []
    model.layers[-1].mlp.gate = lambda rows: scores.append(router(rows)) or scores[-1]
    logits = model(mx.arange(64)[None])[0]
    assert mx.isfinite(logits).all()
    assert len(set(logits.argmax(axis=-1).tolist())) > 32
    assert len(set(mx.argsort(scores[0])[..., -8:].flatten().tolist())) > 48


@pytest.mark.parametrize("source", [None, "real/qwen3.6"])
def test_the_tokenizer_has_clovers_special_ids_and_loses_no_text(source):
    data = text.read_tokenizer(shared(source)) if source else text.stand_in_tokenizer()
    tokenizer = Tokenizer.from_str(json.dumps(data))
    assert tokenizer.encode("<|mask|><|im_end|></think>").ids == [151669, 248046, 248069]
    assert tokenizer.decode(tokenizer.encode("naïve   code 🍀").ids) == "naïve   code 🍀"
