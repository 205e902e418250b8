"""A cut, foreign or self-contradicting GGUF ends in one line that names the cause, and leaves no pack."""

import struct
import tracemalloc

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.convert.gguf import Import
from clover_serve.util.errors import CloverError
from tests.support.gguf_files import drafter_file, random_blocks, target_file, write_gguf
from tests.support.stack import DFLASH2, QWEN


def refusal(path, choice="default"):
    with pytest.raises(CloverError) as error:
        Import.open(path).write(choice, path.parent / "pack")
    assert "\n" not in str(error.value) and not (path.parent / "pack").exists()
    return str(error.value)


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors, keys, *rest, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + b"".join(rest) + bytes(256)


def entry(name, shape, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "not a GGUF file"),
        (b"GGUF\3\0\0\0\1", "runs past the end of the file"),
        (header(0, 0, version=4), "version 4"),
        (header(0, 0, version=3 << 24), "big-endian"),
        (header(2**60, 0), "claims 1,152,921,504,606,846,976 tensors"),
        (header(0, 2**40), "keys"),
        (header(0, 1, struct.pack("<Q", 2**62)), "runs past"),
        (header(0, 1, text(b"k"), struct.pack("<IIQ", 9, 0, 2**50)), "items in a list"),
        (header(0, 1, text(b"k"), struct.pack("<IIQ", 9, 8, 2**20)), "runs past"),
        (header(0, 1, text(b"k"), struct.pack("<IIQ", 9, 9, 1)), "unknown type 9"),
        (header(0, 1, text(b"general.alignment"), struct.pack("<II", 4, 0)), "general.alignment is 0"),
        (header(1, 0, text(b"a"), struct.pack("<I", 2**31)), "axes"),
        (header(1, 0, entry(b"a", [2**30, 2**30, 2**30])), "ends at byte"),
        (header(1, 0, entry(b"a", [4], offset=2**63)), "ends at byte"),
        (header(1, 0, entry(b"a", [33], kind=2)), "Q4_0 tensor 'a' has shape [33]"),
        (header(1, 0, entry(b"a", [4], kind=43)), "F8_E4M3"),
        (header(2, 0, entry(b"a", [4]), entry(b"a", [4], offset=32)), "twice"),
        (header(2, 0, entry(b"a", [16]), entry(b"b", [4], offset=32)), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_in_little_memory(tmp_path, data, cause):
    (tmp_path / "m.gguf").write_bytes(data)
    tracemalloc.start()
    try:
        assert cause in refusal(tmp_path / "m.gguf")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


ROW = np.ones(128, np.float32)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "llama"}, {}, "architecture 'llama'"),
        ({"prism.hadamard.size": 128}, {}, "rotated weights"),
        ({"qwen35moe.block_count": 2**30}, {}, "block_count is 1073741824"),
        ({"qwen35moe.expert_count": 9}, {}, "has shape [8, 64, 128]"),
        ({"qwen35moe.ssm.state_size": None}, {}, "ssm.state_size is missing"),
        ({"qwen35moe.nextn_predict_layers": None}, {}, "'blk.4.nextn."),
        ({"qwen35moe.rope.scaling.type": "linear"}, {}, "rope_type"),
        ({"tokenizer.ggml.pre": "llama3"}, {}, "tokenizer.ggml.pre"),
        ({"tokenizer.ggml.token_type": [1, 1]}, {}, "as long as the tokens"),
        ({"tokenizer.ggml.eos_token_id": 512}, {}, "eos_token_id is 512"),
        ({}, {"blk.1.attn_norm.weight": None}, "input_layernorm.weight is missing"),
        ({}, {"blk.4.nextn.enorm.weight": None}, "pre_fc_norm_embedding.weight is missing"),
        ({}, {"blk.0.ssm_gamma.weight": ROW}, "'blk.0.ssm_gamma.weight'"),
        ({}, {"blk.0.ffn_up_exps.scale": ROW}, "'blk.0.ffn_up_exps.scale' has shape [128]"),
        ({}, {"blk.0.ffn_gate_up_exps.weight": np.ones((8, 128, 128), np.float32)}, "under two names"),
        ({}, {"blk.2.attn_norm.weight": ROW * np.nan}, "not a number"),
        ({}, {"output.weight": np.ones((512, 128), np.int32)}, "as I32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_or_self_contradicting_file_is_refused(tmp_path, keys, tensors, cause):
    metadata, whole = target_file(QWEN)
    tensors = {name: tensor for name, tensor in (whole | tensors).items() if tensor is not None}
    assert cause in refusal(write_gguf(tmp_path / "m.gguf", metadata | keys, tensors))


def test_a_cut_file_a_missing_part_and_a_needless_width_are_refused(tmp_path):
    metadata, tensors = drafter_file(DFLASH2)
    tensors |= {name: random_blocks(Type.Q4_0, t.shape) for name, t in tensors.items() if t.ndim == 2}
    path = write_gguf(tmp_path / "m.gguf", metadata, tensors, split_max_tensors=20)
    second = tmp_path / "m-00002-of-00002.gguf"
    assert "Leave out --bits" in refusal(second, choice=4)
    second.write_bytes(second.read_bytes()[:-40])
    assert f"{second.name} is cut short" in refusal(path)
    second.unlink()
    assert f"{second.name}: No such file" in refusal(path)
    assert "one of 2 parts" in refusal(path.rename(tmp_path / "m.gguf"))


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    """A model with one matrix in blocks: its path, its bytes, and where the header has no token."""
    metadata, tensors = target_file(QWEN)
    tensors["output.weight"] = random_blocks(Type.Q4_0, (512, 128))
    path = write_gguf(tmp_path_factory.mktemp("small") / "m.gguf", metadata, tensors)
    data = path.read_bytes()
    end = min(tensor.start for tensor in Import.open(path).file.tensors.values())
    return path, data, [*range(data.index(b"ggml.tokens") + 40), *range(data.index(b"eos_token_id"), end)]


@given(st.data())
def test_any_damage_to_a_header_is_read_or_refused_by_name(small_file, data):
    path, original, places = small_file
    with path.open("r+b") as file:
        file.write(original[: places[-1] + 1])
        for place, byte in data.draw(
            st.dictionaries(st.sampled_from(places), st.integers(0, 255), max_size=2)
        ).items():
            file.seek(place)
            file.write(bytes([byte]))
    try:
        job = Import.open(path)
    except CloverError as error:
        assert str(path) in str(error)
    else:
        assert all(part.stored.end <= len(original) for part in job.contents.parts)
