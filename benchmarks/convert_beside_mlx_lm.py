"""mlx-lm's GPTQ on SmolLM2, calibrated on our built-in text and judged as in `convert_quality`.

    python -m benchmarks.convert_beside_mlx_lm [--tokens N]

The head is untied, so that it is calibrated too, and every matrix gets 4 bits in groups of 64. On Linux, MLX's
own BLAS is too slow for this: put an OpenBLAS in LD_PRELOAD.
"""

import argparse
from itertools import chain

import mlx.core as mx
from mlx_lm.quant.gptq import gptq_quantize
from mlx_lm.utils import load_model

from benchmarks.convert_quality import TOKENS, Judge, held_out
from clover_serve.training.calibration import builtin_documents, tokenize_passages
from tools import smollm2_as_clover


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, help="calibrate on no more than this many")
    args = parser.parse_args()
    folder = smollm2_as_clover.download()
    model, _ = load_model(folder, strict=False, model_config={"tie_word_embeddings": False})
    model.lm_head.weight = model.model.embed_tokens.weight
    model.set_dtype(mx.float32)
    passages = held_out(folder)
    judge = Judge(passages, (model(mx.array([tokens]))[0] for tokens in passages))

    tokens = list(chain.from_iterable(tokenize_passages(folder, builtin_documents())))[: args.tokens]
    rows = mx.array(tokens[: len(tokens) // TOKENS * TOKENS]).reshape(-1, TOKENS)
    gptq_quantize(model, rows, bits=4, group_size=64, fallback_bits=4, fallback_group_size=64, batch_size=2)

    # Read back as dense matrices, which are far faster on a CPU.
    weights = {
        f"{name}.weight": mx.dequantize(module.weight, module.scales, module.biases, 64, 4)
        for name, module in model.named_modules()
        if "scales" in module
    }
    model, _ = load_model(folder, strict=False, model_config={"tie_word_embeddings": False})
    model.load_weights(list(weights.items()), strict=False).set_dtype(mx.float32)
    judge.row(f"mlx-lm, {rows.size} tokens", (model(mx.array([each]))[0] for each in passages))


if __name__ == "__main__":
    main()
