"""Encoding pixels through Pillow, and reading the metadata that Pillow found in the original."""

from tempfile import TemporaryFile
from typing import Any

from tripmark.images.decode import DecodedImage
from tripmark.images.metadata.context import FilterContext
from tripmark.images.metadata.exif import filter_exif
from tripmark.images.metadata.xmp import filter_xmp

PNG_XMP_KEYWORD = "XML:com.adobe.xmp"
PNG_EXIF_KEYWORD = "Raw profile type exif"


def encode_with_pillow(decoded: DecodedImage, image_format: str, **options: Any) -> bytes:
    """Encode the 8-bit image with its ICC profile, and no other metadata than that in `options`."""
    decoded.image.info = {}  # Otherwise Pillow copies some of it, unfiltered.
    with TemporaryFile() as file:  # Pillow holds the GIL while it encodes into memory.
        decoded.image.save(file, image_format, icc_profile=decoded.profile, **options)
        file.seek(0)
        return file.read()


def filter_exif_and_xmp(decoded: DecodedImage, context: FilterContext) -> tuple[bytes, bytes]:
    """Return the original's filtered EXIF and XMP."""
    info = decoded.source.info
    # Pillow also stores a PNG's text chunks in `info`, as strings under any keyword.
    blocks = {name: value for name, value in info.items() if isinstance(value, bytes)}
    xmp = blocks.get("xmp") or info.get(PNG_XMP_KEYWORD, "").encode()
    try:
        exif = blocks.get("exif") or decode_raw_profile(info.get(PNG_EXIF_KEYWORD, ""))
    except ValueError:
        context.record_drop(f"its text {PNG_EXIF_KEYWORD}, which is damaged")
        exif = b""
    filtered_xmp = filter_xmp(xmp, context)
    return filter_exif(exif, context), filtered_xmp


def decode_raw_profile(text: str) -> bytes:
    """Decode ImageMagick's form of binary metadata in PNG text.

    After an empty line come a line with a name, a line with the length, and lines of hex digits.
    """
    hex_lines = text.split("\n")[3:]
    return bytes.fromhex("".join(hex_lines))
