"""The configs, and every tensor's name, shape and spread.

A matrix keeps its input's size, except those that write to the residual stream, which are damped. The current
token then still shows after 40 layers, so routing and replies follow the text instead of settling.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from clover_serve.weights.catalogue import CATALOGUE

Config = dict[str, Any]

TRUE_LAYERS = 40
GROUP = 64
PREFIX = "language_model."
MASK, END_OF_TEXT, IM_END, THINK_END = 151669, 248044, 248046, 248069
DAMPED = 0.3
DFLASH_KEYS = (
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "conv_group_size",
    "selector_rank",
    "selector_top_k",
)
CLOVER_FIELDS = {
    "architectures": ["CloverMoeModelLM"],
    "num_shared_experts": 1,
    "block_size": 32,
    "denoising_config": {"algorithm": "low_confidence", "threshold": 0.95},
    "moe_block_coreset_enabled": True,
    "moe_block_coreset_top_p": 0.9,
}


@dataclass(frozen=True)
class Parameter:
    """A bfloat16 tensor or, with `bits`, a quantized module that is stored as three."""

    name: str
    shape: tuple[int, ...]
    std: float
    mean: float = 0.0
    bits: int | None = None

    def stored(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each tensor in the file, by name."""
        if self.bits is None:
            return {self.name: ("BF16", self.shape)}
        *rows, columns = self.shape
        per_group = ("BF16", (*rows, columns // GROUP))
        return {
            f"{self.name}.weight": ("U32", (*rows, columns * self.bits // 32)),
            f"{self.name}.scales": per_group,
            f"{self.name}.biases": per_group,
        }


def model_config(layers: int | None = None, name: str = "clover") -> Config:
    """A named model's, with fewer layers if so asked."""
    shape = dict(CATALOGUE[name].pack.shape)
    layers = layers or shape["num_hidden_layers"]
    rope = {"partial_rotary_factor": 0.25, "rope_theta": shape.pop("rope_theta"), "rope_type": "default"}
    return {
        **(CLOVER_FIELDS if name == "clover" else {}),
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "attn_output_gate": True,
        "partial_rotary_factor": 0.25,
        "rope_parameters": rope,
        "bos_token_id": END_OF_TEXT,
        **shape,
        "num_hidden_layers": layers,
        "full_attention_interval": 4,
        "layer_types": ["linear_attention" if (i + 1) % 4 else "full_attention" for i in range(layers)],
    }


def generation_config() -> Config:
    return {
        "max_new_tokens": 24576,
        "do_sample": False,
        "temperature": 1.0,
        "top_k": None,
        "top_p": 1.0,
        "eos_token_id": [IM_END, END_OF_TEXT],
        "pad_token_id": END_OF_TEXT,
        "bos_token_id": END_OF_TEXT,
        "presence_penalty": 0.9,
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.05,
        "dllm_length_penalty": 10.0,
        "dllm_length_penalty_start": 8192,
        "dllm_length_penalty_window": 8192,
        "dllm_think_end_bias": 10.0,
        "dllm_think_end_start": 4096,
        "dllm_think_end_window": 4096,
        "dllm_think_end_token_id": THINK_END,
    }


def drafter_config(target: Config, name: str = "clover") -> Config | None:
    """The named model's drafter, its aux layers moved to the same depths of a shorter target."""
    row = CATALOGUE[name]
    if not row.drafter:
        return None
    shape, layers = dict(row.drafter.shape), target["num_hidden_layers"]
    own = {key: shape.pop(key) for key in DFLASH_KEYS if key in shape}
    own["target_layer_ids"] = sorted(
        {n * layers // row.pack.shape["num_hidden_layers"] for n in own["target_layer_ids"]}
    )
    if shape.pop("use_swa", False):
        shape["layer_types"] = ["sliding_attention"] * shape["num_hidden_layers"]
    return {
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": target["vocab_size"],
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262144,
        "num_target_layers": layers,
        "use_sliding_window": True,
        "attention_bias": False,
        "rope_parameters": {"rope_theta": shape.pop("rope_theta"), "rope_type": "default"},
        **shape,
        "dflash_config": own | ({"conv_kernel_size": 2} if "selector_rank" in own else {}),
    }


def model_parameters(config: Config) -> Iterator[Parameter]:
    vocab, hidden = config["vocab_size"], config["hidden_size"]
    tied = config["tie_word_embeddings"]
    # A tied head at the usual size would always choose the current token again.
    yield Parameter(f"{PREFIX}model.embed_tokens", (vocab, hidden), std=hidden**-0.5 if tied else 1.0, bits=4)
    for index, kind in enumerate(config["layer_types"]):
        layer = f"{PREFIX}model.layers.{index}"
        yield _norm(f"{layer}.input_layernorm", hidden)
        if kind == "full_attention":
            yield from _attention(f"{layer}.self_attn", config)
        else:
            yield from _delta_net(f"{layer}.linear_attn", config)
        yield _norm(f"{layer}.post_attention_layernorm", hidden)
        if "num_experts" in config:
            yield from _moe(f"{layer}.mlp", config)
        else:
            yield from _mlp(f"{layer}.mlp", config["intermediate_size"], hidden)
    yield _norm(f"{PREFIX}model.norm", hidden)
    if not tied:
        yield _matrix(f"{PREFIX}lm_head", vocab, hidden, gain=3.0)


def drafter_parameters(config: Config) -> Iterator[Parameter]:
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    dflash = config["dflash_config"]
    taps, rank = dflash.get("conv_kernel_size"), dflash.get("selector_rank")

    def dense(name: str, rows: int, columns: int, gain: float = 1.0) -> Parameter:
        return Parameter(f"{name}.weight", (rows, columns), gain * columns**-0.5)

    yield dense("fc", hidden, len(dflash["target_layer_ids"]) * hidden)
    yield _norm("hidden_norm", hidden, mean=1.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield _norm(f"{layer}.{name}", hidden, mean=1.0)
        for name in ("q_norm", "k_norm"):
            yield _norm(f"{layer}.self_attn.{name}", head, mean=1.0)
        for name, rows in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
            yield dense(f"{layer}.self_attn.{name}", rows, hidden)
        yield dense(f"{layer}.self_attn.o_proj", hidden, queries)
        yield dense(f"{layer}.mlp.gate_proj", inner, hidden)
        yield dense(f"{layer}.mlp.up_proj", inner, hidden)
        yield dense(f"{layer}.mlp.down_proj", hidden, inner)
        for conv in (f"{layer}.attention_conv", f"{layer}.mlp_conv") if taps else ():
            yield Parameter(f"{conv}.base_kernel", (2, taps, hidden), std=0.2, mean=0.5)
            yield dense(
                f"{conv}.kernel_projection", 2 * taps * hidden // dflash["conv_group_size"], hidden, 0.1
            )
    yield _norm("norm", hidden, mean=1.0)
    if not rank:
        return
    yield dense("candidate_selector.hidden_projection", rank, hidden)
    for name in ("predecessor_codebook", "successor_codebook"):
        yield Parameter(f"candidate_selector.{name}", (config["vocab_size"], rank), std=rank**-0.25)


def _attention(name: str, config: Config) -> Iterator[Parameter]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    yield _matrix(f"{name}.q_proj", 2 * queries, hidden)
    yield _matrix(f"{name}.k_proj", keys, hidden)
    yield _matrix(f"{name}.v_proj", keys, hidden)
    yield _matrix(f"{name}.o_proj", hidden, queries, gain=DAMPED)
    yield _norm(f"{name}.q_norm", head, mean=0.5)
    yield _norm(f"{name}.k_norm", head, mean=0.5)


def _delta_net(name: str, config: Config) -> Iterator[Parameter]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    taps = config["linear_conv_kernel_dim"]
    yield _matrix(f"{name}.in_proj_qkv", channels, hidden)
    yield _matrix(f"{name}.in_proj_z", values, hidden)
    yield _matrix(f"{name}.in_proj_a", heads, hidden)
    yield _matrix(f"{name}.in_proj_b", heads, hidden)
    yield _matrix(f"{name}.out_proj", hidden, values, gain=DAMPED)
    yield _norm(f"{name}.norm", config["linear_value_head_dim"], mean=1.0)
    yield Parameter(f"{name}.conv1d.weight", (channels, 1, taps), std=0.3)
    yield Parameter(f"{name}.A_log", (heads,), std=1.0)
    yield Parameter(f"{name}.dt_bias", (heads,), std=1.0, mean=-2.0)
    if config["model_type"] != "clover_moe":
        return
    yield Parameter(f"{name}.conv_right_weight", (channels, 1, taps - 1), std=0.1)
    yield Parameter(f"{name}.bd_softmax_logit_scale", (heads,), std=1.0, mean=4.0)
    yield Parameter(f"{name}.bd_softmax_history_bias", (heads,), std=1.0, mean=3.0)
    yield Parameter(f"{name}.bd_softmax_history_c", (heads,), std=0.2, mean=1.0)


def _moe(name: str, config: Config) -> Iterator[Parameter]:
    hidden, experts = config["hidden_size"], config["num_experts"]
    yield _matrix(f"{name}.gate", experts, hidden, bits=8)
    yield _matrix(f"{name}.shared_expert_gate", 1, hidden, bits=8)
    yield from _mlp(f"{name}.switch_mlp", config["moe_intermediate_size"], hidden, experts)
    yield from _mlp(f"{name}.shared_expert", config["shared_expert_intermediate_size"], hidden)


def _mlp(name: str, inner: int, hidden: int, *stack: int) -> Iterator[Parameter]:
    yield _matrix(f"{name}.gate_proj", *stack, inner, hidden)
    yield _matrix(f"{name}.up_proj", *stack, inner, hidden)
    yield _matrix(f"{name}.down_proj", *stack, hidden, inner, gain=DAMPED)


def _matrix(name: str, *shape: int, gain: float = 1.0, bits: int = 4) -> Parameter:
    return Parameter(name, shape, gain * shape[-1] ** -0.5, bits=bits)


def _norm(name: str, size: int, mean: float = 0.0) -> Parameter:
    return Parameter(f"{name}.weight", (size,), std=0.1, mean=mean)
