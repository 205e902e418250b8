"""Checkpoints that were quantized for other servers, under the names that an MLX pack would use.

They are NVIDIA ModelOpt's, compressed-tensors' and block FP8. Nothing is read here.
"""

import mlx.core as mx

from .formats import FP8_BLOCK

UNUSED = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale", ".weight_shape")
"""The scales are for activations and caches, which this server quantizes in its own way or not at all."""

SCALES = (".weight_scale", ".weight_scale_inv")
"""Both multiply the weights, despite the second's name."""

Arrays = dict[str, mx.array]


def from_export(arrays: Arrays) -> Arrays:
    """4-bit matrices keep their bytes, and FP8 is widened. One that fits neither is left for the loader to refuse.

    MLX loads 8-bit floats as uint8. Each matrix's own tensors tell its format, so mixed exports need no map.
    The results count as stored, so they are made on the CPU: a GPU that waits for the disk can time out.
    """
    if not (scales := [name for name in arrays if name.endswith(SCALES)]):
        return arrays
    arrays = {name: array for name, array in arrays.items() if not name.endswith(UNUSED)}
    with mx.stream(mx.cpu):
        for name in scales:
            module = name.rpartition(".")[0]
            stored = f"{module}.weight_packed" if f"{module}.weight_packed" in arrays else f"{module}.weight"
            if stored not in arrays or arrays[stored].ndim != 2:
                continue
            if (divisor := arrays.pop(f"{module}.weight_global_scale", None)) is not None:
                arrays[f"{module}.weight_scale_2"] = 1 / divisor
            if parts := _as_mlx(arrays[stored], arrays[name], f"{module}.weight_scale_2" in arrays):
                del arrays[stored], arrays[name]
                arrays |= {f"{module}.{part}": array for part, array in parts.items()}
    return arrays


def _as_mlx(weight: mx.array, scale: mx.array, has_second_scale: bool) -> Arrays | None:
    (rows, width), in_floats = weight.shape, mx.issubdtype(scale.dtype, mx.floating)
    if weight.dtype == mx.int32 and in_floats:  # symmetric 4-bit integers, each stored plus 8
        return {"weight": weight.view(mx.uint32), "scales": scale, "biases": -8 * scale}
    if weight.dtype != mx.uint8:
        return None
    if scale.dtype == mx.uint8 and width % 4 == 0 and has_second_scale:  # NVFP4
        return {"weight": weight.view(mx.uint32), "scales": scale}
    if in_floats and scale.shape in ((), (1,), (rows,), (rows, 1)):
        return {"weight": mx.from_fp8(weight, mx.float32) * scale.reshape(-1, 1)}
    if in_floats and scale.shape == (-(-rows // FP8_BLOCK), -(-width // FP8_BLOCK)):
        spread = mx.repeat(mx.repeat(scale, FP8_BLOCK, axis=0), FP8_BLOCK, axis=1)
        return {"weight": mx.from_fp8(weight, mx.float32) * spread[:rows, :width]}
    return None
