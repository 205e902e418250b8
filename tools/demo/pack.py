"""Writes the PyTorch model as a Clover checkpoint, and checks that the product reads the same model from it."""

import json
import shutil
from pathlib import Path
from random import Random
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from clover_serve.core import EngineOptions
from clover_serve.kernels import Kernels
from clover_serve.kernels.dispatch import REFERENCE
from clover_serve.model.segment import Segment
from clover_serve.model.state import int32
from clover_serve.weights.checkpoint import Checkpoint
from . import tasks
from . import torch_model as shape
from .batches import Batcher, DemoBatch, layout, visible
from .torch_model import TorchModel
from .vocabulary import END, END_OF_TEXT, MASK, TEMPLATE, Vocabulary

TOLERANCE = 2e-3


def config(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "architectures": ["CloverMoeModelLM"],
        "model_type": "clover_moe",
        "dtype": "bfloat16",
        "vocab_size": len(vocabulary.stem_of),
        "hidden_size": shape.HIDDEN,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": False,
        "rms_norm_eps": shape.EPS,
        "num_hidden_layers": len(shape.LAYERS),
        "layer_types": shape.LAYERS,
        "full_attention_interval": shape.LAYERS.index("full_attention") + 1,
        "num_attention_heads": shape.HEADS,
        "num_key_value_heads": shape.HEADS,
        "head_dim": shape.HEAD_DIM,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": shape.THETA,
            "partial_rotary_factor": shape.ROTATED / shape.HEAD_DIM,
        },
        "linear_num_key_heads": shape.DELTA_HEADS,
        "linear_num_value_heads": shape.DELTA_HEADS,
        "linear_key_head_dim": shape.KEY_DIM,
        "linear_value_head_dim": shape.VALUE_DIM,
        "linear_conv_kernel_dim": shape.TAPS,
        "num_experts": shape.EXPERTS,
        "num_experts_per_tok": shape.TOP_K,
        "moe_intermediate_size": shape.EXPERT_WIDTH,
        "num_shared_experts": 1,
        "shared_expert_intermediate_size": shape.EXPERT_WIDTH,
        "moe_block_coreset_enabled": True,
        "moe_block_coreset_top_p": shape.CORESET_TOP_P,
        "block_size": 8,
        "denoising_config": {"algorithm": "low_confidence", "threshold": 0.95},
        "mask_token_id": vocabulary.id(MASK),
        "eos_token_id": vocabulary.id(END),
    }


def generation_config(vocabulary: Vocabulary) -> dict[str, Any]:
    """No penalties, as the tasks repeat their input. Clover's two ramps end a reply that has lost its way."""
    return {
        "do_sample": False,
        "max_new_tokens": 512,
        "eos_token_id": [vocabulary.id(END), vocabulary.id(END_OF_TEXT)],
        "pad_token_id": vocabulary.id(END_OF_TEXT),
        "dllm_think_end_token_id": vocabulary.id("</think>"),
        "dllm_think_end_bias": 100.0,
        "dllm_think_end_start": 48,
        "dllm_think_end_window": 32,
        "dllm_length_penalty": 100.0,
        "dllm_length_penalty_start": 128,
        "dllm_length_penalty_window": 128,
    }


@torch.no_grad()
def tensors(model: TorchModel) -> dict[str, torch.Tensor]:
    embedding = model.embed(torch.arange(len(model.stem_of)))
    named = {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding}
    for name, tensor in model.state_dict().items():
        if name.startswith(("layers.", "norm.")) and ".experts." not in name:
            named[f"model.{name}"] = tensor
    for index, layer in enumerate(model.layers):
        name, experts = f"model.layers.{index}.mlp.experts", layer.mlp.experts
        named[f"{name}.gate_up_proj"] = torch.stack(
            [torch.cat([e.gate_proj.weight, e.up_proj.weight]) for e in experts]
        )
        named[f"{name}.down_proj"] = torch.stack([expert.down_proj.weight for expert in experts])
    return named


def write(model: TorchModel, vocabulary: Vocabulary, folder: Path, dtype: mx.Dtype = mx.bfloat16) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {name: mx.array(tensor.numpy()).astype(dtype) for name, tensor in tensors(model).items()}
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    for name, values in ("config", config(vocabulary)), ("generation_config", generation_config(vocabulary)):
        (folder / f"{name}.json").write_text(json.dumps(values, indent=2) + "\n")
    vocabulary.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    shutil.copy(TEMPLATE, folder)


@torch.no_grad()
def check(model: TorchModel, vocabulary: Vocabulary, scratch: Path) -> float:
    """The largest difference between PyTorch's logits and the product's, on both pathways, in float32."""
    write(model, vocabulary, scratch, mx.float32)
    checkpoint = Checkpoint.open(EngineOptions(scratch, dtype="float32"), Kernels(REFERENCE))
    checkpoint.read()
    target, rng = checkpoint.target, Random(0)
    sample = Batcher(vocabulary, rng).sample(tasks.sort(rng))
    prompt, block = sample.tokens[: sample.prompt], [sample.tokens[sample.prompt]] + [vocabulary.id(MASK)] * 7

    state = target.new_state(4096)
    [causal] = target.run([Segment(target, state, "prefill", int32(*prompt), 0)])
    state.commit_prefill(causal, len(prompt))
    [preview] = target.run([Segment(target, state, "block", int32(*block), len(prompt))])

    # The causal rows run on past the block's start, as they do in training. The block must not see them.
    tokens, starts = torch.tensor([sample.tokens + block]), torch.tensor([[len(prompt)]])
    sizes = starts, len(sample.tokens), len(block)
    batch = DemoBatch(["sort"], tokens, tokens, layout(*sizes), visible(*sizes).float().log(), *sizes)
    wanted = torch.cat([torch.arange(len(prompt)), len(sample.tokens) + torch.arange(len(block))])
    logits = model(batch, wanted) @ tensors(model)["lm_head.weight"].T
    error = float(np.abs(np.concatenate([causal.logits, preview.logits]) - logits.numpy()).max())
    if not error <= TOLERANCE:
        raise SystemExit(f"PyTorch's logits differ from the product's by {error:.2g}.")
    return error
