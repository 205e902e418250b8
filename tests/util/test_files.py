"""Atomic writes, locks and the bounded cache."""

import pytest

from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write, locked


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
