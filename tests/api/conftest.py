import pytest

from tests.support.scripted_engine import scripted_server


@pytest.fixture(scope="module")
def running():
    with scripted_server() as endpoint:
        yield endpoint


@pytest.fixture
def server(running):
    running.http.get("/health")  # once this is answered, the last request has written its log line
    running.engine.reset()
    return running
