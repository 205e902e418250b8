"""`clover-serve launch`, with a stand-in for the agent that reports how it was started."""

import json
import os
import signal
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from clover_serve.cli import main
from clover_serve.clients.agents import AGENTS, claude, hermes, openclaw, opencode, pi
from clover_serve.clients.agents.base import ServerDetails, own_folder
from clover_serve.util.errors import CloverError
from tests.support.paths import CLOVER_MINI
from tests.support.scripted_engine import scripted_server
from tests.support.serving import free_port, launch, wait_for

STAND_IN = f"""#!{sys.executable} -S
import json, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
if "--call" in sys.argv:
    from http.client import HTTPConnection
    server = HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    server.request("POST", "/v1/completions", '{{"prompt": "a", "max_tokens": 1}}')
    assert server.getresponse().status == 200
print(json.dumps({{"arguments": sys.argv[1:], "env": dict(os.environ)}}), flush=True)
sys.exit(signal.sigwait([signal.SIGINT, signal.SIGTERM]) if "--call" in sys.argv else 7)
"""
TARGET = ServerDetails("http://127.0.0.1:1", "sesame", "mini", 70_000)


@pytest.fixture(scope="module")
def server():
    with scripted_server(api_key="sesame") as endpoint:
        yield endpoint


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    for agent in AGENTS:
        (tmp_path / agent.command).write_text(STAND_IN)
        (tmp_path / agent.command).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("clover_serve.cli._show_log", lambda: None)


@pytest.fixture
def started(server, capfd):
    def start(agent, *words):
        flags = ["--port", str(server.http.base_url.port), "--api-key", "sesame"]
        assert main(["launch", agent, *flags, *words]) == 7
        report = json.loads(capfd.readouterr().out)
        assert "sesame" not in str(report["arguments"])
        assert report["env"]["CLOVER_API_KEY"] == "sesame"
        return report["arguments"], report["env"]

    return start


def test_claude_code_gets_its_arguments_and_environment(server, started, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "CLAUDE_CODE_USE_BEDROCK", "EDITOR", "no_proxy"):
        monkeypatch.setenv(name, "own")
    arguments, env = started("claude", "--model", "mini", "--", "-p", "$(a) 'b'", "--port", "1")
    settings = json.loads(arguments.pop(3))["env"]  # these win over the user's settings files
    assert settings["ANTHROPIC_BASE_URL"] == env["ANTHROPIC_BASE_URL"]
    assert (settings["CLAUDE_CODE_USE_BEDROCK"], settings["NO_PROXY"]) == ("", "own,127.0.0.1")
    assert arguments == ["--model", "clover-serve", "--settings", "-p", "$(a) 'b'", "--port", "1"]
    wanted = {
        "ANTHROPIC_BASE_URL": server.base_url.removesuffix("/v1"),
        "ANTHROPIC_AUTH_TOKEN": "sesame",
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "clover-serve",
        "CLAUDE_CODE_AUTO_COMPACT_WINDOW": "4096",
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_USE_BEDROCK": None,
        "EDITOR": "own",
        "NO_PROXY": "own,127.0.0.1",
    }
    assert {name: env.get(name) for name in wanted} == wanted


@pytest.mark.parametrize("env", [{"ANTHROPIC_BASE_URL": "http://127.0.0.1:2"}, {"CLAUDE_CODE_USE_VERTEX": 1}])
@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("managed/managed-settings.json", []),
        ("managed/managed-settings.d/10.json", []),
        ("own.json", ["--settings", "own.json"]),
        (".claude/settings.local.json", ["--settings={}"]),
        ("config/settings.json", ["--settings", "{}"]),
    ],
)
def test_claude_code_does_not_start_if_settings_that_win_lead_elsewhere(
    tmp_path, monkeypatch, env, file, arguments
):
    monkeypatch.setattr(claude, "MANAGED_FOLDERS", [tmp_path / "managed"])
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({"env": {"ANTHROPIC_BASE_URL": f"{TARGET.url}/", "CLAUDE_CODE_USE_VERTEX": "0"}})
    )
    claude.prepare(TARGET, arguments)
    path.write_text(json.dumps({"env": env}), encoding="utf-8-sig")
    with pytest.raises(CloverError, match=f"{path.name} sets {min(env)}"):
        claude.prepare(TARGET, arguments)


def test_each_agent_is_told_the_servers_own_context(server, started, monkeypatch):
    _, env = started("pi")
    assert json.loads(env["CLOVER_PI_PROVIDER"])["models"][0]["contextWindow"] == 4096

    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"share": "disabled", "model": "own"}')
    settings = json.loads(started("opencode")[1]["OPENCODE_CONFIG_CONTENT"])
    assert settings["provider"]["clover"]["models"]["clover-serve"]["limit"] == {
        "context": 4096,
        "output": 1024,
    }
    assert (settings["share"], settings["model"]) == ("disabled", "clover/clover-serve")

    settings = tomllib.loads("\n".join(started("codex")[0][1::2]))
    assert settings["model_context_window"] == 4096
    assert settings["model_providers"]["clover"]["base_url"] == server.base_url

    arguments, env = started("openclaw")
    written = Path(env["OPENCLAW_CONFIG_PATH"]).read_text()
    assert json.loads(written)["models"]["providers"]["clover"]["models"][0]["contextWindow"] == 4096
    assert (arguments, "sesame" in written) == (["tui", "--local"], False)

    assert hermes.prepare(TARGET, []).env["CLOVER_CONTEXT"] == "70000"


def test_what_the_user_adds_to_a_profile_is_kept():
    yaml, settings = own_folder("hermes") / "config.yaml", own_folder("openclaw") / "openclaw.json"
    yaml.write_text("mine")
    settings.write_text('{"agents": {"defaults": {"workspace": "mine"}}}')
    hermes.prepare(TARGET, [])
    openclaw.prepare(TARGET, [])
    assert yaml.read_text() == json.loads(settings.read_text())["agents"]["defaults"]["workspace"] == "mine"


def test_settings_that_cannot_be_read_are_not_replaced(monkeypatch):
    (settings := own_folder("openclaw") / "openclaw.json").write_text("{mine: 1}")
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", "{mine: 1}")
    for agent in (openclaw, opencode):
        with pytest.raises(CloverError, match="not plain JSON"):
            agent.prepare(TARGET, [])
    assert settings.read_text() == "{mine: 1}"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("pi --api-key wrong", "Check --api-key"),
        ("pi --model other", "--model would have no effect"),
        ("pi --kv-bits 8", "--kv-bits would have no effect"),
        ("hermes", "needs a context of 64000"),
    ],
)
def test_a_launch_that_cannot_work_ends_in_one_line(server, capfd, words, complaint):
    agent, *flags = words.split()
    assert main(["launch", agent, "--url", server.base_url, "--api-key", "sesame", *flags]) == 1
    out, err = capfd.readouterr()
    assert (out, complaint in err.splitlines()[-1]) == ("", True)


def test_a_missing_agent_is_named_before_a_server_is_started(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert main(["launch", "codex", "--port", "0", "--model", str(tmp_path / "absent")]) == 1
    assert "npm install -g @openai/codex" in capfd.readouterr().err


def test_another_program_on_the_port_is_not_given_the_key(capfd):
    seen = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(str(self.headers))
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,)).start()
        status = main(["launch", "pi", "--port", str(other.server_port), "--api-key", "sesame"])
        other.shutdown()
    assert (status, len(seen), "sesame" in seen[0]) == (1, 1, False)
    assert "is not clover-serve" in capfd.readouterr().err


def test_a_server_is_started_for_the_agent_and_outlives_ctrl_c(tmp_path):
    flags = ("--model", CLOVER_MINI / "hf", "--kernels", "reference", "--context", 512, "--port", free_port())
    with launch("launch", "claude", *flags, "--", "--call") as command:
        wait_for(lambda: command.stdout.endswith("\n") or command.process.poll() is not None, 600)
        assert json.loads(command.stdout)["env"]["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] == "512"
        wait_for(lambda: "/v1/completions" in (tmp_path / "home" / "server.log").read_text())
        command.process.send_signal(signal.SIGINT)
        command.process.send_signal(signal.SIGTERM)
        assert command.process.wait(60) == signal.SIGTERM  # the stand-in's status is the signal that it got
        assert "/v1/completions" not in command.stderr


@pytest.mark.parametrize("images", [False, True])
@pytest.mark.parametrize("agent", [pi, opencode])
def test_an_agent_is_told_whether_the_model_reads_images(agent, images):
    [settings] = agent.prepare(
        ServerDetails("http://localhost", "key", "name", 4096, images), []
    ).env.values()
    assert ('["text", "image"]' in settings) == images
