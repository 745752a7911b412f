"""Stopping a run that would silently replace the user's key or files with the public defaults.

For each of `LOCAL_PARAMS`, `plan` writes a flag file that says whether it names any file. Stages
depend on those flags, so `dvc.lock` records them, and any clone knows what the last run used.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.atomic_write import read_versioned_json
from tripmark.project.digests import get_digest_path
from tripmark.project.dvc_files import RecordedStage, compute_dvc_hash
from tripmark.project.params import load_default_params
from tripmark.project.schema import LOCAL_PARAMS, TRAIN, Params
from tripmark.project.user_files import list_user_files

ALLOW_MISSING_VARIABLE = "TRIPMARK_ALLOW_MISSING"
DESCRIPTIONS = {
    "key_file": "a private key",
    "local_pairs": "your own pairs",
    "local_photos": "your own photos",
    "local_targets": "your own targets",
    "test_photos": "your own test photos",
}
FLAG_TEXTS = {True: "true\n", False: "false\n"}

# Version 0.3.0 wrote no flags. With a public key, it wrote this as data/first_key.json.
PUBLIC_FIRST_KEY_TEXT = '{\n  "format": 1,\n  "fingerprints": []\n}\n'


def get_flag_path(param: str) -> Path:
    """Return the file that says whether `param`, one of `LOCAL_PARAMS`, names any file."""
    return paths.PLAN / f"has_{param}.json"


def create_flag_files(params: Params) -> dict[Path, str]:
    """Return the text of each flag file."""
    return {get_flag_path(name): FLAG_TEXTS[_has_files(params, name)] for name in LOCAL_PARAMS}


def check_flag_files(params: Params, dependencies: Collection[Path]) -> None:
    """Raise `TripmarkError` if a flag file among a stage's `dependencies` is no longer true."""
    for name in LOCAL_PARAMS:
        file = get_flag_path(name)
        if file in dependencies and file.read_text() != FLAG_TEXTS[_has_files(params, name)]:
            raise TripmarkError(f"{file} is out of date. Run `dvc repro` without -s.")


def check_private_inputs(params: Params, recorded_stages: Mapping[str, RecordedStage]) -> None:
    """Raise `TripmarkError` if a key or files of the user's are expected, but absent.

    They are expected if a param names a directory other than its default, or if the run in
    `recorded_stages` used them and `TRIPMARK_ALLOW_MISSING` does not list that param.
    """
    empty_params = [name for name in LOCAL_PARAMS if not _has_files(params, name)]
    if "key_file" in empty_params:
        _reject_hidden_key(params.key_file)
    for name in empty_params:
        _reject_explicit_directory(name, getattr(params, name))

    allowed_params = _read_allowed_params()
    missing_groups = {
        group
        for group in _iter_recorded_inputs(params, recorded_stages)
        if set(group) <= set(empty_params) and allowed_params.isdisjoint(group)
    }
    if not missing_groups:
        return
    lines = []
    for group in sorted(missing_groups):
        description = " or ".join(DESCRIPTIONS[name] for name in group)
        locations = " and ".join(f"{name} ({getattr(params, name)})" for name in group)
        lines.append(f"The recorded run used {description}, but there is no file in {locations}.")
    names = ",".join(sorted({name for group in missing_groups for name in group} | allowed_params))
    lines.append(
        "Restore the files, or set the param to their path. To use the public defaults on "
        f"purpose, run once with {ALLOW_MISSING_VARIABLE}={names}."
    )
    raise TripmarkError("\n".join(lines))


def _has_files(params: Params, name: str) -> bool:
    return bool(list_user_files(getattr(params, name), name))


def _reject_hidden_key(directory: str) -> None:
    for file in sorted((paths.get_workspace_root() / directory).glob(".*")):
        try:
            is_key_file = "keys" in read_versioned_json(file)
        except TripmarkError:
            continue
        if is_key_file:
            raise TripmarkError(
                f"key_file: {directory} holds only the hidden key {file.name}. Rename it without "
                "the leading dot, or set key_file to that file."
            )


def _reject_explicit_directory(name: str, directory: str) -> None:
    default_directory = load_default_params()[name]
    root = paths.get_workspace_root()
    if (root / directory).resolve() != (root / default_directory).resolve():
        raise TripmarkError(
            f"{name}: {directory} holds no files; hidden ones do not count. Mount or restore "
            f"them, or set {name} to its default, {default_directory}."
        )


def _read_allowed_params() -> set[str]:
    text = os.environ.get(ALLOW_MISSING_VARIABLE, "")
    names = set(text.replace(",", " ").split())
    if not names <= set(LOCAL_PARAMS):
        raise TripmarkError(
            f"{ALLOW_MISSING_VARIABLE}={text}: expected a comma-separated list of "
            f"{', '.join(LOCAL_PARAMS)}."
        )
    return names


def _iter_recorded_inputs(
    params: Params, recorded_stages: Mapping[str, RecordedStage]
) -> Iterator[tuple[str, ...]]:
    """Yield groups of params, of which at least one named files in the recorded run."""
    # The workspace still holds the user's run if `git pull` has replaced dvc.lock.
    if paths.KEYS.exists() and "fingerprints" in read_versioned_json(paths.KEYS):
        yield ("key_file",)
    flag_hash = compute_dvc_hash(FLAG_TEXTS[True])
    for stage in recorded_stages.values():
        for name in LOCAL_PARAMS:
            if stage.dependency_hashes.get(get_flag_path(name)) == flag_hash:
                yield (name,)
    yield from _iter_unflagged_inputs(params, recorded_stages)


def _iter_unflagged_inputs(
    params: Params, recorded_stages: Mapping[str, RecordedStage]
) -> Iterator[tuple[str, ...]]:
    """Yield such groups for the stages that version 0.3.0 recorded, which have no params.

    Its digests have one hash for all files of a stage, and only DVC's cache holds them.
    """
    stages = {name: stage for name, stage in recorded_stages.items() if not stage.param_values}
    public_hash = compute_dvc_hash(PUBLIC_FIRST_KEY_TEXT)
    groups: dict[str, tuple[str, ...]] = {"sample": ("local_pairs", "test_photos")}
    if params.method.source == TRAIN:  # Otherwise the files may have been the watermark's.
        groups["photos"] = ("local_photos", "test_photos")
    if "keys" in stages:
        if stages["keys"].output_hashes.get(paths.FIRST_KEY, public_hash) != public_hash:
            yield ("key_file",)
        elif not params.trained_editor.source:
            groups["keys"] = ("local_targets",)

    for name, group in groups.items():
        digest_hash = name in stages and stages[name].dependency_hashes.get(get_digest_path(name))
        if digest_hash and _has_cached_digest_with_files(digest_hash):
            yield group


def _has_cached_digest_with_files(digest_hash: str) -> bool:
    from dvc.repo import Repo  # Slow to import, and needed only until the first new run.

    with Repo() as repository:
        file = Path(repository.cache.local.oid_to_path(digest_hash))
    return file.exists() and json.loads(file.read_bytes())["files"] != hashlib.sha256().hexdigest()
