"""File hashes, cached in `.scratch` so that a large file is read only once."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from tripmark.project import paths

DATABASE_NAME = "hashes.db"
LOCK_TIMEOUT_SECONDS = 600


class HashCache:
    """A persistent map from text to text, which concurrent runs share. Use it in a `with` block."""

    def __enter__(self) -> Self:
        directory = paths.get_scratch_directory()
        directory.mkdir(exist_ok=True)
        self._database = sqlite3.connect(
            directory / DATABASE_NAME, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None
        )
        self._database.execute("PRAGMA synchronous = OFF")
        self._database.execute("CREATE TABLE IF NOT EXISTS entries (key PRIMARY KEY, value)")
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def get_or_compute(self, key: str, compute: Callable[[], str]) -> str:
        """Return the value stored under `key`, calling `compute` for it the first time."""
        row = self._database.execute("SELECT value FROM entries WHERE key = ?", [key]).fetchone()
        if row is not None:
            return row[0]
        value = compute()
        self._database.execute("REPLACE INTO entries VALUES (?, ?)", [key, value])
        return value

    def hash_file(self, file: Path) -> str:
        """Return the SHA-256 of `file`, which is read again only if its size or times changed."""
        status = file.stat()
        key = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

        def compute_hash() -> str:
            with file.open("rb") as content:
                return hashlib.file_digest(content, "sha256").hexdigest()

        return self.get_or_compute(key, compute_hash)

    def hash_files(self, files: Iterable[Path], directory: Path = Path()) -> str:
        """Return one SHA-256 of the contents of `files` and their paths relative to `directory`."""
        combined_hash = hashlib.sha256()
        for file in sorted(files):
            name = ascii(file.relative_to(directory).as_posix())
            combined_hash.update(f"{name}{self.hash_file(file)}".encode())
        return combined_hash.hexdigest()
