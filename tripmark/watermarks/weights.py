"""A watermark's weights file, which is encrypted in a project that has a private key.

The decoder yields the key from any marked image, and the encoder does so by optimization, so all
weights are encrypted. Nothing here imports torch.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

from tripmark.data.downloads import compute_sha256
from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.atomic_write import write_versioned_json
from tripmark.project.params import load_project_params
from tripmark.watermarks.encryption import iter_decrypted_chunks, iter_encrypted_chunks
from tripmark.watermarks.keys import Keys, compute_fingerprints, find_key_file, load_keys, to_hex
from tripmark.watermarks.storage import (
    CONFIG_FILE,
    ENCRYPTED_WEIGHTS_FILE,
    METADATA_FILE,
    WEIGHTS_FILE,
    read_metadata,
)


def is_encrypted(directory: Path) -> bool:
    return (directory / ENCRYPTED_WEIGHTS_FILE).exists()


def encrypt_weights(directory: Path, keys: Keys) -> None:
    """Replace any weights in `directory` with their ciphertext under the first of `keys`."""
    weights_file = directory / WEIGHTS_FILE
    if not weights_file.exists():
        return
    with (directory / ENCRYPTED_WEIGHTS_FILE).open("wb") as stream:
        stream.writelines(iter_encrypted_chunks(weights_file, to_hex(keys[0])))
    metadata = read_metadata(directory)
    metadata["key_fingerprint"] = compute_fingerprints(keys)[0]
    metadata["weights_sha256"] = compute_sha256(weights_file)
    write_versioned_json(directory / METADATA_FILE, metadata)
    weights_file.unlink()


def iter_decrypted_weights(directory: Path, keys: Keys | None) -> Iterator[bytes]:
    """Return the chunks of the safetensors file, decrypted with `keys` or the project's key."""
    fingerprint = read_metadata(directory).get("key_fingerprint")
    for candidates in _iter_candidate_keys(keys):
        fingerprints = compute_fingerprints(candidates)
        if fingerprint in fingerprints:
            key = candidates[fingerprints.index(fingerprint)]
            return iter_decrypted_chunks(directory / ENCRYPTED_WEIGHTS_FILE, to_hex(key))
    raise TripmarkError(
        f"The weights in {directory} are encrypted with the private key {fingerprint}, "
        "which key_file does not hold."
    )


def _iter_candidate_keys(keys: Keys | None) -> Iterator[Keys]:
    if keys is not None:
        yield keys
    if (paths.find_project_root() / paths.PARAMS).exists():
        key_file = find_key_file(load_project_params().key_file)
        if key_file is not None:
            yield load_keys(key_file)


def copy_decrypted_watermark(directory: Path, output_directory: Path, keys: Keys | None) -> None:
    """Copy the config and the plaintext weights to the new directory `output_directory`."""
    output_directory.mkdir(parents=True)
    shutil.copyfile(directory / CONFIG_FILE, output_directory / CONFIG_FILE)
    write_versioned_json(output_directory / METADATA_FILE, {})
    if is_encrypted(directory):
        with (output_directory / WEIGHTS_FILE).open("wb") as stream:
            stream.writelines(iter_decrypted_weights(directory, keys))
    elif (directory / WEIGHTS_FILE).exists():
        shutil.copyfile(directory / WEIGHTS_FILE, output_directory / WEIGHTS_FILE)
