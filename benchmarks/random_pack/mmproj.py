"""Qwen3.6's vision tower with random weights, as the mmproj file that both clover-serve and llama.cpp read."""

from pathlib import Path

import gguf
import numpy as np

HIDDEN, MLP_WIDTH, DEPTH, HEADS, PATCH, MERGE, TABLE_SIDE = 1152, 4304, 27, 16, 16, 2, 48
JOINED = MERGE**2 * HIDDEN
LAYER = {
    "ln1": (HIDDEN,),
    "ln2": (HIDDEN,),
    "attn_qkv": (3 * HIDDEN, HIDDEN),
    "attn_out": (HIDDEN, HIDDEN),
    "ffn_up": (MLP_WIDTH, HIDDEN),
    "ffn_down": (HIDDEN, MLP_WIDTH),
}


def write_mmproj(path: Path, width: int) -> None:
    """`width` is the model's. Matrices are F16, as in the published files."""
    writer, rng = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0)
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.QWEN3VL)
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_image_size(TABLE_SIDE * PATCH)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_spatial_merge_size(MERGE)
    writer.add_vision_embedding_length(HIDDEN)
    writer.add_vision_feed_forward_length(MLP_WIDTH)
    writer.add_vision_projection_dim(width)
    writer.add_vision_block_count(DEPTH)
    writer.add_vision_head_count(HEADS)

    def add(name: str, shape: tuple[int, ...], dtype: type = np.float16) -> None:
        noise = rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]), dtype=np.float32)
        writer.add_tensor(name, noise.astype(dtype) if shape[1:] else np.ones(shape, np.float32))

    modules = {f"v.blk.{index}.{name}": shape for index in range(DEPTH) for name, shape in LAYER.items()}
    modules |= {"v.patch_embd": (HIDDEN, 3, PATCH, PATCH), "v.post_ln": (HIDDEN,)}
    for name, shape in (modules | {"mm.0": (JOINED, JOINED), "mm.2": (width, JOINED)}).items():
        add(f"{name}.weight", shape)
        writer.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))
    add("v.patch_embd.weight.1", modules["v.patch_embd"])  # for a video's second frame
    add("v.position_embd.weight", (TABLE_SIDE**2, HIDDEN), np.float32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
