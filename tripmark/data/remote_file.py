"""Random access to a file on an HTTP server, with every fetched byte range cached on disk."""

from bisect import bisect
from http import HTTPStatus
from pathlib import Path

import requests
from fsspec.spec import AbstractBufferedFile

from tripmark.data.downloads import (
    download,
    get_cached_path,
    request_range,
    retry_download,
    wrap_request_errors,
)
from tripmark.project.atomic_write import AtomicWriter


class HttpRangeFile(AbstractBufferedFile):
    """A seekable remote file. fsspec provides the file interface, and this class the ranges.

    fsspec's own disk caches store blocks of a fixed size, which overlap neighbouring members of
    a zip. Here a block is exactly one member.

    Attributes:
        block_offsets: Ascending byte offsets. A read that starts between two of them fetches the
            whole block between them.
    """

    def __init__(self, url: str, range_directory: Path, byte_count: int, local_copy: str) -> None:
        super().__init__(fs=None, path=url, cache_type="none", size=byte_count)
        self._range_directory = range_directory
        self._local_copy = local_copy
        self.block_offsets: list[int] = []

    def cache_block(self, start: int, end: int) -> tuple[int, Path]:
        """Cache a block that holds bytes [`start`, `end`), and return its offset and its file."""
        next_index = bisect(self.block_offsets, start)
        if 0 < next_index < len(self.block_offsets):
            start = self.block_offsets[next_index - 1]
            end = max(end, self.block_offsets[next_index])
        block_path = self._range_directory / f"{start}-{end}"
        if not block_path.exists():
            with wrap_request_errors(self.path, self._local_copy):
                content = _download_range(self.path, start, end)
            _write_atomically(block_path, content)
        return start, block_path

    def _fetch_range(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        block_offset, block_path = self.cache_block(start, end)
        with block_path.open("rb") as file:
            file.seek(start - block_offset)
            return file.read(end - start)


def open_remote(url: str, local_copy: str) -> HttpRangeFile | Path:
    """Open `url` for range reads, or download all of it if its server does not support them.

    `local_copy` ends an error message: how to use a local copy instead.
    """
    complete_path = get_cached_path(url)
    if complete_path.exists():
        return complete_path
    size_path = complete_path.with_name("ranges") / "size"
    if not size_path.exists():
        with wrap_request_errors(url, local_copy):
            byte_count = _probe_ranged_size(url)
        if byte_count is None:
            return download(url, local_copy=local_copy)
        _write_atomically(size_path, str(byte_count).encode())
    return HttpRangeFile(url, size_path.parent, int(size_path.read_text()), local_copy)


@retry_download
def _probe_ranged_size(url: str) -> int | None:
    """Return the file's size in bytes, or None if the server ignores range requests."""
    with request_range(url, 0, 0) as response:
        response.raise_for_status()
        total = response.headers.get("Content-Range", "").rpartition("/")[2]
        return int(total) if total.isdecimal() else None


@retry_download
def _download_range(url: str, start: int, end: int) -> bytes:
    with request_range(url, start, end - 1) as response:
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            raise requests.ConnectionError(response=response)
        return response.content


def _write_atomically(path: Path, content: bytes) -> None:
    with AtomicWriter(concurrent=True) as writer:
        writer.create_temporary_path(path).write_bytes(content)
