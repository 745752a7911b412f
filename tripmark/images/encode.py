"""Encoding a copy of an image file in its format and bit depth, with its metadata."""

import re

from tripmark.images.decode import DecodedImage
from tripmark.images.metadata.context import C2PA_CREDENTIALS, FilterContext
from tripmark.images.writers.jpeg import encode_jpeg
from tripmark.images.writers.png import encode_png
from tripmark.images.writers.tiff import encode_tiff
from tripmark.images.writers.webp import encode_webp

WRITERS = {"JPEG": encode_jpeg, "PNG": encode_png, "WEBP": encode_webp, "TIFF": encode_tiff}
C2PA_SIGNATURE = b"jumdc2pa"
VIDEO_SIGNATURE = re.compile(rb"ftyp(isom|mp4[12]|qt  )")


def encode_with_metadata(
    image: DecodedImage, quality: int, keep_location: bool = False
) -> tuple[bytes, list[str]]:
    """Return the encoded file, and descriptions of what the original holds and the copy omits.

    Args:
        image: From `read_image`, possibly with changed pixels. A format outside `WRITERS` is
            written as PNG.
        quality: 1 to 100, for JPEG and lossy WebP.
        keep_location: Whether to keep coordinates and place names in EXIF, XMP and IPTC.
    """
    context = FilterContext(keep_location, dropped=list(image.dropped_metadata))
    if C2PA_SIGNATURE in image.content:
        context.record_drop(C2PA_CREDENTIALS)
    if VIDEO_SIGNATURE.search(image.content):
        context.record_drop("its motion photo's video")
    encode_file = WRITERS.get(image.format, encode_png)
    content = encode_file(image, quality, context)
    return content, context.dropped
