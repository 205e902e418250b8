"""The folder that holds an unfinished run, so that the same command can resume it."""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clover_serve.util.disk import amount
from clover_serve.util.errors import CloverError
from clover_serve.util.files import locked
from clover_serve.util.home import clover_home

log = logging.getLogger(__name__)

FORMAT = 1


@contextmanager
def workspace(*identity: object) -> Iterator[Path]:
    """`identity` is whatever decides the replies. One run goes at a time, as two would not fit in memory."""
    root = clover_home() / "tuning"
    folder = root / hashlib.sha256(repr((FORMAT, identity)).encode()).hexdigest()[:16]
    try:
        with locked(root / "lock", "Another tune-drafter is running. Wait for it, or stop it."):
            for other in root.glob("*/"):
                if other != folder and other.is_dir() and (size := bytes_in(other)):
                    log.info(
                        "An earlier run keeps %s in %s. If it is done with: clover-serve rm tuning/%s",
                        amount(size),
                        other,
                        other.name,
                    )
            folder.mkdir(exist_ok=True, mode=0o700)  # it holds the user's prompts
            yield folder
    except OSError as error:
        raise CloverError(
            f"Cannot use {error.filename or folder}: {error.strerror or error}. "
            "Make room or set CLOVER_HOME to another folder, then run this again."
        ) from None
    except KeyboardInterrupt:
        log.info("Stopped. Run the same command to go on; the work so far is in %s.", folder)
        raise


def reserve(folder: Path, needed: int) -> None:
    """Say how much disk the run may take, and refuse it if that is not there."""
    more, free = needed - bytes_in(folder), shutil.disk_usage(folder).free
    if more > free:
        raise CloverError(
            f"Tuning may need {amount(more)} of disk space and {folder.parent} has {amount(free)} free. "
            "Use fewer prompts or a lower --max-tokens, or set CLOVER_HOME to a folder on a larger disk."
        )
    log.info("The target's hidden states and the result take up to %s in %s.", amount(needed), folder)


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
