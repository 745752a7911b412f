"""Atomic writes of files and directories, and JSON files with a format version."""

import errno
import json
import os
import re
import secrets
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from tripmark.errors import TripmarkError

FORMAT = 1
MAX_SUFFIX_LENGTH = 16  # A longer suffix is omitted from temporary names, which must stay short.
LOCK_NAME_PATTERN = re.compile(r"\.([0-9a-f]{16})\.lock\.partial")


class AtomicWriter:
    """A context manager that renames temporary paths to their outputs if its block succeeds.

    Args:
        concurrent: Other processes may write to the same directory. Each temporary path then has a
            unique name and a lock, which distinguishes it from that of a killed process.
        overwrite: If False, an existing file, directory or link raises `FileExistsError`.
        remove_abandoned: With `concurrent`, call `remove_abandoned_files` for each output. A caller
            with many outputs in one directory calls that function once instead.
    """

    def __init__(
        self, concurrent: bool = False, overwrite: bool = True, remove_abandoned: bool = True
    ) -> None:
        self._temporary_paths: dict[Path, Path] = {}
        self._concurrent = concurrent
        self._overwrite = overwrite
        self._remove_abandoned = remove_abandoned
        self._cleanup = ExitStack()

    def create_temporary_path(self, path: Path) -> Path:
        """Return a hidden, nonexistent path at which to create the file or directory `path`."""
        path = resolve_output_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        stem = self._lock_unique_stem(path.parent) if self._concurrent else path.stem
        suffix = path.suffix if len(path.suffix) <= MAX_SUFFIX_LENGTH else ""
        temporary_path = path.with_name(f".{stem}.partial{suffix}")
        _remove_path(temporary_path)
        self._cleanup.callback(_remove_path, temporary_path)
        self._temporary_paths[path] = temporary_path
        return temporary_path

    def _lock_unique_stem(self, directory: Path) -> str:
        if self._remove_abandoned:
            remove_abandoned_files(directory)
        stem = secrets.token_hex(8)
        lock_file = directory / f".{stem}.lock.partial"
        self._cleanup.callback(lock_file.unlink, missing_ok=True)
        self._cleanup.enter_context(FileLock(lock_file, thread_local=False))
        return stem

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if error_type is None:
                move = _move_replacing if self._overwrite else _move_exclusively
                for path, temporary_path in self._temporary_paths.items():
                    move(temporary_path, path)


def resolve_output_path(path: str | Path) -> Path:
    """Return `path` as an absolute path without `..`, following every link but the last component.

    Test this path for existence: `new/../old` does not exist until `new` has been created.
    """
    path = Path(path)
    if path.name in ("", ".."):
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def remove_abandoned_files(directory: Path) -> None:
    """Delete the temporary paths that killed concurrent writers left in `directory`."""
    for lock_file in directory.glob(".*.lock.partial"):
        match = LOCK_NAME_PATTERN.fullmatch(lock_file.name)
        if match is None:
            continue
        # Timeout: the writer is alive. PermissionError: it belongs to another user.
        with suppress(Timeout, PermissionError):
            with FileLock(lock_file, timeout=0):
                for temporary_path in directory.glob(f".{match[1]}.partial*"):
                    _remove_path(temporary_path)
            lock_file.unlink(missing_ok=True)


def _move_replacing(temporary_path: Path, path: Path) -> None:
    if temporary_path.is_dir():
        _remove_path(path)
    else:
        _sync_file(temporary_path)
    temporary_path.replace(path)


def _move_exclusively(temporary_path: Path, path: Path) -> None:
    if temporary_path.is_dir():
        for file in filter(Path.is_file, temporary_path.rglob("*")):
            _sync_file(file)
    else:
        _sync_file(temporary_path)
        # Unlike a rename, a hard link fails if `path` exists. FAT file systems have no hard links.
        with suppress(OSError):
            path.hardlink_to(temporary_path)
            return
    exists_error = FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    if os.path.lexists(path):
        raise exists_error
    try:
        temporary_path.rename(path)  # Fails if another process has just written that directory.
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            raise exists_error from None
        raise


def _sync_file(path: Path) -> None:
    """Flush `path` to disk, so that a power failure after the rename cannot leave it empty."""
    with path.open("r+b") as file:
        os.fsync(file)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def format_versioned_json(content: dict[str, Any]) -> str:
    """Return `content` as JSON text, with the current version under the key "format"."""
    return json.dumps({"format": FORMAT} | content, indent=2) + "\n"


def write_versioned_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(format_versioned_json(content))


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path` without its "format" key, which must equal `FORMAT`."""
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format")
    except OSError as error:
        raise TripmarkError(f"Could not read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise TripmarkError(
            f'Invalid file {path}: expected a JSON object with a "format" key.'
        ) from None
    if version != FORMAT:
        raise TripmarkError(
            f"{path} has format {version}; this version of tripmark reads {FORMAT}."
        )
    return content
