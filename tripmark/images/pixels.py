"""Images as they are stored: 8-bit RGB arrays of shape (..., height, width, 3).

Networks take floats in [-1, 1] with channels first. The module `tensors` converts.
"""

import io
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tripmark.images.decode import ImageFile, read_image

Pixels = NDArray[np.uint8]
Size = tuple[int, int]
"""Height, then width."""
Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = min(8, os.cpu_count() or 1)


def decode_image(file: ImageFile) -> Pixels:
    """Decode `file` to upright (height, width, 3) pixels. Alpha is ignored."""
    return np.asarray(read_image(file).image.convert("RGB"))


def decode_on_white(file: ImageFile) -> Pixels:
    """Decode `file` like `decode_image`, but composite it on white to hide transparent pixels."""
    image = read_image(file).image
    if is_transparent(image):
        image = _composite_on_color(image, "white")
    return np.asarray(image.convert("RGB"))


def decode_images(files: Iterable[bytes]) -> Pixels:
    """Decode `files`, which are all of one size, to (batch, height, width, 3) pixels."""
    return np.stack(map_in_threads(decode_image, files))


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `function` over `items` in a thread pool, in order. Pillow's codecs release the GIL."""
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        return list(pool.map(function, items))


def encode_image(image: Pixels, image_format: str = "PNG", **options: float) -> bytes:
    """Encode (height, width, 3) pixels with Pillow's `options`, by default as a fast PNG."""
    file = io.BytesIO()
    Image.fromarray(image).save(file, image_format, **(options or {"compress_level": 1}))
    return file.getvalue()


def get_image_size(images: Any) -> Size:
    """Return (height, width) of an array or tensor of shape (..., height, width, 3)."""
    return images.shape[-3], images.shape[-2]


def resize_image(image: Pixels | Image.Image, size: Size) -> Pixels:
    """Resize to (height, width) without keeping the aspect ratio, as the paper's authors do.

    The filter is bicubic, and alpha is ignored.
    """
    pillow_image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if pillow_image.mode != "RGB":
        pillow_image = pillow_image.convert("RGB")
    height, width = size
    # For a tenfold reduction or more, averaging blocks first looks the same and is much faster.
    resized = pillow_image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=5)
    return np.asarray(resized)


def is_transparent(image: Image.Image) -> bool:
    """Return whether `image` is RGBA with an alpha below 255 anywhere."""
    return image.mode == "RGBA" and image.getchannel("A").getextrema()[0] != 255


def composite_on_backgrounds(image: Image.Image) -> list[Image.Image]:
    """List what an editor may receive: `image`, and if transparent, also on white and on black."""
    if not is_transparent(image):
        return [image]
    return [image, _composite_on_color(image, "white"), _composite_on_color(image, "black")]


def round_to_pixels(levels: NDArray[np.floating]) -> Pixels:
    """Round floats on the scale of 0 to 255, and clip them to that range."""
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def downscale_image(image: Pixels, longer_side: int) -> Pixels:
    """Reduce the longer side to at most `longer_side` pixels, keeping the aspect ratio."""
    height, width = get_image_size(image)
    scale = min(1, longer_side / max(height, width))
    new_height = max(1, round(scale * height))
    new_width = max(1, round(scale * width))
    return resize_image(image, (new_height, new_width))


def _composite_on_color(image: Image.Image, color: str) -> Image.Image:
    background = Image.new("RGBA", image.size, color)
    return Image.alpha_composite(background, image)
