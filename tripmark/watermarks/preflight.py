"""What `plan` does before a run can replace a watermark or write marked images."""

import re
import shlex
from pathlib import Path

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.params import format_override
from tripmark.project.schema import Params
from tripmark.watermarks.archive import ARCHIVE_DIRECTORY, keep_watermark, list_archived_bundles
from tripmark.watermarks.keys import (
    find_key_file,
    is_public_key_file,
    list_key_fingerprints,
    read_fingerprints,
)
from tripmark.watermarks.storage import (
    CONFIG_FILE,
    METADATA_FILE,
    compute_watermark_id,
    find_source_watermark,
    read_method_name,
)

# The YAML anchor that every output with marked images refers to. DVC accepts only a literal here.
PUSH_ENABLED = b"&marked_images {push: true}"
PUSH_DISABLED = b"&marked_images {push: false}"
# For the methods without released weights: the other valid sources, and their description.
OTHER_SOURCES = {
    "spread": ("train", "train"),
    "patch": ("drawn", "drawn"),
    "custom": (r"[\w.]+:\w+", "module:Class"),
}


def keep_legacy_watermark(project_root: Path) -> Path | None:
    """Keep the project's watermark if a version that recorded no use wrote it.

    Return the bundle's path, or None if there is no such watermark.
    """
    directory = project_root / paths.WATERMARK
    keys_file = project_root / paths.KEYS
    is_legacy = (directory / CONFIG_FILE).exists() and not (directory / METADATA_FILE).exists()
    if is_legacy and keys_file.exists():
        return keep_watermark(directory, keys_file, project_root)
    return None


def check_source_watermark(params: Params) -> bool:
    """Return whether the method's `source` names a stored watermark, and validate it if so."""
    source = params.method.source
    name = f"watermarks.{params.watermark}.source"
    stored = find_source_watermark(source)
    if stored is None:
        if ARCHIVE_DIRECTORY.name in Path(source).parts:
            raise TripmarkError(f"{name}: {source} does not exist, or holds no watermark.")
        pattern, description = OTHER_SOURCES.get(params.watermark, (".*", ""))
        if not re.fullmatch(pattern, source):
            raise TripmarkError(
                f"{name} is {source}; expected {description}, or a kept or exported watermark."
            )
        return False
    if stored.directory.resolve() == (paths.get_workspace_root() / paths.WATERMARK).resolve():
        raise TripmarkError(f"{name}: {source} is an output. Name a kept or exported watermark.")
    method = read_method_name(stored.directory)
    if method != params.watermark:
        raise TripmarkError(
            f"{name}: {source} holds a {method} watermark. "
            f"Set watermark={method}, and name it in watermarks.{method}.source."
        )
    return True


def format_reuse_advice(params: Params) -> str | None:
    """Return the params that reuse the published watermark which a run is about to replace.

    That is the project's current watermark if it was kept, or else the newest kept one.
    Return None if none was kept, or if `params` reuse a stored watermark already.
    """
    project_root = paths.get_workspace_root()
    bundles = list_archived_bundles(project_root)
    if not bundles or find_source_watermark(params.method.source):
        return None
    if (project_root / paths.WATERMARK / CONFIG_FILE).exists():
        current_id = compute_watermark_id(project_root / paths.WATERMARK)
        bundles = [bundle for bundle in bundles if current_id in bundle.name] or bundles
    source = ARCHIVE_DIRECTORY / bundles[0].name
    overrides = _list_reuse_overrides(params, source)
    options = [f"-S {shlex.quote(format_override(*override))}" for override in overrides.items()]
    return (
        f"Images were marked with {source}, and an editor trained on another watermark edits them. "
        f"To train on that one instead: dvc exp run {' '.join(options)}"
    )


def _list_reuse_overrides(params: Params, source: Path) -> dict[str, object]:
    bundle = paths.get_workspace_root() / source
    method = read_method_name(bundle / paths.WATERMARK.name)
    block = f"{params.profile}.watermarks.{method}"
    overrides: dict[str, object] = {"watermark": method, f"{block}.source": source.as_posix()}

    keys_file = bundle / paths.KEYS.name
    archived_fingerprints = list_key_fingerprints(keys_file)
    key_file = find_key_file(params.key_file)
    if key_file is None:
        has_same_keys = is_public_key_file(keys_file)
    else:
        has_same_keys = (
            list_key_fingerprints(key_file)[: len(archived_fingerprints)] == archived_fingerprints
        )
    if not has_same_keys and not read_fingerprints(keys_file):
        overrides["key_file"] = (source / paths.KEYS.name).as_posix()
    if params.triggers < len(archived_fingerprints) or "key_file" in overrides:
        overrides["triggers"] = len(archived_fingerprints)
    return overrides


def disable_marked_image_push(pipeline_file: Path, params: Params) -> str | None:
    """Set `push: false` on the outputs that hold marked images, if the key is private.

    A released decoder yields the key from one such image. For any other method, a decoder can be
    fitted to the images that carry known keys. Return a notice if `pipeline_file` was changed.
    """
    if find_key_file(params.key_file) is None:
        return None
    content = pipeline_file.read_bytes()
    if PUSH_ENABLED not in content:
        return None
    with AtomicWriter() as writer:
        temporary_path = writer.create_temporary_path(pipeline_file)
        temporary_path.write_bytes(content.replace(PUSH_ENABLED, PUSH_DISABLED))
    return (
        f"The key is private, so {pipeline_file} now sets `push: false` on the outputs that hold "
        "marked images. Commit it together with the lock file."
    )
