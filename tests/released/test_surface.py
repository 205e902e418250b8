"""A program written against the release keeps working: its names may gain company, and none may go."""

import os
import re
import subprocess
import sys

import pytest

import clover_serve
from clover_serve.cli import main
from tests.released import surface
from tests.released.stored import STORED
from tests.support.fake_hub import FakeHub, Handler
from tests.support.serving import COMMAND

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the variable applies on Linux")


def gone(released, present):
    return sorted(set(released) - present)


def test_verbs_and_flags(released):
    assert gone(released["command_line"], surface.command_line()) == []


def test_routes_and_request_fields(released, server):
    assert gone(released["requests"], surface.request_fields(server.http)) == []


def test_reply_fields_and_events(released, server):
    """A Response's null `temperature`, `top_p` and early `usage` broke its specifications, and now have values."""
    corrected = {"temperature": "temperature", "top_p": "top_p", "usage": "usage.input_tokens"}
    pattern = re.compile(rf"^(response.*\.)({'|'.join(corrected)}) null$")
    wanted = [pattern.sub(lambda m: f"{m[1]}{corrected[m[2]]} number", each) for each in released["replies"]]
    assert gone(wanted, surface.reply_fields(server.http)) == []


def test_metric_names(released, server):
    assert gone(released["metrics"], surface.metric_names(server.http)) == []


def test_kernel_names(released):
    assert main(["doctor", "--kernels", "reference", "--disable-kernel", "unknown"]) == 1
    assert (
        main(["doctor", "--kernels=reference", *(f"--disable-kernel={n}" for n in released["kernels"])]) == 0
    )


def test_python_names(released):
    assert gone(released["python"], surface.python_names()) == []
    with clover_serve.load(STORED / "pack", kernels="reference") as model:
        reply = model.generate("Hello", max_tokens=4, reasoning_effort="none")
        assert "".join(model.stream("Hello", max_tokens=4, reasoning_effort="none")) == reply.text
        with pytest.raises(clover_serve.CloverError):
            model.generate("Hello", no_such_field=1)
    assert isinstance(model, clover_serve.Model)
    assert isinstance(reply, clover_serve.Reply)
    assert (reply.message["content"], reply.finish_reason, len(reply.token_ids)) == (reply.text, "length", 4)
    assert reply.message.keys() >= {"role", "content", "reasoning_content"}
    timings = {line.split()[1] for line in released["replies"] if line.startswith("chat: .timings.")}
    assert gone(timings, {f".timings.{name}" for name in reply.timings}) == []


def test_the_variables_for_the_key_and_the_mode(server):
    assert server.http.get("/v1/models", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert server.http.get("/health").json()["decode"] == "dflash"


@linux_only
def test_the_variables_of_the_cpu_kernels():
    """In a process of its own, since the kernels are built once in each."""
    script = "import clover_serve, sys; clover_serve.load(sys.argv[1], kernels='cpu')"
    for name, status in (("CC", 0), ("CLOVER_THREADS", 1)):
        env = os.environ | {name: "nonsense"}
        run = subprocess.run([sys.executable, "-c", script, STORED / "pack"], env=env, capture_output=True)
        assert run.returncode == status
        assert f"{name} is 'nonsense'" in run.stderr.decode()


@linux_only
def test_the_default_home(home, monkeypatch, capsys):
    monkeypatch.delenv("CLOVER_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home.parent))
    monkeypatch.setenv("XDG_DATA_HOME", str(home.parent / "data"))
    home.rename(home.with_name("clover-serve"))
    assert main(["list"]) == 0
    listed = capsys.readouterr().out
    [imported], [tuned] = (STORED / "home" / "imports").iterdir(), (STORED / "home" / "tuned").iterdir()
    assert imported.name in listed
    assert tuned.name in listed


def test_hugging_faces_variables(tmp_path, monkeypatch):
    hub, keys, reply = FakeHub(), set(), Handler.reply
    monkeypatch.setattr(
        Handler, "reply", lambda self, *a: (keys.add(self.headers["Authorization"]), reply(self, *a))
    )
    hub.publish("some/pack", STORED / "pack")

    def pull(**variables):
        env = hub.environment(tmp_path) | variables
        return subprocess.run([*COMMAND, "pull", "some/pack"], env=env, capture_output=True).returncode

    try:
        assert (pull(HF_HUB_OFFLINE="1"), hub.requests) == (1, [])
        assert pull(HF_TOKEN="sesame", HF_HUB_CACHE=str(tmp_path / "elsewhere")) == 0
    finally:
        hub.stop()
    assert "Bearer sesame" in keys
    assert list(tmp_path.glob("elsewhere/models--some--pack/snapshots/*/config.json"))
