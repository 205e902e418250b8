"""Starting the server at login, and again if it fails: a launchd job on macOS, and a systemd user unit elsewhere.

Both read their folders at login, so writing the files is all that it takes.
"""

import json
import os
import plistlib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from clover_serve.cli.daemon.process import STOP_SECONDS
from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import xdg_config

RETRY_SECONDS = 60
# A job gets none of the shell's variables. These change what the server does, or where its files are.
_VARIABLES = re.compile(
    r"(CLOVER|NI_CLOVER|MLX)_\w+|HF_(HOME|HUB_CACHE|HUB_OFFLINE|ENDPOINT)|XDG_(CACHE|CONFIG)_HOME"
    r"|OLLAMA_MODELS|CC|PYTHONPATH"
)
_MARK = "Written by clover-serve start, which may replace or remove it."


def job_files() -> list[Path]:
    """The job, and for systemd the link that enables it."""
    if sys.platform == "darwin":
        return [Path.home() / "Library" / "LaunchAgents" / "clover-serve.plist"]
    units = xdg_config() / "systemd" / "user"
    return [units / "clover-serve.service", units / "default.target.wants" / "clover-serve.service"]


def install_job(command: Sequence[str]) -> Path:
    env = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    # The job would fail once this folder was gone, so it starts here only if a path needs that.
    values = [word.rpartition("=")[2] for word in (*command, *env.values())]
    relative = any(os.path.exists(value) and not value.startswith("/") for value in values)  # noqa: PTH110
    write = launchd_job if sys.platform == "darwin" else systemd_unit
    job, *links = job_files()
    try:
        _require_ours(job)
        with atomic_write(job, 0o600) as file:  # it may hold the key
            file.write(write(command, env, Path.cwd() if relative else Path.home()))
        for link in links:
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(job)
    except (OSError, ValueError) as error:
        raise CloverError(
            f"The server runs, but will not start at login: cannot write {job} ({error})."
        ) from error
    return job


def remove_job() -> bool:
    """Whether there was one."""
    present = [path for path in job_files() if os.path.lexists(path)]
    try:
        _require_ours(job_files()[0])
        for path in present:
            path.unlink()
    except OSError as error:
        raise CloverError(
            f"Cannot remove {error.filename} ({error.strerror}); check its permissions."
        ) from error
    return bool(present)


def _require_ours(job: Path) -> None:
    if job.exists() and _MARK.encode() not in job.read_bytes():
        raise CloverError(f"{job} is a job of your own, so it was left as it is. Move it away first.")


def launchd_job(command: Sequence[str], env: Mapping[str, str], folder: Path) -> bytes:
    job = plistlib.dumps(
        {
            "Label": "clover-serve",
            "ProgramArguments": list(command),
            "EnvironmentVariables": dict(env),
            "WorkingDirectory": str(folder),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},  # `stop` is a success
            "ThrottleInterval": RETRY_SECONDS,
            "ProcessType": "Interactive",  # launchd slows the other kinds of job
            "ExitTimeOut": STOP_SECONDS,
        }
    )
    return job.replace(b"<plist", f"<!-- {_MARK} -->\n<plist".encode())


def systemd_unit(command: Sequence[str], env: Mapping[str, str], folder: Path) -> bytes:
    def quoted(word: str) -> str:
        return json.dumps(word, ensure_ascii=False)  # systemd reads the same escapes

    if not str(folder).isprintable():
        raise ValueError("systemd cannot name this folder")
    lines = [
        f"# {_MARK}",
        "[Unit]",
        "Description=clover-serve",
        "[Service]",
        f"ExecStart={quoted(command[0])} " + " ".join(map(quoted, command[1:])).replace("$", "$$"),
        *(f"Environment={quoted(f'{name}={value}')}" for name, value in env.items()),
        f"WorkingDirectory={folder}",
        "Restart=on-failure",
        f"RestartSec={RETRY_SECONDS}",
        f"TimeoutStopSec={STOP_SECONDS}",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "".join(f"{line}\n" for line in lines).replace("%", "%%").encode()
