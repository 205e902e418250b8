import pytest

from tests.released.stored import NUMERICS, restore, with_fixed_paths
from tests.support.serving import serve


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """`--model clover`, offline, on all that the release stored."""
    env = with_fixed_paths(restore(tmp_path_factory.mktemp("released")))
    env |= {"CLOVER_API_KEY": "sesame", "NI_CLOVER_DECODE": "dflash"}
    with serve("--model", "clover", "--disk-cache", *NUMERICS, env=env) as endpoint:
        endpoint.http.headers["Authorization"] = "Bearer sesame"
        yield endpoint


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A copy of the stored CLOVER_HOME, for commands that run in this process."""
    for name, value in restore(tmp_path).items():
        monkeypatch.setenv(name, value)
    return tmp_path / "home"
