import pytest

from clover_serve.store import external, hub
from clover_serve.util.errors import CloverError
from tests.support.paths import with_built_kernels


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One with nothing on it, and no network."""

    def offline(repo, *_):
        raise CloverError(f"Asked the Hub for {repo}.")

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CLOVER_HOME", with_built_kernels(tmp_path / "home"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(external.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "look_up", offline)
    monkeypatch.setattr(hub, "read_file", offline)
