"""A restart resumes from disk, and no fault there costs more than a miss."""

import errno
import io
import os
import shutil
import stat
import threading
import time
from unittest import mock

import pytest

from clover_serve.engine.cache import disk, files
from clover_serve.engine.cache.files import GIB, CacheFolder, SpillFile
from clover_serve.util.errors import CloverError
from tests.engine.test_engine import outcome, running, submit
from tests.support.engine_rig import Rig, ask, text
from tests.support.paths import with_built_kernels
from tests.support.stack import CLOVER

FIRST = ask(text(300), restore_positions=(298,))


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(disk, "BLOCK_TOKENS", 128)


def session(folder, request=FIRST, **options):
    """Start, serve one request and stop. Returns how many tokens were cached."""
    rig = Rig("qwen", disk=folder, **options)
    cached = rig.run(request).timings.cache_n
    rig.close()
    return cached


def test_a_restart_resumes_and_later_turns_add_only_their_own_blocks(tmp_path):
    assert session(tmp_path) == 0
    blocks = {path: path.stat().st_ino for path in tmp_path.glob("*.rows")}
    assert session(tmp_path, ask(text(400))) == 298
    assert len(blocks) == 2
    assert len(list(tmp_path.glob("*.rows"))) == 3
    assert all(path.stat().st_ino == inode for path, inode in blocks.items())


def test_a_block_is_newer_than_all_that_needs_it_and_so_outlasts_it(tmp_path):
    session(tmp_path)
    oldest_first = sorted(tmp_path.iterdir(), key=lambda path: path.stat().st_mtime_ns)
    assert [path.name.split("-")[0] for path in oldest_first[-2:]] == ["256", "128"]


def test_only_the_owner_can_read_it(tmp_path):
    tmp_path.chmod(0o755)
    session(tmp_path)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


def flip(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


DAMAGE = {
    "cut": lambda data, other: data[: len(data) // 2],
    "empty": lambda data, other: b"",
    "a bit": lambda data, other: flip(data, len(data) - 9),
    "another version": lambda data, other: flip(data, 15),
    "another entry": lambda data, other: other,
}


@pytest.mark.parametrize("victim", ["298-*.point", "256-*.rows"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_costs_a_miss_and_is_written_again(tmp_path, victim, damage):
    session(tmp_path)
    [path], [other] = tmp_path.glob(victim), tmp_path.glob("128-*.rows")
    path.write_bytes(DAMAGE[damage](path.read_bytes(), other.read_bytes()))
    assert [session(tmp_path), session(tmp_path)] == [0, 298]


def test_many_damaged_entries_cost_one_miss_in_all(tmp_path):
    session(tmp_path)
    for path in [*tmp_path.glob("*.rows"), *tmp_path.glob("*.point")]:
        path.write_bytes(path.read_bytes()[:-1])
    assert [session(tmp_path), session(tmp_path)] == [0, 298]


def test_nothing_is_written_while_memory_suffices(tmp_path):
    rig = Rig(disk=tmp_path)
    rig.run(ask((*FIRST.prompt, *rig.run(FIRST).tokens, 1)))
    assert not rig.disk.store.names()


@pytest.mark.parametrize("model", ["clover", "mtp"])
def test_two_conversations_that_memory_cannot_hold_together_are_cached_at_every_turn(tmp_path, model):
    rig, prompts = Rig(model, sequences=1, disk=SpillFile(tmp_path)), [text(600, seed) for seed in (1, 2)]
    for turn in range(4):
        rig.run(*(ask(prompt, 2) for prompt in prompts))
        assert [call.timings.prompt_n for call in rig.calls] == [10 if turn else 600] * 2
        prompts = [(*call.request.prompt, *call.tokens, *text(9)) for call in rig.calls]
    assert rig.disk.store.names() and not list(tmp_path.iterdir())


def test_others_decode_while_a_write_hangs(tmp_path):
    store, gate = SpillFile(tmp_path), threading.Event()
    store.write = lambda *record, write=store.write: gate.wait() and write(*record)
    rig = Rig(sequences=1.6, disk=store)
    old = rig.run(ask(text(900)))
    talker = rig.send(ask(text(5), 20, decode="causal"))
    waiting = rig.send(ask(text(900, 1)))
    try:
        rig.step(20)
        assert (len(talker.tokens), waiting.progress, rig.cache.writing) == (20, [], True)
    finally:
        gate.set()
    rig.drain()
    assert rig.run(ask((*text(900), *old.tokens, 1))).timings.cache_n == 905


def test_the_spill_keeps_to_its_share_of_the_free_space_and_shrinks_with_it(tmp_path, monkeypatch):
    def leave_free(nbytes):
        monkeypatch.setattr(files.shutil, "disk_usage", lambda path: mock.Mock(free=nbytes))
        return store.cap()

    store = SpillFile(tmp_path)
    assert [leave_free(gib * GIB) for gib in (500, 50, 5)] == [32 * GIB, 10 * GIB, GIB // 10]
    leave_free(50 * 3200)
    for name in "abc":
        store.write(name, [name.encode() * 1000])
    store.touch("a")
    store.write("d", [b"d" * 1000])
    assert [store.read(name) for name in "abcd"] == [b"a" * 1000, None, b"c" * 1000, b"d" * 1000]
    leave_free(50 * 1100)
    store.write("e", [b"e" * 1000])
    assert (store.names(), os.fstat(store._file.fileno()).st_size) == ({"e"}, 1048)


def test_entries_expire_but_not_before_a_release_that_says_so_has_seen_them(tmp_path):
    (old := tmp_path / "1-ab.point").write_text("x")
    os.utime(old, (0, 0))
    CacheFolder(tmp_path, 10**6).write("2-cd.point", [b"y"])
    assert old.exists()
    os.utime(tmp_path / "CACHEDIR.TAG", (0, time.time() - files.EXPIRY_SECONDS - 1))
    assert CacheFolder(tmp_path, 10**6).names() == {"2-cd.point"}


def test_the_folder_stays_out_of_backups(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "sys", mock.Mock(platform="darwin"))
    monkeypatch.setattr(files, "subprocess", commands := mock.Mock())
    CacheFolder(tmp_path, 1)
    assert (tmp_path / "CACHEDIR.TAG").read_text().startswith("Signature: 8a477f597d28d172789f06886806bc55")
    assert "com.apple.metadata:com_apple_backup_excludeItem" in commands.run.call_args.args[0]


def test_another_model_finds_nothing(tmp_path):
    session(tmp_path)
    assert [session(tmp_path, identity=b"other"), session(tmp_path)] == [0, 298]


def test_the_cap_holds_and_the_latest_conversation_survives(tmp_path):
    def size():
        return sum(path.stat().st_size for path in tmp_path.iterdir())

    session(tmp_path)
    cap, latest = int(1.3 * size()), ask(text(300, 1), restore_positions=(298,))
    session(tmp_path, latest, cap=cap)
    assert size() <= cap
    assert [session(tmp_path, request, cap=cap) for request in (latest, FIRST)] == [298, 0]


def test_a_full_disk_is_reported_once_and_leaves_nothing_behind(tmp_path, monkeypatch, caplog):
    class FullDisk(io.FileIO):
        def writelines(self, lines):
            self.write(lines[0])
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("clover_serve.util.files.open", FullDisk, raising=False)
    session(tmp_path)
    assert caplog.text.count("No space left") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["CACHEDIR.TAG"]


def test_what_a_kill_left_is_removed_and_others_files_are_not(tmp_path):
    for name in ("tmp1.partial", "notes.txt"):
        (tmp_path / name).write_text("x")
        os.utime(tmp_path / name, (0, 0))
    session(tmp_path, cap=1)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "CACHEDIR.TAG"}


def test_the_engine_keys_it_by_weights_and_numerics_and_writes_only_if_asked(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOVER_HOME", with_built_kernels(tmp_path))
    model = shutil.copytree(CLOVER, tmp_path / "model")

    def cached(**options):
        with running(model, decode="causal", **options) as engine:
            job, events = submit(engine, FIRST)
            outcome(events)
        return job.reply.cached

    cached()
    assert not (tmp_path / "conversations").exists()
    assert [cached(disk_cache=10**9), cached(disk_cache=10**9)] == [0, 298]
    assert cached(disk_cache=10**9, kv_bits=8) == 0
    next(model.glob("model-*")).touch()
    assert cached(disk_cache=10**9) == 0


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CloverError, match="disk cache cannot use"):
        Rig(disk=tmp_path / "file" / "cache")
