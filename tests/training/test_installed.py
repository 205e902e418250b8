"""Which tuned drafter belongs to which model."""

import json
import shutil

import pytest

from clover_serve.store.tuned import install, tuned_drafter, tuned_folder
from clover_serve.util import disk
from clover_serve.util.disk import fingerprint
from tests.support.stack import CLOVER, DFLASH2, QWEN


@pytest.fixture
def installed(home, tmp_path):
    assert tuned_drafter(QWEN, DFLASH2) is None
    install(shutil.copytree(DFLASH2, tmp_path / "built"), tuned_folder(QWEN, DFLASH2), {"after": 2.0})
    return tuned_folder(QWEN, DFLASH2)


def test_it_follows_the_files_and_not_their_place(installed, tmp_path):
    model, base = shutil.copytree(QWEN, tmp_path / "a"), shutil.copytree(DFLASH2, tmp_path / "b")
    assert tuned_drafter(model, base) == tuned_drafter(model, installed) == installed
    assert tuned_drafter(CLOVER, base) is tuned_drafter(CLOVER, installed) is None
    assert tuned_drafter(tmp_path / "absent", base) is None

    weights = bytearray((base / "model.safetensors").read_bytes())
    weights[-1000] ^= 1
    (base / "model.safetensors").write_bytes(weights)
    assert tuned_drafter(model, base) is None


def test_a_large_file_is_sampled_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "SAMPLE_BYTES", 4)
    (tmp_path / "a").write_bytes(bytes(100_000))
    (tmp_path / "b").write_bytes(bytes(99_000) + b"x" * 1000)
    assert fingerprint(tmp_path / "a") != fingerprint(tmp_path / "b")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tuning.json", json.dumps({"format": 2})),
        ("tuning.json", "[]"),
        ("config.json", ""),
        ("model.safetensors", "x"),
    ],
)
def test_a_damaged_or_newer_one_is_passed_over_with_a_warning(installed, caplog, name, text):
    (installed / name).write_text(text)
    assert tuned_drafter(QWEN, DFLASH2) is None
    assert "Ignoring the tuned drafter" in caplog.text
