"""Listing the user's files, and importing the user's code."""

import sys
from collections.abc import Iterator
from pathlib import Path, PurePath
from pkgutil import resolve_name
from typing import Any

from tripmark.errors import TripmarkError
from tripmark.project import paths

IGNORED_FILE_NAMES = {"__MACOSX", "__pycache__", "README.md", "Thumbs.db", "desktop.ini"}


def is_ignored_file(relative_path: PurePath) -> bool:
    """Return whether a component of `relative_path` is hidden, or in `IGNORED_FILE_NAMES`."""
    return any(name.startswith(".") or name in IGNORED_FILE_NAMES for name in relative_path.parts)


def list_user_files(path: str | Path, param: str) -> list[Path]:
    """List the files at `path`, which is absolute or relative to the workspace root.

    Raises:
        TripmarkError: If `path` does not exist. The message names `param` as its origin.
    """
    workspace_path = paths.get_workspace_root() / path
    if not workspace_path.exists():
        raise TripmarkError(f"{param}: {path} does not exist.")
    return list_files(workspace_path)


def list_files(path: Path) -> list[Path]:
    """List `path` if it is a file, or else the files below it, sorted and without ignored ones.

    Symbolic links are followed. A broken link is listed, so that reading it reports the error.
    """
    if not path.exists():
        return []
    return sorted(_iter_files(path, ancestors=()))


def _iter_files(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if not path.is_dir():
        if path.is_file() or not path.exists():
            yield path
        return
    resolved_path = path.resolve()
    if resolved_path in ancestors:  # A cycle of symbolic links.
        return
    for child in path.iterdir():
        if not is_ignored_file(PurePath(child.name)):
            yield from _iter_files(child, (*ancestors, resolved_path))


def import_custom(source: str) -> Any:
    """Import the class or function at `source`, such as "custom.tints:Tints"."""
    project_root = str(paths.find_project_root().resolve())
    if project_root not in sys.path:
        sys.path.append(project_root)
    try:
        return resolve_name(source)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise TripmarkError(f"Could not import {source}: {error}") from None
