"""Expanding the paths on a command line to image files."""

# Unlike pathlib, os.path returns False for a name that is too long, and tolerates link loops.
# ruff: noqa: PTH100, PTH110, PTH112

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from tripmark.errors import TripmarkError
from tripmark.images.decode import SUFFIXES, UNSUPPORTED_SUFFIXES, detect_format
from tripmark.project.atomic_write import resolve_output_path
from tripmark.project.user_files import list_files

Paths = str | Path | Iterable[str | Path]

HEADER_BYTES = 16


def find_images(paths: Paths, output_directory: Path | None = None) -> dict[Path, Path]:
    """Map each image file in `paths` to its path relative to the directory given, or to its name.

    A file is listed under each of its names, including symbolic links. An unreadable image is
    listed too, so that the caller reports it. An `output_directory` inside a directory is skipped.
    """
    images: dict[tuple[str, str], tuple[Path, Path]] = {}
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if os.path.isdir(path):
            files = _iter_directory_images(path, output_directory)
            relative_paths = {file: file.relative_to(path) for file in files}
        else:
            relative_paths = {path: Path(path.name)}
        for file, relative_path in relative_paths.items():
            name_and_target = (os.path.abspath(file), os.path.realpath(file))
            images.setdefault(name_and_target, (file, relative_path))
    if not images:
        raise TripmarkError("There is no image in the paths given.")
    return dict(images.values())


def _iter_directory_images(directory: Path, output_directory: Path | None) -> Iterator[Path]:
    excluded_directory = None
    if output_directory and directory.resolve() in output_directory.resolve().parents:
        excluded_directory = output_directory.resolve()
    for file in list_files(directory):
        if excluded_directory in resolve_output_path(file).parents:
            continue
        has_image_suffix = file.suffix.lower() in SUFFIXES | UNSUPPORTED_SUFFIXES
        is_broken_link = not os.path.exists(file)
        if has_image_suffix or is_broken_link or detect_file_format(file):
            yield file
        else:
            print(f"Skipped {file}: it is not an image.", file=sys.stderr)


def detect_file_format(path: Path) -> str | None:
    """Return Pillow's name of the file's format, or None if it is unknown or unreadable."""
    try:
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES)
    except OSError:
        return None
    # A text file may start with BMP's two-letter signature, but not with its reserved zero bytes.
    if header.startswith(b"BM") and header[6:10] != bytes(4):
        return None
    return detect_format(header)
