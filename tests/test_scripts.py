"""The set-up scripts, with a stand-in for uv so that nothing is installed."""

import os
import shutil
import subprocess

import pytest

from tests.support.paths import ROOT

UV = r"""#!/bin/sh
if [ "$1" = venv ]; then
    for venv; do :; done
    mkdir -p "$venv/bin"
    printf '#!/bin/sh\npwd -P\nprintf "%%s\\n" "$@"\nexit 7\n' >"$venv/bin/python"
    chmod +x "$venv/bin/python"
    cp "$venv/bin/python" "$venv/bin/clover-serve"
else
    for package; do :; done
    echo "installing $package"
    [ -z "$INSTALL_FAILS" ]
fi
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    (root / "pyproject.toml").write_text("one")
    (tmp_path / "uv").write_text(UV)
    (tmp_path / "uv").chmod(0o755)
    return root


def run(checkout, script, *args, **env):
    env = {"PATH": f"{checkout.parent}:{os.defpath}"} | env
    command = [checkout / "scripts" / script, *args]
    return subprocess.run(command, cwd=checkout.parent, env=env, text=True, capture_output=True)


def test_serve_keeps_the_callers_folder_arguments_and_exit_status(checkout):
    result = run(checkout, "serve", "--model", "my *model")
    assert result.stdout.splitlines() == [str(checkout.parent), "--model", "my *model"]
    assert result.returncode == 7


def test_tests_run_in_the_checkout_with_the_development_tools(checkout):
    result = run(checkout, "test", "-k", "a or b")
    assert "installing .[dev]" in result.stderr
    assert result.stdout.startswith(f"{checkout}\n-m\npytest\n")
    assert result.stdout.endswith("-k\na or b\n")


def test_an_install_is_repeated_only_after_a_failure_a_change_or_a_move(checkout):
    failed = run(checkout, "serve", INSTALL_FAILS="1")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "installing" in run(checkout, "serve").stderr
    assert run(checkout, "serve").stderr == ""
    (checkout / "pyproject.toml").write_text("two")
    assert "installing" in run(checkout, "serve").stderr
    assert "installing" in run(checkout.rename(checkout.parent / "moved"), "serve").stderr
