"""The searched quantizer's error beside `mx.quantize`'s, on a real model's matrices.

    python benchmarks/convert_error.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--bits 3 4 8]

Both keep bf16 scales in groups of 64, and MLX reads both back in float32. An error is the RMS difference over
the RMS weight.
"""

import argparse
from collections import defaultdict

import mlx.core as mx
import numpy as np

from clover_serve.convert.quantize import BITS, quantize
from clover_serve.store.resolve import resolve
from clover_serve.weights.files import open_tensors

GROUP = 64


def squared_error(matrix: mx.array, bits: int, weight: mx.array, *floats: mx.array) -> float:
    scales, biases = (array.astype(mx.bfloat16).astype(mx.float32) for array in floats)
    return float(np.square(mx.dequantize(weight, scales, biases, GROUP, bits) - matrix).sum(dtype=np.float64))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or repository"
    )
    parser.add_argument("--bits", type=int, nargs="+", choices=BITS, default=[4])
    parser.add_argument("--every", type=int, default=1, help="take one row in this many")
    args = parser.parse_args()
    tensors = open_tensors(resolve(args.model, "none").model)
    print(f"{'bits':4}  {'kind':14}{'mx.quantize':>12}{'searched':>10}{'lower by':>10}")
    for bits in args.bits:
        sums = defaultdict(lambda: np.zeros(3))
        for name, tensor in sorted(tensors.items()):
            if tensor.ndim != 2 or tensor.shape[1] % GROUP:
                continue
            matrix = mx.contiguous(tensor[:: args.every]).astype(mx.bfloat16)
            values = np.array(matrix.astype(mx.float32))
            ours = quantize(values, bits, GROUP)
            sums[name.split(".")[-2]] += (
                squared_error(matrix, bits, *mx.quantize(matrix, GROUP, bits)),
                squared_error(matrix, bits, *map(mx.array, (ours.weight, ours.scales, ours.biases))),
                np.square(values).sum(dtype=np.float64),
            )
        for kind, (plain, searched, norm) in {**sums, "all": sum(sums.values())}.items():
            plain, searched = np.sqrt(plain / norm), np.sqrt(searched / norm)
            print(f"{bits:4}  {kind:14}{plain:12.3%}{searched:10.3%}{1 - searched / plain:10.1%}")


if __name__ == "__main__":
    main()
