"""Qwen3.6's vision tower at its true size, on random weights: time, the longest stall, and peak memory.

python -m benchmarks.vision_tower --size 1920x1080
"""

import argparse
import time
from pathlib import Path

import mlx.core as mx
import numpy as np

from clover_serve.chat.images import grid
from clover_serve.core import EngineOptions, Image, ImageRules
from clover_serve.engine.startup import start_kernels
from clover_serve.kernels.operands import Matrix
from clover_serve.model.vision import VisionConfig
from clover_serve.util.machine import memory_use
from clover_serve.weights.synthetic import RandomTensors
from clover_serve.weights.tensors import arrays_in
from clover_serve.weights.vision import DEFAULT_TOKENS, build_tower

QWEN = {
    "hidden": 1152,
    "mlp_width": 4304,
    "heads": 16,
    "patch": 16,
    "merge": 2,
    "table_side": 48,
    "out": 2048,
}


class DenseTensors(RandomTensors):
    """Random tensors that are never quantized, as no release quantizes the tower."""

    def matrix(self, module: str, *shape: int) -> Matrix:
        return Matrix(self.take(module, shape) * (3 * shape[-1] ** -0.5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="256x256", help="WIDTHxHEIGHT, in pixels")
    parser.add_argument("--depth", type=int, default=27, help="fewer layers take the same scratch memory")
    args = parser.parse_args()
    width, height = map(int, args.size.split("x"))
    rows, columns = grid(height, width, ImageRules(32, 64, DEFAULT_TOKENS))
    image = Image.of(rows, columns, np.random.default_rng(0).bytes(rows * columns * 32 * 32 * 3))

    kernels = start_kernels(EngineOptions(Path()))
    tower = build_tower(VisionConfig(depth=args.depth, **QWEN), DenseTensors(), kernels)
    for array in (weights := list(arrays_in(tower))):
        mx.eval(array)
    mx.clear_cache()
    mx.reset_peak_memory()
    resting, work, times = mx.get_active_memory(), tower.encode(image), [time.perf_counter()]
    try:
        while True:
            next(work)
            times.append(time.perf_counter())
    except StopIteration as end:
        finite = bool(mx.isfinite(end.value).all())
        print(
            f"{image.tokens} tokens on {kernels.backend.name}: rows {end.value.shape}, all finite: {finite}"
        )
    print(
        f"time     {times[-1] - times[0]:.2f} s, in {len(times) - 1} pieces of {max(np.diff(times)):.3f} s or less"
    )
    print(f"weights  {sum(array.nbytes for array in weights) / 1e6:.0f} MB")
    used, planned = mx.get_peak_memory() - resting, tower.scratch(image.tokens)
    print(f"scratch  {used / 1e6:.0f} MB at its peak, of {planned / 1e6:.0f} MB planned")
    print(f"process  {memory_use().peak / 1e6:.0f} MB at its peak")


if __name__ == "__main__":
    main()
