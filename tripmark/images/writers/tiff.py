"""Encoding a deflated TIFF copy. Neither Pillow nor tifffile writes 16-bit color with EXIF."""

import io
import zlib
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import TiffTags
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PREDICTOR, TIFF

from tripmark.images.decode import DecodedImage
from tripmark.images.metadata.context import C2PA_CREDENTIALS, LOCATION, MAKER_NOTES, FilterContext
from tripmark.images.metadata.exif import GEOTIFF_TAGS, NESTED_BLOCK_FILTERS, has_gps_data

# These describe how the original stores its pixels, or hold offsets into it.
LAYOUT_TAGS = {
    TIFF.TAGS[name]
    for name in """
    NewSubfileType SubfileType ImageWidth ImageLength BitsPerSample Compression Orientation
    PhotometricInterpretation Thresholding FillOrder StripOffsets SamplesPerPixel RowsPerStrip
    StripByteCounts MinSampleValue MaxSampleValue SMinSampleValue SMaxSampleValue SampleFormat
    PlanarConfiguration FreeOffsets FreeByteCounts GrayResponseUnit GrayResponseCurve T4Options
    T6Options TransferFunction Predictor ColorMap TileWidth TileLength TileOffsets TileByteCounts
    SubIFDs InkSet InkNames NumberOfInks DotRange ExtraSamples GlobalParametersIFD JPEGTables
    JPEGProc JPEGInterchangeFormat JPEGInterchangeFormatLength JPEGRestartInterval JPEGQTables
    JPEGDCTables JPEGACTables YCbCrCoefficients YCbCrSubSampling YCbCrPositioning
    ReferenceBlackWhite InterColorProfile
    """.split()  # noqa: SIM905
}
DROPPED_TAG_DESCRIPTIONS = {
    Tag.MakerNote: MAKER_NOTES,
    TIFF.TAGS["ImageSourceData"]: "its layers",
    0xCD41: C2PA_CREDENTIALS,
}
POINTER_TAGS = (IFD.Exif, IFD.GPSInfo, IFD.Interop)
BIG_TIFF_VERSION = 43
ROWS_PER_STRIP = 64


def encode_tiff(decoded: DecodedImage, _quality: int, context: FilterContext) -> bytes:
    """Encode losslessly as little-endian RGB or RGBA strips, in the original's bit depth."""
    file = io.BytesIO()
    file.write(b"II*\0" + bytes(4))  # The first directory's offset is filled in last.
    ifd = _TagCopier(decoded.content, file, context).copy_first_ifd()
    pixel_values = decoded.pixel_values
    strips = _compress_strips(pixel_values)
    _set_layout_tags(ifd, pixel_values, [len(strip) for strip in strips])
    if decoded.profile:
        ifd[Tag.InterColorProfile] = decoded.profile
    ifd_offset = file.tell()
    file.writelines([ifd.tobytes(ifd_offset), *strips])
    file.seek(4)
    file.write(ifd_offset.to_bytes(4, "little"))
    return file.getvalue()


def _compress_strips(pixel_values: NDArray[Any]) -> list[bytes]:
    strips = []
    for top in range(0, len(pixel_values), ROWS_PER_STRIP):
        differences = imagecodecs.delta_encode(pixel_values[top : top + ROWS_PER_STRIP], axis=1)
        little_endian = differences.astype(f"<u{pixel_values.itemsize}")
        strips.append(zlib.compress(little_endian.tobytes(), level=1))
    return strips


def _set_layout_tags(
    ifd: ImageFileDirectory_v2, pixel_values: NDArray[Any], strip_byte_counts: list[int]
) -> None:
    height, width, channel_count = pixel_values.shape
    ifd[Tag.ImageWidth] = width
    ifd[Tag.ImageLength] = height
    ifd[Tag.SamplesPerPixel] = channel_count
    ifd[Tag.BitsPerSample] = (8 * pixel_values.itemsize,) * channel_count
    ifd[Tag.Orientation] = 1
    ifd[Tag.PhotometricInterpretation] = PHOTOMETRIC.RGB.value
    ifd[Tag.Compression] = COMPRESSION.ADOBE_DEFLATE.value
    ifd[Tag.Predictor] = PREDICTOR.HORIZONTAL.value
    ifd[Tag.RowsPerStrip] = ROWS_PER_STRIP
    ifd[Tag.StripByteCounts] = tuple(strip_byte_counts)
    # Pillow expects strip offsets relative to the end of the directory.
    ifd.tagtype[Tag.StripOffsets] = TiffTags.LONG
    ifd[Tag.StripOffsets] = tuple(np.cumsum([0, *strip_byte_counts[:-1]]).tolist())
    if channel_count == 4:
        ifd[Tag.ExtraSamples] = EXTRASAMPLE.UNASSALPHA.value


class _TagCopier:
    """Copies the metadata tags of `original`, and appends their subdirectories to `file`."""

    def __init__(self, original: bytes, file: io.BytesIO, context: FilterContext) -> None:
        self._original = original
        self._file = file
        self._context = context

    def copy_first_ifd(self) -> ImageFileDirectory_v2:
        """Return the filtered first directory, without the tags that describe the pixels."""
        source = self._load_ifd(pointer_tag=None, offset=None)
        return self._copy_tags(source, set(source) - LAYOUT_TAGS)

    def _load_ifd(self, pointer_tag: int | None, offset: int | None) -> ImageFileDirectory_v2:
        header_byte_count = 16 if BIG_TIFF_VERSION in self._original[2:4] else 8
        ifd = ImageFileDirectory_v2(self._original[:header_byte_count], group=pointer_tag)
        stream = io.BytesIO(self._original)
        stream.seek(ifd.next if offset is None else offset)
        ifd.load(stream)
        return ifd

    def _copy_tags(self, source: ImageFileDirectory_v2, tags: set[int]) -> ImageFileDirectory_v2:
        copy = ImageFileDirectory_v2(prefix=b"II", group=source.group)
        for tag in sorted(tags):
            try:
                entry = self._convert_entry(source, tag)
                if entry is None:
                    continue
                # Serialize the tag alone first, so that a failure does not affect the others.
                probe = ImageFileDirectory_v2(prefix=b"II", group=source.group)
                probe.tagtype[tag], probe[tag] = entry
                probe.tobytes()
                copy.tagtype[tag], copy[tag] = entry
            except Exception:  # On a mistyped tag, Pillow may raise any type.
                self._context.record_drop(f"its mistyped tag {tag}")
        return copy

    def _convert_entry(self, source: ImageFileDirectory_v2, tag: int) -> tuple[int, Any] | None:
        """Return the field type and the value to write for `tag`, or None to drop it."""
        if tag in DROPPED_TAG_DESCRIPTIONS:
            self._context.record_drop(DROPPED_TAG_DESCRIPTIONS[tag])
            return None
        if tag in GEOTIFF_TAGS and not self._context.keep_location:
            self._context.record_drop(LOCATION)
            return None
        field_type = source.tagtype[tag]
        if tag in NESTED_BLOCK_FILTERS:
            # Photoshop declares IPTC as LONG, of which Pillow's public interface keeps one value.
            block = NESTED_BLOCK_FILTERS[tag](source._tagdata[tag], self._context)
            block_type = TiffTags.BYTE if field_type == TiffTags.BYTE else TiffTags.UNDEFINED
            return (block_type, block) if block else None

        value = source[tag]
        if isinstance(value, tuple) and len(value) == 1:
            value = value[0]
        if tag in POINTER_TAGS and tag != source.group:
            return self._copy_child_ifd(tag, offset=value)
        if field_type == TiffTags.ASCII:  # Pillow decodes any text as Latin-1.
            value = value.encode("latin-1")
        return field_type, value

    def _copy_child_ifd(self, pointer_tag: int, offset: int) -> tuple[int, int] | None:
        source = self._load_ifd(pointer_tag, offset)
        is_location = pointer_tag == IFD.GPSInfo and has_gps_data(list(source))
        if is_location and not self._context.keep_location:
            self._context.record_drop(LOCATION)
            return None
        copy = self._copy_tags(source, set(source))
        new_offset = self._file.tell()
        self._file.write(copy.tobytes(new_offset))
        return TiffTags.LONG, new_offset
