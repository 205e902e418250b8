"""One-line messages for failures of the Hugging Face Hub and of the way to it."""

import errno
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz

import httpx2
from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from clover_serve.util.errors import CloverError


def is_transient(error: Exception) -> bool:
    """Whether trying again could help."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.is_server_error
    return True


def asked_wait(error: Exception) -> int:
    """The seconds that a refusal's `Retry-After` or `RateLimit` header asks for, or 0."""
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    headers = error.response.headers
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds
    if (after := headers.get("Retry-After", "").strip()).isdecimal():
        return int(after)
    date = parsedate_tz(after)
    return max(math.ceil(mktime_tz(date) - time.time()), 0) if date else 0


@contextmanager
def explained(repo: str) -> Iterator[None]:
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
        case errors.DisabledRepoError():
            return f"{hub} has disabled {repo}. Choose another repository, or give a local folder."
        case errors.EgressLimitError():
            return f"Your account has used up its download allowance at {hub}. Once it is renewed, {again}"
        case errors.RevisionNotFoundError():
            return (
                f"{repo} does not have the revision asked for. Give `{repo}` as the name to use its latest, "
                "after `clover-serve rm` of any part that was downloaded."
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{repo} is not a folder here or a repository on {hub}. Check the name; if private, {log_in}"
            )
        case errors.HfHubHTTPError() if is_transient(error):
            wait = f"Wait {math.ceil(asked / 60)} min" if (asked := asked_wait(error)) else "Wait"
            return f"{hub} cannot serve {repo} now (HTTP {error.response.status_code}). {wait}, then {again}"
        case errors.HfHubHTTPError() if error.response.status_code == httpx2.codes.UNAUTHORIZED:
            return f"{hub} does not accept your token. Unset or replace HF_TOKEN, or run `hf auth login`."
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
