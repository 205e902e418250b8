"""What the releases kept in the cache folder moves to the data folder, and is still used."""

import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from clover_serve.clients.agents import hermes, openclaw
from clover_serve.clients.agents.base import ServerDetails
from clover_serve.store.inventory import entries
from clover_serve.store.resolve import resolve
from clover_serve.util import home
from clover_serve.util.home import clover_home, data_folder, data_home, path_before_migration
from tests.released.stored import STORED, WEIGHTS_DATE, restore

SERVER = ServerDetails("http://127.0.0.1:1", "key", "name", 70_000)


@pytest.fixture(params=["darwin", "linux"])
def old_home(request, tmp_path, monkeypatch):
    """The first release's, in its default place."""
    monkeypatch.setattr(home, "sys", SimpleNamespace(platform=request.param))
    for name in ("CLOVER_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    restore(tmp_path)
    clover_home().parent.mkdir(parents=True)
    folder = (tmp_path / "home").rename(clover_home())
    settings = folder / "agents/v1/openclaw/openclaw.json"
    settings.write_text(settings.read_text().replace(str(tmp_path / "home"), str(folder)))
    return folder


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def across_disks(monkeypatch):
    rename = Path.rename

    def within_a_disk(path, target):
        if path.is_relative_to(data_home()) != target.is_relative_to(data_home()):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", within_a_disk)


@pytest.mark.parametrize("case", ["first release", "second release", "two disks"])
def test_nothing_is_lost_when_a_cleaner_then_empties_the_cache(old_home, tmp_path, monkeypatch, case):
    before = {name: files_in(old_home / name) for name in ("imports", "tuned", "downloads", "agents")}
    [pack] = old_home.glob("imports/*")
    if case == "second release" and home.sys.platform == "darwin":
        data_home().mkdir(parents=True)
        (old_home / "tuned").rename(data_home() / "tuned")
    if case == "two disks":
        across_disks(monkeypatch)
    listed = list(entries())
    hermes.prepare(SERVER, [])
    assert {name: files_in(data_home() / name) for name in before} == before
    assert pack.resolve() == data_home() / "imports" / pack.name  # a settings file may name the old path
    assert path_before_migration(pack.resolve()) == pack

    shutil.rmtree(old_home)
    assert list(entries()) == [entry for entry in listed if entry.kind not in ("tuning run", "disk cache")]
    assert resolve("clover", None).drafter.parent == data_home() / "tuned"
    os.utime(gguf := shutil.copy(STORED / "tiny.gguf", tmp_path), (WEIGHTS_DATE, WEIGHTS_DATE))
    assert list(data_home().glob("imports/*")) == [resolve(gguf, "none").model]
    settings = Path(openclaw.prepare(SERVER, []).env["OPENCLAW_CONFIG_PATH"])
    workspace = json.loads(settings.read_text())["agents"]["defaults"]["workspace"]
    assert workspace == str(data_home() / "agents/v1/openclaw/workspace")


def test_two_folders_of_one_name_are_both_kept(old_home):
    [old] = old_home.glob("tuned/*")
    earlier = files_in(old)
    (newer := data_home() / "tuned" / old.name).mkdir(parents=True)
    (newer / "tuning.json").write_text("newer")
    assert [files_in(path) for path in sorted(data_folder("tuned").iterdir())] == [
        {Path("tuning.json"): b"newer"},
        earlier,
    ]


def test_a_folder_that_cannot_move_is_used_where_it_is(old_home, monkeypatch):
    before = files_in(old_home / "imports")
    across_disks(monkeypatch)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert data_folder("imports") == old_home / "imports"
    assert files_in(old_home / "imports") == before


def test_a_folder_that_the_user_linked_to_another_disk_stays_there(old_home, tmp_path):
    (old_home / "imports").symlink_to((old_home / "imports").rename(tmp_path / "large"))
    assert data_folder("imports") == data_home() / "imports"
    shutil.rmtree(old_home)
    assert data_folder("imports").resolve() == tmp_path / "large"
