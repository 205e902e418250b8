import pytest

from tests.api.scripted import scripted_server


@pytest.fixture(scope="module")
def running():
    with scripted_server() as endpoint:
        yield endpoint


@pytest.fixture
def server(running):
    running.engine.reset()
    return running
