"""Finding the modules and data files that a stage's or an extension's code depends on."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.hashing import HashCache
from tripmark.project.module_summary import ModuleSummary, summarize_module
from tripmark.project.user_files import list_files

LIBRARY_PACKAGE = "tripmark"
STAGES_PACKAGE = "stages"


@dataclass
class CodeTracer:
    """Follows imports through the library and the project's own modules, but no other package.

    Attributes:
        cache: Holds hashes and module summaries between runs.
        library_directory: The directory of the `tripmark` package.
    """

    cache: HashCache
    library_directory: Path
    _summaries: dict[Path, ModuleSummary] = field(default_factory=dict)
    _imported_files: dict[str, list[Path]] = field(default_factory=dict)

    def hash_modules(
        self,
        modules: Iterable[str],
        excluded: Collection[str],
        selected_entries: Mapping[str, Collection[str]],
    ) -> dict[str, str]:
        """Hash `modules`, all that they import, and their data files.

        Args:
            modules: Dotted names.
            excluded: The dotted names of the modules that are not followed.
            selected_entries: The entries to follow, by registry name. Of a registry that is
                absent here, all entries are followed.

        Returns:
            A SHA-256 for each file, by its path relative to the project or the library's parent.
        """
        hashes: dict[str, str] = {}
        pending = [file for module in modules for file in self._find_imported_files(module)]
        while pending:
            file = pending.pop()
            label = self._format_label(file)
            module = label.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            if label in hashes or module in excluded:
                continue
            summary = self._summarize(file)
            hashes[label] = summary.code_hash
            for data_file in sorted(self._list_data_files(file)):
                hashes[self._format_label(data_file)] = self.cache.hash_file(data_file)
            for name in self._iter_imports(file, selected_entries):
                pending += self._find_imported_files(name)
        return hashes

    def find_module_file(self, module: str) -> Path | None:
        """Return the source file of `module`, or None unless it is in the library or project."""
        package, *submodules = module.split(".")
        root = self.library_directory if package == LIBRARY_PACKAGE else Path(package)
        stem = root.joinpath(*submodules)
        candidates = (stem / "__init__.py", Path(f"{stem}.py"))
        return next((file for file in candidates if os.path.isfile(file)), None)  # noqa: PTH113

    def _find_imported_files(self, name: str) -> list[Path]:
        """Return the files that importing `name` runs: its module's and its packages'."""
        if name not in self._imported_files:
            parts = name.split(".")
            modules = (".".join(parts[: index + 1]) for index in range(len(parts)))
            self._imported_files[name] = list(filter(None, map(self.find_module_file, modules)))
        return self._imported_files[name]

    def _iter_imports(
        self, file: Path, selected_entries: Mapping[str, Collection[str]]
    ) -> Iterator[str]:
        summary = self._summarize(file)
        package = self._format_label(file).split("/")[:-1]
        is_extension = self._is_extension(file)
        for name in summary.imports:
            level = len(name) - len(name.lstrip("."))
            if level:
                yield ".".join([*package[: len(package) - level + 1], name[level:]])
            elif is_extension:
                yield name
                yield ".".join([*package, name])  # It may add its own directory to sys.path.
            elif name.partition(".")[0] in (LIBRARY_PACKAGE, STAGES_PACKAGE):
                yield name
        for registry, entries in summary.registries.items():
            selected = entries if is_extension else selected_entries.get(registry, entries)
            yield from (module for name, module in entries.items() if name in selected)

    def _list_data_files(self, file: Path) -> set[Path]:
        """Return the files that the module `file` reads.

        A file in `custom/` that no module there names may be opened by a computed name, so it
        counts for every extension.
        """
        data_files = self._list_named_files(file)
        if self._is_extension(file) and len(file.parts) > 1:
            package_files = list_files(Path(file.parts[0]))
            unnamed_files = {path for path in package_files if path.suffix != ".py"}
            for module_file in package_files:
                if module_file.suffix == ".py":
                    with suppress(TripmarkError):  # An unused module need not parse.
                        unnamed_files -= self._list_named_files(module_file)
            data_files |= unnamed_files
        return data_files

    def _list_named_files(self, file: Path) -> set[Path]:
        """Return the files in the directory of the module's name, and those that its code names."""
        candidates = [file.with_suffix("")]
        if self._is_extension(file):
            for text in self._summarize(file).strings:
                for directory in (Path(), file.parent):
                    path = Path(os.path.normpath(directory / text))
                    if _is_data_path(path, package_directory=Path(file.parts[0])):
                        candidates.append(path)
        files = (data_file for path in candidates for data_file in list_files(path))
        return {data_file for data_file in files if data_file.suffix != ".py"}

    def _summarize(self, file: Path) -> ModuleSummary:
        if file not in self._summaries:
            self._summaries[file] = summarize_module(file, self.cache)
        return self._summaries[file]

    def _is_extension(self, file: Path) -> bool:
        return self._format_label(file).split("/")[0] not in (LIBRARY_PACKAGE, STAGES_PACKAGE)

    def _format_label(self, file: Path) -> str:
        """Return a name for `file` that is the same in every clone, and is never absolute."""
        if not file.is_absolute():
            return file.as_posix()
        if file.is_relative_to(self.library_directory):
            return f"{LIBRARY_PACKAGE}/{file.relative_to(self.library_directory).as_posix()}"
        return f"external/{file.parent.name}/{file.name}"


def _is_data_path(path: Path, package_directory: Path) -> bool:
    """Return whether a string literal that spells `path` names data of an extension.

    Outside the extension's package only a regular file counts, because a word such as "data" is
    also the name of a directory. The pipeline's own files never count: they change during a run.
    """
    if package_directory in path.parents:
        return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a very long literal.)
    is_pipeline_file = any(path.is_relative_to(other) for other in paths.PIPELINE_FILES)
    if is_pipeline_file or not os.path.isfile(path):  # noqa: PTH113
        return False
    return path.stat().st_size > 0  # Files in /proc have no size, and change all the time.
