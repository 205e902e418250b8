"""The shapes of the published models and drafters, as the fields of their config.json."""

from typing import Any

Shape = dict[str, Any]

BACKBONE: Shape = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "head_dim": 256,
    "rope_theta": 10_000_000,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "eos_token_id": 248044,
}
QWEN_35B = BACKBONE | {
    "model_type": "qwen3_5_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
CLOVER = QWEN_35B | {"model_type": "clover_moe", "max_position_embeddings": 131072, "mask_token_id": 151669}
DFLASH2: Shape = {
    "architectures": ["DFlash2DraftModel"],
    "hidden_size": 2048,
    "num_hidden_layers": 6,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 10_000_000,
    "use_swa": True,
    "sliding_window": 2048,
    "is_causal": False,
    "block_size": 8,
    "mask_token_id": 248077,
    "target_layer_ids": [1, 6, 11, 16, 22, 27, 32, 37],
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}


def _dense(
    hidden: int, layers: int, heads: int, kv_heads: int, value_heads: int, mlp: int, tied: bool
) -> Shape:
    return BACKBONE | {
        "model_type": "qwen3_5",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
        "intermediate_size": mlp,
        "tie_word_embeddings": tied,
    }


QWEN_0_8B = _dense(1024, layers=24, heads=8, kv_heads=2, value_heads=16, mlp=3584, tied=True)
QWEN_2B = _dense(2048, layers=24, heads=8, kv_heads=2, value_heads=16, mlp=6144, tied=True)
QWEN_4B = _dense(2560, layers=32, heads=16, kv_heads=4, value_heads=32, mlp=9216, tied=True)
QWEN_9B = _dense(4096, layers=32, heads=16, kv_heads=4, value_heads=32, mlp=12288, tied=False)
QWEN_27B = _dense(5120, layers=64, heads=24, kv_heads=4, value_heads=48, mlp=17408, tied=False)


def _dflash(target: Shape, sliding: int, window: int, mask: int, aux_layers: range) -> Shape:
    """The first version. Its last layer sees the whole context."""
    return {
        "architectures": ["DFlashDraftModel"],
        **{key: target[key] for key in ("hidden_size", "intermediate_size")},
        **{
            key: DFLASH2[key]
            for key in ("num_attention_heads", "num_key_value_heads", "head_dim", "rope_theta")
        },
        "num_hidden_layers": sliding + 1,
        "layer_types": ["sliding_attention"] * sliding + ["full_attention"],
        "sliding_window": window,
        "block_size": 16,
        "mask_token_id": mask,
        "target_layer_ids": list(aux_layers),
    }


DFLASH_4B = _dflash(QWEN_4B, sliding=5, window=4096, mask=248077, aux_layers=range(1, 30, 4))
DFLASH_9B = _dflash(QWEN_9B, sliding=5, window=4096, mask=248077, aux_layers=range(1, 30, 4))
DFLASH_27B = _dflash(QWEN_27B, sliding=4, window=2048, mask=248070, aux_layers=range(1, 62, 15))
DFLASH2_27B = DFLASH2 | {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 5,
    "block_size": 16,
    "mask_token_id": 248070,
    "target_layer_ids": [5, 19, 33, 47, 61],
}
