"""Foreign and self-contradicting safetensors, indexes and settings."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.convert.source import stored_tensors
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.files import open_tensors
from clover_serve.weights.index import INDEX


def safetensors(data=b"\0" * 8, **changes):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}).encode()
    return len(header).to_bytes(8, "little") + header + data


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\3\0\0\0" + bytes(64), "is GGUF"),
        (b"PK\3\4" + bytes(64), "zip file"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        ((2**62).to_bytes(8, "little") + b"{}", "header claims 4,611,686,018,427,387,904 bytes"),
        (safetensors(shape=[2**40, 2**40]), "damaged"),
        (safetensors(shape=[2**40], data_offsets=[0, 2**42]), "damaged"),
        (safetensors(bytes(7)), "cut short"),
    ],
)
@pytest.mark.parametrize("reader", [open_tensors, stored_tensors])
def test_a_bad_file_is_named(tmp_path, reader, data, words):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(CloverError, match=words):
        reader(tmp_path)


@given(st.integers(0, len(safetensors()) - 1), st.binary(max_size=2))
def test_any_small_damage_is_read_or_refused(tmp_path_factory, place, new):
    folder, data = tmp_path_factory.mktemp("damage"), safetensors()
    (folder / "model.safetensors").write_bytes(data[:place] + new + data[place + 1 :])
    try:
        assert [array.nbytes for array in open_tensors(folder).values()] == [8]
    except CloverError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    "name", ["../a.safetensors", "/a.safetensors", "b/../../a.safetensors", "..", "", "x" * 999, 3, "\0"]
)
def test_an_index_cannot_lead_out_of_its_folder(tmp_path, name):
    for folder in (tmp_path, tmp_path / "model", tmp_path / "model" / "b"):
        folder.mkdir(exist_ok=True)
        (folder / "a.safetensors").write_bytes(safetensors())
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(CloverError):
        open_tensors(tmp_path / "model")


def test_settings_that_never_end_are_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**30)
    for name, words in (("pipe", "not a plain file"), ("huge", "too large")):
        with pytest.raises(CloverError, match=words):
            JsonFields.read(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_are_read_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "a").write_text('{\r\n\t"top_k": 20, "top_k": 20\r\n}\r\n', encoding=encoding)
    assert JsonFields.read(tmp_path / "a").integer("top_k") == 20


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"temperature": 0.2, "top_k": 20, "temperature": 1.0}', '"temperature" is given twice'),
        ('{\n// "top_k": 20\n}', "line 2 has a comment"),
        ('{"top_k": 20,\n}', "comma"),
        (" \n", "it is empty"),
        ('{"top_k": 20.5}', "top_k is 20.5, but must be a whole number"),
    ],
)
def test_a_slip_in_editing_is_named(tmp_path, text, words):
    (tmp_path / "a").write_text(text)
    with pytest.raises(CloverError, match=words):
        JsonFields.read(tmp_path / "a").integer("top_k")


def test_a_whole_number_may_have_a_point():
    fields = JsonFields({"top_k": 20.0, "ids": [1.0, 2]}, "")
    assert repr((fields.integer("top_k"), fields.integers("ids", 9))) == "(20, (1, 2))"


def test_an_empty_tensor_of_huge_shape_is_not_converted(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(safetensors(b"", shape=[2**40, 0], data_offsets=[0, 0]))
    with pytest.raises(CloverError, match="is empty"):
        stored_tensors(tmp_path)
