"""Filtering an EXIF block in place. Serializing it again would break the maker notes' offsets."""

import struct
from collections.abc import Callable
from contextlib import suppress

from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag
from PIL.TiffTags import LONG, SHORT

from tripmark.images.metadata.context import LOCATION, MAKER_NOTES, THUMBNAIL, FilterContext
from tripmark.images.metadata.iptc import filter_iptc, filter_photoshop
from tripmark.images.metadata.previews import erase_previews
from tripmark.images.metadata.xmp import filter_xmp

EXIF_PREFIX = b"Exif\0\0"
FIRST_POINTER_OFFSET = 4
HEADER_BYTES = 8
ENTRY_BYTES = 12
INLINE_VALUE_BYTES = 4
# The size of one value of each TIFF field type. Other types take one byte.
TYPE_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4}
TRANSPOSING_ORIENTATIONS = range(5, 9)
NESTED_BLOCK_FILTERS: dict[int, Callable[[bytes, FilterContext], bytes]] = {
    Tag.XMLPacket: filter_xmp,
    Tag.IPTCNAA: filter_iptc,
    Tag.ImageResources: filter_photoshop,
}
"""The tags whose value is a block of other metadata."""
# GeoTIFF's pixel scale, tie points, transformation, three key tables and polynomial coefficients.
GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)


class _ExifIfd:
    """One image file directory (IFD) of an EXIF block, which its methods modify in place.

    Reading beyond the block raises `struct.error`.

    Args:
        block: The EXIF block, from its byte order mark on.
        pointer_offset: Where the pointer to this directory is. A null pointer gives no entries.
    """

    def __init__(self, block: bytearray, pointer_offset: int) -> None:
        self._block = block
        self._byte_order = "<" if block[:2] == b"II" else ">"
        self.offset = self._read_integer("I", pointer_offset)

    @property
    def next_pointer_offset(self) -> int:
        entry_count = self._read_integer("H", self.offset) if self.offset >= HEADER_BYTES else 0
        return self.offset + 2 + ENTRY_BYTES * entry_count

    @property
    def tags(self) -> list[int]:
        return [self._read_integer("H", offset) for offset in self._list_entry_offsets()]

    def open_child(self, pointer_tag: int) -> "_ExifIfd":
        return _ExifIfd(self._block, self._find_entry(pointer_tag) + 8)

    def read_bytes(self, tag: int) -> bytes:
        return bytes(self._block[self._find_value(tag)])

    def read_integers(self, tag: int) -> list[int]:
        """Return the tag's values, or an empty list if it is absent."""
        if tag not in self.tags:
            return []
        field_type = self._read_integer("H", self._find_entry(tag) + 2)
        code = {SHORT: "H", LONG: "I"}.get(field_type, "B")
        values = struct.iter_unpack(self._byte_order + code, self.read_bytes(tag))
        return [value for (value,) in values]

    def write_short(self, tag: int, value: int) -> None:
        type_offset = self._find_entry(tag) + 2
        struct.pack_into(self._byte_order + "HIHH", self._block, type_offset, SHORT, 1, value, 0)

    def swap_values(self, first_tag: int, second_tag: int) -> None:
        if first_tag in self.tags and second_tag in self.tags:
            first, second = (
                slice(offset + 2, offset + ENTRY_BYTES)
                for offset in (self._find_entry(first_tag), self._find_entry(second_tag))
            )
            self._block[first], self._block[second] = self._block[second], self._block[first]

    def delete_entry(self, tag: int) -> None:
        """Zero the tag's value, and move the later entries and the next pointer over its entry."""
        entry_offset = self._find_entry(tag)
        table_end = min(self.next_pointer_offset + 4, len(self._block))
        entry_count = self._read_integer("H", self.offset)
        value = self._find_value(tag)
        _erase_range(self._block, value.start, value.stop)
        following_bytes = self._block[entry_offset + ENTRY_BYTES : table_end]
        self._block[entry_offset:table_end] = following_bytes + bytes(ENTRY_BYTES)
        struct.pack_into(self._byte_order + "H", self._block, self.offset, max(0, entry_count - 1))

    def erase(self) -> None:
        """Zero every value and every entry."""
        entry_offsets = self._list_entry_offsets()
        values = [self._find_entry_value(offset) for offset in entry_offsets]
        for value in values:
            _erase_range(self._block, value.start, value.stop)
        _erase_range(self._block, self.offset, self.offset + 2 + ENTRY_BYTES * len(entry_offsets))

    def _read_integer(self, code: str, offset: int) -> int:
        return struct.unpack_from(self._byte_order + code, self._block, offset)[0]

    def _list_entry_offsets(self) -> range:
        end = min(self.next_pointer_offset, len(self._block) - ENTRY_BYTES + 1)
        return range(self.offset + 2, end, ENTRY_BYTES)

    def _find_entry(self, tag: int) -> int:
        return self._list_entry_offsets()[self.tags.index(tag)]

    def _find_value(self, tag: int) -> slice:
        return self._find_entry_value(self._find_entry(tag))

    def _find_entry_value(self, entry_offset: int) -> slice:
        field_type = self._read_integer("H", entry_offset + 2)
        byte_count = TYPE_BYTES.get(field_type, 1) * self._read_integer("I", entry_offset + 4)
        start = entry_offset + 8
        if byte_count > INLINE_VALUE_BYTES:
            start = self._read_integer("I", start)
        return slice(start, start + byte_count)


def filter_exif(exif: bytes, context: FilterContext) -> bytes:
    """Reset the orientation, and erase thumbnails, previews and the location.

    `exif` may start with `EXIF_PREFIX`, and the result does not. Filter the file's XMP and IPTC
    first: a location in either also erases the maker notes.
    """
    block = bytearray(exif.removeprefix(EXIF_PREFIX))
    # A damaged block is processed as far as it can be read, which is as far as a viewer gets.
    with suppress(struct.error):
        _reset_orientation(_ExifIfd(block, FIRST_POINTER_OFFSET))
    if not context.keep_location:
        _erase_location(block, context)
    with suppress(struct.error):
        _erase_thumbnail(block, context)
    return erase_previews(bytes(block), context)


def has_gps_data(gps_tags: list[int]) -> bool:
    """Return whether a GPS directory holds more than its version, which many cameras always set."""
    return any(GPS.GPSVersionID < tag <= max(GPS) for tag in gps_tags)


def _reset_orientation(first_ifd: _ExifIfd) -> None:
    orientation = next(iter(first_ifd.read_integers(Tag.Orientation)), 1)
    if orientation != 1:
        first_ifd.write_short(Tag.Orientation, 1)
    if orientation in TRANSPOSING_ORIENTATIONS:
        first_ifd.swap_values(Tag.ImageWidth, Tag.ImageLength)
        has_exif_ifd = IFD.Exif in first_ifd.tags
        exif_ifd = first_ifd.open_child(IFD.Exif) if has_exif_ifd else first_ifd
        exif_ifd.swap_values(Tag.ExifImageWidth, Tag.ExifImageHeight)


def _erase_location(block: bytearray, context: FilterContext) -> None:
    ifds = _list_ifds(block)
    for ifd in ifds:
        with suppress(struct.error):
            _erase_nested_locations(ifd, context)
        with suppress(struct.error):
            _erase_gps(ifd, context)
    for ifd in ifds:
        with suppress(struct.error):
            if context.has_dropped_location and Tag.MakerNote in ifd.tags:
                ifd.delete_entry(Tag.MakerNote)
                context.record_drop(MAKER_NOTES)


def _list_ifds(block: bytearray) -> list[_ExifIfd]:
    """List the image's and the thumbnail's directories, and the Exif directory under each."""
    ifds = []
    with suppress(struct.error):
        ifds.append(_ExifIfd(block, FIRST_POINTER_OFFSET))
        ifds.append(_ExifIfd(block, ifds[0].next_pointer_offset))
    for ifd in ifds.copy():
        with suppress(struct.error):
            if IFD.Exif in ifd.tags:
                ifds.append(ifd.open_child(IFD.Exif))
    return ifds


def _erase_gps(ifd: _ExifIfd, context: FilterContext) -> None:
    if IFD.GPSInfo not in ifd.tags:
        return
    gps_ifd = ifd.open_child(IFD.GPSInfo)
    if has_gps_data(gps_ifd.tags):
        context.record_drop(LOCATION)
        gps_ifd.erase()
        if IFD.GPSInfo in ifd.tags:  # In a damaged block, the two directories can overlap.
            ifd.delete_entry(IFD.GPSInfo)


def _erase_nested_locations(ifd: _ExifIfd, context: FilterContext) -> None:
    """Delete GeoTIFF tags, and any nested block with a location: it cannot be resized in place."""
    for tag in (*GEOTIFF_TAGS, *NESTED_BLOCK_FILTERS):
        if tag not in ifd.tags:
            continue
        if tag in NESTED_BLOCK_FILTERS:
            probe = FilterContext()
            NESTED_BLOCK_FILTERS[tag](ifd.read_bytes(tag), probe)
            if not probe.has_dropped_location:
                continue
            context.record_drop(f"the {Tag(tag).name} block in its EXIF")
        context.record_drop(LOCATION)
        ifd.delete_entry(tag)


def _erase_thumbnail(block: bytearray, context: FilterContext) -> None:
    pointer_offset = _ExifIfd(block, FIRST_POINTER_OFFSET).next_pointer_offset
    thumbnail_ifd = _ExifIfd(block, pointer_offset)
    _erase_range(block, pointer_offset, pointer_offset + 4)
    for offset_tag, length_tag in (
        (Tag.JpegIFOffset, Tag.JpegIFByteCount),
        (Tag.StripOffsets, Tag.StripByteCounts),
    ):
        starts = thumbnail_ifd.read_integers(offset_tag)
        lengths = thumbnail_ifd.read_integers(length_tag)
        for start, length in zip(starts, lengths, strict=False):
            # A wrong offset must not erase other tags. `erase_previews` finds a misplaced JPEG.
            is_jpeg = block[start : start + 2] == b"\xff\xd8"
            if start and (is_jpeg or offset_tag == Tag.StripOffsets):
                _erase_range(block, start, start + length)
                context.record_drop(THUMBNAIL)


def _erase_range(block: bytearray, start: int, end: int) -> None:
    """Zero the part of [`start`, `end`) that lies inside `block`, but never its header."""
    start = max(start, HEADER_BYTES)
    block[start:end] = bytes(len(block[start:end]))
