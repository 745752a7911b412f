"""Decoding any supported image file to an upright RGB or RGBA image."""

import io
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from tripmark.errors import TripmarkError, UnreadableImageError
from tripmark.images import color, tiff
from tripmark.project.image_libraries import MAX_PIXELS

MAX_FILE_BYTES = 3 * 2**30
# Files are opened by class. `Image.open` would need two process-wide settings: a higher
# decompression limit, and the HEIF plugin's registration.
IMAGE_CLASSES: dict[str, Callable[[IO[bytes]], Any]] = {
    "JPEG": JpegImageFile,
    "PNG": PngImageFile,
    "WEBP": WebPImageFile,
    "TIFF": TiffImageFile,
    "AVIF": AvifImageFile,
    "HEIF": pillow_heif.HeifImageFile,
    "BMP": BmpImageFile,
    "GIF": GifImageFile,
}
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".hif", ".bmp", ".gif"),
}
RAW_SUFFIXES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef"),
    *(".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2"),
    *(".srf", ".srw", ".x3f"),
}
UNSUPPORTED_SUFFIXES = RAW_SUFFIXES | {
    *(".jxl", ".jxr", ".jp2", ".j2k", ".jpf", ".jpx", ".psd", ".psb", ".xcf", ".exr", ".hdr"),
    *(".tga", ".pcx", ".ppm", ".pgm", ".pbm", ".pnm", ".qoi", ".dds", ".ico", ".svg"),
}
TOO_LARGE_ERROR = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
# Pillow's exif_transpose also rewrites the EXIF, and fails on a mistyped tag.
TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
JPEG_START_OF_SCAN = b"\xff\xda"
JPEG_END_OF_IMAGE = b"\xff\xd9"
JPEG_MARKER_IN_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # Not a stuffed byte or a restart.
# An item info entry, version 2 or 3, of the type that combines an image with its gain map.
HEIF_TONE_MAP_ITEM = re.compile(rb"infe(?:\x02.{7}|\x03.{9})tmap", re.DOTALL)

ImageFile = bytes | Path | IO[bytes]


@dataclass
class DecodedImage:
    """An upright image, with what is needed to write a faithful copy of its file."""

    image: Image.Image
    """8-bit RGB, or RGBA if it has transparency."""
    pixels_16bit: NDArray[np.uint16] | None = None
    """The same image as (height, width, 3 or 4), if the file has more than 8 bits."""
    profile: bytes | None = None
    """The ICC profile that describes the pixels."""
    format: str = "PNG"
    """A key of `IMAGE_CLASSES`."""
    content: bytes = b""
    """The original file."""
    source: Any = None
    """The file as Pillow opened it, for its metadata. None for a TIFF."""
    dropped_metadata: list[str] = field(default_factory=list)
    """Describes what the file holds besides this image, which a copy omits."""
    unmarkable: str | None = None
    """Why no faithful copy can be written, or None if one can."""

    @property
    def pixel_values(self) -> NDArray[Any]:
        """The pixels in 16 bits if there are any, or else in 8."""
        return np.asarray(self.image) if self.pixels_16bit is None else self.pixels_16bit


def detect_format(header: bytes) -> str | None:
    """Return the key of `IMAGE_CLASSES` that matches a file's first 16 bytes, or None."""
    return next(iter(_list_matching_formats(header)), None)


def read_image(file: ImageFile | Image.Image, min_side_length: int | None = None) -> DecodedImage:
    """Decode `file`, or its first frame. Raise `UnreadableImageError` with the cause on failure.

    Args:
        file: A path, a file's content, a binary stream or a Pillow image.
        min_side_length: If given, a JPEG may be decoded at a reduced size, which is faster, down to
            this many pixels on its shorter side.
    """
    try:
        if isinstance(file, Image.Image):
            return _load_from_pillow(DecodedImage(file, source=file))
        return _decode_content(_read_content(file), min_side_length)
    except (TripmarkError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        # Pillow applies the process's own limit inside its TIFF, WebP and GIF decoders.
        if (Image.MAX_IMAGE_PIXELS or 0) >= MAX_PIXELS:
            raise UnreadableImageError(TOO_LARGE_ERROR) from None
        raise UnreadableImageError(f"{error} PIL.Image.MAX_IMAGE_PIXELS sets that limit") from None
    except Exception as error:  # On a damaged file, a decoder may raise any type.
        cause = getattr(error, "strerror", None) or str(error) or "damaged"
        raise UnreadableImageError(cause) from None


def read_8bit_image(file: Path | Image.Image) -> Image.Image:
    """Return the upright RGB or RGBA image. An error includes the file's name."""
    try:
        return read_image(file).image
    except UnreadableImageError as cause:
        raise TripmarkError(f"{file}: {cause}.") from None


def find_jpeg_scan_offset(content: bytes) -> int:
    """Return the offset of a JPEG's first scan, ignoring any thumbnail in its segments."""
    segments = JpegImageFile(io.BytesIO(content)).applist
    segments_end = max((content.find(body) + len(body) for _, body in segments), default=0)
    return content.find(JPEG_START_OF_SCAN, segments_end)


def _read_content(file: ImageFile) -> bytes:
    if isinstance(file, bytes):
        return file
    if not isinstance(file, Path):
        return file.read()
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UnreadableImageError(f"larger than the limit of {MAX_FILE_BYTES // 2**30} GiB")
    if file.suffix.lower() in RAW_SUFFIXES:  # Many would decode as a TIFF of their thumbnail.
        raise UnreadableImageError(tiff.RAW_ERROR)
    return file.read_bytes()


def _list_matching_formats(header: bytes) -> list[str]:
    """List the formats whose signature matches. The generic brand mif1 matches AVIF and HEIF."""
    formats = []
    for name in IMAGE_CLASSES:
        if name == "HEIF":
            is_match = header[4:8] == b"ftyp" and "hei" in pillow_heif.get_file_mimetype(header)
        else:
            _, accept = Image.OPEN[name]
            is_match = accept is not None and accept(header) is True
        if is_match:
            formats.append(name)
    return formats


def _open_with_pillow(content: bytes) -> Any:
    """Parse the header of `content`, and check the image's size before any pixel is decoded."""
    for name in _list_matching_formats(content[:16]):
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # As `Image.open` does.
            source = IMAGE_CLASSES[name](io.BytesIO(content))
            _check_pixel_count(*source.size)
            return source
    raise UnreadableImageError("damaged, or an unsupported variant of its format")


def _decode_content(content: bytes, min_side_length: int | None) -> DecodedImage:
    image_format = detect_format(content[:16])
    if image_format is None:
        raise UnreadableImageError("not a JPEG, PNG, WebP, TIFF, HEIC, AVIF, BMP or GIF image")
    if image_format == "TIFF":
        return _decode_tiff(content)
    source = _open_with_pillow(content)
    decoded = DecodedImage(source, format=source.format, content=content, source=source)
    # The other frames of a HEIF are a burst, which is dropped, and not an animation.
    if getattr(source, "n_frames", 1) > 1 and decoded.format != "HEIF":
        decoded.unmarkable = tiff.ANIMATION_ERROR

    if decoded.format == "JPEG":
        return _decode_jpeg(decoded, min_side_length)
    if decoded.format == "PNG":
        return _decode_png(decoded)
    if decoded.format in ("HEIF", "AVIF"):
        return _decode_heif(decoded)
    if decoded.format == "BMP":
        source.info["icc_profile"] = color.read_bmp_profile(content)
    return _load_from_pillow(decoded)


def _decode_jpeg(decoded: DecodedImage, min_side_length: int | None) -> DecodedImage:
    if min_side_length:
        decoded.source.draft("RGB", (min_side_length, min_side_length))
    try:
        decoded.source.load()
    except OSError:
        repaired = _decode_without_end_marker(decoded.content)
        if repaired is None:
            raise
        decoded.image = repaired
    return _load_from_pillow(decoded)


def _decode_without_end_marker(content: bytes) -> Image.Image | None:
    """Decode a JPEG that lacks only its end marker. Return None if it lacks pixel data too.

    Its data is complete if two different paddings after it give the same pixels.
    """
    next_marker = JPEG_MARKER_IN_SCAN.search(content, find_jpeg_scan_offset(content) + 2)
    scan_data = content[: next_marker.start()] if next_marker else content
    first, second = (
        JpegImageFile(io.BytesIO(scan_data + padding * 64 + JPEG_END_OF_IMAGE))
        for padding in (b"\0", b"\xaa")
    )
    is_complete = not first.info.get("progressive") and first.tobytes() == second.tobytes()
    return first if is_complete else None


def _decode_png(decoded: DecodedImage) -> DecodedImage:
    source = decoded.source
    # Pillow reduces 16-bit color to 8 bits, and loses the transparent value of a gray image.
    if "16" not in source.tile[0].args and source.mode not in ("1", "L"):
        return _load_from_pillow(decoded)
    source.load()  # Reads the metadata that follows the pixels.
    samples = imagecodecs.png_decode(decoded.content)
    return _load_from_samples(decoded, samples, _read_orientation(source))


def _decode_heif(decoded: DecodedImage) -> DecodedImage:
    """Decode a HEIC or an AVIF, which share one container format."""
    container = pillow_heif.open_heif(io.BytesIO(decoded.content), convert_hdr_to_8bit=False)
    info = decoded.source.info
    if info.get("icc_profile"):
        info["nclx_profile"] = None
    else:
        info["nclx_profile"] = container.info.get("nclx_profile")
        info["icc_profile"] = color.build_nclx_profile(info["nclx_profile"])
    decoded.dropped_metadata = _list_extra_heif_content(container, decoded.content)

    bit_depth = container.info["bit_depth"]
    # Pillow reads an animation's first frame in 8 bits. imagecodecs would decode every frame,
    # and crashes the process if it is given the `index` of one.
    if bit_depth <= 8 or decoded.unmarkable:
        return _load_from_pillow(decoded)
    if decoded.format == "HEIF":  # libheif applies the orientation, and shifts to 16 bits.
        samples = np.asarray(container) >> (16 - bit_depth)
        orientation = 1
    else:
        samples = imagecodecs.avif_decode(decoded.content)
        orientation = _read_orientation(decoded.source)
    return _load_from_samples(decoded, tiff.expand_to_16_bits(samples, bit_depth), orientation)


def _list_extra_heif_content(container: pillow_heif.HeifFile, content: bytes) -> list[str]:
    descriptions = []
    if len(container) > 1:
        descriptions.append("its other frames")
    has_auxiliary_images = container.info["depth_images"] or container.info["aux"]
    if has_auxiliary_images or HEIF_TONE_MAP_ITEM.search(content):
        descriptions.append("its gain or depth maps")
    if container.info["thumbnails"]:
        descriptions.append("its thumbnail")
    return descriptions


def _decode_tiff(content: bytes) -> DecodedImage:
    reader = tiff.TiffReader(content)
    _check_pixel_count(reader.page.imagewidth, reader.page.imagelength)
    decoded = DecodedImage(
        Image.Image(),
        profile=reader.page.iccprofile,
        format="TIFF",
        content=content,
        dropped_metadata=reader.list_extra_content(),
        unmarkable=reader.find_copy_error(),
    )
    samples = reader.read_samples()
    if samples is not None:
        return _load_from_samples(decoded, samples, reader.page.tags.valueof("Orientation"))
    # Pillow applies a TIFF's orientation as it loads, so `source` stays None.
    decoded.image = _open_with_pillow(content)
    return _load_from_pillow(decoded)


def _load_from_pillow(decoded: DecodedImage) -> DecodedImage:
    """Replace `decoded.image`, in any mode and orientation, by its upright RGB or RGBA form."""
    image = decoded.image
    image.load()
    orientation = _read_orientation(decoded.source)
    if image.mode.startswith("I;16"):
        return _load_from_samples(decoded, np.asarray(image).astype(np.uint16), orientation)
    if image.mode in ("I", "F"):
        raise UnreadableImageError(tiff.SAMPLE_FORMAT_ERROR)
    if orientation in TRANSPOSES_BY_ORIENTATION:
        image = image.transpose(TRANSPOSES_BY_ORIENTATION[orientation])
    decoded.image, decoded.profile = color.convert_to_rgb(image, _get_source_profile(decoded))
    return decoded


def _load_from_samples(
    decoded: DecodedImage, samples: NDArray[Any], orientation: object
) -> DecodedImage:
    """Fill `decoded` from 8- or 16-bit `samples`, whose channels are gray or RGB, then alpha."""
    planes = [Image.fromarray(plane) for plane in np.moveaxis(np.atleast_3d(samples), -1, 0)]
    if isinstance(orientation, int) and orientation in TRANSPOSES_BY_ORIENTATION:
        planes = [plane.transpose(TRANSPOSES_BY_ORIENTATION[orientation]) for plane in planes]
    channels = [np.asarray(plane) for plane in planes]
    decoded.profile = _get_source_profile(decoded)
    if len(channels) < 3:
        gray, decoded.profile = color.convert_gray_to_rgb(channels[0], decoded.profile)
        channels = [gray, gray, gray, *channels[1:]]
    pixel_values = np.dstack(channels)
    if pixel_values.dtype == np.uint16:
        decoded.pixels_16bit = pixel_values
        pixel_values = _reduce_to_8_bits(pixel_values)
    decoded.image = Image.fromarray(pixel_values)
    return decoded


def _reduce_to_8_bits(pixels_16bit: NDArray[np.uint16]) -> NDArray[np.uint8]:
    lookup_table = np.rint(np.arange(2**16) / 257).astype(np.uint8)
    return lookup_table[pixels_16bit]


def _get_source_profile(decoded: DecodedImage) -> bytes | None:
    profile = decoded.source.info.get("icc_profile") if decoded.source else decoded.profile
    return profile or None


def _read_orientation(source: Any) -> int:
    try:
        return int(source.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a photo with unreadable EXIF as it is stored.
        return 1


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(TOO_LARGE_ERROR)
