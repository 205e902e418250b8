import logging
import os
import signal

import pytest
from hypothesis import settings

from tests.support.paths import with_built_kernels

pytest_plugins = ["tests.support.standin"]

os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or an M5 would round the float32 tests' products

# A run in the background starts with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test reads or writes the user's own files and settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLOVER_HOME", with_built_kernels(tmp_path_factory.mktemp("home")))
        patch.setenv("OLLAMA_MODELS", os.fspath(tmp_path_factory.mktemp("ollama")))
        patch.delenv("NI_CLOVER_DECODE", raising=False)
        yield


@pytest.fixture(autouse=True)
def no_stale_log_handler():
    """A command run in this process logs to its test's stderr, which is closed afterwards."""
    yield
    logging.getLogger("clover_serve").handlers.clear()
