"""Write SmolLM2-135M-Instruct as a Clover checkpoint that computes the same function: the trained stand-in.

    python -m tools.smollm2_as_clover OUT [--clover-controls] [--fault NAME]

Every rescaling is by a power of two, so no weight is rounded.
- Query and key norms: an RMS norm is linear where its input is far below sqrt(eps). The residual stream is scaled
  up (and eps with it), queries and keys are scaled down, and the norm's weight restores them.
- The attention gate, the router and the shared expert's gate are zero, so each gives one half. The next matrix
  is doubled.
- The MLP is cut into three parts: two routed experts, both always chosen, and the shared expert.
- One DeltaNet layer comes first. It runs, but its output is multiplied by zero.

So attention, norms, experts, sampling, caches and quantization meet trained weights and real activations. The
recurrence, the routing and the preview do not.
"""

import argparse
import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
from huggingface_hub import hf_hub_download

Tensors = dict[str, mx.array]

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
)
STREAM_SCALE, QK_SCALE = 2.0**10, 2.0**-10
DELTA_HEADS, DELTA_DIM = 2, 64
MASK_TOKEN = 16  # <empty_output>, which chat never uses
# From Clover's generation_config.json. Its bonus for </think> is left out: SmolLM2 has no such token.
CLOVER_CONTROLS = {
    "presence_penalty": 0.9,
    "repetition_penalty": 1.05,
    "dllm_length_penalty": 10.0,
    "dllm_length_penalty_start": 8192,
    "dllm_length_penalty_window": 8192,
}
FAULTS = ("rope-base", "norms", "gate-up")


def download() -> Path:
    """SmolLM2's folder in the Hugging Face cache (270 MB). Raises OSError if it cannot be had."""
    paths = [hf_hub_download(REPO, name) for name in FILES]  # by name, as not every mirror lists a repository
    return Path(paths[0]).parent


def write(source: Path, out: Path, clover_controls: bool = False, fault: str | None = None) -> None:
    """Write the checkpoint in `out`, from SmolLM2's folder."""
    llama = json.loads((source / "config.json").read_text())
    config = clover_config(llama)
    generation = json.loads((source / "generation_config.json").read_text())
    if clover_controls:
        generation |= CLOVER_CONTROLS
    out.mkdir(parents=True, exist_ok=True)
    tensors = clover_tensors(mx.load(str(source / "model.safetensors")), config)
    if fault:
        plant(fault, config, tensors)
    mx.save_safetensors(str(out / "model.safetensors"), tensors)
    (out / "config.json").write_text(json.dumps(config, indent=1))
    (out / "generation_config.json").write_text(json.dumps(generation, indent=1))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, out / name)


def plant(fault: str, config: dict, tensors: Tensors) -> None:
    """Change the checkpoint so that a sound engine computes what one with this mistake would."""
    if fault == "rope-base":
        config["rope_parameters"]["rope_theta"] = 10_000.0  # the usual default, in place of 100,000
    for name, value in list(tensors.items()):
        if fault == "norms" and name.endswith("norm.weight") and "linear_attn" not in name:
            tensors[name] = value - 1
        elif fault == "gate-up" and name.endswith("gate_up_proj"):
            tensors[name] = mx.concatenate(mx.split(value, 2, axis=1)[::-1], axis=1)
        elif fault == "gate-up" and name.endswith("gate_proj.weight"):
            up = name.replace("gate_proj", "up_proj")
            tensors[name], tensors[up] = tensors[up], value


def clover_config(llama: dict) -> dict:
    kept = (
        "vocab_size",
        "hidden_size",
        "max_position_embeddings",
        "num_attention_heads",
        "num_key_value_heads",
        "eos_token_id",
    )
    layers, width = llama["num_hidden_layers"], llama["intermediate_size"] // 3
    rope = {"rope_type": "default", "rope_theta": llama["rope_theta"], "partial_rotary_factor": 1.0}
    return {key: llama[key] for key in kept} | {
        "model_type": "clover_moe",
        "rms_norm_eps": llama["rms_norm_eps"] * STREAM_SCALE**2,
        "num_hidden_layers": layers + 1,
        "layer_types": ["linear_attention"] + layers * ["full_attention"],
        "head_dim": llama["hidden_size"] // llama["num_attention_heads"],
        "rope_parameters": rope,
        "linear_num_key_heads": DELTA_HEADS,
        "linear_num_value_heads": DELTA_HEADS,
        "linear_key_head_dim": DELTA_DIM,
        "linear_value_head_dim": DELTA_DIM,
        "linear_conv_kernel_dim": 4,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
        "mask_token_id": MASK_TOKEN,
    }


def clover_tensors(llama: Tensors, config: dict) -> Tensors:
    tensors = {
        "model.embed_tokens.weight": llama["model.embed_tokens.weight"] * STREAM_SCALE,
        "model.norm.weight": norm(llama["model.norm.weight"]),
        "lm_head.weight": llama["model.embed_tokens.weight"],
    }
    for index in range(config["num_hidden_layers"]):
        layer = attention_layer(llama, index - 1, config) if index else inert_layer(config)
        tensors |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    return tensors


def attention_layer(llama: Tensors, index: int, config: dict) -> Tensors:
    def take(name: str) -> mx.array:
        return llama[f"model.layers.{index}.{name}.weight"]

    hidden, head_dim = config["hidden_size"], config["head_dim"]
    queries = (take("self_attn.q_proj") * QK_SCALE).reshape(-1, head_dim, hidden)
    with_gates = mx.concatenate([queries, mx.zeros_like(queries)], axis=1).reshape(-1, hidden)
    restore = norm(mx.full(head_dim, config["rms_norm_eps"] ** 0.5 / QK_SCALE))
    return moe(*(take(f"mlp.{part}_proj") for part in ("gate", "up", "down"))) | {
        "input_layernorm.weight": norm(take("input_layernorm")),
        "post_attention_layernorm.weight": norm(take("post_attention_layernorm")),
        "self_attn.q_proj.weight": with_gates,
        "self_attn.k_proj.weight": take("self_attn.k_proj") * QK_SCALE,
        "self_attn.v_proj.weight": take("self_attn.v_proj"),
        "self_attn.o_proj.weight": take("self_attn.o_proj") * 2 * STREAM_SCALE,
        "self_attn.q_norm.weight": restore,
        "self_attn.k_norm.weight": restore,
    }


def inert_layer(config: dict) -> Tensors:
    """A DeltaNet layer of random weights that adds nothing to the residual stream."""
    random = np.random.default_rng(0)

    def noise(*shape: int) -> mx.array:
        return mx.array(0.05 * random.standard_normal(shape, np.float32)).astype(mx.bfloat16)

    hidden, width = config["hidden_size"], 3 * config["moe_intermediate_size"]
    values = DELTA_HEADS * DELTA_DIM
    per_head = (
        "A_log",
        "dt_bias",
        "bd_softmax_logit_scale",
        "bd_softmax_history_bias",
        "bd_softmax_history_c",
    )
    mixer = {name: noise(DELTA_HEADS) for name in per_head} | {
        "in_proj_qkv.weight": noise(3 * values, hidden),
        "in_proj_z.weight": noise(values, hidden),
        "in_proj_a.weight": noise(DELTA_HEADS, hidden),
        "in_proj_b.weight": noise(DELTA_HEADS, hidden),
        "conv1d.weight": noise(3 * values, 1, 4),
        "conv_right_weight": noise(3 * values, 1, 3),
        "norm.weight": noise(DELTA_DIM),
        "out_proj.weight": zeros(hidden, values),
    }
    norms = {f"{name}_layernorm.weight": zeros(hidden) for name in ("input", "post_attention")}
    mlp = moe(noise(width, hidden), noise(width, hidden), zeros(hidden, width))
    return {f"linear_attn.{name}": value for name, value in mixer.items()} | norms | mlp


def moe(gate: mx.array, up: mx.array, down: mx.array) -> Tensors:
    """A dense MLP as two routed experts and the shared one."""
    hidden = gate.shape[1]
    gates, ups, downs = mx.split(gate, 3), mx.split(up, 3), mx.split(down * 2 * STREAM_SCALE, 3, axis=1)
    return {
        "mlp.gate.weight": zeros(2, hidden),
        "mlp.experts.gate_up_proj": mx.stack([mx.concatenate([gates[i], ups[i]]) for i in (0, 1)]),
        "mlp.experts.down_proj": mx.stack(downs[:2]),
        "mlp.shared_expert_gate.weight": zeros(1, hidden),
        "mlp.shared_expert.gate_proj.weight": gates[2],
        "mlp.shared_expert.up_proj.weight": ups[2],
        "mlp.shared_expert.down_proj.weight": downs[2],
    }


def norm(weight: mx.array) -> mx.array:
    """Clover stores a norm's weight less 1."""
    return weight.astype(mx.float32) - 1


def zeros(*shape: int) -> mx.array:
    return mx.zeros(shape, mx.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="the folder to write (330 MB)")
    parser.add_argument(
        "--clover-controls",
        action="store_true",
        help="give it Clover's penalties and bonus for ending, in generation_config.json",
    )
    parser.add_argument(
        "--fault",
        choices=FAULTS,
        help="plant one, for `clover-serve eval` to find: a wrong rope base, norms without their 1, "
        "or swapped gate and up",
    )
    args = parser.parse_args()
    try:
        write(download(), args.out, args.clover_controls, args.fault)
    except OSError as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    print(f"Wrote {args.out}. Serve it with: clover-serve --model {args.out}")


if __name__ == "__main__":
    main()
