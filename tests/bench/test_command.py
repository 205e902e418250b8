"""`clover-serve bench` with the real servers, on the small checkpoints."""

import json
import signal
import subprocess

import httpx2
import psutil
import pytest

from clover_serve.bench import servers
from clover_serve.bench.mlx_lm_view import require_runnable, write_view
from clover_serve.cli.options import engine_flags
from clover_serve.cli.parsing import build_parser
from clover_serve.kernels.backend import on_gpu
from clover_serve.util.errors import CloverError
from tests.support.paths import CLOVER_MINI
from tests.support.serving import COMMAND, launch, wait_for

PACK = CLOVER_MINI / "pack-kapitsa"


def bench(*arguments):
    return subprocess.run(
        [*COMMAND, "bench", *map(str, arguments)], text=True, capture_output=True, timeout=900
    )


def test_each_mode_and_mlx_lm_are_measured(tmp_path):
    sweep = ("--concurrency-sweep", 2, "--plot", tmp_path / "sweep.png")
    result = bench("--model", PACK, "--quick", "--json", "--compare", "--context", 300, *sweep)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert "context 300" in report["about"]["engine"]
    rows = {(row["subject"], row["test"]): row["runs"] for row in report["results"]}
    for mode in ("auto", "causal", "spec", "diffusion"):
        assert rows[mode, "greedy"].keys() == {"decode_tps", "tokens_per_cycle", "ms_per_cycle", "peak_gb"}
        assert "prefill_tps" in rows[mode, "prefill"]
    assert rows["causal", "greedy"]["tokens_per_cycle"] == [1.0]
    assert rows["mlx-lm", "greedy"].keys() == {"decode_tps"}
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(on_gpu(), reason="a GPU runs unquantized experts in any type")
def test_a_comparison_that_mlx_lm_cannot_run_is_refused_before_measuring():
    result = bench("--model", "demo", "--quick", "--compare")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Add --dtype float32" in result.stderr


def test_layers_in_an_order_that_mlx_lm_cannot_build_are_refused(tmp_path):
    require_runnable(CLOVER_MINI / "hf", "float32")
    config = json.loads((CLOVER_MINI / "hf" / "config.json").read_bytes())
    config["layer_types"].reverse()
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CloverError, match="layer_types are irregular"):
        require_runnable(tmp_path, "float32")


@pytest.mark.parametrize("layout", ["pack-kapitsa", "hf"])
def test_mlx_lm_gives_the_reference_greedy_reply_through_the_view(layout):
    expected = json.loads(
        (CLOVER_MINI / ("expected.json" if layout == "hf" else "expected-pack.json")).read_text()
    )
    case = next(case for case in expected["greedy"] if case["controls"] == "off")
    request = {
        "prompt": expected["prompts"][case["prompt"]]["text"],
        "max_tokens": case["max_new_tokens"],
        "temperature": 0.0,
        "logprobs": True,
        "logit_bias": {expected["mask_token_id"]: -100},  # mlx-lm does not know that it is never a reply
    }
    with servers.mlx_lm_server(CLOVER_MINI / layout, "float32") as client:
        reply = httpx2.post(f"{client.url}/completions", json=request, timeout=600, trust_env=False)
    # Ids, because mlx-lm trims the space that a reply starts with.
    assert [token["id"] for token in reply.json()["choices"][0]["logprobs"]["content"]] == case["tokens"]


def test_the_view_copies_no_weights_and_offers_no_code_of_the_models(tmp_path):
    model, view = tmp_path / "model", tmp_path / "view"
    model.mkdir()
    view.mkdir()
    for name in ("model.safetensors", "mlx_lm_model.py", "theirs.py"):
        (model / name).write_text("theirs")
    hostile = {"auto_map": {"AutoTokenizer": "theirs.Class"}}
    (model / "tokenizer_config.json").write_text(json.dumps(hostile))
    (model / "config.json").write_text(json.dumps(hostile | {"model_type": "x", "model_file": "theirs.py"}))
    write_view(model, view)
    assert [path.name for path in view.iterdir() if path.is_symlink()] == ["model.safetensors"]
    assert [path.name for path in view.iterdir() if "theirs" in path.read_text()] == ["model.safetensors"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_bench_stops_its_server(stop):
    with launch("bench", "--model", PACK) as command:
        wait_for(lambda: "warm-up" in command.stderr or command.process.poll(), seconds=600)
        children = psutil.Process(command.process.pid).children()
        command.process.send_signal(stop)
        assert command.process.wait(120) == 130
        assert children
        assert not any(child.is_running() for child in children)
        assert "Traceback" not in command.stderr


def test_a_server_that_cannot_start_ends_the_bench_with_its_reason(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    result = bench("--model", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "stopped before it was ready" in result.stderr
    assert "Traceback" not in result.stderr


def test_engine_flags_reach_the_server():
    words = (
        "--context 99 --history-decay --disable-kernel a --disable-kernel b --dtype float32 --no-wired-memory"
        " --memory-limit 24.1 --disk-cache"
    )
    passed = engine_flags(build_parser().parse_args(["bench", *words.split()]))
    serve = ["serve", "--model", "m"]
    assert build_parser().parse_args(serve + passed) == build_parser().parse_args(serve + words.split())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--url http://127.0.0.1:0 --kernels cpu", "--kernels=cpu applies to"),
        ("--url http://127.0.0.1:0 --compare", "--compare applies to"),
        ("--url nonsense", "is not a URL"),
        ("--model absent --api-key k", "Give --url too"),
        ("--model absent --plot a.png", "Add --context-sweep"),
        ("--model absent --context-sweep --plot absent/a.png", "Cannot write"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(arguments, words):
    result = bench(*arguments.split())
    assert result.returncode == 1
    assert words in result.stderr
