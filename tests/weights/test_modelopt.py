"""Exports for other servers (ModelOpt, compressed-tensors and block FP8), against the same values in floats."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.util.errors import CloverError
from clover_serve.weights.files import open_tensors
from tests.support.stack import BACKENDS, QWEN, assert_close, open_checkpoint, run

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def e4m3(data):
    exponent, mantissa = (data >> 3 & 15).astype(np.int32), data & 7
    size = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    return np.where(data & 128, -size, size).astype(np.float32)


def nvfp4(rng, rows, width):
    codes = rng.integers(16, size=(rows, width), dtype=np.uint8)
    scales = rng.integers(104, 127, (rows, width // 16), dtype=np.uint8)
    second = np.float32(rng.uniform(1e-4, 3e-4))
    stored = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": second}
    return stored, E2M1[codes] * e4m3(scales).repeat(16, axis=1) * second


def fp8(rng, rows, width):
    data = (rng.integers(127, size=(rows, width)) + 128 * rng.integers(2, size=(rows, width))).astype(
        np.uint8
    )
    return {"weight": data, "weight_scale": np.float32(1e-3)}, e4m3(data) * np.float32(1e-3)


def block_fp8(rng, rows, width):
    stored, values = fp8(rng, rows, width)
    scales = rng.uniform(1e-4, 5e-4, (-(-rows // 128), -(-width // 128))).astype(np.float32)
    spread = np.kron(scales, np.ones((128, 128), np.float32))[:rows, :width]
    return {"weight": stored["weight"], "weight_scale_inv": scales}, values / stored["weight_scale"] * spread


def compressed_nvfp4(rng, rows, width):
    stored, values = nvfp4(rng, rows, width)
    scales = {
        "weight_scale": stored["weight_scale"],
        "weight_global_scale": 1 / stored["weight_scale_2"][None],
    }
    return {"weight_packed": stored["weight"], **scales, "input_global_scale": np.ones(1, np.float32)}, values


def compressed_int4(rng, rows, width):
    codes = rng.integers(-8, 8, (rows, width))
    scales = rng.uniform(0.005, 0.02, (rows, width // 32)).astype(np.float32)
    words = ((codes + 8).reshape(rows, -1, 8) << np.arange(0, 32, 4)).sum(-1).astype(np.uint32).view(np.int32)
    stored = {"weight_packed": words, "weight_scale": scales, "weight_shape": np.array([rows, width])}
    return stored, (codes * scales.repeat(32, axis=1)).astype(np.float32)


def save(folder, tensors):
    """MLX cannot write the type F8_E4M3, so the header is amended."""
    folder.mkdir()
    shutil.copy(QWEN / "config.json", folder)
    path = folder / "model.safetensors"
    mx.save_safetensors(str(path), {name: mx.array(values) for name, values in tensors.items()})
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    for name in tensors:
        packed = name.endswith("_packed") or (name.endswith(".weight") and f"{name}_scale_2" in tensors)
        if header[name]["dtype"] == "U8" and not packed:
            header[name]["dtype"] = "F8_E4M3"
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    return folder


def mixed_export(nvfp4=nvfp4, fp8=fp8):
    """Like NVIDIA's release: the experts and the head in NVFP4, and the mixers' projections in FP8."""
    rng, export, plain = np.random.default_rng(0), {}, {}

    def add(module, form, *shape):
        stored, values = form(rng, *shape)
        export.update(
            {f"{module}.{part}": a for part, a in (stored | {"input_scale": np.float32(2)}).items()}
        )
        return values

    for name, array in open_tensors(QWEN).items():
        module = name.removesuffix(".weight")
        if ".experts." in name:
            bank, _, fused = name.rpartition(".")
            parts, (experts, rows, width) = fused.split("_")[:-1], array.shape
            each = [
                add(f"{bank}.{e}.{p}_proj", nvfp4, rows // len(parts), width)
                for e in range(experts)
                for p in parts
            ]
            plain[name] = np.stack(each).reshape(array.shape)
        elif ".shared_expert." in name or name == "lm_head.weight":
            plain[name] = add(module, nvfp4, *array.shape)
        elif module.endswith(("_proj", "_qkv", "_z")):
            plain[name] = add(module, fp8, *array.shape)
        else:
            plain[name] = export[name] = array
    export["model.language_model.layers.3.self_attn.k_proj.k_scale"] = np.float32(1)
    return export, plain


def logits(folder, backend):
    target = open_checkpoint(folder, backend).target
    return run(target, target.new_state(256), "prefill", range(3, 400, 57), 0).logits


def test_an_export_runs_as_its_values_do_and_stays_nvfp4(tmp_path):
    export, plain = (save(tmp_path / name, each) for name, each in zip("ab", mixed_export(), strict=True))
    wanted = logits(plain, "cpu")
    for backend in BACKENDS:
        assert_close(logits(export, backend), wanted)
    target = open_checkpoint(export, dtype="auto").target
    moe = target.layers[0].mlp
    assert (target.dtype, moe.apart) == (mx.bfloat16, None)
    assert {matrix.mode for matrix in (target.head, moe.gate_up, moe.down)} == {"nvfp4"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("lm_head.weight_scale_2", "lm_head.weight"), ("experts.7.up_proj.weight", "up_proj.weight is missing")],
)
def test_an_export_that_lacks_a_tensor_is_refused(tmp_path, name, cause):
    export = {key: values for key, values in mixed_export()[0].items() if not key.endswith(name)}
    with pytest.raises(CloverError, match=cause):
        open_checkpoint(save(tmp_path / "a", export))


@pytest.mark.parametrize("forms", [(compressed_int4, block_fp8), (compressed_nvfp4, compressed_int4)])
def test_compressed_tensors_and_block_fp8_give_the_logits_of_their_values(tmp_path, forms):
    folders = [
        save(tmp_path / name, tensors) for name, tensors in zip("ab", mixed_export(*forms), strict=True)
    ]
    targets = [open_checkpoint(folder).target for folder in folders]
    assert targets[0].layers[0].mlp.down.bits == 4
    assert_close(
        *(run(target, target.new_state(256), "prefill", range(3, 400, 37), 0).logits for target in targets)
    )
