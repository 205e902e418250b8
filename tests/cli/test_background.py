"""`start`, `stop`, `restart`, `status` and `logs`, and the server that `chat` and `launch` share."""

import fcntl
import json
import logging
import os
import plistlib
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from clover_serve.cli import main
from clover_serve.cli.daemon import logfile, login, process
from clover_serve.cli.daemon.records import ServerRecord, lock, records_folder, running_servers
from clover_serve.cli.parsing import parse
from clover_serve.cli.server_flags import settings_of
from clover_serve.core import EngineStats
from clover_serve.util.errors import CloverError
from tests.support.paths import CLOVER_MINI
from tests.support.scripted_engine import chat, scripted_server
from tests.support.serving import COMMAND, free_port, wait_for

MINI = ["--model", str(CLOVER_MINI / "hf"), "--kernels=reference", "--decode=causal", "-c", "256"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("CLOVER_HOME", "HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CLOVER_API_KEY", raising=False)
    yield tmp_path
    for server in running_servers():
        process.stop_server(server)


def test_a_server_starts_once_restarts_and_stops(home, capfd, monkeypatch):
    flags = [*MINI, "--port", str(free_port()), "--alias", "mine"]
    monkeypatch.setenv("CLOVER_API_KEY", "sesame")
    # With pipes, this returns only if the server has let go of them.
    started = subprocess.run(
        [*COMMAND, "start", "--at-login", *flags], capture_output=True, text=True, timeout=600
    )
    assert (started.returncode, started.stdout[:15]) == (0, "Serving mine at")
    assert "Read the weights" in started.stderr
    assert (main(["start", *flags]), main(["start", *flags, "--kv-bits=8"])) == (0, 1)
    capfd.readouterr()

    monkeypatch.delenv("CLOVER_API_KEY")  # another shell
    [first] = running_servers()
    (home / "config.toml").write_text("temperature = oops")
    assert (main(["restart"]), running_servers()) == (1, [first])
    (home / "config.toml").write_text("")
    assert main(["restart"]) == 0
    [second] = running_servers()
    assert (second.pid != first.pid, second.url, second.settings) == (True, first.url, first.settings)
    capfd.readouterr()

    assert main(["status", "--json"]) == 0
    status = json.loads(capfd.readouterr().out)
    [server] = status["servers"]
    assert (status["at_login"], server["model"], server["state"]) == (True, "mine", "ready")
    assert (server["running"], server["upgrade"], 0 < server["unload_seconds"] <= 600) == (0, None, True)
    assert main(["stop", "--not-at-login"]) == 0
    assert (main(["status"]), main(["stop"]), any(map(os.path.lexists, login.job_files()))) == (1, 0, False)
    assert main(["restart"]) == 1
    capfd.readouterr()

    assert main(["logs"]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert all(
        re.match(rf"\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d \[({first.pid}|{second.pid})\] ", line) for line in lines
    )
    assert lines[-1].endswith("Stopped.")


def test_a_start_that_fails_says_why_and_leaves_nothing(home, capfd):
    with pytest.raises(SystemExit, match="1"):
        main(["start", str(home / "absent"), "--port", "0"])
    assert "There is no model" in capfd.readouterr().err.splitlines()[-1]
    assert "There is no model" in (home / "server.log").read_text()
    assert running_servers() == []


def test_chats_that_start_together_share_a_server_that_ends_with_its_last_user(home):
    command = [*COMMAND, "chat", *MINI, "--port", str(free_port()), "--max-tokens=4", "Hello"]
    pipes = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    chats = [subprocess.Popen(command, **pipes) for _ in "ab"]
    [server] = wait_for(running_servers)
    with lock(server.users_path, fcntl.LOCK_SH):  # a third user, which then goes as if killed
        outputs = [chat.communicate(timeout=600)[0] for chat in chats]
        assert [chat.returncode for chat in chats] == [0, 0], outputs
        assert sum("Starting a server" in output for output in outputs) == 1
        assert server.health()["status"] == "ok"
    wait_for(lambda: not running_servers())


@pytest.mark.parametrize("locked", [False, True], ids=["killed", "in a container"])
def test_a_record_that_names_another_process_gets_it_no_signal(monkeypatch, locked):
    monkeypatch.setattr(psutil.Process, "_send_signal", lambda *_: pytest.fail("a signal was sent"))
    monkeypatch.setattr(process, "POLL_SECONDS", 0)
    monkeypatch.setattr(process, "EXIT_SECONDS", 0)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        record = ServerRecord(other.pid, "http://127.0.0.1:1", "background", {})
        with lock(record.path, fcntl.LOCK_EX if locked else fcntl.LOCK_UN) as file:
            file.write(json.dumps({"format": 1, **vars(record)}).encode())
            file.flush()
            (records_folder() / "9.json").write_text("{torn")
            assert main(["stop"]) == locked
        assert (other.poll(), main(["status"]), list(records_folder().glob("*.json"))) == (None, 1, [])


def test_a_log_that_two_servers_share_is_bounded_and_loses_no_recent_line(monkeypatch, capsys):
    monkeypatch.setattr(logfile, "MAX_BYTES", 1000)
    with closing(logfile.LogFile()) as first, closing(logfile.LogFile()) as second:
        for number in range(300):
            (first, second)[number % 2].handle(logging.makeLogRecord({"msg": str(number)}))
    assert all(path.stat().st_size < 1100 for path in logfile.log_files())
    assert main(["logs", "-n", "30"]) == 0
    assert [int(line.split()[-1]) for line in capsys.readouterr().out.splitlines()] == list(range(270, 300))


def open_to_others(home):
    return [path.name for path in home.rglob("*") if path.stat().st_mode & 0o077]


def test_no_other_user_can_read_the_log_or_the_records(home, monkeypatch):
    monkeypatch.setattr(logfile, "MAX_BYTES", 10)
    umask = os.umask(0)
    try:
        with closing(logfile.LogFile()) as log, process.start_lock():
            for _ in range(3):
                log.handle(logging.makeLogRecord({"msg": "a line"}))
    finally:
        os.umask(umask)
    assert all(path.exists() for path in logfile.log_files())
    assert open_to_others(home) == []


@pytest.mark.parametrize("verb", ["status", "stop"])
def test_the_files_that_a_release_left_open_to_others_are_closed(home, verb):
    records_folder().mkdir(0o755)
    for path in logfile.log_files():
        path.write_text("a line\n")
        path.chmod(0o644)
    main([verb])
    assert (open_to_others(home), [path.read_text() for path in logfile.log_files()]) == (
        [],
        ["a line\n"] * 2,
    )


def test_the_login_jobs_keep_their_words_whole(home, monkeypatch):
    command = process.daemon_command(["demo", "--alias", 'a "b" $c 5% <d>'])
    monkeypatch.setenv("CLOVER_API_KEY", "se$ame%")
    monkeypatch.setattr(sys, "platform", "linux")
    unit = login.install_job(command)
    assert '"--alias" "a \\"b\\" $$c 5%% <d>"\n' in unit.read_text()
    assert 'Environment="CLOVER_API_KEY=se$ame%%"\n' in unit.read_text()
    assert (login.job_files()[1].resolve(), unit.stat().st_mode & 0o777) == (unit.resolve(), 0o600)

    monkeypatch.setattr(sys, "platform", "darwin")
    job = plistlib.loads(login.install_job(command).read_bytes())
    assert (job["ProgramArguments"], job["EnvironmentVariables"]["CLOVER_HOME"]) == (command, str(home))
    assert parse(command[command.index("serve") :]).daemon


@pytest.mark.parametrize("platform", ["darwin", "linux"])
def test_a_login_job_of_the_users_own_is_neither_replaced_nor_removed(home, monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setenv("OLLAMA_MODELS", "/models")
    login.install_job(["first"])
    job = login.install_job(["second"])
    assert "second" in job.read_text() and "OLLAMA_MODELS" in job.read_text()
    job.write_text("mine")
    for change in (lambda: login.install_job(["third"]), login.remove_job):
        with pytest.raises(CloverError, match="a job of your own"):
            change()
    assert job.read_text() == "mine"


def test_a_login_job_can_download_and_its_errors_are_seen(home, monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    needed = {"HF_TOKEN": "secret", "https_proxy": "http://proxy.example:3128", "XDG_DATA_HOME": str(home)}
    for name, value in needed.items():
        monkeypatch.setenv(name, value)
    job = plistlib.loads(login.install_job(["first"]).read_bytes())
    assert needed.items() <= job["EnvironmentVariables"].items()
    errors = Path(job["StandardErrorPath"])
    assert errors.stat().st_mode & 0o777 == 0o600
    errors.write_text("Traceback\nNo module named clover_serve\n")
    assert (main(["status"]), "No module named" in capsys.readouterr().out) == (1, True)


@pytest.mark.parametrize(
    "what", ["model", "linked model", "model in the settings", "environment", "folder", "home"]
)
def test_a_login_job_that_macos_would_keep_from_its_files_is_refused(home, monkeypatch, capsys, what):
    (denied := home / "Documents" / "mine").mkdir(parents=True)
    (home / "link").symlink_to(denied)
    model = {"model": [str(denied)], "linked model": [str(home / "link")], "folder": ["."]}.get(
        what, ["demo"]
    )
    match what:
        case "model in the settings":
            model = []
            (home / "config.toml").write_text(f'model = "{denied}"')
        case "environment":
            monkeypatch.setattr(sys, "prefix", str(denied))
        case "folder":
            monkeypatch.chdir(denied)
        case "home":
            monkeypatch.setenv("CLOVER_HOME", str(denied))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(process, "NewServer", lambda flags: pytest.fail("a server was started"))
    assert main(["start", "--at-login", *model]) == 1
    assert ("~/Documents" in capsys.readouterr().err, login.job_files()[0].exists()) == (True, False)
    monkeypatch.setenv("HOME", str(home / "elsewhere"))
    login.check_access(model, [])


@contextmanager
def recorded(server, settings):
    """A record of a scripted server, which is held until its file is closed."""
    record = ServerRecord(os.getpid(), server.base_url.removesuffix("/v1"), "background", settings)
    with lock(record.path, fcntl.LOCK_EX) as file:
        file.write(json.dumps({"format": 1, **vars(record)}).encode())
        file.flush()
        yield record, file


def test_status_shows_the_work_of_a_server_whose_key_it_is_not_given(capsys):
    with scripted_server("sesame") as server, recorded(server, {"api_key": sha256(b"sesame").hexdigest()}):
        server.engine.cached = 6
        prompt = chat(server).usage.prompt_tokens
        server.engine.stats = EngineStats(running=4, queued=2)
        assert main(["status"]) == 0
    out = capsys.readouterr().out
    for fact in (
        ": busy",
        "4 running, 2 queued",
        f"cached (6 of {prompt} ",
        "tok/s decoding",
        "Memory",
        "never",
    ):
        assert fact in out


def test_start_and_status_notice_a_newer_installation(monkeypatch, capsys):
    def advised():
        assert (main(["status"]), main(start)) == (0, 0)
        return capsys.readouterr().out.count("clover-serve restart")

    with scripted_server() as server:
        start = ["start", "demo", "--port", str(server.http.base_url.port)]
        older_settings = dict(list(settings_of(parse(start)).items())[1:])
        with recorded(server, older_settings) as (record, _):
            assert advised() == 0
            with monkeypatch.context() as patch:
                patch.setattr("clover_serve.api.app.__version__", "0.0.9")
                assert advised() == 2
            os.utime(record.path, (1, 1))  # the same number, installed again since
            assert advised() == 2


def test_a_start_waits_for_a_server_that_is_stopping(monkeypatch):
    def start_anew(flags):
        raise SystemExit(f"started beside {len(running_servers())} others")

    with scripted_server() as server, recorded(server, {}) as (record, file):
        server.manager.close()
        assert server.http.get("/health").status_code == 503
        monkeypatch.setattr(process, "NewServer", start_anew)
        monkeypatch.setattr(process.time, "sleep", lambda _: file.close())  # it ends once `start` waits
        with pytest.raises(SystemExit, match="beside 0 others"):
            main(["start", "demo", "--port", str(record.port)])


@pytest.mark.parametrize(
    "command",
    [
        "python -P -m clover_serve serve --daemon demo --port 1",
        "/env/bin/python /env/bin/clover-serve demo --daemon --port 1",
    ],
)
def test_restart_finds_the_flags_of_any_job(home, monkeypatch, command):
    job = SimpleNamespace(
        cmdline=command.split, environ=lambda: {"A": "b", "PYTHONPATH": "old"}, cwd=lambda: str(home)
    )
    monkeypatch.setattr(process, "_process_of", lambda _: job)
    record = ServerRecord(1, "http://127.0.0.1:1", "background", {})
    monkeypatch.setenv("PYTHONPATH", "new")
    flags, env, folder = process.invocation_of(record)
    assert (flags, env["A"], env["PYTHONPATH"], folder) == (["demo", "--port", "1"], "b", "new", home)
    job.environ = dict  # hidden, and with it any key
    with pytest.raises(CloverError, match="Cannot tell"):
        process.invocation_of(record)
