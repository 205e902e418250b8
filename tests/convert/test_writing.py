"""A pack is whole or absent, and work that was done is not done again."""

import errno
import hashlib
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.convert import writing
from clover_serve.convert.writing import Piece, TensorSpec, write_pack
from clover_serve.util.errors import CloverError
from clover_serve.weights.files import open_tensors

VALUES = np.random.default_rng(0).normal(size=(4, 6, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 600)


def write(out, made=None, fail=None, recipe="a"):
    """Four pieces, in two shards. `fail` is called in the middle of the last."""

    def piece(n):
        def rows():
            if made is not None:
                made.append(n)
            for index, row in enumerate(VALUES[n]):
                if fail and (n, index) == (3, 2):
                    fail()
                yield {f"half.{n}": row, f"bits.{n}": row.view(np.uint32)}
            result.stats["n"] = n

        result = Piece(
            {f"half.{n}": TensorSpec("BF16", (6, 8)), f"bits.{n}": TensorSpec("U32", (6, 8))}, rows
        )
        return result

    pieces = [piece(n) for n in range(4)]
    findings = lambda: {"notes": [piece.stats["n"] for piece in pieces]}  # noqa: E731
    write_pack(out, pieces, {"config.json": b"{}"}, {"recipe": recipe}, findings)


def interrupt():
    raise KeyboardInterrupt


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "pack"


@pytest.fixture
def work(out):
    with pytest.raises(KeyboardInterrupt):
        write(out, fail=interrupt)
    return writing.work_folder(out)


def test_a_pack_holds_its_tensors_and_every_checksum(out):
    write(out)
    tensors, files = open_tensors(out), contents(out)
    for n, values in enumerate(VALUES):
        assert mx.array_equal(tensors[f"half.{n}"], mx.array(values).astype(mx.bfloat16))
        assert np.array_equal(tensors[f"bits.{n}"], values.view(np.uint32))
    record = json.loads(files.pop("conversion.json"))
    assert "model-00002-of-00002.safetensors" in files
    assert record["files"] == {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
    }
    assert list(out.parent.iterdir()) == [out]


def test_resuming_gives_the_same_bytes(out, work, tmp_path):
    assert not out.exists()
    assert not (work / "config.json").exists()
    write(out, made := [])
    write(tmp_path / "at-once")
    assert made == [3]
    assert contents(out) == contents(tmp_path / "at-once")


def test_lost_work_and_a_cut_journal_are_made_again(out, work, tmp_path):
    (work / "model-00001-of-00002.safetensors").unlink()
    (work / writing.JOURNAL).write_bytes((work / writing.JOURNAL).read_bytes()[:-4])
    write(out, made := [])
    write(tmp_path / "at-once")
    assert made == [0, 1, 2, 3]
    assert contents(out) == contents(tmp_path / "at-once")


def test_work_on_another_recipe_is_kept_and_not_mixed_in(out, work):
    before = contents(work)
    with pytest.raises(CloverError, match="another source or recipe"):
        write(out, recipe="b")
    assert contents(work) == before


@pytest.mark.parametrize("name", ["pack", "pack.incomplete"])
@pytest.mark.parametrize("inside", ["", "mine"])
def test_nothing_is_overwritten(out, name, inside):
    mine = out.parent / name / inside
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(CloverError, match=r"already exists|in the way"):
        write(out)
    assert mine.read_text() == "mine"


def test_a_folder_that_appears_meanwhile_is_not_overwritten(out):
    with pytest.raises(CloverError, match="Cannot write"):
        write(out, fail=lambda: (out / "mine").mkdir(parents=True))
    assert [path.name for path in out.iterdir()] == ["mine"]


def test_an_empty_folder_is_filled(out):
    out.mkdir(parents=True)
    write(out)
    assert (out / "config.json").exists()


def test_a_second_writer_is_refused(out):
    with pytest.raises(CloverError, match="Another process"):
        write(out, fail=lambda: write(out))


def test_the_disk_is_checked_before_anything_is_written(out, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CloverError, match="of disk space"):
        write(out)
    assert not out.parent.exists()


def test_a_disk_that_fills_up_is_named(out):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(CloverError, match="Free some space"):
        write(out, fail=full)
