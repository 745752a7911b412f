"""Marking an image of any size: the residual is computed on a small copy, and then upscaled."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from tripmark.images.decode import DecodedImage
from tripmark.images.pixels import Size, resize_image
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import Keys

Residual = NDArray[np.int16]
"""Marked minus original, in 8-bit pixel values, of shape (height, width, 3)."""

ZERO_LEVEL = 128  # The pixel value that represents a residual of 0 in an 8-bit image.
# Beyond this scale factor the residual is so smooth that nearest-neighbor upscaling suffices.
MAX_BICUBIC_FACTOR = 16


def compute_residual(watermark: Watermark, image: Image.Image, key: Keys, size: Size) -> Residual:
    """Return the residual that embeds one `key` in `image` resized to `size`."""
    resized = resize_image(image, size)
    marked = watermark.mark(resized[None], key[None])[0]
    return marked.astype(np.int16) - resized


def add_residual(decoded: DecodedImage, residual: Residual) -> DecodedImage:
    """Return a copy of `decoded` with `residual` upscaled and added. Alpha is unchanged.

    Pillow's 8-bit operations are several times faster than floating point. A residual beyond
    their range of 127 is added in parts.
    """
    if np.abs(residual).max() >= ZERO_LEVEL:
        first_part = residual // 3
        return add_residual(add_residual(decoded, first_part), residual - first_part)
    upscaled = _upscale_residual(residual, decoded.image)
    marked_image = ImageChops.add(decoded.image, upscaled, offset=-ZERO_LEVEL)
    if decoded.pixels_16bit is None:
        return replace(decoded, image=marked_image)
    pixels_16bit = decoded.pixels_16bit.copy()
    # One row at a time, to limit the memory of the 32-bit intermediate values.
    for row, residual_row in zip(pixels_16bit, np.asarray(upscaled), strict=True):
        offsets = 257 * (residual_row.astype(np.int32) - ZERO_LEVEL)
        row[:] = (row + offsets).clip(0, 2**16 - 1)
    return replace(decoded, image=marked_image, pixels_16bit=pixels_16bit)


def _upscale_residual(residual: Residual, image: Image.Image) -> Image.Image:
    """Return `residual + ZERO_LEVEL` in the size and mode of `image`."""
    shifted = Image.fromarray((residual + ZERO_LEVEL).astype(np.uint8))
    width = min(image.width, MAX_BICUBIC_FACTOR * shifted.width)
    height = min(image.height, MAX_BICUBIC_FACTOR * shifted.height)
    interpolated = shifted.resize((width, height), Image.Resampling.BICUBIC)
    if image.mode == "RGBA":
        interpolated.putalpha(ZERO_LEVEL)
    return interpolated.resize(image.size, Image.Resampling.NEAREST)
