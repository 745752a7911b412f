"""Color profiles. An RGB profile is kept. Any other is applied, and replaced by sRGB."""

import io
import struct
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
# Code points of ITU-T H.273, which HEIF calls nclx and PNG calls cICP. 2 means unspecified.
SRGB_PRIMARIES = (1, 2)
SRGB_LIKE_TRANSFERS = (1, 2, 6, 13, 14, 15)
BMP_FILE_HEADER_BYTES = 14
BMP_V5_HEADER_BYTES = 124


def convert_to_rgb(image: Image.Image, profile: bytes | None) -> tuple[Image.Image, bytes | None]:
    """Convert `image` to RGB, or to RGBA if it has transparency. Also return its new profile."""
    if image.mode == "LAB":
        return image.convert("RGB"), SRGB.tobytes()
    mode = "RGBA" if image.has_transparency_data else "RGB"
    unmanaged = image if image.mode == mode else image.convert(mode)
    if not profile or _is_rgb_profile(profile):
        return unmanaged, profile
    source = image if image.mode == "CMYK" else image.convert("L")
    try:
        managed = ImageCms.profileToProfile(source, io.BytesIO(profile), SRGB, outputMode="RGB")
    except ImageCms.PyCMSError:
        return unmanaged, None  # Viewers ignore a profile that does not match the image's mode.
    if managed is None or image.mode in ("RGB", "RGBA"):
        return unmanaged, None
    if mode == "RGBA":
        managed.putalpha(unmanaged.getchannel("A"))
    return managed, SRGB.tobytes()


def convert_gray_to_rgb(
    gray: NDArray[Any], profile: bytes | None
) -> tuple[NDArray[Any], bytes | None]:
    """Return the value that all three RGB channels take, and the new profile.

    `gray` has shape (height, width), in 8 or 16 bits, and so has the result.
    """
    if not profile or _is_rgb_profile(profile):
        return gray, profile
    all_values = np.arange(np.iinfo(gray.dtype).max + 1, dtype=gray.dtype)[None]
    try:
        rgb_values = imagecodecs.cms_transform(
            all_values, profile, SRGB.tobytes(), colorspace="gray", outcolorspace="rgb"
        )
    except imagecodecs.CmsError:
        return gray, None
    lookup_table = rgb_values[0, :, 1]
    return lookup_table[gray], SRGB.tobytes()


def build_nclx_profile(nclx: dict[str, Any] | None) -> bytes | None:
    """Return an ICC profile for wide-gamut `nclx` tags. sRGB needs none, and HDR can have none."""
    if (
        not nclx
        or nclx["color_primaries"] in SRGB_PRIMARIES
        or nclx["transfer_characteristics"] not in SRGB_LIKE_TRANSFERS
    ):
        return None
    white_point, red, green, blue = (
        (nclx[f"color_primary_{name}_x"], nclx[f"color_primary_{name}_y"], 1)
        for name in ("white", "red", "green", "blue")
    )
    encoded = np.linspace(0, 1, 1024, dtype=np.float32)
    srgb_curve = np.where(encoded < 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    return imagecodecs.cms_profile(
        "rgb", whitepoint=white_point, primaries=red + green + blue, transferfunction=srgb_curve
    )


def build_nclx_chunk(nclx: dict[str, Any] | None) -> bytes | None:
    """Return the body of a PNG cICP chunk for full-range RGB, if `nclx` has an HDR curve."""
    if not nclx or nclx["transfer_characteristics"] in SRGB_LIKE_TRANSFERS:
        return None
    primaries = 1 if nclx["color_primaries"] in SRGB_PRIMARIES else nclx["color_primaries"]
    return bytes([primaries, nclx["transfer_characteristics"], 0, 1])


def read_bmp_profile(content: bytes) -> bytes | None:
    """Return the profile that a version 5 BMP header embeds, which Pillow ignores."""
    header = content[BMP_FILE_HEADER_BYTES : BMP_FILE_HEADER_BYTES + BMP_V5_HEADER_BYTES]
    color_space_type = header[56:60]
    if header[0] != BMP_V5_HEADER_BYTES or color_space_type != b"DEBM":  # "MBED", little-endian
        return None
    offset, byte_count = struct.unpack_from("<II", header, 112)
    start = BMP_FILE_HEADER_BYTES + offset
    return content[start : start + byte_count]


def _is_rgb_profile(profile: bytes) -> bool:
    return profile[16:20] == b"RGB "
