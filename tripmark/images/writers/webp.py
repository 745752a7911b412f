"""Encoding a WebP copy."""

from tripmark.images.decode import DecodedImage
from tripmark.images.metadata.context import FilterContext
from tripmark.images.writers.pillow import encode_with_pillow, filter_exif_and_xmp


def encode_webp(decoded: DecodedImage, quality: int, context: FilterContext) -> bytes:
    """Encode losslessly if the original is lossless, and otherwise at `quality`, 1 to 100."""
    exif, xmp = filter_exif_and_xmp(decoded, context)
    is_lossless = b"VP8L" in decoded.content
    return encode_with_pillow(
        decoded, "WEBP", quality=quality, lossless=is_lossless, exact=True, exif=exif, xmp=xmp
    )
