"""Downloads from the Hugging Face Hub into its usual cache, so that other tools share the files.

huggingface_hub supplies the listing, the credentials and the connection. The transfer is ours, because the
library discards a partial file when its process ends, and a shard is 5 GB.
"""

import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx2
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from clover_serve.util.disk import amount, file_size, sha256
from clover_serve.util.errors import CloverError
from clover_serve.util.files import locked
from clover_serve.util.json_fields import LARGEST_FILE
from .checksums import is_as_published
from .hub_errors import asked_wait, explained, is_transient
from .names import is_weights

log = logging.getLogger(__name__)

Result = TypeVar("Result")

PARALLEL_FILES = 4
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0)  # seconds; the count starts again whenever bytes arrive
LOOK_UP_RETRIES = 2  # few, so that a machine with no network hears of it at once
LONGEST_WAIT = 600  # seconds; twice the window of the Hub's rate limits


@dataclass(frozen=True)
class RemoteFile:
    """One file of a repository, and its two places in the cache."""

    name: str
    url: str
    size: int
    blob: Path  # holds the bytes; for a large file, its name is their SHA-256
    link: Path  # its name in the snapshot; exists only once the bytes are all there

    @property
    def partial(self) -> Path:
        return partial_file(self.blob)

    @property
    def bytes_on_disk(self) -> int:
        if self.size in (file_size(self.link), file_size(self.blob)):
            return self.size
        return min(file_size(self.partial) or 0, self.size)


@dataclass(frozen=True)
class Snapshot:
    """The data files of one commit of a repository."""

    repo: str
    folder: Path
    files: tuple[RemoteFile, ...]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def bytes_missing(self) -> int:
        return self.size - sum(file.bytes_on_disk for file in self.files)


def partial_file(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.clover.incomplete")


def look_up(repo: str, revision: str, choose: Callable[[list[str], str], list[str]]) -> Snapshot:
    """Ask the Hub what a download would fetch. `choose` is given the files and the commit. Writes nothing."""
    with explained(repo), _workers() as (pool, stop):
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = _retried(lambda: HfApi().model_info(repo, revision=revision, timeout=timeout), stop)
        names = choose([sibling.rfilename for sibling in info.siblings or ()], _plain_name(info.sha))
        storage = Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"
        folder = storage / "snapshots" / _plain_name(info.sha)

        def describe(name: str) -> RemoteFile:
            url = hf_hub_url(repo, name, revision=info.sha)
            metadata = _retried(lambda: get_hf_file_metadata(url), stop)
            if metadata.size is None:
                raise ValueError(f"no size for {name}")
            if metadata.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
                raise CloverError(
                    f"{name} is {amount(metadata.size)}, more than the Hub sends over plain HTTP. "
                    f"Fetch it with `hf download {repo} {name}`, and give its path."
                )
            blob = storage / "blobs" / _plain_name(metadata.etag)
            return RemoteFile(name, url, metadata.size, blob, folder / name)

        return Snapshot(repo, folder, tuple(pool.map(describe, names)))


def read_file(repo: str, revision: str, name: str) -> bytes:
    """A file of settings, which is not kept."""

    def whole(chunks: Iterator[bytes]) -> bytes:
        data = bytearray()
        for chunk in chunks:
            data += chunk
            if len(data) > LARGEST_FILE:
                raise ValueError(f"{name} is too large for settings")
        return bytes(data)

    return read_start(repo, hf_hub_url(repo, name, revision=revision), whole)


def read_start(repo: str, url: str, parse: Callable[[Iterator[bytes]], Result]) -> Result:
    """Fetches a file only as far as `parse` reads it."""

    def get() -> Result:
        with _get(url) as response:
            return parse(response.iter_bytes())

    with explained(repo):
        return _retried(get, threading.Event())


@contextmanager
def _get(url: str, start: int = 0) -> Iterator[httpx2.Response]:
    headers = build_hf_headers(library_name="clover-serve") | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        hf_raise_for_status(response)
        yield response


def _retried(ask: Callable[[], Result], stop: threading.Event) -> Result:
    """The library asks for a listing or a size only once."""
    delays = iter(RETRY_DELAYS[:LOOK_UP_RETRIES])
    while True:
        try:
            return ask()
        except (httpx2.RequestError, errors.HfHubHTTPError) as error:
            _back_off(error, delays, stop)
            if stop.is_set():
                raise


def _back_off(error: Exception, delays: Iterator[float], stop: threading.Event) -> None:
    """Waits for the next delay, or for as long as the Hub asks. Raises the error if no retry is due."""
    delay, asked = next(delays, None), asked_wait(error)
    if not is_transient(error) or delay is None or asked > LONGEST_WAIT:
        raise error
    if asked > delay:
        log.warning("The Hub asks for a pause of %d s. Waiting.", asked)
    stop.wait(max(delay, asked))


@contextmanager
def _workers() -> Iterator[tuple[ThreadPoolExecutor, threading.Event]]:
    """Threads, and the event that tells them to stop after a failure or Ctrl-C."""
    stop = threading.Event()
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        try:
            yield pool, stop
        finally:
            stop.set()


def download(snapshot: Snapshot) -> None:
    """Make the snapshot whole, carrying on from whatever an earlier process left."""
    wanted = [file for file in snapshot.files if file_size(file.link) != file.size]
    if not wanted:
        return
    blobs = {file.blob: file for file in wanted}  # equal files share a blob
    with explained(snapshot.repo), exclusive(snapshot.folder):
        with _progress_bar(snapshot) as advance, _workers() as (pool, stop):
            for job in as_completed([pool.submit(_fetch, file, advance, stop) for file in blobs.values()]):
                job.result()
        for file in wanted:
            if file_size(file.link) != file.size:
                file.link.parent.mkdir(parents=True, exist_ok=True)
                file.link.unlink(missing_ok=True)
                file.link.symlink_to(os.path.relpath(file.blob, file.link.parent))


def _fetch(file: RemoteFile, advance: Callable[[int], None], stop: threading.Event) -> None:
    if _is_stored(file):
        return
    file.partial.parent.mkdir(parents=True, exist_ok=True)
    file.partial.touch()
    file.blob.unlink(missing_ok=True)
    delays = iter(RETRY_DELAYS)
    while (before := file.bytes_on_disk) < file.size and not stop.is_set():
        try:
            _append_the_rest(file, advance, stop)
        except (httpx2.RequestError, errors.HfHubHTTPError) as error:
            if file.bytes_on_disk > before:
                delays = iter(RETRY_DELAYS)
            _back_off(error, delays, stop)
    if stop.is_set():
        return
    if not _is_intact(file):
        file.partial.unlink()
        raise CloverError(f"{file.link.name} arrived damaged and was discarded. Run the same command again.")
    file.partial.replace(file.blob)


def _is_stored(file: RemoteFile) -> bool:
    """A small file's blob may have been edited, through a link that is now gone."""
    return file_size(file.blob) == file.size and (
        is_weights(file.name) or is_as_published(file.blob, file.blob.name)
    )


def _append_the_rest(file: RemoteFile, advance: Callable[[int], None], stop: threading.Event) -> None:
    with _get(file.url, start := file.bytes_on_disk) as response:
        resumed = response.status_code == httpx2.codes.PARTIAL_CONTENT  # a mirror may ignore the range
        if not resumed:
            advance(-start)
        with file.partial.open("ab" if resumed else "wb") as out:
            for chunk in response.iter_bytes():
                if stop.is_set():
                    return
                out.write(chunk)
                advance(len(chunk))
    if file.bytes_on_disk < file.size:
        raise httpx2.ReadError(f"{file.link.name} ended early")


def _is_intact(file: RemoteFile) -> bool:
    if file_size(file.partial) != file.size:
        return False
    if not re.fullmatch(r"[0-9a-f]{64}", file.blob.name):
        return True
    return sha256(file.partial) == file.blob.name


def _plain_name(name: str | None) -> str:
    """A commit or content hash. It comes from the server and becomes part of a path."""
    if name is None or not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"{name!r} is not a hash")
    return name


def exclusive(snapshot: Path) -> AbstractContextManager[None]:
    """The lock that lets one process at a time change a repository's files."""
    storage = snapshot.parent.parent
    path = storage.parent / ".locks" / storage.name / "clover-serve.lock"
    return locked(path, f"Another process is downloading to {storage}; waiting for it.", wait=True)


@contextmanager
def _progress_bar(snapshot: Snapshot) -> Iterator[Callable[[int], None]]:
    lock = threading.Lock()
    with tqdm(
        desc=f"Downloading {snapshot.repo}",
        total=snapshot.size,
        initial=snapshot.size - snapshot.bytes_missing,
        unit="B",
        unit_scale=True,
        delay=0 if any(is_weights(file.name) for file in snapshot.files) else 3,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    ) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance
