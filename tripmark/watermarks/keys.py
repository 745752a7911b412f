"""Keys: the 100-bit payloads that a watermark embeds, as boolean arrays of shape (..., 100).

A public key derives from `seed`. A private key stays in the user's key file, and the pipeline's
outputs hold only its fingerprint.
"""

import hashlib
import os
import re
import secrets
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import SoftFileLock
from numpy.typing import NDArray

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.atomic_write import (
    AtomicWriter,
    format_versioned_json,
    read_versioned_json,
    resolve_output_path,
)
from tripmark.project.schema import Params
from tripmark.project.seeds import create_rng
from tripmark.project.user_files import list_user_files
from tripmark.watermarks.storage import (
    EXPORT_PRIVATE,
    EXPORT_PUBLIC,
    compute_watermark_id,
    find_source_watermark,
)

Keys = NDArray[np.bool_]

KEY_BITS = 100
KEY_HEX_DIGITS = KEY_BITS // 4
MAX_KEY_COUNT = 1000  # Of one `keygen` call.
LOCK_TIMEOUT_SECONDS = 10


def sample_keys(seed: int, purpose: str, positions: Iterable[int]) -> Keys:
    """Return a random key for each index in `positions`, of shape (len(positions), 100)."""
    rngs = [create_rng(seed, purpose, index) for index in positions]
    return np.stack([rng.random(KEY_BITS) < 0.5 for rng in rngs])


def to_hex(key: Keys) -> str:
    """Convert one key to 25 hex digits, most significant bit first."""
    return np.packbits(key).tobytes().hex()[:KEY_HEX_DIGITS]


def from_hex(digits: str) -> Keys:
    return np.array([bit == "1" for bit in f"{int(digits, 16):0{KEY_BITS}b}"])


def compute_fingerprints(keys: Keys) -> list[str]:
    """Return the first 16 hex digits of the SHA-256 of each key's hex digits."""
    return [hashlib.sha256(to_hex(key).encode()).hexdigest()[:16] for key in keys]


def load_keys(path: Path) -> Keys:
    """Load a key file as an array of shape (key_count, 100)."""
    hex_keys = read_versioned_json(path).get("keys")
    if not hex_keys or not all(re.fullmatch("[0-9a-fA-F]{25}", str(key)) for key in hex_keys):
        raise TripmarkError(
            f"{path} holds no keys of 25 hex digits. `tripmark keygen` writes some."
        )
    return np.stack([from_hex(digits) for digits in hex_keys])


def read_fingerprints(path: Path) -> list[str]:
    """Return the fingerprints that `path` holds instead of private keys, or an empty list."""
    return read_versioned_json(path).get("fingerprints", [])


def list_key_fingerprints(path: Path) -> list[str]:
    """Return the fingerprints of the keys that `path` holds or refers to."""
    return read_fingerprints(path) or compute_fingerprints(load_keys(path))


def is_public_key_file(path: Path) -> bool:
    """Return whether the keys in `path` are known to be public.

    A bundle's file states it, and in an older export the editor's settings do. A project's
    `models/keys.json` holds keys only if they are public.
    """
    content = read_versioned_json(path)
    if "public" in content:
        return content["public"]
    path = path.absolute()
    settings_file = path.parent.parent / EXPORT_PUBLIC / "sampling.json"
    if path.match(f"{EXPORT_PRIVATE}/{paths.KEYS.name}") and settings_file.exists():
        return read_versioned_json(settings_file).get("mark", {}).get("public", False)
    return path.match(str(paths.KEYS)) and "keys" in content


def keygen(file: str | Path, count: int = 1, add: bool = False) -> list[str]:
    """Write `count` random private keys to a new `file` that only its owner can read.

    With `add`, append them to an existing key file. Return the fingerprints of all its keys.
    """
    if not isinstance(file, str | os.PathLike):
        raise TripmarkError(f"file is of type {type(file).__name__}; expected a path.")
    if not isinstance(count, int) or not 1 <= count <= MAX_KEY_COUNT:
        raise TripmarkError(f"count is {count!r}; expected an integer from 1 to {MAX_KEY_COUNT}.")
    path = Path(os.path.realpath(file)) if add else resolve_output_path(file)
    hex_keys = [f"{secrets.randbits(KEY_BITS):0{KEY_HEX_DIGITS}x}" for _ in range(count)]
    try:
        require_ignored_by_git(path, file)
        if add:
            _append_keys(path, hex_keys)
        else:
            with AtomicWriter(concurrent=True, overwrite=False) as writer:
                write_private_json(writer.create_temporary_path(path), {"keys": hex_keys})
    except FileExistsError:
        raise TripmarkError(
            f"{file} exists already, and a key is never overwritten. --add appends keys to it."
        ) from None
    except OSError as error:
        raise TripmarkError(f"Could not write {file}: {error.strerror}.") from None
    return compute_fingerprints(load_keys(path))


def _append_keys(file: Path, hex_keys: list[str]) -> None:
    load_keys(file)  # Rejects an invalid file before a lock file is created next to it.
    if is_public_key_file(file):
        raise TripmarkError(
            f"{file} holds public keys, so a key appended to it would not be private. "
            "Write a new key file instead."
        )
    # Without the lock, the second of two concurrent runs would drop the keys of the first.
    lock = SoftFileLock(file.with_name(".keygen.partial"), timeout=LOCK_TIMEOUT_SECONDS)
    with lock, AtomicWriter(concurrent=True) as writer:
        existing_keys = [to_hex(key) for key in load_keys(file)]
        write_private_json(writer.create_temporary_path(file), {"keys": existing_keys + hex_keys})


def write_private_json(file: Path, content: dict[str, Any]) -> None:
    """Create `file` as versioned JSON that only its owner can read."""
    with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.write(format_versioned_json(content))


def require_ignored_by_git(key_file: Path, display_name: str | Path) -> None:
    """Raise if the absolute path `key_file` is in a Git work tree that does not ignore it."""
    directory = next(parent for parent in key_file.parents if parent.is_dir())
    # DVC sets GIT_ variables for an experiment, which would select another repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        result = subprocess.run(
            ["git", "check-ignore", "--", key_file],
            cwd=directory,
            env=environment,
            capture_output=True,
        )
    except FileNotFoundError:  # Git is not installed.
        return
    if result.returncode == 1:  # 0 is "ignored", and 128 is "not in a work tree".
        raise TripmarkError(
            f"Git would record {display_name}. Use a path outside the repository, or one that "
            ".gitignore lists, such as a project's *.key. Replace a key that has been committed."
        )


def find_key_file(param: str | Path) -> Path | None:
    """Return the file that the `key_file` param names, or the only file in that directory."""
    files = list_user_files(param, "key_file")
    if len(files) > 1:
        raise TripmarkError(f"key_file: {param} holds {len(files)} files. Name one of them.")
    return files[0] if files else None


def select_keys(params: Params) -> dict[str, list[str]]:
    """Return the content of `models/keys.json`: private keys' fingerprints, or public keys.

    If the method's `source` is a stored watermark, the keys must include one that it was used with.
    """
    key_file = find_key_file(params.key_file)
    editor_keys = [digits.lower() for digits in params.trained_editor.keys]
    if key_file and editor_keys:
        raise TripmarkError("Give key_file or trained_editor.keys, not both.")
    if params.trained_editor.source and not (key_file or editor_keys):
        raise TripmarkError("trained_editor needs its keys: set trained_editor.keys or key_file.")
    stored = find_source_watermark(params.method.source)
    stored_keys_file = stored.keys_file if stored else None

    if key_file:
        keys = _load_trigger_keys(key_file, params.triggers)
    elif editor_keys:
        keys = np.stack([from_hex(digits) for digits in editor_keys])
    else:
        keys = sample_keys(params.seed, "key", range(params.triggers))
        if stored_keys_file and is_public_key_file(stored_keys_file):
            stored_keys = load_keys(stored_keys_file)[: params.triggers]
            keys[: len(stored_keys)] = stored_keys
    if stored_keys_file:
        _require_stored_key(keys, stored_keys_file, params)
    if key_file and not is_public_key_file(key_file):
        return {"fingerprints": compute_fingerprints(keys)}
    return {"keys": [to_hex(key) for key in keys]}


def _load_trigger_keys(key_file: Path, key_count: int) -> Keys:
    require_ignored_by_git(resolve_output_path(key_file), key_file)
    keys = load_keys(key_file)
    if len(keys) < key_count:
        raise TripmarkError(
            f"triggers is {key_count}, but {key_file} holds {len(keys)}. "
            f"`tripmark keygen --add --count {key_count - len(keys)}` adds enough to it."
        )
    return keys[:key_count]


def _require_stored_key(keys: Keys, stored_keys_file: Path, params: Params) -> None:
    stored_fingerprints = list_key_fingerprints(stored_keys_file)
    if set(stored_fingerprints).isdisjoint(compute_fingerprints(keys)):
        has_keys = not read_fingerprints(stored_keys_file)
        location = os.path.relpath(stored_keys_file) if has_keys else "the file with that key"
        raise TripmarkError(
            f"watermarks.{params.watermark}.source: {params.method.source} was used with the "
            f"key {stored_fingerprints[0]}, which this run does not use. "
            f"Set key_file to {location}."
        )


def resolve_keys(path: Path, key_file: str | Path) -> Keys:
    """Return the keys in `path`, or those in `key_file` if `path` holds their fingerprints."""
    expected_fingerprints = read_fingerprints(path)
    if not expected_fingerprints:
        return load_keys(path)
    file = find_key_file(key_file)
    if file is not None:
        keys = load_keys(file)[: len(expected_fingerprints)]
        if compute_fingerprints(keys) == expected_fingerprints:
            return keys
    raise TripmarkError(
        f"{path} refers to the private key {expected_fingerprints[0]}, "
        f"which {key_file} does not hold."
    )


def derive_watermark_seed(seed: int, key_file: str | Path) -> int:
    """Return `seed`, or with a private key, a secret seed derived from it and the first key.

    With a public seed, anyone could train the same decoder and decode the key from a marked image.
    """
    file = find_key_file(key_file)
    if file is None:
        return seed
    secret = f"watermark/{seed}/{to_hex(load_keys(file)[0])}"
    return int.from_bytes(hashlib.sha256(secret.encode()).digest())


def compute_watermark_identity(watermark_directory: Path, keys_file: Path) -> dict[str, Any]:
    """Return the `mark` entry of `sampling.json`, which discloses neither weights nor keys."""
    return {
        "watermark": compute_watermark_id(watermark_directory),
        "keys": list_key_fingerprints(keys_file),
        "public": not read_fingerprints(keys_file),
    }
