"""Encoding a JPEG copy, with the original's application segments and comments."""

from typing import NamedTuple

from tripmark.images.decode import JPEG_END_OF_IMAGE, DecodedImage, find_jpeg_scan_offset
from tripmark.images.metadata.context import LOCATION, SECOND_EXIF, THUMBNAIL, FilterContext
from tripmark.images.metadata.exif import EXIF_PREFIX, filter_exif
from tripmark.images.metadata.iptc import filter_photoshop
from tripmark.images.metadata.previews import has_preview
from tripmark.images.metadata.xmp import (
    BASE64_IMAGE,
    EMBEDDED_IMAGE,
    filter_xmp,
    has_location_property,
)
from tripmark.images.writers.pillow import encode_with_pillow

# Below this shorter side, the watermark's colors are too fine for halved chroma resolution.
MIN_SIDE_FOR_SUBSAMPLING = 1024
MAX_SEGMENT_BYTES = 65_533
START_OF_IMAGE_BYTES = 2
PILLOW_JFIF_END = 20  # Pillow writes the start marker, and then an 18-byte JFIF segment.
JFIF_BYTES_BEFORE_THUMBNAIL = 12
EXTENDED_XMP_HEADER_BYTES = 40  # A GUID, the total length and this segment's offset

APP0 = 0xE0
APP1 = 0xE1
APP13 = 0xED
COMMENT = 0xFE

JFIF_PREFIX = b"JFIF\0"
JFIF_THUMBNAIL_PREFIX = b"JFXX\0"
XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
EXTENDED_XMP_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
MPF_PREFIX = b"MPF\0"  # The index of further images in the file
TIFF_SIGNATURES = (b"II*\0", b"MM\0*")  # The start of an EXIF block
KNOWN_PREFIXES = (
    EXIF_PREFIX,
    JFIF_PREFIX,
    JFIF_THUMBNAIL_PREFIX,
    XMP_PREFIX,
    EXTENDED_XMP_PREFIX,
    PHOTOSHOP_PREFIX,
    MPF_PREFIX,
    # The rest are never copied.
    b"ICC_PROFILE\0",  # Pillow writes the copy's profile.
    b"Adobe\0",  # The original's color transform
    b"JP",  # JUMBF boxes, which hold C2PA credentials
    b"urn:iso:std:iso:ts:21496",  # A gain map's parameters
)


class Segment(NamedTuple):
    marker: int
    body: bytes

    def to_bytes(self) -> bytes:
        return bytes([0xFF, self.marker]) + (len(self.body) + 2).to_bytes(2) + self.body


def encode_jpeg(decoded: DecodedImage, quality: int, context: FilterContext) -> bytes:
    """Encode at `quality`, 1 to 100, and insert the filtered segments of the original."""
    segments = _filter_segments(decoded, context)
    subsampling = "4:4:4" if min(decoded.image.size) < MIN_SIDE_FOR_SUBSAMPLING else "4:2:0"
    encoded = encode_with_pillow(decoded, "JPEG", quality=quality, subsampling=subsampling)
    # The original's JFIF or EXIF segment replaces Pillow's JFIF segment.
    has_header_segment = _select_bodies(segments, JFIF_PREFIX) or _select_bodies(
        segments, EXIF_PREFIX
    )
    header = encoded[: START_OF_IMAGE_BYTES if has_header_segment else PILLOW_JFIF_END]
    image_data = memoryview(encoded)[PILLOW_JFIF_END:]
    return b"".join([header, *(segment.to_bytes() for segment in segments), image_data])


def _filter_segments(decoded: DecodedImage, context: FilterContext) -> list[Segment]:
    segments = []
    comments = []
    for name, body in decoded.source.applist:
        if name == "COM":
            comments.append(Segment(COMMENT, body))
        else:
            segments.append(Segment(APP0 + int(name.removeprefix("APP")), body))

    jfif = _filter_jfif(segments, context)
    extended_xmp = _filter_extended_xmp(segments, context)
    photoshop = filter_photoshop(_join_payloads(segments, PHOTOSHOP_PREFIX), context)
    xmp = filter_xmp(decoded.source.info.get("xmp", b""), context, bool(extended_xmp))
    vendor_segments = [
        segment for segment in segments if not segment.body.startswith(KNOWN_PREFIXES)
    ]
    has_vendor_location = any(has_location_property(body) for _, body in vendor_segments)
    if has_vendor_location and not context.keep_location:
        context.record_drop(LOCATION)
    # EXIF is last, because a location in any other segment also erases its maker notes.
    exif = filter_exif(_join_first_exif_block(segments, context), context)
    if _select_bodies(segments, MPF_PREFIX):
        context.record_drop("its further images: gain or depth maps, previews or frames")
    elif _has_trailer(decoded.content):
        context.record_drop("the data after its image")
    return [
        *jfif,
        *_split_payload(APP1, EXIF_PREFIX, exif),
        *_split_payload(APP1, XMP_PREFIX, xmp),
        *extended_xmp,
        *_split_payload(APP13, PHOTOSHOP_PREFIX, photoshop),
        *_filter_vendor_segments(vendor_segments, context),
        *comments,
    ]


def _filter_jfif(segments: list[Segment], context: FilterContext) -> list[Segment]:
    """Return the first JFIF segment, if there is one, with a thumbnail size of 0 x 0."""
    bodies = _select_bodies(segments, JFIF_PREFIX)[:1]
    has_thumbnail = any(len(body) > JFIF_BYTES_BEFORE_THUMBNAIL + 2 for body in bodies)
    if has_thumbnail or _select_bodies(segments, JFIF_THUMBNAIL_PREFIX):
        context.record_drop(THUMBNAIL)
    return [Segment(APP0, body[:JFIF_BYTES_BEFORE_THUMBNAIL] + bytes(2)) for body in bodies]


def _filter_extended_xmp(segments: list[Segment], context: FilterContext) -> list[Segment]:
    """Keep or drop all of the extended XMP, whose checksum the main packet records."""
    bodies = _select_bodies(segments, EXTENDED_XMP_PREFIX)
    header_byte_count = len(EXTENDED_XMP_PREFIX) + EXTENDED_XMP_HEADER_BYTES
    xml = b"".join(body[header_byte_count:] for body in bodies)
    has_image = BASE64_IMAGE.search(xml)
    has_location = not context.keep_location and has_location_property(xml)
    if has_image:
        context.record_drop(EMBEDDED_IMAGE)
    if has_location:
        context.record_drop(LOCATION)
        context.record_drop("its extended XMP")
    if has_image or has_location:
        return []
    return [Segment(APP1, body) for body in bodies]


def _join_first_exif_block(segments: list[Segment], context: FilterContext) -> bytes:
    """Join the EXIF segments that precede any second block, which `filter_exif` would not parse."""
    payloads: list[bytes] = []
    for body in _select_bodies(segments, EXIF_PREFIX):
        payload = body.removeprefix(EXIF_PREFIX)
        if any(payloads) and payload.startswith(TIFF_SIGNATURES):
            context.record_drop(SECOND_EXIF)
            break
        payloads.append(payload)
    return b"".join(payloads)


def _filter_vendor_segments(segments: list[Segment], context: FilterContext) -> list[Segment]:
    """Keep or drop all vendor `segments` together, because one item may span several."""
    if any(has_preview(segment.body) for segment in segments):
        context.record_drop("its maker's segments, which hold a preview")
        return []
    if segments and context.has_dropped_location:
        context.record_drop("its maker's segments, which may hold the location")
        return []
    return segments


def _has_trailer(content: bytes) -> bool:
    """Return whether anything but padding follows the image, or replaces its end marker."""
    end_offset = content.find(JPEG_END_OF_IMAGE, find_jpeg_scan_offset(content))
    return end_offset < 0 or bool(content[end_offset + 2 :].strip(b"\0\xff \r\n"))


def _select_bodies(segments: list[Segment], prefix: bytes) -> list[bytes]:
    return [segment.body for segment in segments if segment.body.startswith(prefix)]


def _join_payloads(segments: list[Segment], prefix: bytes) -> bytes:
    return b"".join(body.removeprefix(prefix) for body in _select_bodies(segments, prefix))


def _split_payload(marker: int, prefix: bytes, payload: bytes) -> list[Segment]:
    """Return as many segments as `payload` needs, each starting with `prefix`."""
    max_byte_count = MAX_SEGMENT_BYTES - len(prefix)
    offsets = range(0, len(payload), max_byte_count)
    return [Segment(marker, prefix + payload[start : start + max_byte_count]) for start in offsets]
