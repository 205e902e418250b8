"""Programs that some tests need and pip cannot install."""

import os
import shutil

import pytest


def program(*names):
    """The first of `names` on the PATH. Without one the test is skipped, unless its runner installed it."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    promised = names[0] in os.environ.get("CLOVER_TEST_PROGRAMS", "").split()
    return (pytest.fail if promised else pytest.skip)(f"needs `{names[0]}` on the PATH")
