"""The code and data files of a custom watermark: listing them, and running them from a copy."""

import hashlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from tripmark.project import paths
from tripmark.project.user_files import list_files

EXTERNAL_FILES = Path("external")  # In a bundle: files from outside the project.
_PROCESS_STATE_LOCK = threading.RLock()


def list_custom_files(config: dict[str, Any], code_directory: Path) -> dict[Path, Path]:
    """Return the files that a custom watermark needs, by their relative paths in a bundle.

    These are `custom/`, the module's package if it is in `code_directory`, and each path that
    `config["options"]` names.
    """
    package = _get_package_name(config["source"])
    names = [str(paths.CUSTOM), package, f"{package}.py", *_iter_strings(config["options"])]
    files = {}
    for name in names:
        bundle_path = _get_bundle_path(name)
        path = code_directory / _resolve_external_paths(name, code_directory)
        # An option such as "" or "." is no data directory.
        if os.path.exists(path) and not code_directory.resolve().is_relative_to(path.resolve()):  # noqa: PTH110
            for file in list_files(path):
                files[bundle_path / file.relative_to(path)] = file
    return files


class CodeDirectory:
    """A project or bundle from which a custom watermark imports its code and reads its data.

    Several versions of one module can be in use at once, each from its own directory.
    """

    def __init__(self, directory: Path, source: str) -> None:
        self._directory = directory.resolve()
        self._is_current_project = self._directory == paths.find_project_root().resolve()
        self._modules: dict[str, ModuleType] = {}
        self._packages = {
            package
            for package in (paths.CUSTOM.name, _get_package_name(source))
            if (directory / package).is_dir() or (directory / f"{package}.py").exists()
        }

    def resolve_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return `options` with each external path replaced by its copy in this directory."""
        return _resolve_external_paths(options, self._directory)

    @contextmanager
    def enter_directory(self) -> Iterator[None]:
        """Resolve relative paths and the watermark's imports in this directory.

        This changes the working directory, so other threads must use absolute paths meanwhile.
        """
        with _PROCESS_STATE_LOCK, chdir(self._directory):
            if self._is_current_project:
                yield
                return
            outer_modules = self._swap_modules(self._modules)
            sys.path.insert(0, str(self._directory))
            importlib.invalidate_caches()
            try:
                yield
            finally:
                sys.path.remove(str(self._directory))
                self._modules = self._swap_modules(outer_modules)

    def _swap_modules(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        """Replace this directory's packages in `sys.modules`, and return the previous modules."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._packages]
        previous_modules = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(modules)
        return previous_modules


def _get_package_name(source: str) -> str:
    return source.partition(":")[0].partition(".")[0]


def _get_bundle_path(name: str) -> Path:
    path = Path(name)
    if not path.is_absolute() and ".." not in path.parts:
        return path
    return EXTERNAL_FILES / hashlib.sha256(name.encode()).hexdigest()[:16] / path.name


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


def _resolve_external_paths(value: Any, directory: Path) -> Any:
    if isinstance(value, dict):
        return {name: _resolve_external_paths(item, directory) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolve_external_paths(item, directory) for item in value]
    if isinstance(value, str):
        bundle_path = _get_bundle_path(value)
        if bundle_path != Path(value) and os.path.exists(directory / bundle_path):  # noqa: PTH110
            return str(directory / bundle_path)
    return value
