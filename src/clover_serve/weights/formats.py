"""The quantization formats that a config.json may declare, and the refusal of those that the loader cannot read."""

from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields

FP8_BLOCK = 128
NAMES = {"awq": "AWQ", "gptq": "GPTQ", "auto-round": "AutoRound", "bitsandbytes": "bitsandbytes"}


def require_known_format(config: JsonFields, source: object) -> None:
    """It needs no tensor, so a download can be refused before its weights."""
    if config.get("quantization"):  # an MLX pack, which may have kept the settings of what it was made from
        return
    if name := _unknown_format(config.over(config.section("text_config")).section("quantization_config")):
        raise CloverError(
            f"{source} is quantized with {name}, a format that clover-serve does not support. Its files are sound. "
            "Use an MLX pack or a GGUF of this model, or make a pack from its bf16 checkpoint with "
            "`clover-serve convert`."
        )


def _unknown_format(settings: JsonFields) -> str | None:
    match method := str(settings.get("quant_method", "")).lower():
        case "":
            return None
        case "fp8":
            blocks = settings.get("weight_block_size", [FP8_BLOCK] * 2)
            known = blocks == [FP8_BLOCK] * 2 and settings.get("fmt", "e4m3") == "e4m3"
            return None if known else f"FP8 other than E4M3 in blocks of {FP8_BLOCK}"
        case "compressed-tensors":
            if settings.get("transform_config"):
                return "compressed-tensors (rotated weights)"
            groups = settings.section("config_groups")
            schemes = (_unknown_scheme(groups.section(name).section("weights")) for name in groups.values)
            return next((f"compressed-tensors ({scheme})" for scheme in schemes if scheme), None)
        case _:
            return None if method.startswith("modelopt") else NAMES.get(method, repr(method[:40]))


def _unknown_scheme(weights: JsonFields) -> str | None:
    if not weights.values:
        return None
    kind, bits, group = weights.get("type", "int"), weights.get("num_bits"), weights.get("group_size")
    if not weights.get("symmetric", True):
        return "zero points"
    if weights.get("actorder") in ("group", "dynamic", True):
        return "columns in activation order"
    if (kind, bits) == ("float", 8):
        blocks = weights.get("block_structure", [FP8_BLOCK] * 2)
        return None if blocks == [FP8_BLOCK] * 2 and group in (None, -1) else "FP8 in small groups"
    if (kind, bits, group) in (("float", 4, 16), ("int", 4, 32), ("int", 4, 64), ("int", 4, 128)):
        return None
    return f"{kind}{bits}, group size {group}"[:80]
