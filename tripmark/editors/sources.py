"""Resolving an editor's source to a diffusers pipeline, and to the weights that modify it.

A source is one of:

- a pipeline directory or Hub repository, which has a `model_index.json`;
- an adapter directory or Hub repository, whose `base.json` identifies its base pipeline;
- a single safetensors file, either a LoRA or a checkpoint, whose base the caller supplies.

This module imports neither torch nor diffusers.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from tripmark.data.downloads import resolve_model_directory
from tripmark.editors.model_files import (
    LOCAL_COPY_HINT,
    MODEL_INDEX,
    compute_model_sha256,
    read_tensor_names,
)
from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.atomic_write import read_versioned_json, write_versioned_json
from tripmark.project.schema import Params, Source

ADAPTER_WEIGHTS = "pytorch_lora_weights.safetensors"
BASE_RECORD = "base.json"
BASE_COPY = "base"  # The subdirectory of an exported adapter that holds its base.
BASE_OPTION_HINT = "with --base-model, or in params.yaml as trained_editor.base."
WEIGHTS_FILE_SUFFIXES = (".safetensors", ".ckpt")
HUB_REPOSITORY_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
ADAPTER_TENSOR_MARKERS = ("lora", "lokr_", "hada_")


class BaseRecord(Source):
    """The content of `base.json`."""

    sha256: str | None = None
    """`compute_model_sha256` of a local base. A Hub base is identified by its commit instead."""


@dataclass(frozen=True)
class EditorLocation:
    """The files that make up an editor. At most one of `adapter` and `checkpoint` is set."""

    pipeline: Source
    """A Hub repository, or a directory that is valid from the working directory."""
    adapter: Path | None = None
    """A LoRA file to load on top of `pipeline`."""
    checkpoint: Path | None = None
    """A single-file checkpoint whose weights replace those of `pipeline`."""
    base_sha256: str | None = None
    """The hash that `adapter` recorded for `pipeline`."""


def locate_editor(
    source: str | Path,
    revision: str | None = None,
    base: Source | None = None,
    default_base: Source | None = None,
) -> EditorLocation:
    """Find the files of the editor at `source`.

    Args:
        source: A directory, a Hub repository or a safetensors file.
        revision: The revision of a Hub repository.
        base: The base of an adapter or a single file. It overrides the location in `base.json`.
        default_base: The base to use if neither `base` nor a `base.json` names one.
    """
    path = Path(source)
    if path.is_file() or (path.suffix in WEIGHTS_FILE_SUFFIXES and not path.is_dir()):
        return _locate_single_file(path, base or default_base)

    directory = _resolve_index_files(source, revision)
    if (directory / MODEL_INDEX).exists():
        return EditorLocation(Source(source=str(source), revision=revision))

    record = _read_record_file(directory)
    required_files = [ADAPTER_WEIGHTS] if record else []
    resolve_model_directory(
        source, required_files, LOCAL_COPY_HINT, revision, optional=[ADAPTER_WEIGHTS]
    )
    adapter = directory / ADAPTER_WEIGHTS
    if not adapter.exists():
        raise TripmarkError(f"{source} lacks {MODEL_INDEX}, and has no {ADAPTER_WEIGHTS}.")
    if record is None:
        return _locate_single_file(adapter, base or default_base)
    pipeline = base or _find_base(source, revision, record)
    return EditorLocation(pipeline, adapter=adapter, base_sha256=record.sha256)


def locate_trained_editor(params: Params) -> EditorLocation:
    """Find the files of `trained_editor`. A single file's base defaults to `editor`."""
    trained_editor = params.trained_editor
    base = Source(source=trained_editor.base, revision=None) if trained_editor.base else None
    return locate_editor(str(trained_editor.source), trained_editor.revision, base, params.editor)


def verify_base(location: EditorLocation) -> None:
    """Raise `TripmarkError` if the base differs from the one that the adapter recorded."""
    if location.base_sha256 is None:
        return
    base = location.pipeline
    directory = resolve_model_directory(base.source, [MODEL_INDEX], LOCAL_COPY_HINT, base.revision)
    actual_sha256 = compute_model_sha256(directory)
    if actual_sha256 != location.base_sha256:
        raise TripmarkError(
            f"The base {base.source} has changed since the adapter {location.adapter} was trained: "
            f"its SHA-256 starts with {actual_sha256[:12]}, expected {location.base_sha256[:12]}. "
            "Restore the base, or train the adapter again."
        )


def pin_revision(editor: Source) -> Source:
    """Return `editor` with a Hub repository's revision resolved to a commit."""
    if Path(editor.source).is_dir():
        return editor
    snapshot = resolve_model_directory(
        editor.source, [MODEL_INDEX], LOCAL_COPY_HINT, editor.revision
    )
    return Source(source=editor.source, revision=snapshot.name)


def create_base_record(base: Source) -> BaseRecord:
    """Identify `base` by its hash if it is a pipeline directory, and otherwise by its revision."""
    directory = Path(base.source)
    if not (directory / MODEL_INDEX).exists():
        return BaseRecord(source=base.source, revision=base.revision)
    return BaseRecord(
        source=_make_project_relative(directory).as_posix(),
        revision=base.revision,
        sha256=compute_model_sha256(directory),
    )


def write_base_record(adapter_directory: Path, base: Source) -> None:
    """Write `base` to the `base.json` in `adapter_directory`."""
    write_versioned_json(adapter_directory / BASE_RECORD, base.model_dump())


def _resolve_index_files(source: str | Path, revision: str | None) -> Path:
    return resolve_model_directory(
        source, [], LOCAL_COPY_HINT, revision, optional=[MODEL_INDEX, BASE_RECORD]
    )


def _read_record_file(directory: Path) -> BaseRecord | None:
    path = directory / BASE_RECORD
    if not path.exists():
        return None
    try:
        return BaseRecord(**read_versioned_json(path))
    except ValueError:
        raise TripmarkError(
            f'Invalid file {path}: expected the keys "source" and "revision".'
        ) from None


def _locate_single_file(path: Path, base: Source | None) -> EditorLocation:
    if not path.exists():
        raise TripmarkError(f"The weights file {path} does not exist.")
    if path.suffix != ".safetensors":
        raise TripmarkError(
            f"{path} is a single file, and those are read only in .safetensors format. "
            f"Convert it, or name a directory that holds a {MODEL_INDEX}."
        )
    tensor_names = read_tensor_names(path)
    if base is None:
        raise TripmarkError(
            f"{path} is a single weights file, which needs the pipeline that it belongs to. "
            f"Name that {BASE_OPTION_HINT}"
        )
    if any(marker in name for name in tensor_names for marker in ADAPTER_TENSOR_MARKERS):
        return EditorLocation(base, adapter=path)
    return EditorLocation(base, checkpoint=path)


def _find_base(adapter_source: str | Path, revision: str | None, record: BaseRecord) -> Source:
    """Search the adapter's own copy, its parent directories, the project, and then the Hub."""
    directory = resolve_model_directory(
        adapter_source, [], LOCAL_COPY_HINT, revision, optional=[f"{BASE_COPY}/*"]
    )
    parents = list(directory.resolve().parents)
    if not directory.is_absolute():
        parents = [Path(os.path.relpath(parent)) for parent in parents]
    search_roots = [*parents, paths.find_project_root(), paths.get_workspace_root()]
    candidates = [directory / BASE_COPY, *(root / record.source for root in search_roots)]
    for candidate in candidates:
        if (candidate / MODEL_INDEX).exists():
            return Source(source=str(candidate), revision=None)
    if record.sha256 is not None or not HUB_REPOSITORY_NAME.fullmatch(record.source):
        raise TripmarkError(
            f"The base {record.source} of the adapter {adapter_source} does not exist. "
            f"Move it back, or name its new path {BASE_OPTION_HINT}"
        )
    return Source(source=record.source, revision=record.revision)


def _make_project_relative(path: Path) -> Path:
    """Return `path` relative to the project root if it lies inside, and otherwise unchanged."""
    absolute_path = path.parent.resolve() / path.name  # A link to a shared model keeps its name.
    for root in (paths.find_project_root(), paths.get_workspace_root()):
        if absolute_path.is_relative_to(root.resolve()):
            return absolute_path.relative_to(root.resolve())
    return path
