"""Process-wide settings of Pillow and tifffile, for the command line and the stages only."""

import logging
import warnings

import pillow_heif
from PIL import Image

MAX_PIXELS = 256_000_000  # Phone cameras reach 200 million.


def configure_image_libraries() -> None:
    """Raise Pillow's decompression limit, let it save HEIC, and silence warnings about bad tags.

    The library never calls this, so a program that imports it keeps its own settings.
    """
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    pillow_heif.register_heif_opener()
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
