"""Atomic writes, locks and the bounded cache."""

import numpy as np
import pytest

from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write, locked
from clover_serve.util.lru import LRUCache


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "new" / "file"
    with atomic_write(path, mode=0o600) as file:
        file.write(b"old")
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_lock_has_one_holder_at_a_time(tmp_path):
    path = tmp_path / "new" / "lock"
    for _ in range(2):
        with locked(path, "first"), pytest.raises(CloverError, match="second"), locked(path, "second"):
            pass


def test_the_least_recent_value_leaves_a_full_cache():
    recent = LRUCache(limit=20)
    for key in "abac":
        if recent.get(key) is None:
            recent.put(key, np.zeros(10, np.uint8))
    assert ([key in recent for key in "abc"], recent.size) == ([True, False, True], 20)
    recent.put("a", np.zeros(4, np.uint8))
    assert (recent.get("a").size, recent.size) == (4, 14)
