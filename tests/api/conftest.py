from dataclasses import replace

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


@pytest.fixture
def serve_with(server):
    """Changes fields of the loaded model, for one test."""
    served = server.manager.loaded
    yield lambda **options: setattr(server.manager, "loaded", replace(served, **options))
    server.manager.loaded = served
