"""What users stored with the release opens whole, and is really used."""

import json
import os
import re
import shutil
import signal
from importlib.metadata import version
from unittest import mock

import pytest

import clover_serve
from clover_serve.cli import main
from clover_serve.engine.startup import autotune
from clover_serve.engine.startup.warmup import Warmup
from tests.released.stored import LONG_PROMPT, NUMERICS, STORED, TUNING, WEIGHTS_DATE, complete
from tests.support.stack import TOLERANCE, load_decoders

RELEASED = json.loads((STORED / "replies.json").read_text())  # what the release answered


def assert_same(reply, released):
    [choice] = reply["choices"]
    assert choice["token_ids"] == released["tokens"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(released["logprobs"], abs=TOLERANCE)


def test_a_pack_gives_the_same_reply(server):
    assert_same(complete(server.http, "Hello a", decode="causal"), RELEASED["pack"])


def test_a_pack_is_checked_against_its_conversion_json(tmp_path, capsys):
    pack = shutil.copytree(STORED / "pack", tmp_path / "pack")
    assert main(["pull", str(pack)]) == 0
    [weights] = pack.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"flaw")
    assert main(["pull", str(pack)]) == 1
    assert f"checksum of {weights.name} is not as listed" in capsys.readouterr().err


def test_an_import_is_found_by_its_gguf_and_gives_the_same_reply(home):
    imports = list((home / "imports").iterdir())
    os.utime(file := shutil.copy(STORED / "tiny.gguf", home.parent), (WEIGHTS_DATE, WEIGHTS_DATE))
    with clover_serve.load(file, kernels="reference", dtype="float32") as model:
        assert model.generate("Hello", max_tokens=12).token_ids == RELEASED["import"]
    assert list((home / "imports").iterdir()) == imports  # it was not imported again


def test_receipts_spare_a_download_and_let_it_be_checked_and_removed(home, capsys):
    """The server's own start shows that they need no network."""
    assert main(["list"]) == 0
    assert re.search(r"\bready +model +clover\b", capsys.readouterr().out)
    assert main(["rm", "clover"]) == 0
    assert not list(home.parent.glob("hub/*Clover*/blobs/*"))


def test_a_tuned_drafter_is_found_and_drafts_as_well(server):
    """The drafter that it was tuned from is random, and has no draft accepted."""
    timings = complete(server.http, "Hello a", decode="dflash", draft_width=4)["timings"]
    assert timings["draft_n_accepted"] == RELEASED["accepted_drafts"]


def test_the_disk_cache_resumes_a_conversation(server):
    reply = complete(server.http, LONG_PROMPT, decode="causal")
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(LONG_PROMPT) - 1
    assert_same(reply, RELEASED["long"])


def test_an_unfinished_tuning_run_goes_on_from_its_step(home, monkeypatch, capsys):
    """It was stopped two steps before its end."""
    monkeypatch.setattr(signal, "signal", mock.Mock())
    assert main([*TUNING, *NUMERICS, "--rank", "2", "--epochs", "8"]) == 0
    log = capsys.readouterr().err
    assert "Resuming, with 4 of 4 replies" in log
    assert "Measuring before" not in log
    first, steps = re.search(r"Training:.*?(\d+)/(\d+)", log).groups()
    assert 0 < int(first) == int(steps) - 2


def test_kernel_times_decide_without_a_new_race(tmp_path, monkeypatch):
    """Only a GPU reads them unasked. They hold for one chip and version, so those are made today's."""
    decoders = load_decoders(STORED / "pack", context=300)
    today = f"{autotune.device_name()}, MLX {version('mlx')}, clover-serve {clover_serve.__version__}"
    stored = (STORED / "home" / "kernel-times.json").read_text()
    (tmp_path / "kernel-times.json").write_text(re.sub("Test chip.*(?=, shapes)", today, stored))
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path))
    monkeypatch.setattr(Warmup, "seconds", mock.Mock(side_effect=AssertionError("it was timed again")))
    autotune.autotune_kernels(Warmup(decoders))
    assert list(decoders.target.kernels.disabled) == ["attend"]


@pytest.fixture
def launch(server, home, monkeypatch, capfd):
    """Runs `launch` with a stand-in for the agent, and returns the environment that the agent got."""

    def run(agent):
        (program := home.parent / agent).write_text("#!/bin/sh\nenv\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{home.parent}{os.pathsep}{os.environ['PATH']}")
        assert main(["launch", agent, "--url", server.base_url, "--api-key", "sesame"]) == 0
        return dict(re.findall(r"^(\w+)=(.*)", capfd.readouterr().out, re.MULTILINE))

    return run


def test_hermes_gets_its_profile_and_every_variable_that_it_names(server, home, launch):
    settings = home / "agents" / "v1" / "hermes" / "config.yaml"
    settings.write_text(edited := settings.read_text() + "theme: own\n")
    env = launch("hermes")
    assert (env["HERMES_HOME"], settings.read_text()) == (str(settings.parent), edited)
    named = {env[name] for name in re.findall(r"\${(\w+)}", edited)}
    assert named == {server.base_url, "sesame", "131072"}


def test_openclaw_keeps_its_profile_and_learns_the_new_address(server, home, launch):
    settings = home / "agents" / "v1" / "openclaw" / "openclaw.json"
    before = json.loads(settings.read_text()) | {"theme": "own"}
    settings.write_text(json.dumps(before))
    env = launch("openclaw")
    assert (env["OPENCLAW_STATE_DIR"], env["OPENCLAW_CONFIG_PATH"]) == (str(settings.parent), str(settings))
    after = json.loads(settings.read_text())
    assert after["theme"] == "own"
    assert after["agents"]["defaults"]["workspace"] == before["agents"]["defaults"]["workspace"]
    assert after["models"]["providers"]["clover"]["baseUrl"] == server.base_url
