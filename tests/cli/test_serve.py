import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import openai
import pytest

from clover_serve import __version__
from clover_serve.api import address
from clover_serve.cli import main
from clover_serve.cli.options import engine_options
from clover_serve.cli.parsing import build_parser
from clover_serve.core import EngineOptions
from clover_serve.util.errors import CloverError
from tests.support.paths import CLOVER_MINI, DRAFTERS_MINI
from tests.support.serving import COMMAND, free_port, launch, serve, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says this of /v1/completions

MINI = CLOVER_MINI / "hf"
SIGNALS = pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])


def run(*arguments, env=None):
    with launch(*arguments, env=env) as command:
        return command.process.wait(300), command.stdout, command.stderr


def ask(server, text, **options):
    messages = [{"role": "user", "content": text}]
    return server.client.chat.completions.create(model="clover", messages=messages, **options)


@pytest.fixture(scope="module")
def clover():
    with serve("--model", MINI, "--dtype", "float32", "--context", 512) as server:
        yield server


def test_help_imports_nothing_heavy():
    script = (
        "import sys, clover_serve.cli.parsing as cli; cli.build_parser().format_help(); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"mlx", "numpy", "fastapi", "transformers", "huggingface_hub"}.intersection(loaded)


def test_the_version_is_printed():
    assert run("--version") == (0, f"clover-serve {__version__}\n", "")


def test_every_engine_flag_reaches_the_options(monkeypatch):
    monkeypatch.setenv("NI_CLOVER_DECODE", "spec")
    flags = (
        "serve --model m --context 99 --history-decay --kernels cpu --dtype float32 --no-wired-memory "
        "--disable-kernel a --disable-kernel b"
    )
    options = engine_options(build_parser().parse_args(flags.split()), Path("m"), Path("d"))
    assert options == EngineOptions(
        Path("m"), Path("d"), "spec", "cpu", "float32", 99, True, False, ("a", "b")
    )
    assert build_parser().parse_args([*flags.split(), "--decode", "causal"]).decode == "causal"


def test_a_bad_mode_in_the_environment_is_named():
    status, _, stderr = run("--model", MINI, env={"NI_CLOVER_DECODE": "fast"})
    assert status == 2
    assert "NI_CLOVER_DECODE" in stderr.splitlines()[-1]


def test_a_taken_port_fails_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, stderr = run("--model", tmp_path / "absent", "--port", taken.getsockname()[1])
    assert (status, len(stderr.splitlines())) == (1, 1)
    assert "is in use" in stderr


def test_an_address_beyond_loopback_needs_a_key_or_the_opt_out(monkeypatch):
    monkeypatch.setattr(address.socket, "socket", lambda *_: pytest.fail("a socket was opened"))
    with pytest.raises(CloverError, match="--api-key KEY, or --allow-unauthenticated"):
        address.listen("0.0.0.0", 0, allow_remote=False)


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [
        ([], False),
        (["--api-key", ""], False),
        (["--api-key", "k"], True),
        (["--allow-unauthenticated"], True),
    ],
)
def test_only_a_key_or_the_opt_out_allows_remote_clients(monkeypatch, flags, allowed):
    def listen(_host, _port, *, allow_remote):
        raise CloverError(str(allow_remote))

    monkeypatch.delenv("CLOVER_API_KEY", raising=False)
    monkeypatch.setattr(address, "listen", listen)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    args = build_parser().parse_args(["serve", "--model", "m", *flags])
    with pytest.raises(CloverError, match=str(allowed)):
        args.run(args)


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "chat_template.jinja", "model-00001-of-00002.safetensors"]
)
def test_a_broken_file_ends_in_one_line_that_names_it(tmp_path, name):
    folder = shutil.copytree(MINI, tmp_path / "model", ignore=shutil.ignore_patterns(name))
    (folder / name).write_text("{% broken")
    status, _, stderr = run("--model", folder, "--port", 0)
    assert status == 1
    assert "Traceback" not in stderr
    assert name in stderr.splitlines()[-1]


@SIGNALS
def test_health_is_503_while_loading_and_a_signal_ends_the_load(tmp_path, stop):
    port, hub = free_port(), socket.create_server(("127.0.0.1", 0))  # which never answers
    hub.settimeout(120)
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "*",
        "no_proxy": "*",
    }
    with hub, launch("--model", "some/pack", "--port", port, env=env) as command, hub.accept()[0]:
        response = httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False, timeout=60)
        assert (response.status_code, response.json()["status"]) == (503, "loading")
        command.process.send_signal(stop)
        assert command.process.wait(60) == 0
        assert "Traceback" not in command.stderr


@SIGNALS
def test_a_signal_ends_the_server_cleanly_in_the_middle_of_a_reply(stop):
    with serve("serve", "--model", MINI, env={"CLOVER_API_KEY": "sesame"}, api_key="sesame") as server:
        assert server.http.get("/v1/models").status_code == 401
        with ask(server, "Hello", stream=True, max_tokens=4000, extra_body={"ignore_eos": True}) as stream:
            next(stream), next(stream)
            server.command.process.send_signal(stop)
            with pytest.raises(openai.APIError) as caught:
                list(stream)
        assert caught.value.body["type"] == "server_error"
        assert server.command.process.wait(60) == 0
        assert "Traceback" not in server.command.stderr


def test_a_second_ctrl_c_cuts_the_saving_of_conversations_short(tmp_path):
    """The disk cache is made to stall as it closes, inside MLX, where an ordinary exit would abort."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, mlx.core as mx\n"
        "from clover_serve.engine.cache.disk import DiskCache\n"
        "def stall(self):\n"
        "    print('saving', file=sys.stderr, flush=True)\n"
        "    while True: mx.eval(mx.ones((64, 64)) @ mx.ones((64, 64)))\n"
        "DiskCache.close = stall\n"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with serve(MINI, "--disk-cache", "--kernels=reference", "--decode=causal", "-c", 256, env=env) as server:
        server.command.process.send_signal(signal.SIGINT)
        wait_for(lambda: "saving" in server.command.stderr)
        server.command.process.send_signal(signal.SIGINT)
        assert server.command.process.wait(60) == 0
        assert server.command.stderr.endswith("saving\nStopped at once.\n")


def test_ctrl_c_during_the_first_imports_prints_nothing(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("builtins.__import__", interrupt)
        status = main(["demo"])
    assert (status, capsys.readouterr().err) == (130, "")


def test_the_model_thinks_answers_and_stops(clover):
    whole = ask(clover, "Tell me about the bees.").choices[0]
    assert whole.finish_reason == "stop"
    assert whole.message.reasoning_content and whole.message.content
    chunks = ask(clover, "Tell me about the bees.", stream=True, extra_body={"decode": "causal"})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.message.content
    wait_for(lambda: "/v1/chat/completions stop" in clover.command.stderr)
    for unwanted in ("bees", "torch", "clover_moe", "warning"):
        assert unwanted not in clover.command.stderr.lower()


@pytest.mark.parametrize(
    ("kind", "mode"), [("greedy", "causal"), ("greedy", "spec"), ("diffusion", "diffusion")]
)
def test_each_mode_gives_the_golden_tokens_over_http(clover, kind, mode):
    expected = json.loads((CLOVER_MINI / "expected.json").read_text())
    case = next(c for c in expected[kind] if c["controls"] == "checkpoint" and not c.get("history_decay"))
    extras = {name: case[name] for name in ("block_size", "threshold") if name in case}
    choice = clover.client.completions.create(
        model="clover",
        prompt=expected["prompts"][case["prompt"]]["ids"],
        max_tokens=case["max_new_tokens"],
        logprobs=2,
        extra_body={"decode": mode, "return_token_ids": True, **extras},
    ).choices[0]
    assert (choice.token_ids, choice.finish_reason) == (case["tokens"], case["finish"])
    assert len(choice.logprobs.token_logprobs) == len(case["tokens"])


def test_an_overlong_prompt_is_refused_in_the_words_that_agents_know(clover):
    with pytest.raises(openai.BadRequestError) as caught:
        clover.client.completions.create(model="clover", prompt=[1] * 600, stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert caught.value.body["message"].startswith("prompt is too long: 600 tokens > ")


def test_a_drafter_gives_the_targets_own_reply():
    case = json.loads((DRAFTERS_MINI / "expected" / "cases.json").read_text())["sequences"]["long"]
    flags = (
        "--model",
        DRAFTERS_MINI / "target",
        "--drafter",
        DRAFTERS_MINI / "dflash2",
        "--dtype",
        "float32",
    )
    with serve(*flags) as server:
        reply = server.client.chat.completions.create(
            model="any",
            messages=case["messages"],
            max_tokens=len(case["greedy_ids"]),
            temperature=0,
            extra_body={"return_token_ids": True, "draft_width": 4},
        )
    assert reply.choices[0].token_ids == case["greedy_ids"]
    assert reply.timings["draft_n_accepted"] > 0


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_verb_whose_reader_has_gone_ends_quietly(tmp_path, unbuffered):
    reading, writing = os.pipe()
    os.close(reading)
    env = os.environ | {"CLOVER_HOME": str(tmp_path), "PYTHONUNBUFFERED": unbuffered}
    with os.fdopen(writing, "wb") as pipe:
        done = subprocess.run([*COMMAND, "list"], stdout=pipe, stderr=subprocess.PIPE, env=env)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")
