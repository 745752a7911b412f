"""Cached downloads of URLs and hub repositories. What is cached needs no network."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import huggingface_hub
import requests
from filelock import FileLock
from huggingface_hub.constants import ENDPOINT
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential
from tqdm import tqdm

from tripmark.errors import TripmarkError
from tripmark.project.environment import GIB, get_cache_directory

TIMEOUT_SECONDS = 30
MAX_ATTEMPTS = 6
CHUNK_BYTES = 2**16
RETRYABLE_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
LOGIN_HINT = "log in with `hf auth login`, or set HF_TOKEN"


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in RETRYABLE_CLIENT_ERRORS
    return isinstance(error, requests.RequestException)


retry_download = retry(
    retry=retry_if_exception(_is_retryable),
    wait=wait_exponential(0.5),
    stop=stop_after_attempt(MAX_ATTEMPTS),
    reraise=True,
)


def get_cached_path(url: str) -> Path:
    """Return where `download` stores `url` by default."""
    directory = get_cache_directory() / hashlib.sha256(url.encode()).hexdigest()[:12]
    return directory / PurePosixPath(urlsplit(url).path).name


def download(
    url: str, sha256: str = "", local_copy: str = "", destination: Path | None = None
) -> Path:
    """Download `url` unless it is cached, and return its path. A partial download is resumed.

    Args:
        url: An HTTP or HTTPS URL.
        sha256: The expected hex digest, or a prefix of it. Empty skips the check.
        local_copy: The end of the error message: how to use a local copy instead.
        destination: The file to write, if another library expects it outside our cache.
    """
    path = destination or get_cached_path(url)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with wrap_request_errors(url, local_copy or f"save a copy as {path}."):
            _download_once(url, path)
    if sha256:
        actual_sha256 = compute_sha256(path)
        if not actual_sha256.startswith(sha256.lower()):
            raise TripmarkError(
                f"{path}, from {url}, has SHA-256 {actual_sha256}, expected {sha256}. "
                "Delete it to download it again."
            )
    return path


def compute_sha256(path: Path) -> str:
    """Return the hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def resolve_model_directory(
    source: str | Path,
    files: list[str],
    local_copy: str,
    revision: str | None = None,
    optional: Iterable[str] = (),
) -> Path:
    """Return `source` if it is a directory, or else a snapshot of that hub repository.

    Args:
        source: A local directory or a repository name.
        files: Glob patterns to download. Each must match a file.
        local_copy: The end of the error message: how to use a local copy instead.
        revision: A commit, tag or branch. None is the default branch.
        optional: Glob patterns to download if they match.
    """
    directory = Path(source)
    if not directory.is_dir():
        try:
            directory = download_snapshot(str(source), [*files, *optional], revision)
        except Exception as error:  # The hub client and its HTTP library share no base class.
            url = f"{ENDPOINT}/{source}"
            raise TripmarkError(
                f"{source} is not a directory, and {describe_hub_error(url, error)} "
                f"To use a copy, {local_copy}"
            ) from None
    missing_patterns = [pattern for pattern in files if not any(directory.glob(pattern))]
    if missing_patterns:
        raise TripmarkError(f"{source} lacks {', '.join(missing_patterns)}.")
    return directory


def download_snapshot(
    repository: str, patterns: list[str], revision: str | None, repo_type: str = "model"
) -> Path:
    """Download the files that match `patterns`, and return the directory named after the commit."""

    def resolve_snapshot(local_files_only: bool) -> Path:
        directory = huggingface_hub.snapshot_download(
            repository,
            repo_type=repo_type,
            revision=revision,
            allow_patterns=patterns,
            local_files_only=local_files_only,
        )
        return Path(directory)

    try:
        return resolve_snapshot(local_files_only=False)
    except Exception:
        # The client uses its cache when the network is down, but not when a proxy rejects it.
        with suppress(OSError):
            return resolve_snapshot(local_files_only=True)
        raise


def describe_hub_error(url: str, error: Exception) -> str:
    """Describe in full sentences why the hub repository at `url` could not be downloaded."""
    if isinstance(error, GatedRepoError):
        return f"{url} is gated. Accept its terms on that page, then {LOGIN_HINT}."
    if isinstance(error, RepositoryNotFoundError):
        return f"{url} could not be downloaded. Check the name. If it is private, {LOGIN_HINT}."
    return (
        f"{url} could not be downloaded ({type(error).__name__}). Run again to resume. "
        "If this machine is offline, run `tripmark fetch` on one that shares its caches."
    )


@contextmanager
def wrap_request_errors(url: str, local_copy: str) -> Iterator[None]:
    """Convert a failed request for `url` to a `TripmarkError` that ends with `local_copy`."""
    try:
        yield
    except requests.RequestException as error:
        if error.response is None:
            cause = type(error).__name__
        else:
            cause = f"HTTP {error.response.status_code}"
        raise TripmarkError(
            f"Could not download {url} ({cause}). Run again to resume, or {local_copy}"
        ) from None


def request_range(url: str, first_byte: int, last_byte: int | None = None) -> requests.Response:
    """Start a streamed GET of an inclusive byte range. None reads to the end of the file."""
    byte_range = f"{first_byte}-" if last_byte is None else f"{first_byte}-{last_byte}"
    headers = {"Range": f"bytes={byte_range}", "Accept-Encoding": "identity"}
    return _get_session().get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)


@cache
def _get_session() -> requests.Session:
    """Return the shared session, whose pool keeps connections open between requests."""
    return requests.Session()


def _download_once(url: str, path: Path) -> None:
    """Download `url` to `path`. Concurrent runs wait, so that they do not append to one file."""
    partial_path = path.with_name(f"{path.name}.partial")
    with FileLock(path.with_name(f"{path.name}.lock")):
        while not path.exists():
            is_complete = _resume_download(url, partial_path)
            if is_complete:
                partial_path.replace(path)


@retry_download
def _resume_download(url: str, partial_path: Path) -> bool:
    """Append to `partial_path`, and return whether it is complete.

    A dropped connection counts as a failed attempt only if the file did not grow.
    """
    initial_size = partial_path.stat().st_size if partial_path.exists() else 0
    with request_range(url, initial_size) as response:
        if response.headers.get("Content-Range") == f"bytes */{initial_size}":
            return True  # The previous attempt stopped after the final byte.
        if initial_size and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            partial_path.unlink()  # It exceeds the remote file, so it is of another version.
            return False
        response.raise_for_status()
        offset = initial_size if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        remaining_bytes = int(response.headers.get("Content-Length", 0))
        if remaining_bytes > shutil.disk_usage(partial_path.parent).free:
            raise TripmarkError(
                f"{url} needs {remaining_bytes / GIB:.1f} GiB free in {partial_path.parent}. "
                "TRIPMARK_CACHE moves tripmark's cache."
            )
        progress = tqdm(
            desc=partial_path.stem,
            initial=offset,
            total=offset + remaining_bytes,
            unit="B",
            unit_scale=True,
        )
        try:
            with partial_path.open("ab" if offset else "wb") as file, progress:
                for chunk in response.iter_content(CHUNK_BYTES):
                    file.write(chunk)
                    progress.update(len(chunk))
        except requests.RequestException:
            has_restarted = offset != initial_size
            if has_restarted or partial_path.stat().st_size <= initial_size:
                raise
            return False
    return True
