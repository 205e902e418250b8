"""`pull`, `list`, `rm` and `convert` against a stand-in Hub."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from huggingface_hub import scan_cache_dir

from clover_serve.store.in_use import InUse
from clover_serve.store.names import NAMED_MODELS
from clover_serve.store.resolve import resolve
from tests.support.fake_hub import FakeHub, Repo
from tests.support.gguf_files import drafter_file, target_file, write_gguf
from tests.support.paths import CLOVER_MINI, DRAFTERS_MINI
from tests.support.stack import open_checkpoint

DFLASH2 = NAMED_MODELS["clover"].drafter.source
CLOVER, QWEN = (NAMED_MODELS[name].pack.source for name in ("clover", "qwen3.6-35b-a3b"))
PACK, DRAFTER = CLOVER.partition("@")[0], DFLASH2.partition("@")[0]
SHARD = "model-00001-of-00002.safetensors"

# huggingface_hub reads its settings at import, so the verbs run in a process of their own, one to a test.
RUNNER = """
import contextlib, io, json, logging, sys
from clover_serve.cli import main
from clover_serve.store import hub
hub.RETRY_DELAYS = (0, 0)
for line in sys.stdin:
    logging.getLogger("clover_serve").handlers.clear()
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        status = main(json.loads(line))
    print(json.dumps([status, text.getvalue()]), flush=True)
"""


@pytest.fixture
def hub():
    hub = FakeHub()
    hub.publish(CLOVER, CLOVER_MINI / "pack-kapitsa")
    hub.publish(QWEN, DRAFTERS_MINI / "target")
    hub.publish(DFLASH2, DRAFTERS_MINI / "dflash2")
    yield hub
    hub.stop()


@pytest.fixture
def cli(hub, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RUNNER], env=hub.environment(tmp_path), **pipes) as process:

        def cli(*words, status=0):
            print(json.dumps(list(map(str, words))), file=process.stdin, flush=True)
            actual, text = json.loads(process.stdout.readline())
            assert actual == status, text
            return text

        yield cli


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hf" / "hub"


def snapshot(cache, repo=PACK):
    return next((cache / f"models--{repo.replace('/', '--')}" / "snapshots").iterdir())


def weights_in(cache, repo):
    return list(cache.glob(f"models--{repo.replace('/', '--')}/blobs/{'?' * 64}*"))


def row(cli, name):
    return " ".join(next(line for line in cli("list").splitlines() if line.endswith(f" {name}")).split())


def test_pull_says_what_it_will_do_then_list_shows_it_and_rm_takes_it_all_back(hub, cli, cache, tmp_path):
    plan = cli("pull", "clover", "--dry-run")
    assert f"Model: {PACK} at 5eb76824edaa, 9 files, 1.1 MB, 1.1 MB to download" in plan
    assert all(words in plan for words in (f"Drafter: {DRAFTER}", "of memory", "2.0 MB of disk space"))
    assert not hub.downloads
    assert row(cli, "clover") == "- not downloaded model clover"

    hub.hiccups = 2
    assert cli("pull", "clover").startswith(plan[:100])
    assert row(cli, "clover") == "1.1 MB ready model clover"
    assert row(cli, DFLASH2) == f"0.9 MB ready drafter {DFLASH2}"
    assert {json.loads(path.read_text())["format"] for path in tmp_path.glob("home/downloads/*")} == {1}

    assert cli("rm", "clover") == f"Removed {CLOVER} (1.1 MB).\nRemoved {DFLASH2} (0.9 MB).\n"
    assert not [*cache.glob("models*"), *tmp_path.glob("home/downloads/*")]
    assert "not in the store" in cli("rm", "clover", status=1)


def test_a_drafter_stays_until_its_last_model_goes(cli, cache):
    cli("pull", "clover")
    cli("pull", "qwen3.6-35b-a3b")
    assert "is the drafter of clover and qwen3.6-35b-a3b" in cli("rm", DFLASH2, status=1)
    assert "Kept the drafter" in cli("rm", "clover")
    assert {repo.repo_id for repo in scan_cache_dir(cache).repos} == {QWEN, DRAFTER}
    cli("rm", "qwen3.6-35b-a3b")
    assert not scan_cache_dir(cache).repos


def test_files_that_two_names_share_go_with_the_second(cli, cache):
    cli("pull", "clover", "--drafter", "none")
    cli("pull", PACK)
    cli("rm", "clover")
    assert "ready" in row(cli, PACK)
    cli("rm", PACK)
    assert not scan_cache_dir(cache).repos


def test_what_other_programs_fetched_is_left(hub, cli, cache):
    cli("pull", "clover")
    ours, drafter = snapshot(cache), snapshot(cache, DRAFTER)
    theirs = ours.with_name("b" * 40)
    theirs.mkdir()
    (theirs / SHARD).symlink_to((ours / SHARD).readlink())
    (drafter.parent.parent / "refs" / "main").write_text(drafter.name)
    assert "another program also fetched that revision" in cli("rm", "clover")
    assert not ours.exists()
    assert [path.read_bytes() for path in theirs.parent.parent.glob("blobs/*")] == [
        hub.repos[PACK].files[SHARD]
    ]
    assert not scan_cache_dir(cache).warnings

    shutil.rmtree(drafter.parent.parent / "refs")  # a download at a pinned revision leaves no ref
    cli("pull", "clover")
    cli("rm", "clover")
    assert (drafter / "model.safetensors").read_bytes() == hub.repos[DRAFTER].files["model.safetensors"]


def test_a_part_is_listed_resumed_at_its_commit_and_removed(hub, cli, cache):
    hub.bytes_per_reply = 0
    cli("pull", QWEN, status=1)
    assert "partial, of 3.5 MB" in row(cli, "qwen3.6-35b-a3b")
    hub.requests.clear()
    cli("pull", QWEN, status=1)
    assert hub.requests[0].endswith(f"/revision/{hub.repos[QWEN].commit}")
    assert list(cache.rglob("*.incomplete"))
    cli("rm", "qwen3.6-35b-a3b")
    assert not list(cache.glob("models*"))


def test_rm_takes_a_tuned_drafter_but_nothing_of_the_users(cli, tmp_path):
    mine = shutil.copytree(DRAFTERS_MINI / "dflash2", tmp_path / "mine")
    tuned = shutil.copytree(mine, tmp_path / "home" / "tuned" / "a-b")
    (tuned / "tuning.json").write_text("{}")
    (tuned.parent / "link").symlink_to(mine)
    assert row(cli, "tuned/a-b") == "0.9 MB ready tuned drafter tuned/a-b"
    for name in (
        mine,
        mine / "config.json",
        "tuned/link",
        "tuned/../../mine",
        "tuned/",
        "tuned/..",
        "",
        "demo",
    ):
        cli("rm", name, status=1)
    cli("rm", "tuned/a-b")
    assert not tuned.exists()
    assert len(list(mine.iterdir())) == 2


def test_pull_finds_and_mends_damage_that_keeps_a_files_size(hub, cli, cache):
    cli("pull", "clover")
    for name in (SHARD, "tokenizer.json"):
        (snapshot(cache) / name).write_bytes(hub.repos[PACK].files[name][::-1])
    hub.downloads.clear()
    assert f"{SHARD} is not as published" in cli("pull", "clover")
    assert sorted(name for name, _ in hub.downloads) == [SHARD, "tokenizer.json"]
    assert {path.name: path.read_bytes() for path in snapshot(cache).iterdir()} == hub.repos[PACK].files


def test_pull_changes_no_file_that_another_program_fetched(cli, cache, tmp_path):
    cli("pull", "clover", "--drafter", "none")
    shutil.rmtree(tmp_path / "home" / "downloads")  # with no receipt, the files are someone else's
    edited, shard = snapshot(cache) / "generation_config.json", snapshot(cache) / SHARD
    edited.write_text("{}")
    cli("pull", "clover")
    shard.write_bytes(b"theirs")
    assert "--force-download" in cli("pull", "clover", status=1)
    assert (edited.read_text(), shard.read_bytes()) == ("{}", b"theirs")


def test_the_publishers_checksums_are_held_against_the_files(hub, cli, cache, tmp_path):
    files = hub.repos[PACK].files
    hub.damages_file = "tokenizer.json"
    assert "tokenizer.json was damaged" in cli("pull", "clover", status=1)
    hub.damages_file = None
    cli("rm", "clover")
    files["chat_template.jinja"] += b"\n"
    assert "The publisher changed chat_template.jinja" in cli("pull", "clover")

    hub.repos["a/b"] = Repo("b" * 40, files | {SHARD: b"other"})
    sums = f"\ufeff{hashlib.sha256(b'other').hexdigest().upper()} *./x.gguf\r\n".encode()
    gguf = write_gguf(tmp_path / "x.gguf", *target_file(DRAFTERS_MINI / "target")).read_bytes()
    hub.repos["a/gguf"] = Repo("b" * 40, {"x.gguf": gguf, "SHA256SUMS": sums})
    hub.downloads.clear()
    assert f"lists a checksum for {SHARD}" in cli("pull", "a/b", status=1)
    assert "lists a checksum for x.gguf" in cli("pull", "a/gguf", status=1)
    assert SHARD not in dict(hub.downloads)
    assert not weights_in(cache, "a/gguf")


def test_pull_checks_a_folder_and_changes_nothing(cli, tmp_path):
    folder = shutil.copytree(CLOVER_MINI / "pack-kapitsa", tmp_path / "pack")
    assert "Checking 8 files" in cli("pull", folder)
    (folder / SHARD).write_bytes(changed := (folder / SHARD).read_bytes()[:-4] + b"mine")
    assert f"the checksum of {SHARD} is not as listed" in cli("pull", folder, status=1)
    assert (folder / SHARD).read_bytes() == changed
    (folder / SHARD).unlink()
    assert SHARD in cli("pull", folder, status=1)


def test_each_of_the_hubs_refusals_has_its_own_advice(hub, cli):
    for refusal, words in [
        ((402, "EgressLimitReached"), "download allowance"),
        ((403, "Access to this resource is disabled."), "has disabled"),
        ((401, "Invalid credentials in Authorization header"), "does not accept your token"),
        ((429, ""), "Wait, then"),
    ]:
        hub.repos[PACK].refusal = refusal
        assert words in cli("pull", "clover", status=1)


def test_receipts_of_other_versions_and_damaged_ones(hub, cli, cache, tmp_path):
    cli("pull", PACK)
    (path,) = tmp_path.glob("home/downloads/*")
    receipt = json.loads(path.read_text())
    path.write_text(json.dumps(receipt | {"format": 2}))
    assert "A newer clover-serve" in cli("rm", PACK, status=1)
    for damage in ({"sizes": {"../x": 1}}, {"sizes": []}, {"folder": str(tmp_path)}, {"format": "x"}):
        path.write_text(json.dumps(receipt | damage))
        assert "not in the store" in cli("rm", PACK, status=1)
    path.write_text(json.dumps({key: receipt[key] for key in ("folder", "sizes")}))
    assert "ready" in row(cli, PACK)
    cli("rm", PACK)
    assert not list(cache.glob("models*"))


def test_convert_reads_the_hub_but_fetches_no_weights_that_it_cannot_use(hub, cli, tmp_path):
    assert "already quantized" in cli("convert", PACK, tmp_path / "out", status=1)
    assert SHARD not in dict(hub.downloads)
    (tmp_path / "text.txt").write_text("The bees return to the hive at dusk. " * 8)
    cli("convert", "clover", tmp_path / "small", "--recipe", "24gb", "--calibrate", tmp_path / "text.txt")
    assert json.loads((tmp_path / "small" / "conversion.json").read_text())["source"] == PACK
    hub.publish("a/b", CLOVER_MINI / "hf").files |= {"LICENSE": b"terms", "ATTRIBUTIONS.md": b"thanks"}
    cli("convert", "a/b", tmp_path / "out")
    record = json.loads((tmp_path / "out" / "conversion.json").read_text())
    assert (record["source"], record["revision"]) == ("a/b", "a" * 40)
    assert (tmp_path / "out" / "LICENSE").read_bytes() == b"terms"
    assert "ATTRIBUTIONS.md" in record["files"]


def test_a_split_gguf_and_its_drafter_are_fetched_imported_and_removed(hub, cli, cache, tmp_path):
    (folder := tmp_path / "files").mkdir()
    write_gguf(folder / "m-F32.gguf", *target_file(DRAFTERS_MINI / "target"), split_max_tensors=50)
    parts = {f"F32/{path.name}": path.read_bytes() for path in folder.iterdir()}
    drafter = write_gguf(folder / "m-DFlash-F32.gguf", *drafter_file(DRAFTERS_MINI / "dflash2"))
    hub.repos["a/b"] = Repo("b" * 40, parts | {drafter.name: drafter.read_bytes(), "m-Q8_0.gguf": b"other"})
    cli("pull", "a/b:F32")
    assert len(parts) > 1
    assert dict(hub.downloads).keys() == parts.keys()
    cli("pull", "a/b:m-f32", "--drafter", "a/b:DFlash")
    assert len(list(tmp_path.glob("home/imports/*"))) == 2
    assert " import " not in cli("list")  # each is in its download's row
    cli("rm", "a/b:DFlash", "a/b:F32")
    assert len(list(tmp_path.glob("home/imports/*"))) == 1
    cli("rm", "a/b:m-f32")
    assert not [*cache.glob("models*"), *tmp_path.glob("home/imports/*")]


def test_gguf_files_are_imported_once_and_rm_takes_only_the_import(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path / "home"))
    model = write_gguf(tmp_path / "mine.gguf", *target_file(DRAFTERS_MINI / "target"))
    drafter = write_gguf(tmp_path / "drafter.gguf", *drafter_file(DRAFTERS_MINI / "dflash2"))
    resolved = resolve(str(model), str(drafter))
    assert resolved.name == "mine"
    assert open_checkpoint(resolved.model, "reference", resolved.drafter).dflash
    assert resolve(str(model), str(drafter)) == resolved
    cli("rm", model)
    assert [path.exists() for path in (model, resolved.model, resolved.drafter)] == [True, False, True]
    assert "is your own" in cli("rm", model, status=1)


def test_a_repository_brings_the_subfolders_that_it_names_and_the_drafter_that_fits(
    hub, cli, cache, tmp_path
):
    files = hub.publish("some/optiq", DRAFTERS_MINI / "target").files
    real_shape = {"hidden_size": 2048, "vocab_size": 248320, "num_hidden_layers": 40}
    config = {"model_type": "qwen3_5_moe", "text_config": real_shape, "mtp_file": "optiq/mtp.safetensors"}
    files["config.json"] = json.dumps(config).encode()
    files["model.safetensors.index.json"] = json.dumps({"weight_map": {"a": "optiq/v.safetensors"}}).encode()
    files |= {f"{name}.safetensors": name.encode() for name in ("optiq/mtp", "optiq/v", "8bit/model")}
    cli("pull", "hf.co/some/optiq")
    assert sorted(path.name for path in snapshot(cache, "some/optiq").glob("*/*")) == [
        "mtp.safetensors",
        "v.safetensors",
    ]
    assert "ready" in row(cli, DFLASH2)

    [receipt] = tmp_path.glob("home/downloads/some*")  # as the first release left it
    values = json.loads(receipt.read_text())
    del values["sizes"]["optiq/mtp.safetensors"], values["hashes"]["optiq/mtp.safetensors"]
    receipt.write_text(json.dumps(values))
    (head := snapshot(cache, "some/optiq") / "optiq/mtp.safetensors").unlink()
    cli("pull", "some/optiq")
    assert head.exists()
    assert "Removed some/optiq" in cli("rm", "hf.co/some/optiq")

    files["config.json"] = json.dumps(config | {"quantization_config": {"quant_method": "awq"}}).encode()
    hub.downloads.clear()
    assert "AWQ" in cli("pull", "some/optiq", status=1)
    assert not [name for name, _ in hub.downloads if name.endswith(".safetensors")]


@pytest.mark.parametrize("by_a_release", [False, True])
def test_downloads_survive_hf_cache_prune(hub, cli, cache, tmp_path, by_a_release):
    def prune():
        command = [Path(sys.executable).with_name("hf"), "cache", "prune", "--yes"]
        env = hub.environment(tmp_path) | {"HF_HUB_OFFLINE": "1"}
        subprocess.run(command, env=env, check=True, capture_output=True)

    cli("pull", "clover")
    if by_a_release:
        for refs in cache.glob("*/refs"):
            shutil.rmtree(refs)
        cli("list")
    prune()
    assert "ready" in row(cli, "clover") and "ready" in row(cli, DFLASH2)
    assert not scan_cache_dir(cache).warnings


@pytest.mark.parametrize("through_the_link", [True, False])
def test_no_pull_undoes_an_edit(hub, cli, cache, through_the_link):
    cli("pull", "clover", "--drafter", "none")
    folder, published = snapshot(cache), hub.repos[PACK].files
    edits = {
        "config.json": published["config.json"] + b"\n\n",
        "generation_config.json": '{"top_k": 7}'.encode("utf-16"),
        "chat_template.jinja": published["chat_template.jinja"].swapcase(),
    }
    for name, data in edits.items():
        if not through_the_link:  # as editors that save to a new file do
            (folder / name).unlink()
        (folder / name).write_bytes(data)
    assert "Kept your changes" in cli("pull", "clover", "--drafter", "none")
    (folder / SHARD).write_bytes(b"cut")
    cli("pull", "clover", "--drafter", "none")
    hub.repos[PACK].commit = "b" * 40
    cli("pull", PACK)
    for place, files in ((folder, published | edits), (folder.with_name("b" * 40), published)):
        assert {path.name: path.read_bytes() for path in place.iterdir()} == files


def test_a_file_that_is_deleted_or_broken_is_fetched_again_and_the_broken_one_is_kept(
    hub, cli, cache, tmp_path
):
    cli("pull", "clover")
    template, config = snapshot(cache) / "chat_template.jinja", snapshot(cache) / "config.json"
    template.write_bytes(template.read_bytes().swapcase())
    template.unlink()
    config.write_text(slip := '{"mine": 1,}')
    cli("pull", "clover")
    assert {path.name: path.read_bytes() for path in snapshot(cache).iterdir()} == hub.repos[PACK].files
    assert [path.read_text() for path in tmp_path.glob("home/replaced/*/*")] == [slip]


def test_rm_leaves_what_is_being_served(hub, cli, cache, tmp_path):
    gguf = write_gguf(tmp_path / "m.gguf", *target_file(DRAFTERS_MINI / "target"))
    hub.repos["a/b"] = Repo("b" * 40, {"m.gguf": gguf.read_bytes()})
    for name in ("clover", "a/b", gguf):
        cli("pull", name)
    imports, before = list(tmp_path.glob("home/imports/*/")), cli("list")
    model, drafter = InUse(snapshot(cache), *imports), InUse(snapshot(cache, DRAFTER))
    for name in ("clover", "a/b", gguf, f"imports/{imports[0].name}"):
        assert "is being served" in cli("rm", name, status=1)
    assert cli("list") == before
    model.release()
    assert "Kept the drafter" in cli("rm", "clover", "a/b", gguf)
    del drafter
    cli("rm", DFLASH2)
    assert not [*cache.glob("models*"), *tmp_path.glob("home/imports/*/")]


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"general.architecture": "llama"}, {}, "has the architecture 'llama'"),
        ({"tokenizer.ggml.pre": "other"}, {}, "tokenizer.ggml.pre"),
        ({}, {"blk.0.new.weight": np.zeros(4, np.float32)}, "blk.0.new.weight"),
        ({}, {"output.weight": (np.zeros((1, 292), np.uint8), GGMLQuantizationType.Q8_K)}, "as Q8_K"),
    ],
)
def test_a_gguf_that_cannot_be_read_is_refused_from_its_header(
    hub, cli, cache, tmp_path, keys, tensors, words
):
    metadata, good = target_file(DRAFTERS_MINI / "target")
    data = write_gguf(tmp_path / "m.gguf", metadata | keys, good | tensors).read_bytes()
    hub.repos["a/b"] = Repo("b" * 40, {"m.gguf": data})
    hub.bytes_per_reply = len(data) // 10  # reading any further would fail
    for flags in (["--dry-run"], []):
        assert words in cli("pull", "a/b", *flags, status=1)
    assert not list(cache.glob("models*"))
