"""Where the tests' data lives."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLOVER_MINI = ROOT / "tests" / "vectors" / "clover-mini"
DRAFTERS_MINI = ROOT / "tests" / "vectors" / "drafters-mini"


def with_built_kernels(home):
    """Give a CLOVER_HOME the suite's builds of the cpu kernels. They are named by their sources, so none is stale."""
    builds = ROOT / ".pytest_cache" / "kernels"
    for folder in (builds, home):
        folder.mkdir(parents=True, exist_ok=True)
    if not (home / "kernels").exists():
        (home / "kernels").symlink_to(builds)
    return str(home)


def shared(relative):
    """A reference file that may not be redistributed. The test is skipped without it."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs the reference file {relative}, which is not part of the repository")
    return path
