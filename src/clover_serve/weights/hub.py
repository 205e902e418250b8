"""Downloads from the Hugging Face Hub into its usual cache, so that other tools share the files.

huggingface_hub supplies the listing, the credentials and the connection. The transfer is ours, because the
library discards a partial file when its process ends, and a shard is 5 GB.
"""

import errno
import fcntl
import hashlib
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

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

from clover_serve.errors import CloverError

log = logging.getLogger(__name__)

# Top-level data only: a model's code is never fetched.
DATA_FILE = re.compile(r"[\w.-]+\.(json|jinja|safetensors)|merges\.txt")
PARALLEL_FILES = 4
RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0)  # seconds; the count starts again whenever bytes arrive


@dataclass(frozen=True)
class RemoteFile:
    """One file of a repository, and its two places in the cache."""

    url: str
    size: int
    blob: Path  # holds the bytes; for a large file, its name is their SHA-256
    link: Path  # its name in the snapshot; exists only once the bytes are all there

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.clover.incomplete")

    @property
    def bytes_on_disk(self) -> int:
        if self.size in (_size(self.link), _size(self.blob)):
            return self.size
        return min(_size(self.partial) or 0, self.size)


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


def look_up(repo: str, revision: str) -> Snapshot:
    """Ask the Hub what a download would fetch. Writes nothing."""
    with _explained(repo):
        info = HfApi().model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        names = [sibling.rfilename for sibling in info.siblings or ()]
        if "config.json" not in names or not any(name.endswith(".safetensors") for name in names):
            gguf = any(name.endswith(".gguf") for name in names)
            cause = "holds GGUF files, which are not supported yet" if gguf else "holds no safetensors model"
            raise CloverError(f"{repo} {cause}. Choose an MLX pack, or use `--model clover`.")
        storage = Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"
        folder = storage / "snapshots" / _plain_name(info.sha)

        def describe(name: str) -> RemoteFile:
            url = hf_hub_url(repo, name, revision=info.sha)
            metadata = get_hf_file_metadata(url)
            if metadata.size is None:
                raise ValueError(f"no size for {name}")
            return RemoteFile(
                url, metadata.size, storage / "blobs" / _plain_name(metadata.etag), folder / name
            )

        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            return Snapshot(repo, folder, tuple(pool.map(describe, filter(DATA_FILE.fullmatch, names))))


def download(snapshot: Snapshot) -> None:
    """Make the snapshot whole, carrying on from whatever an earlier process left."""
    wanted = [file for file in snapshot.files if _size(file.link) != file.size]
    if not wanted:
        return
    blobs = {file.blob: file for file in wanted}  # equal files share a blob
    stop = threading.Event()
    with _explained(snapshot.repo), _exclusive(snapshot):
        with _progress_bar(snapshot) as advance, ThreadPoolExecutor(PARALLEL_FILES) as pool:
            try:
                for job in as_completed(
                    [pool.submit(_fetch, file, advance, stop) for file in blobs.values()]
                ):
                    job.result()
            finally:
                stop.set()  # after a failure or Ctrl-C, the other files keep what they have
        snapshot.folder.mkdir(parents=True, exist_ok=True)
        for file in wanted:
            if _size(file.link) != file.size:
                file.link.unlink(missing_ok=True)
                file.link.symlink_to(os.path.relpath(file.blob, snapshot.folder))


def _fetch(file: RemoteFile, advance: Callable[[int], None], stop: threading.Event) -> None:
    if _size(file.blob) == file.size:
        return
    file.partial.parent.mkdir(parents=True, exist_ok=True)
    file.partial.touch()
    pauses = iter(RETRY_PAUSES)
    while (before := file.bytes_on_disk) < file.size and not stop.is_set():
        try:
            _append_the_rest(file, advance, stop)
        except (httpx2.RequestError, errors.HfHubHTTPError) as error:
            if file.bytes_on_disk > before:
                pauses = iter(RETRY_PAUSES)
            if not _is_passing(error) or (pause := next(pauses, None)) is None:
                raise
            stop.wait(pause)
    if stop.is_set():
        return
    if not _is_intact(file):
        file.partial.unlink()
        raise CloverError(f"{file.link.name} arrived damaged and was discarded. Run the same command again.")
    file.partial.replace(file.blob)


def _append_the_rest(file: RemoteFile, advance: Callable[[int], None], stop: threading.Event) -> None:
    start = file.bytes_on_disk
    headers = build_hf_headers(library_name="clover-serve") | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", file.url, headers=headers, timeout=timeout) as response:
        hf_raise_for_status(response)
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
    if _size(file.partial) != file.size:
        return False
    if not re.fullmatch(r"[0-9a-f]{64}", file.blob.name):
        return True
    with file.partial.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest() == file.blob.name


def _is_passing(error: Exception) -> bool:
    """Whether trying again could help."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.is_server_error
    return True


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def _plain_name(name: str | None) -> str:
    """A commit or content hash. It comes from the server and becomes part of a path."""
    if name is None or not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"{name!r} is not a hash")
    return name


@contextmanager
def _exclusive(snapshot: Snapshot) -> Iterator[None]:
    """One process at a time appends to a repository's partial files. The lock ends with its process."""
    storage = snapshot.folder.parent.parent
    path = storage.parent / ".locks" / storage.name / "clover-serve.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.warning("Another process is downloading %s; waiting for it.", snapshot.repo)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _progress_bar(snapshot: Snapshot) -> Iterator[Callable[[int], None]]:
    lock = threading.Lock()
    with tqdm(
        desc=f"Downloading {snapshot.repo}",
        total=snapshot.size,
        initial=snapshot.size - snapshot.bytes_missing,
        unit="B",
        unit_scale=True,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    ) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, httpx2.HTTPError) as error:
        raise CloverError(_explain(error, repo)) from error


def _explain(error: Exception, repo: str) -> str:
    hub, cache = constants.ENDPOINT, constants.HF_HUB_CACHE
    again = "run the same command again; a download carries on where it stopped."
    log_in = "set HF_TOKEN to a token that may read it."
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    match error:
        case errors.HFValidationError():
            return f"{repo} is not a valid repository name. Write it as OWNER/NAME, or give a folder."
        case errors.GatedRepoError():
            return f"{repo} is gated. Accept its terms at {hub}/{repo}, then {log_in}"
        case errors.RevisionNotFoundError():
            return (
                f"{repo} does not have the revision asked for. Give `{repo}` as the name to use its latest."
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{repo} is not a folder here or a repository on {hub}. Check the name; if private, {log_in}"
            )
        case errors.HfHubHTTPError() if _is_passing(error):
            return f"{hub} cannot serve {repo} now (HTTP {error.response.status_code}). Wait, then {again}"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            return (
                f"{hub} refused {repo} (HTTP {status}). Check HF_TOKEN and any proxy, or give a local folder."
            )
        case errors.OfflineModeIsEnabled():
            return (
                f"{repo} is not fully downloaded and HF_HUB_OFFLINE is set. Unset it, or give a local folder."
            )
        case httpx2.HTTPError():
            return f"Cannot reach {hub} to download {repo} ({detail}). Check the connection, then {again}"
        case ValueError() | errors.FileMetadataError():
            return f"{hub} gave an unreadable answer for {repo} ({detail}). Check HF_ENDPOINT and any proxy."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"The disk that holds {cache} filled up. Free some space, then {again}"
        case _:
            return (
                f"Cannot store {repo} in {cache} ({detail}). Set HF_HUB_CACHE to a folder that you can write."
            )
