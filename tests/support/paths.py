"""Where the tests' data lives."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLOVER_MINI = ROOT / "tests" / "vectors" / "clover-mini"
DRAFTERS_MINI = ROOT / "tests" / "vectors" / "drafters-mini"


def shared(relative):
    """A reference file that may not be redistributed. The test is skipped without it."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs the reference file {relative}, which is not part of the repository")
    return path
