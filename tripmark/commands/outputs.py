"""Writing the output files of `mark` and `edit` without replacing an original."""

import os
from collections.abc import Iterable
from pathlib import Path

from tripmark.commands.arguments import to_path
from tripmark.errors import TripmarkError
from tripmark.project.atomic_write import AtomicWriter, remove_abandoned_files


def normalize_output_path(out: object) -> Path:
    """Resolve any `..` in `out`, which may follow a directory that does not exist."""
    path = to_path("out", out)
    if ".." not in path.parts:
        return path
    resolved_path = os.path.realpath(path)
    return Path(resolved_path if path.is_absolute() else os.path.relpath(resolved_path))


def normalize_output_directory(out: object) -> Path:
    directory = normalize_output_path(out)
    if os.path.lexists(directory) and not directory.is_dir():
        raise TripmarkError(f"{out} is a file; expected a directory as --out.")
    return directory


def get_file_identity(file: Path) -> tuple[int, int] | None:
    """Return the device and inode, which all links to a file share, or None if it has none."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class OutputWriter:
    """Writes files atomically. Its errors are clauses, to follow the name of the input file.

    Args:
        originals: The input files, which are never replaced.
        overwrite: Whether any other existing file is replaced.
    """

    def __init__(self, originals: Iterable[Path], overwrite: bool) -> None:
        self._original_identities = {get_file_identity(file) for file in originals} - {None}
        self._overwrite = overwrite
        self._cleaned_directories: set[Path] = set()

    def prepare(self, output: Path) -> None:
        """Remove what killed runs left next to `output`, and raise if it may not be written."""
        if output.parent not in self._cleaned_directories:
            self._cleaned_directories.add(output.parent)
            remove_abandoned_files(output.parent)
        if get_file_identity(output) in self._original_identities:
            raise TripmarkError(f"its output, {output}, is an original. Choose another --out")
        if os.path.lexists(output) and not self._overwrite:
            raise _create_exists_error(output)

    def write(self, output: Path, content: bytes) -> None:
        writer = AtomicWriter(concurrent=True, overwrite=self._overwrite, remove_abandoned=False)
        try:
            with writer:
                writer.create_temporary_path(output).write_bytes(content)
        except OSError as error:
            if isinstance(error, FileExistsError) and os.path.lexists(output):
                raise _create_exists_error(output) from None
            raise TripmarkError(f"could not write {output}: {error.strerror}") from None


def _create_exists_error(output: Path) -> TripmarkError:
    return TripmarkError(f"{output} exists already. --overwrite replaces it")
