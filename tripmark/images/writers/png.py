"""Encoding a PNG copy, in 8 or 16 bits, of a PNG or of a format that has no writer of its own."""

import io
import zlib
from collections.abc import Iterator
from typing import Any

import imagecodecs
from PIL import PngImagePlugin

from tripmark.images import color
from tripmark.images.decode import DecodedImage
from tripmark.images.metadata.context import LOCATION, FilterContext
from tripmark.images.metadata.iptc import filter_iptc, filter_photoshop
from tripmark.images.metadata.xmp import is_location_name
from tripmark.images.writers.pillow import (
    PNG_EXIF_KEYWORD,
    PNG_XMP_KEYWORD,
    decode_raw_profile,
    filter_exif_and_xmp,
)

SIGNATURE_BYTES = 8
HEADER_BYTES = 33  # The signature and the IHDR chunk
CHECKSUM_BYTES = 4
METERS_PER_INCH = 0.0254
TEXT_CHUNKS = {b"tEXt", b"zTXt", b"iTXt"}
COPIED_CHUNKS = set(b"gAMA cHRM sRGB cICP mDCV cLLI pHYs tIME oFFs sCAL".split())
# These are written again, describe the original's encoding, or are reported elsewhere.
REPLACED_CHUNKS = set(b"IHDR PLTE IDAT IEND tRNS sBIT bKGD hIST sPLT iCCP eXIf iDOT caBX".split())
RAW_PROFILE_PREFIX = "Raw profile type "
REPLACED_KEYWORDS = {PNG_XMP_KEYWORD, PNG_EXIF_KEYWORD, "exif"}

Chunk = tuple[bytes, bytes]
"""A chunk's type and body."""


def encode_png(decoded: DecodedImage, _quality: int, context: FilterContext) -> bytes:
    """Encode losslessly, and insert the metadata chunks after the header."""
    if decoded.format == "PNG":
        original_chunks = list(_filter_original_chunks(decoded, context))
    else:
        original_chunks = _convert_pillow_info(decoded.source.info)
    chunks = _build_standard_chunks(decoded, context) + original_chunks

    encoded = memoryview(imagecodecs.png_encode(decoded.pixel_values, level=4))
    file = io.BytesIO()
    file.write(encoded[:HEADER_BYTES])
    for chunk_type, body in chunks:
        PngImagePlugin.putchunk(file, chunk_type, body)
    file.write(encoded[HEADER_BYTES:])
    return file.getvalue()


def _build_standard_chunks(decoded: DecodedImage, context: FilterContext) -> list[Chunk]:
    """Return the chunks for the color space, EXIF and XMP."""
    exif, xmp = filter_exif_and_xmp(decoded, context)
    cicp = color.build_nclx_chunk(decoded.source.info.get("nclx_profile"))
    chunks = []
    if decoded.profile:
        chunks.append((b"iCCP", b"ICC Profile\0\0" + zlib.compress(decoded.profile)))
    if cicp:
        chunks.append((b"cICP", cicp))
    if exif:
        chunks.append((b"eXIf", exif))
    if xmp:
        # Five zeros: the keyword's terminator, no compression, and no language or translation.
        chunks.append((b"iTXt", PNG_XMP_KEYWORD.encode() + bytes(5) + xmp))
    return chunks


def _convert_pillow_info(info: dict[str, Any]) -> list[Chunk]:
    """Return the chunks for the comment and the resolution of an original in another format."""
    chunks = []
    if info.get("comment"):
        chunks.append((b"tEXt", b"Comment\0" + info["comment"]))
    dpi = info.get("dpi", (0, 0))
    if all(dpi):
        pixels_per_meter = b"".join(round(value / METERS_PER_INCH).to_bytes(4) for value in dpi)
        chunks.append((b"pHYs", pixels_per_meter + b"\1"))
    return chunks


def _filter_original_chunks(decoded: DecodedImage, context: FilterContext) -> Iterator[Chunk]:
    for chunk_type, body in _iter_chunks(decoded.content):
        if chunk_type in TEXT_CHUNKS:
            text_chunk = _filter_text_chunk((chunk_type, body), decoded.source.info, context)
            if text_chunk:
                yield text_chunk
        elif chunk_type in COPIED_CHUNKS:
            yield chunk_type, body
        elif chunk_type not in REPLACED_CHUNKS:
            context.record_drop(f"its chunk {chunk_type.decode()}")


def _filter_text_chunk(chunk: Chunk, texts: dict[str, Any], context: FilterContext) -> Chunk | None:
    """Return the chunk to write, or None. `texts` has Pillow's decompressed text by keyword."""
    _, body = chunk
    keyword = body.partition(b"\0")[0].decode("latin-1")
    if keyword in REPLACED_KEYWORDS:
        return None
    if keyword == "xmp":
        context.record_drop(f"its text {keyword}, which may hold a thumbnail or a location")
        return None
    if keyword.startswith(RAW_PROFILE_PREFIX):
        profile_name = keyword.removeprefix(RAW_PROFILE_PREFIX).lower()
        if profile_name == "iptc":
            return _filter_iptc_profile(keyword, texts.get(keyword, ""), context)
        if profile_name not in ("icc", "icm"):
            context.record_drop(f"its text {keyword}, which may hold a thumbnail or a location")
            return None
    # ImageMagick also copies single tags to text, under keywords such as exif:GPSLatitude.
    property_name = keyword.rpartition(":")[2].replace(" ", "")
    if is_location_name(property_name) and not context.keep_location:
        context.record_drop(LOCATION)
        return None
    return chunk


def _filter_iptc_profile(keyword: str, text: str, context: FilterContext) -> Chunk | None:
    """Filter ImageMagick's IPTC profile, which is bare records or Photoshop resources."""
    try:
        profile = decode_raw_profile(text)
    except ValueError:
        context.record_drop(f"its text {keyword}, which is damaged")
        return None
    filter_profile = filter_photoshop if profile.startswith(b"8BIM") else filter_iptc
    profile = filter_profile(profile, context)
    if not profile:
        return None
    filtered_text = f"{keyword}\0\niptc\n{len(profile):8}\n{profile.hex()}\n"
    return b"tEXt", filtered_text.encode("latin-1")


def _iter_chunks(content: bytes) -> Iterator[Chunk]:
    file = io.BytesIO(content)
    file.seek(SIGNATURE_BYTES)
    stream = PngImagePlugin.ChunkStream(file)
    chunk_type = b""
    while chunk_type != b"IEND" and file.tell() + 8 <= len(content):
        chunk_type, _, length = stream.read()
        body = file.read(length)
        file.seek(CHECKSUM_BYTES, io.SEEK_CUR)
        yield chunk_type, body
