"""huggingface_hub reads its settings at import, so whatever could reach a Hub runs in its own process."""

import json
import logging
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx
import pytest
from huggingface_hub import scan_cache_dir

from clover_serve.store import tuned
from clover_serve.store.names import NAMED_MODELS
from clover_serve.store.resolve import ResolvedModel, check_memory, resolve
from clover_serve.util.errors import CloverError
from clover_serve.weights.catalogue import NamedModel, Published
from tests.support.fake_hub import FakeHub, Repo
from tests.support.paths import CLOVER_MINI, DRAFTERS_MINI, with_built_kernels
from tests.support.serving import serve

CLOVER = NAMED_MODELS["clover"]
PACK, DRAFTER = (each.source.partition("@")[0] for each in (CLOVER.pack, CLOVER.drafter))
SHARD = "model-00001-of-00002.safetensors"
SCRIPT = """
import json, sys
from clover_serve.util.errors import CloverError
from clover_serve.store import hub, resolve as store
hub.RETRY_DELAYS = (0, 0)
{setup}
try:
    print(json.dumps(vars(store.resolve({model!r}, {drafter!r})), default=str))
except CloverError as error:
    print(json.dumps(dict(error=str(error))))
else:
    assert "mlx" not in sys.modules
"""


@pytest.fixture
def hub():
    hub = FakeHub()
    hub.publish(CLOVER.pack.source, DRAFTERS_MINI / "target")
    hub.publish(CLOVER.drafter.source, DRAFTERS_MINI / "dflash2")
    yield hub
    hub.stop()


@pytest.fixture
def start(hub, tmp_path):
    def start(model="clover", drafter=None, setup="", **env):
        command = [sys.executable, "-c", SCRIPT.format(model=model, drafter=drafter, setup=setup)]
        env = hub.environment(tmp_path) | env
        return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    return start


def finish(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    result = json.loads(out)
    assert "\n" not in result.get("error", "")
    return result | {"stderr": err}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_the_name_fetches_both_repositories_and_a_later_start_needs_no_hub(hub, start, tmp_path):
    first = finish(start())
    assert first["name"] == "clover"
    assert contents(first["model"]) == hub.repos[PACK].files
    assert contents(first["drafter"]) == hub.repos[DRAFTER].files
    assert f"Downloading {PACK}: 100%" in first["stderr"]
    cache = scan_cache_dir(tmp_path / "hf" / "hub")
    assert {repo.repo_id for repo in cache.repos} == {PACK, DRAFTER}
    assert not cache.warnings

    hub.requests.clear()
    assert finish(start()) == first | {"stderr": ""}
    assert not hub.requests


def test_the_server_answers_from_a_download_and_again_once_the_hub_is_gone(hub, tmp_path):
    def reply():
        with serve("--model", "clover", "--context", 256, env=hub.environment(tmp_path)) as server:
            return server.client.chat.completions.create(
                model="clover",
                messages=[{"role": "user", "content": "Hello"}],
                max_tokens=8,
                temperature=0,
                extra_body={"decode": "dflash", "draft_width": 4, "ignore_eos": True},
            )

    with_built_kernels(tmp_path / "home")
    online = reply()
    hub.stop()
    offline = reply()
    assert (offline.model, offline.usage.completion_tokens) == ("clover", 8)
    assert offline.timings["draft_n"] > 0
    assert offline.choices == online.choices


def test_side_files_and_the_template_are_fetched_but_code_is_not(hub, start):
    repo = hub.publish("someone/clover", CLOVER_MINI / "hf")
    data = dict(repo.files)
    repo.files |= {"modeling.py": b"exit()", "pytorch_model.bin": b"x", "../escape.json": b"{}"}
    result = finish(start("someone/clover"))
    assert contents(result["model"]) == data
    assert (result["name"], result["drafter"]) == ("someone/clover", None)


def test_a_dropped_connection_is_resumed(hub, start):
    hub.bytes_per_reply = 50_000
    assert contents(finish(start(drafter="none"))["model"]) == hub.repos[PACK].files
    offsets = [offset for name, offset in hub.downloads if name == SHARD]
    assert offsets == list(range(0, len(hub.repos[PACK].files[SHARD]), 50_000))


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_killed_download_is_not_taken_for_whole_and_carries_on(hub, start, tmp_path, honours_ranges):
    hub.bytes_per_reply, hub.stall = 50_000, True
    process = start(drafter="none")
    while sum(path.stat().st_size > 30_000 for path in tmp_path.rglob("?" * 64 + ".*.incomplete")) < 2:
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.communicate()
    assert "not fully downloaded" in finish(start(HF_HUB_OFFLINE="1"))["error"]

    hub.bytes_per_reply, hub.honours_ranges = None, honours_ranges
    assert contents(finish(start(drafter="none"))["model"]) == hub.repos[PACK].files
    assert (dict(hub.downloads)[SHARD] > 30_000) == honours_ranges


def test_two_starts_at_once_download_each_file_once(hub, start):
    results = [finish(process) for process in [start(drafter="none"), start(drafter="none")]]
    assert all(contents(result["model"]) == hub.repos[PACK].files for result in results)
    assert sorted(name for name, _ in hub.downloads) == sorted(hub.repos[PACK].files)


def test_a_file_that_was_cut_later_is_fetched_again(hub, start):
    folder = Path(finish(start())["model"])
    (folder / SHARD).write_bytes(b"cut")
    hub.downloads.clear()
    assert contents(finish(start())["model"]) == hub.repos[PACK].files
    assert hub.downloads == [(SHARD, 0)]


def test_damaged_weights_are_discarded(hub, start):
    hub.damages_weights = True
    assert "arrived damaged" in finish(start())["error"]
    hub.damages_weights = False
    for _ in range(2):  # the other shard may have been left whole but unchecked
        result = finish(start(drafter="none"))
    assert contents(result["model"]) == hub.repos[PACK].files


def test_a_hub_that_sends_nothing_is_given_up_on(hub, start):
    hub.bytes_per_reply = 0
    assert "Cannot reach" in finish(start())["error"]


@pytest.mark.parametrize(
    ("refusal", "words"),
    [((403, "GatedRepo"), "Accept its terms"), ((403, ""), "refused"), ((503, ""), "Wait, then")],
)
def test_a_refusal_names_its_cause(hub, start, refusal, words):
    hub.repos[PACK].refusal = refusal
    assert words in finish(start())["error"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "someone/typo"}, "Check the name"),
        ({"model": "some--one/x"}, "not a valid repository name"),
        ({"model": f"{PACK}@v9"}, "revision"),
        ({"model": "someone/gguf:Q8_0"}, "no GGUF file for Q8_0"),
        ({"drafter": "someone/typo"}, "Check the name"),
        ({"setup": "store.machine.total_memory = lambda: 10**9"}, "of memory"),
        (
            {"setup": "import shutil; shutil.disk_usage = lambda _: type('', (), dict(free=9))"},
            "of disk space",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_any_download(hub, start, options, words):
    hub.repos["someone/gguf"] = Repo("b" * 40, {"model.gguf": b"GGUF"})
    error = finish(start(**options))["error"]
    assert words in error
    assert ("--model demo" in error) == (
        options.get("model", "clover") == "clover" and "drafter" not in options
    )
    assert not hub.downloads


def test_a_disk_that_fills_up_midway_is_named(start):
    setup = "def full(*_): raise OSError(28, 'No space left on device')\nhub._append_the_rest = full"
    assert "filled up" in finish(start(setup=setup))["error"]


def test_an_unreachable_hub_is_named(hub, start):
    hub.stop()
    error = finish(start())["error"]
    assert "Cannot reach http://127.0.0.1" in error
    assert "--model demo" in error


def test_without_its_default_drafter_the_model_still_starts(hub, start):
    hub.repos[DRAFTER].refusal = (403, "GatedRepo")
    result = finish(start())
    assert result["drafter"] is None
    assert contents(result["model"]) == hub.repos[PACK].files
    assert f"without the drafter, so replies will be slower. {DRAFTER} is gated" in result["stderr"]


def test_folders_are_used_where_they_are(monkeypatch):
    monkeypatch.chdir(DRAFTERS_MINI / "target")
    assert resolve(".", "../dflash2/") == ResolvedModel("target", Path.cwd(), Path.cwd().parent / "dflash2")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("clovr", "Give `clover`"),
        ("", "Give `clover`"),
        ("./absent", "no model, folder or file"),
        ("~nobody-at-all/x", "no model, folder or file"),
        pytest.param("x" * 5000, "no model, folder or file", id="too long"),
        ("folder/model.gguf", "no model, folder or file"),
        (str(CLOVER_MINI), "config.json"),
        (__file__, "config.json"),
    ],
)
def test_a_mistyped_model_says_what_to_give(model, words):
    with pytest.raises(CloverError, match=words):
        resolve(model, None)


@pytest.fixture
def demo(monkeypatch, tmp_path):
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path / "home"))
    folders = DRAFTERS_MINI / "target", DRAFTERS_MINI / "dflash2"
    monkeypatch.setitem(NAMED_MODELS, "demo", NamedModel(*(Published(str(folder)) for folder in folders)))
    return folders


def test_the_demo_is_a_model_with_its_drafter(demo):
    assert resolve("demo", None) == ResolvedModel("demo", *demo)
    assert resolve("demo", "none").drafter is None


def test_a_tuned_drafter_replaces_only_the_names_own(demo, tmp_path, caplog):
    folder = tuned.tuned_folder(*demo)
    tuned.install(shutil.copytree(demo[1], tmp_path / "built"), folder, {})
    with caplog.at_level(logging.INFO, "clover_serve"):
        assert resolve("demo", None).drafter == folder
    assert f"Using the tuned drafter in {folder}" in caplog.text
    assert resolve("demo", str(demo[1])).drafter == demo[1]
    assert resolve(str(demo[0]), f"tuned/{folder.name}").drafter == folder


def test_on_a_mac_a_model_beyond_the_gpus_share_is_read_from_disk_if_the_rest_fits(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 16 * 2**30})
    assert "can give it 17.2 GB" in check_memory("small", 14 * 10**9)
    assert "disk" not in check_memory("small", 14 * 10**9)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 11_400_000_000})
    told = check_memory("clover", 19_510_000_000)
    assert all(words in told for words in ("needs at least 20.5 GB", "will be read from disk"))
    with pytest.raises(CloverError, match=r"needs at least 13\.5 GB"):
        check_memory("huge", 100 * 10**9)


def test_a_model_that_does_not_fit_is_downloaded_unless_it_has_no_experts(hub, start):
    setup = "store.machine.total_memory = lambda: 10**9 + 500_000"
    hub.repos["someone/dense"] = Repo("b" * 40, {"config.json": b"{}", "model.safetensors": bytes(10**6)})
    assert "so it was not downloaded" in finish(start(model="someone/dense", setup=setup))["error"]
    assert not [download for download in hub.downloads if "safetensors" in str(download)]
    assert finish(start(drafter="none", setup=setup))["name"] == "clover"


SHOW_WAITS = """
import threading, time, types
class Event(threading.Event):
    def wait(self, seconds):
        print("waits", seconds, file=sys.stderr)
hub.threading = types.SimpleNamespace(Event=Event, Lock=threading.Lock)
time.time = lambda: 0
"""


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        (SHARD, {"Retry-After": "42"}),
        ("6648e47bf", {"RateLimit": '"api";r=0;t=42'}),
        ("config.json", {"Retry-After": "Thu, 01 Jan 1970 00:00:42 GMT"}),
    ],
)
def test_a_download_waits_as_long_as_the_hub_asks(hub, start, path, headers):
    hub.limited, hub.limit_headers = path, headers
    result = finish(start(drafter="none", setup=SHOW_WAITS))
    assert "waits 42\n" in result["stderr"]
    assert contents(result["model"]) == hub.repos[PACK].files


def test_a_wait_of_hours_is_left_to_the_user(hub, start):
    hub.limited, hub.limit_headers = SHARD, {"Retry-After": "7200"}
    assert "Wait 120 min" in finish(start())["error"]


def test_a_named_model_that_fits_only_without_its_drafter_is_refused_before_any_download(hub, start):
    hub.publish(NAMED_MODELS["qwen3.8-27b"].pack.source, DRAFTERS_MINI / "target")
    setup = "store.machine.total_memory = lambda: 16 * 2**30"  # a 24 GB Mac's share
    error = finish(start("qwen3.8-27b", setup=setup))["error"]
    assert "--drafter none" in error and "clover-serve qwen3.5-9b" in error
    assert not hub.downloads
