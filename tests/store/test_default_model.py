"""What `chat` and `launch` start when no model is named."""

import logging

import pytest

from clover_serve.engine import device
from clover_serve.engine.memory import GB, mac_working_set
from clover_serve.store import resolve
from clover_serve.store.fitting import Budget, fits, table
from clover_serve.util.errors import CloverError
from clover_serve.weights.catalogue import CATALOGUE
from tests.store.test_catalogue import outline

pytestmark = pytest.mark.usefixtures("machine")


@pytest.mark.parametrize(("gib", "name"), [(16, "qwen3.5-9b"), (64, "clover")])
def test_it_is_the_recommended_model_and_is_announced(monkeypatch, caplog, gib, name):
    monkeypatch.setattr(device, "memory_limit", lambda: mac_working_set(gib))
    with caplog.at_level(logging.INFO, "clover_serve"):
        assert resolve.default_model() == name == table(fits(Budget.here()))[-1].split()[-1]
    assert name in caplog.text


def test_a_stored_clover_comes_first(tmp_path):
    assert resolve.default_model(11 * GB) == "qwen3.5-9b"
    outline(tmp_path / ".lmstudio" / "models" / CATALOGUE["clover"].pack.source.partition("@")[0], "clover")
    assert resolve.default_model(11 * GB) == "clover"


def test_where_nothing_fits_the_demo_is_offered():
    with pytest.raises(CloverError, match="demo"):
        resolve.default_model(GB // 10)
