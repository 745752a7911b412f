"""Permanent copies of the watermarks that published images depend on. Nothing here imports torch.

Each is a bundle in `published-watermarks/`, which neither DVC nor Git tracks.
"""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from tripmark.data.downloads import compute_sha256
from tripmark.errors import TripmarkError
from tripmark.images.decode import read_image
from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter, read_versioned_json
from tripmark.project.params import load_default_params
from tripmark.watermarks.custom_files import list_custom_files
from tripmark.watermarks.keys import (
    Keys,
    is_public_key_file,
    list_key_fingerprints,
    read_fingerprints,
    resolve_keys,
    to_hex,
    write_private_json,
)
from tripmark.watermarks.storage import (
    CONFIG_FILE,
    compute_watermark_id,
    find_code_directory,
    read_method_name,
)
from tripmark.watermarks.weights import copy_decrypted_watermark, is_encrypted

ARCHIVE_DIRECTORY = Path("published-watermarks")
MARKING_FILE = "marking.json"  # In a kept bundle: the resolution at which images were marked.


def keep_watermark(
    watermark_directory: Path,
    keys_file: Path,
    project_root: Path,
    *,
    keys: Keys | None = None,
    resolution: int | None = None,
) -> Path:
    """Copy a watermark and its keys to the project's archive, once, and return the bundle's path.

    Args:
        watermark_directory: Such as `models/watermark`.
        keys_file: Such as `models/keys.json`. It holds keys or fingerprints.
        project_root: The directory that holds the archive.
        keys: The keys that `keys_file` refers to. By default they are read from the project's
            `key_file`. If that is unavailable, the bundle records their fingerprints.
        resolution: The side length at which images are marked, for a watermark without its own.
            By default, that of the project's targets.
    """
    if keys is None:
        keys = _find_project_keys(keys_file, project_root)
    resolution = _select_resolution(watermark_directory, project_root, resolution)
    archive_directory = project_root / ARCHIVE_DIRECTORY
    bundle = archive_directory / compute_bundle_name(watermark_directory, keys_file, resolution)
    if not bundle.exists():
        _create_private_directory(archive_directory)
        # FileExistsError: a concurrent run has written the same bundle.
        with suppress(FileExistsError), AtomicWriter(concurrent=True, overwrite=False) as writer:
            temporary_path = writer.create_temporary_path(bundle)
            _write_archived_bundle(temporary_path, watermark_directory, keys_file, keys)
            write_private_json(temporary_path / MARKING_FILE, {"resolution": resolution})
    elif keys is not None and read_fingerprints(bundle / paths.KEYS.name):
        with AtomicWriter(concurrent=True) as writer:
            temporary_path = writer.create_temporary_path(bundle / paths.KEYS.name)
            _write_keys(temporary_path, keys, is_public=False)
    return bundle


def write_watermark_bundle(
    bundle: Path,
    watermark_directory: Path,
    keys: Keys,
    is_public: bool,
    decryption_keys: Keys | None = None,
) -> None:
    """Create the directory `bundle`, which opens without any other file.

    Args:
        bundle: Only its owner can read it, and Git ignores it.
        watermark_directory: The watermark to copy, with any custom code and data files.
        keys: The keys to include, of shape (key_count, 100).
        is_public: Whether `keys` are public.
        decryption_keys: For encrypted weights. By default `keys`, then the project's `key_file`.
    """
    _create_private_directory(bundle)
    decryption_keys = keys if decryption_keys is None else decryption_keys
    copy_decrypted_watermark(watermark_directory, bundle / paths.WATERMARK.name, decryption_keys)
    _write_keys(bundle / paths.KEYS.name, keys, is_public)
    _copy_files(_list_code_files(watermark_directory), bundle)
    _set_owner_only_permissions(bundle)


def list_archived_bundles(project_root: Path) -> list[Path]:
    """Return the bundles in the project's archive, newest first."""
    configs = (project_root / ARCHIVE_DIRECTORY).glob(f"[!.]*/{paths.WATERMARK.name}/{CONFIG_FILE}")
    newest_first = sorted(configs, key=lambda file: file.stat().st_mtime_ns, reverse=True)
    return [file.parent.parent for file in newest_first]


def read_marking_resolution(bundle: Path) -> int | None:
    """Return the side length at which a kept watermark without its own size marked images."""
    file = bundle / MARKING_FILE
    return read_versioned_json(file)["resolution"] if file.exists() else None


def _write_archived_bundle(
    bundle: Path, watermark_directory: Path, keys_file: Path, keys: Keys | None
) -> None:
    if keys is not None:
        write_watermark_bundle(bundle, watermark_directory, keys, is_public_key_file(keys_file))
        return
    _create_private_directory(bundle)
    write_private_json(bundle / paths.KEYS.name, {"fingerprints": read_fingerprints(keys_file)})
    files = _list_code_files(watermark_directory)
    if is_encrypted(watermark_directory):
        files |= {
            Path(paths.WATERMARK.name, file.name): file for file in watermark_directory.iterdir()
        }
    else:
        copy_decrypted_watermark(watermark_directory, bundle / paths.WATERMARK.name, None)
    _copy_files(files, bundle)
    _set_owner_only_permissions(bundle)


def _copy_files(files: dict[Path, Path], bundle: Path) -> None:
    for relative_path, file in files.items():
        (bundle / relative_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, bundle / relative_path)


def _write_keys(file: Path, keys: Keys, is_public: bool) -> None:
    write_private_json(file, {"keys": [to_hex(key) for key in keys], "public": is_public})


def _create_private_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    (directory / ".gitignore").write_text("*\n")


def _set_owner_only_permissions(bundle: Path) -> None:
    for path in bundle.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)


def _list_code_files(watermark_directory: Path) -> dict[Path, Path]:
    config = read_versioned_json(watermark_directory / CONFIG_FILE)
    if config["method"] != "custom":
        return {}
    return list_custom_files(config, find_code_directory(watermark_directory))


def compute_bundle_name(watermark_directory: Path, keys_file: Path, resolution: int | None) -> str:
    """Return METHOD-WATERMARK_ID-HASH, where HASH covers all else that determines the residual."""
    if _has_fixed_resolution(watermark_directory):
        resolution = None
    method = read_method_name(watermark_directory)
    code_files = _list_code_files(watermark_directory)
    code_hashes = {path.as_posix(): compute_sha256(file) for path, file in code_files.items()}
    variant = json.dumps(
        [list_key_fingerprints(keys_file), resolution, code_hashes], sort_keys=True
    )
    variant_hash = hashlib.sha256(variant.encode()).hexdigest()[:8]
    return f"{method}-{compute_watermark_id(watermark_directory)}-{variant_hash}"


def _find_project_keys(keys_file: Path, project_root: Path) -> Keys | None:
    """Read `key_file` without validating the other params, which may predate an upgrade."""
    key_file = load_default_params()["key_file"]
    with suppress(OSError, YAMLError, KeyError, TypeError):
        key_file = YAML(typ="safe").load(project_root / paths.PARAMS)["key_file"]
    try:
        return resolve_keys(keys_file, project_root.absolute() / key_file)
    except TripmarkError:
        if read_fingerprints(keys_file):
            return None
        raise


def _has_fixed_resolution(watermark_directory: Path) -> bool:
    return "side" in read_versioned_json(watermark_directory / CONFIG_FILE)


def _select_resolution(
    watermark_directory: Path, project_root: Path, resolution: int | None
) -> int | None:
    if _has_fixed_resolution(watermark_directory):
        return None
    if resolution is not None:
        return resolution
    for targets_directory in (paths.EDITOR / paths.TARGETS.name, paths.TARGETS):
        target_file = project_root / targets_directory / "0.png"
        if target_file.exists():
            return read_image(target_file).image.width
    return None
