"""Digests: for each stage, the inputs that DVC cannot track by itself.

`plan` writes each digest to a JSON file that the stage depends on. It has these sections:

- `code`: a hash for each module that the stage imports, and for each of their data files.
- `files`: a hash for each file that the stage's params name.
- `defaults`: the value of each param that `params.yaml` leaves out.
- `editor`: the editor families that the stage loads, and a hash for each file of an adapter's base.

A digest holds no time, no absolute path and no key, so clones share DVC's cache.
"""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from pydantic_core import to_jsonable_python

from tripmark.project import paths
from tripmark.project.atomic_write import read_versioned_json
from tripmark.project.code_dependencies import CodeTracer
from tripmark.project.dvc_files import StageDefinition, read_stage_entries
from tripmark.project.hashing import HashCache
from tripmark.project.module_summary import IMPORT_PATH
from tripmark.project.params import flatten_params, get_param, read_params_file
from tripmark.project.schema import GENERATED, LOCAL_PARAMS, TRAIN, Params
from tripmark.project.user_files import list_files

LIBRARY_DIRECTORY = Path(__file__).parent.parent
HASH_LENGTH = 16  # In hexadecimal digits.

# These validate, download, write, resume or log, and change no result. A digest omits them, and
# the modules that only they import.
EXCLUDED_MODULES = (
    "stages",
    "tripmark",
    "tripmark.errors",
    "tripmark.data.downloads",
    "tripmark.data.remote_file",
    "tripmark.editors.portable_files",
    "tripmark.evaluation.monitor",
    "tripmark.project.atomic_write",
    "tripmark.project.environment",
    "tripmark.project.params",
    "tripmark.project.params_file",
    "tripmark.project.paths",
    "tripmark.project.schema",
    "tripmark.project.stage",
    "tripmark.project.tracker_settings",
    "tripmark.training.checkpoint",
    "tripmark.training.launcher",
    "tripmark.training.termination",
    "tripmark.training.trackers",
)
# It converts users' files, of any format, to RGB. A stage that reads no such file decodes only
# 8-bit RGB images that the pipeline has encoded, so its digest omits this module.
IMAGE_DECODER_MODULE = "tripmark.images.decode"
IMAGE_FILE_PARAMS = {"local_pairs", "local_photos", "local_targets", "test_photos"}
# These read LoRAs and single-file checkpoints, which only the trained editor can be.
TRAINED_EDITOR_MODULES = ("tripmark.editors.lora_files", "tripmark.editors.single_file")

# The last name of each param whose value may be a local path or an import path.
PATH_PARAM_NAMES = {"source", "base", "name", "pretrained", "prompt_encoder", "other_watermarks"}
# VINE's released encoder and decoder are two directories, whose names extend its `source`.
PATH_SUFFIXES = ("", "-Enc", "-Dec")


class EditorDependencies(TypedDict):
    """A digest's `editor` section, which `plan` finds by inspecting the editors.

    Attributes:
        families: The keys of `FAMILIES` whose code the stage follows.
        base_files: A hash for each file of the base of the adapter that the stage loads.
    """

    families: list[str]
    base_files: dict[str, str]


def get_digest_path(stage_name: str) -> Path:
    """Return the file that holds the digest of the stage `stage_name`."""
    return paths.PLAN / f"{stage_name}.json"


def load_stage_definitions(pipeline: Path) -> dict[str, StageDefinition]:
    """Return the stages of `pipeline` that depend on a digest, by name. Others are the user's."""
    return {
        name: StageDefinition.from_yaml(name, entry)
        for name, entry in read_stage_entries(pipeline).items()
        if get_digest_path(name).as_posix() in entry.get("deps", [])
    }


def compute_stage_digest(
    stage: StageDefinition, params: Params, editor: EditorDependencies | None = None
) -> str:
    """Return the digest of one stage. Without `editor`, it follows every editor family."""
    editors = {stage.name: editor} if editor else {}
    return compute_stage_digests([stage], params, editors)[stage.name]


def compute_stage_digests(
    stages: Iterable[StageDefinition], params: Params, editors: Mapping[str, EditorDependencies]
) -> dict[str, str]:
    """Return each stage's digest as JSON text. The result and `editors` are by stage name."""
    explicit_keys = flatten_params(read_params_file()).keys()
    digests = {}
    with HashCache() as cache:
        tracer = CodeTracer(cache, LIBRARY_DIRECTORY)
        for stage in stages:
            values = get_param_values(stage, params)
            editor = editors.get(stage.name)
            digest = {
                "code": _truncate_hashes(_hash_code(stage, params, editor, tracer)),
                "files": _truncate_hashes(_hash_named_files(values, cache)),
                "defaults": _find_defaults(stage, params, explicit_keys),
                "editor": editor,
            }
            digests[stage.name] = json.dumps(digest, indent=2, sort_keys=True) + "\n"
    return digests


def get_param_values(stage: StageDefinition, params: Params) -> dict[str, Any]:
    """Return the values in effect of the stage's params, flattened to dotted names."""
    values: dict[str, Any] = {}
    for name in stage.param_names:
        values |= _flatten_param(params, name, name)
    return values


def hash_directory(path: Path, label: str, cache: HashCache) -> dict[str, str]:
    """Hash each file at `path`, by its name with `label` in place of `path`."""
    return {
        (label / file.relative_to(path)).as_posix(): cache.hash_file(file)[:HASH_LENGTH]
        for file in list_files(path)
    }


def _find_defaults(
    stage: StageDefinition, params: Params, explicit_keys: Collection[str]
) -> dict[str, Any]:
    """Return the stage's params that are not among `explicit_keys`, those of `params.yaml`."""
    values: dict[str, Any] = {}
    for name, key in stage.resolve_param_keys(params).items():
        values |= _flatten_param(params, name, key)
    return {key: value for key, value in values.items() if key not in explicit_keys}


def _flatten_param(params: Params, name: str, prefix: str) -> dict[str, Any]:
    return flatten_params({prefix: to_jsonable_python(get_param(params, name))})


def _truncate_hashes(hashes: Mapping[str, str]) -> dict[str, str]:
    return {label: value[:HASH_LENGTH] for label, value in hashes.items()}


def _hash_code(
    stage: StageDefinition, params: Params, editor: EditorDependencies | None, tracer: CodeTracer
) -> dict[str, str]:
    values = get_param_values(stage, params)
    extension_modules = {}
    for name, _, text in _iter_path_values(values):
        import_path = IMPORT_PATH.fullmatch(text)
        if import_path:
            extension_modules[name] = import_path[1]

    excluded = list(EXCLUDED_MODULES)
    if IMAGE_FILE_PARAMS.isdisjoint(stage.param_names):
        excluded.append(IMAGE_DECODER_MODULE)
    if not stage.uses_trained_editor:
        excluded += TRAINED_EDITOR_MODULES
    selected_entries = {"METHODS": [params.watermark, *_iter_stored_methods(values)]}
    if editor:
        selected_entries["FAMILIES"] = editor["families"]
    modules = [stage.module, *extension_modules.values()]
    hashes = tracer.hash_modules(modules, excluded, selected_entries)

    if "method.source" in extension_modules:
        # A custom watermark is stored with the hash of its file, so even a comment invalidates it.
        file = tracer.find_module_file(extension_modules["method.source"])
        if file and not file.is_absolute():
            hashes[file.as_posix()] = tracer.cache.hash_file(file)
    return hashes


def _hash_named_files(values: Mapping[str, Any], cache: HashCache) -> dict[str, str]:
    hashes = {}
    for name in values.keys() & LOCAL_PARAMS:
        # One hash for all: the user's files can be numerous, and their names private.
        path = paths.get_workspace_root() / values[name]
        files = list_files(path)
        if name == "key_file" and len(files) == 1:
            hashes[name] = cache.hash_file(files[0])  # A key stays the same if it is renamed.
        elif files:
            hashes[name] = cache.hash_files(files, path)
    for _, label, text in _iter_path_values(values):
        for suffix, path in _find_local_paths(text).items():
            hashes |= hash_directory(path, label + suffix, cache)
    return hashes


def _iter_path_values(values: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yield (param name, label, value) for each string that may be a path or an import path."""
    for name, value in values.items():
        if name.rpartition(".")[2] not in PATH_PARAM_NAMES and ".options." not in name:
            continue
        if isinstance(value, list):
            labelled_values = {f"{name}[{index}]": item for index, item in enumerate(value)}
        else:
            labelled_values = {name: value}
        for label, text in labelled_values.items():
            if isinstance(text, str) and text not in ("", TRAIN, GENERATED):
                yield name, label, text


def _find_local_paths(text: str) -> dict[str, Path]:
    """Return the existing paths that `text` names, by suffix. A hub name or a URL names none."""
    local_paths = {}
    for suffix in PATH_SUFFIXES:
        path = Path(text.removeprefix("local-dir:") + suffix)
        # A temporary experiment finds Git-ignored files, such as kept watermarks, in the workspace.
        candidates = filter(os.path.exists, (path, paths.get_workspace_root() / path))
        existing_path = next(candidates, None)
        if existing_path:
            local_paths[suffix] = existing_path
    return local_paths


def _iter_stored_methods(values: Mapping[str, Any]) -> Iterator[str]:
    """Yield the method of each watermark in `stress.other_watermarks`."""
    for directory in values.get("stress.other_watermarks", []):
        config_file = Path(directory, "config.json")
        if config_file.exists():
            yield str(read_versioned_json(config_file).get("method"))
