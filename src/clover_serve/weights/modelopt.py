"""NVIDIA ModelOpt's safetensors, under the names that an MLX pack would use. Nothing is read here."""

import mlx.core as mx

ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")
"""For quantizing activations and caches, which this server does in its own way or not at all."""


def from_modelopt(arrays: dict[str, mx.array]) -> dict[str, mx.array]:
    """NVFP4 keeps its bytes, and FP8 is widened. A tensor that fits neither is left for the loader to refuse.

    MLX loads 8-bit floats as uint8. Each matrix's own tensors tell its format, so mixed exports need no map.
    The results count as stored, so they are made on the CPU: a GPU that waits for the disk can time out.
    """
    modules = [name.removesuffix(".weight_scale") for name in arrays if name.endswith(".weight_scale")]
    if not modules:
        return arrays
    arrays = {name: array for name, array in arrays.items() if not name.endswith(ACTIVATION_SCALES)}
    for module in modules:
        weight, scale = arrays.get(f"{module}.weight"), arrays[f"{module}.weight_scale"]
        if weight is None or weight.dtype != mx.uint8 or weight.ndim != 2:
            continue
        rows, width = weight.shape
        if scale.dtype == mx.uint8 and width % 4 == 0 and f"{module}.weight_scale_2" in arrays:
            arrays[f"{module}.weight"] = mx.view(weight, mx.uint32, stream=mx.cpu)
            arrays[f"{module}.scales"] = arrays.pop(f"{module}.weight_scale")
        elif mx.issubdtype(scale.dtype, mx.floating) and scale.shape in ((), (1,), (rows,), (rows, 1)):
            del arrays[f"{module}.weight_scale"]
            with mx.stream(mx.cpu):
                arrays[f"{module}.weight"] = mx.from_fp8(weight, mx.float32) * scale.reshape(-1, 1)
    return arrays
