import logging

import pytest


@pytest.fixture(autouse=True)
def quiet_server(caplog):
    """The server runs in this process, and its log would race with the client's own stderr."""
    caplog.set_level(logging.WARNING, "clover_serve.api")
