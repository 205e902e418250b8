"""Starting the server at login, and again if it fails: a launchd job on macOS, and a systemd user unit elsewhere.

Both read their folders at login, so writing the files is all that it takes.
"""

import json
import os
import plistlib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from clover_serve.cli.daemon.process import STOP_SECONDS
from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import clover_home, xdg_config

RETRY_SECONDS = 60
# A job gets none of the shell's variables. These change what it does, where its files are, or how it downloads.
_VARIABLES = re.compile(
    r"(CLOVER|NI_CLOVER|MLX|HF)_\w+|XDG_(CACHE|CONFIG|DATA)_HOME|OLLAMA_MODELS|CC|PYTHONPATH"
    r"|(?i:(HTTPS?|ALL|NO)_PROXY)|SSL_CERT_(FILE|DIR)"
)
# macOS denies a launchd job these, and does not ask the user.
_PROTECTED = ("Desktop", "Documents", "Downloads", "Library/Mobile Documents", "Library/CloudStorage")
_MARK = "Written by clover-serve start, which may replace or remove it."


def job_files() -> list[Path]:
    """The job, and for systemd the link that enables it."""
    if sys.platform == "darwin":
        return [Path.home() / "Library" / "LaunchAgents" / "clover-serve.plist"]
    units = xdg_config() / "systemd" / "user"
    return [units / "clover-serve.service", units / "default.target.wants" / "clover-serve.service"]


def job_log() -> Path:
    """Where launchd puts what the job prints before the server's own log is open. systemd has its journal."""
    return Path.home() / "Library" / "Logs" / "clover-serve-login.log"


def check_access(command: Sequence[str], settings: Iterable[str]) -> None:
    """Refuse a job that macOS would keep from its files. `settings` are the values of the server's flags."""
    if sys.platform != "darwin":
        return
    needed = [
        sys.prefix,
        __file__,
        str(clover_home()),
        str(_job_folder(command)),
        *_values(command),
        *settings,
    ]
    for path in (Path(word).resolve() for word in map(os.path.expanduser, needed) if os.path.exists(word)):  # noqa: PTH110
        for name in _PROTECTED:
            if f"{path}/".casefold().startswith(f"{Path.home().resolve() / name}/".casefold()):
                raise CloverError(
                    f"macOS does not let a login job read ~/{name}, and the server needs {path}. "
                    f"Move that out of ~/{name}, or leave out --at-login."
                )


def _job_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}


def _values(command: Sequence[str]) -> list[str]:
    """The words of a job that may be paths."""
    return [word.rpartition("=")[2] for word in (*command, *_job_variables().values())]


def _job_folder(command: Sequence[str]) -> Path:
    """The job would fail once this folder was gone, so it starts here only if a path needs that."""
    relative = any(os.path.exists(value) and not value.startswith("/") for value in _values(command))  # noqa: PTH110
    return Path.cwd() if relative else Path.home()


def install_job(command: Sequence[str]) -> Path:
    write = launchd_job if sys.platform == "darwin" else systemd_unit
    job, *links = job_files()
    try:
        _require_ours(job)
        with atomic_write(job, 0o600) as file:  # it may hold keys
            file.write(write(command, _job_variables(), _job_folder(command)))
        if sys.platform == "darwin":
            with atomic_write(job_log(), 0o600):  # launchd would let other users read it
                pass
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
            "StandardErrorPath": str(job_log()),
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
