"""The files of a stored watermark. Nothing here imports torch.

A watermark directory holds `config.json`, `metadata.json` and, for a network, its weights.
A *bundle* is a directory with `watermark/`, `keys.json` and any custom code. An export's `private/`
and each entry of `published-watermarks/` are bundles.
"""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tripmark.data.downloads import compute_sha256
from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.atomic_write import read_versioned_json
from tripmark.project.schema import TRAIN

CONFIG_FILE = "config.json"
METADATA_FILE = "metadata.json"
WEIGHTS_FILE = "model.safetensors"
ENCRYPTED_WEIGHTS_FILE = "model.safetensors.encrypted"
EXPORT_PUBLIC = "public"
EXPORT_PRIVATE = "private"


@dataclass(frozen=True)
class StoredWatermark:
    directory: Path
    keys_file: Path | None
    """The keys that it was used with. None for a watermark directory outside a bundle."""


def find_stored_watermark(path: Path) -> StoredWatermark | None:
    """Return the watermark in `path`: an export, a bundle or a watermark directory."""
    name = paths.WATERMARK.name
    for directory in (path / EXPORT_PRIVATE / name, path / name, path):
        try:
            read_method_name(directory)
        except TripmarkError:
            continue
        keys_file = directory.absolute().parent / paths.KEYS.name
        is_bundled = directory.name == name and keys_file.exists()
        return StoredWatermark(directory, keys_file if is_bundled else None)
    return None


def find_source_watermark(source: str) -> StoredWatermark | None:
    """Return the stored watermark that a method's `source` param names, if it names one."""
    if source == TRAIN:
        return None
    return find_stored_watermark(paths.get_workspace_root() / source)


def read_method_name(directory: Path) -> str:
    config = read_versioned_json(directory / CONFIG_FILE)
    if "method" not in config:
        raise TripmarkError(f'Invalid file {directory / CONFIG_FILE}: expected a "method" key.')
    return str(config["method"])


def read_metadata(directory: Path) -> dict[str, Any]:
    """Return the optional entries of `metadata.json`, a file that older watermarks lack.

    `key_fingerprint` and `weights_sha256` describe encrypted weights: the key, and the plaintext.
    `code_directory` is the bundle that a reused custom watermark came from.
    """
    file = directory / METADATA_FILE
    return read_versioned_json(file) if file.exists() else {}


def compute_watermark_id(directory: Path) -> str:
    """Return 16 hex digits that identify the config and the weights, encrypted or not."""
    hashes = compute_sha256(directory / CONFIG_FILE)
    if (directory / WEIGHTS_FILE).exists():
        hashes += compute_sha256(directory / WEIGHTS_FILE)
    else:
        hashes += read_metadata(directory).get("weights_sha256", "")
    return hashlib.sha256(hashes.encode()).hexdigest()[:16]


def find_owning_project(directory: Path) -> Path | None:
    """Return the root of the project whose `models/watermark` is `directory`, if there is one."""
    directory = Path(os.path.abspath(directory))  # noqa: PTH100 (models/ may be a link.)
    depth = len(paths.WATERMARK.parts)
    if directory.parts[-depth:] != paths.WATERMARK.parts:
        return None
    return directory.parents[depth - 1]


def find_code_directory(directory: Path) -> Path:
    """Return the bundle or project root that holds the code and data of a custom watermark."""
    origin = read_metadata(directory).get("code_directory")
    project_root = find_owning_project(directory)
    if origin:
        workspace_root = Path(os.environ.get("DVC_ROOT") or project_root or ".")
        return (workspace_root / origin).resolve()
    if project_root:
        return project_root
    parent = directory.absolute().parent
    if directory.name == paths.WATERMARK.name and (parent / paths.KEYS.name).exists():
        return parent
    return paths.find_project_root().resolve()
