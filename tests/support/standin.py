"""Fixtures for the trained stand-in, which tools/smollm2_as_clover.py writes. Any test may ask for them."""

import json
import os
import shutil

import pytest

from tools import smollm2_as_clover


@pytest.fixture(scope="session")
def smollm2():
    """The original's folder."""
    try:
        return smollm2_as_clover.download()
    except OSError as error:
        pytest.skip(f"needs {smollm2_as_clover.REPO}, which could not be downloaded: {error}")


@pytest.fixture(scope="session")
def standin(smollm2, tmp_path_factory):
    """Its folder, with no penalties. One run's workers share it, so leave it unchanged."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "standin"
    if not folder.exists():
        written = tmp_path_factory.mktemp("standin-partial")
        smollm2_as_clover.write(smollm2, written)
        try:
            written.rename(folder)
        except OSError:  # another worker finished first
            shutil.rmtree(written)
    return folder


@pytest.fixture(scope="session")
def standin_with_penalties(standin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin-penalties")
    return altered(standin, folder, "generation_config.json", smollm2_as_clover.CLOVER_CONTROLS)


def altered(model, folder, name, fields):
    """`folder`, filled with the model's files, of which one JSON file has these fields changed."""
    for file in model.iterdir():
        if file.name != name:
            (folder / file.name).hardlink_to(file)
    (folder / name).write_text(json.dumps(json.loads((model / name).read_text()) | fields))
    return folder
