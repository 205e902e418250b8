"""Models that other programs hold, drafters for any model that fits, and stored files that are damaged."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import clover_serve
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.cli import main
from clover_serve.cli.options import child_flags
from clover_serve.cli.parsing import parse
from clover_serve.convert.gguf import import_once, vocabulary
from clover_serve.engine.startup.kernel_times import load_times, record_file
from clover_serve.frontend.loading import load_template
from clover_serve.store import hub, tuned
from clover_serve.store.inventory import entries
from clover_serve.store.locate import locate, locate_mmproj
from clover_serve.store.names import NAMED_MODELS
from clover_serve.store.receipts import Receipt
from clover_serve.store.removal import remove
from clover_serve.store.resolve import ResolvedModel, resolve
from clover_serve.store.stored import find_stored, stored_models
from clover_serve.util.errors import CloverError
from clover_serve.util.files import locked
from clover_serve.weights.catalogue import CATALOGUE, NamedModel, Published
from tests.released.stored import STORED
from tests.support.gguf_files import target_file, text_config, write_gguf
from tests.support.stack import CLOVER, PACK, QWEN
from tests.support.stack import DFLASH2 as DRAFTER

DFLASH2 = NAMED_MODELS["clover"].drafter.source
COMMIT = "c" * 40
NESTED = "[" * 100_000 + "]" * 100_000


pytestmark = pytest.mark.usefixtures("machine")


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "M-Q4_0.gguf", *target_file(QWEN))


def in_hub_cache(source, folder):
    repo, _, commit = source.partition("@")
    storage = Path.home() / "hub" / f"models--{repo.replace('/', '--')}"
    snapshot = shutil.copytree(folder, storage / "snapshots" / (commit or COMMIT))
    if not commit:
        (storage / "refs").mkdir()
        (storage / "refs" / "main").write_text(COMMIT)
    return snapshot


def in_lm_studio(repo, folder):
    return shutil.copytree(folder, Path.home() / ".lmstudio" / "models" / repo)


def in_ollama(name, file, layer="model"):
    root, digest = Path.home() / "ollama", hashlib.sha256(name.encode()).hexdigest()
    manifest, blob = root / "manifests" / name, root / "blobs" / f"sha256-{digest}"
    for path in (manifest, blob):
        path.parent.mkdir(parents=True, exist_ok=True)
    entry = {"mediaType": f"application/vnd.ollama.image.{layer}", "digest": f"sha256:{digest}"}
    manifest.write_text(json.dumps({"layers": [entry | {"size": file.stat().st_size}]}))
    return shutil.copyfile(file, blob)


def listed():
    return {entry.name: entry.state for entry in entries() if entry.state.startswith(("in ", "unfinished"))}


def others_files():
    paths = (path for path in Path.home().rglob("*") if Path.home() / "home" not in (path, *path.parents))
    return {path: path.stat().st_mtime_ns for path in paths}


def test_what_list_shows_is_served_with_no_download_and_never_changed(gguf):
    places = {
        "a/pack": ("Hugging Face", in_hub_cache("a/pack", PACK)),
        f"a/old@{COMMIT}": ("Hugging Face", in_hub_cache(f"a/old@{COMMIT}", QWEN)),
        "b/pack": ("LM Studio", in_lm_studio("b/pack", PACK)),
        "b/gguf:M-Q4_0": ("LM Studio", in_lm_studio("b/gguf", gguf.parent) / gguf.name),
        "qwen3.6:latest": ("Ollama", in_ollama("registry.ollama.ai/library/qwen3.6/latest", gguf)),
        "hf.co/c/gguf:Q4_0": ("Ollama", in_ollama("hf.co/c/gguf/Q4_0", gguf)),
    }
    (in_lm_studio("b/cut", PACK) / "model-00002-of-00002.safetensors").unlink()
    (in_lm_studio("b/llama", PACK) / "config.json").write_text('{"model_type": "llama"}')
    in_ollama("registry.ollama.ai/library/cut/latest", gguf).write_bytes(gguf.read_bytes()[:9999])
    (Path.home() / "ollama/manifests/hf.co/c/gguf/broken").write_text(NESTED)
    before = others_files()

    assert listed() == {name: f"in {holder}" for name, (holder, _) in places.items()}
    for name, (holder, path) in places.items():
        assert locate(name, "model").path == path
        with pytest.raises(CloverError, match=f"belongs to {holder}, and is never deleted"):
            remove(name, print)
    for typed, name in {"hf.co/B/gguf:q4_0": "b/gguf:M-Q4_0", "c/gguf:Q4_0": "hf.co/c/gguf:Q4_0"}.items():
        assert locate(typed, "model").path == places[name][1]
    for name in ("b/cut", "a/old", f"b/pack@{COMMIT}", "b/gguf:Q8_0"):
        with pytest.raises(CloverError, match="Asked the Hub"):
            locate(name, "model")

    pack = resolve("qwen3.6", None).model
    assert resolve(str(places["qwen3.6:latest"][1]), None).model == pack
    remove("qwen3.6", print)
    assert not pack.exists()
    assert others_files() == before


def test_a_named_model_uses_another_programs_copy():
    model, drafter = (
        in_lm_studio(NAMED_MODELS["clover"].pack.source.partition("@")[0], PACK),
        in_hub_cache(DFLASH2, DRAFTER),
    )
    assert resolve("clover", None) == ResolvedModel("clover", model, drafter)
    assert listed()["clover"] == "in LM Studio"


def test_a_tower_is_found_beside_another_programs_model(gguf):
    tower = shutil.copy(gguf, in_lm_studio("b/gguf", gguf.parent) / "mmproj-F16.gguf")
    assert locate_mmproj("b/gguf").path == tower
    projector = in_ollama("registry.ollama.ai/me/qwen/35b", gguf, "projector")
    assert locate_mmproj("me/qwen:35b").path == projector


def test_a_local_model_gets_the_drafter_only_if_it_is_stored_and_fits(gguf, monkeypatch, caplog, tmp_path):
    assert resolve(str(QWEN), None).drafter is None
    assert not caplog.text
    shape = text_config(QWEN) | {"model_type": "qwen3_5_moe"}
    monkeypatch.setitem(
        CATALOGUE, "mini", NamedModel(Published("a/mini", shape=shape), CATALOGUE["clover"].drafter)
    )
    assert resolve(str(QWEN), None).drafter is None
    assert caplog.text.endswith(f"clover-serve pull {DFLASH2}\n") and "Asked the Hub" not in caplog.text

    drafter = in_hub_cache(DFLASH2, DRAFTER)
    assert resolve(str(QWEN), None).drafter == resolve(str(gguf), None).drafter == drafter
    with clover_serve.load(QWEN, kernels="reference", context=64) as model:  # its own head still drafts
        assert {"dflash", "mtp"} <= set(model._loaded.engine.info.modes)
    flags = child_flags(parse(["bench"]), resolve(str(QWEN), None))
    assert flags == [f"--model={QWEN}", "--decode=auto"]  # so it does under `bench` and `eval` too
    assert (
        resolve(str(QWEN), "none").drafter is resolve(NAMED_MODELS["demo"].pack.source, None).drafter is None
    )
    tuned.install(
        shutil.copytree(DRAFTER, tmp_path / "built"), folder := tuned.tuned_folder(QWEN, drafter), {}
    )
    assert resolve(str(QWEN), None).drafter == folder


def test_an_adapter_alone_is_called_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(CloverError, match=r"is a LoRA adapter.*mlx_lm\.fuse"):
        resolve(str(tmp_path), None)


def test_an_unfinished_tuning_run_is_listed_and_removed_unless_it_runs(tmp_path):
    (run := tmp_path / "home" / "tuning" / "abc" / "drafter").mkdir(parents=True)
    assert listed() == {"tuning/abc": "unfinished"}
    with locked(tmp_path / "home/tuning/lock", ""), pytest.raises(CloverError, match="is running"):
        remove("tuning/abc", print)
    remove("tuning/abc", print)
    assert not run.parent.exists()


@pytest.mark.parametrize("text", ["", "{}", "[]", "1", NESTED, '{"format":' * 900 + "1" + "}" * 900], ids=len)
def test_a_damaged_record_counts_as_absent(tmp_path, text, caplog):
    Receipt("a/b", tmp_path / "snapshots" / COMMIT, {"a": 1}).write()
    for path in (*tmp_path.glob("home/downloads/*"), record_file()):
        path.write_text(text)
    assert (Receipt.read("a/b"), load_times()) == (None, {})
    for name in (tuned.CONFIG, tuned.RECORD):
        built = shutil.copytree(DRAFTER, tmp_path / name)
        tuned.install(built, folder := tuned.tuned_folder(QWEN, DRAFTER), {})
        (folder / name).write_text(text)
        assert tuned.tuned_drafter(QWEN, DRAFTER) is None
    assert caplog.text.count("Ignoring the tuned drafter") == 2
    assert main(["list"]) == 0


@pytest.fixture
def clover_gguf(tmp_path):
    """With no chat template, as the published ones."""
    metadata, tensors = target_file(CLOVER, upstream=False)
    return write_gguf(tmp_path / "clover.gguf", metadata | {"tokenizer.chat_template": None}, tensors)


def test_a_clover_gguf_gets_clovers_template_once(clover_gguf, monkeypatch, caplog):
    pack, asked = import_once(clover_gguf), []
    tokenizer, source = Tokenizer.load(pack), (CLOVER / "chat_template.jinja")
    assert load_template(pack, tokenizer, source) and "fetched" not in caplog.text
    assert load_template(pack, tokenizer) is None
    assert "could not be fetched" in caplog.text
    monkeypatch.setattr(hub, "read_file", lambda *where: asked.append(where) or source.read_bytes())
    assert load_template(pack, tokenizer) and load_template(pack, tokenizer)
    assert asked == [(*NAMED_MODELS["clover"].pack.source.split("@"), "chat_template.jinja")]


def test_clovers_import_splits_words_as_clover_does_even_if_the_release_made_it(
    clover_gguf, monkeypatch, tmp_path
):
    def pattern(folder):
        return json.loads((folder / "tokenizer.json").read_bytes())["pre_tokenizer"]["pretokenizers"][0][
            "pattern"
        ]

    with monkeypatch.context() as patch:
        patch.setattr(vocabulary, "CLOVER_WORDS", vocabulary.QWEN_WORDS)
        own = shutil.copytree(pack := import_once(clover_gguf), tmp_path / "own")
    assert pattern(resolve(str(own), None).model) == pattern(CLOVER)
    assert pattern(resolve(str(clover_gguf), None).model) == pattern(CLOVER)
    assert main(["pull", str(pack)]) == 0  # its checksums follow
    remove(str(clover_gguf), print)
    assert pattern(import_once(clover_gguf)) == pattern(CLOVER)


@pytest.mark.parametrize("damage", ["cut", "empty", "missing"])
@pytest.mark.parametrize(
    "name", ["model-00002-of-00002.safetensors", "config.json", "tokenizer.json", "M-Q4_0.gguf"]
)
def test_a_damaged_model_is_not_offered(gguf, name, damage):
    path = in_lm_studio("b/model", gguf.parent if name == gguf.name else PACK) / name
    assert len(stored_models()) == 2
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[: len(data) * 3 // 4] if damage == "cut" else b"")
    assert [model.name for model in stored_models()] == ["demo"]


def test_a_listed_name_is_found_in_any_spelling(gguf):
    pack, blob = in_lm_studio("B/Pack", PACK), in_ollama("registry.ollama.ai/library/qwen3.6/latest", gguf)
    assert [find_stored(name).path for name in ("b/pack:latest", "Qwen3.6")] == [pack, blob]
    assert find_stored("DEMO").name == "demo"
    assert not any(map(find_stored, ("gpt-5", "clover", "a/b", "", str(PACK))))


def test_conversations_on_disk_are_listed_and_removed(tmp_path):
    remove("conversations", print)
    folder = shutil.copytree(STORED / "home" / "conversations", tmp_path / "home" / "conversations")
    assert "conversations" in [entry.name for entry in entries()]
    remove("conversations", print)
    assert not list(folder.iterdir())
