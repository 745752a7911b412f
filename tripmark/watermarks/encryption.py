"""Deterministic authenticated encryption of a watermark's weights under a private key.

AES-SIV needs no nonce, so equal weights give equal files and DVC reruns no later stage.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tripmark.errors import TripmarkError

CHUNK_BYTES = 2**26  # Part of the file format. One AES-SIV message is limited to 2 GiB.
TAG_BYTES = 16


def iter_encrypted_chunks(file: Path, hex_key: str) -> Iterator[bytes]:
    """Yield the ciphertext of `file` under the private key `hex_key` (25 hex digits)."""
    cipher = _create_cipher(hex_key)
    for chunk, associated_data in _iter_chunks(file, CHUNK_BYTES):
        yield cipher.encrypt(chunk, associated_data)


def iter_decrypted_chunks(file: Path, hex_key: str) -> Iterator[bytes]:
    """Yield the plaintext of a `file` that holds the output of `iter_encrypted_chunks`."""
    cipher = _create_cipher(hex_key)
    for chunk, associated_data in _iter_chunks(file, CHUNK_BYTES + TAG_BYTES):
        try:
            yield cipher.decrypt(chunk, associated_data)
        except InvalidTag:
            raise TripmarkError(f"Could not decrypt {file}: the file is corrupt.") from None


def _create_cipher(hex_key: str) -> AESSIV:
    derivation = HKDF(SHA256(), length=64, salt=None, info=b"tripmark watermark weights")
    return AESSIV(derivation.derive(hex_key.encode()))


def _iter_chunks(file: Path, byte_count: int) -> Iterator[tuple[bytes, list[bytes]]]:
    """Yield each chunk with its index as associated data, which authenticates the order."""
    with file.open("rb") as stream:
        chunks = iter(partial(stream.read, byte_count), b"")
        for index, chunk in enumerate(chunks):
            yield chunk, [index.to_bytes(8)]
