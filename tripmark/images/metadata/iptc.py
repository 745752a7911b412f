"""Filtering IPTC records, and the Photoshop resource blocks that usually contain them."""

import hashlib
import re
from collections.abc import Iterator

from tripmark.images.metadata.context import LOCATION, SECOND_EXIF, THUMBNAIL, FilterContext
from tripmark.images.metadata.previews import erase_previews
from tripmark.images.metadata.xmp import filter_xmp

# Record 2: content location code and name, city, sublocation, province, country code and name.
LOCATION_DATASETS = {(2, 26), (2, 27), (2, 90), (2, 92), (2, 95), (2, 100), (2, 101)}
DATASET_HEADER = re.compile(rb"\x1c([\x01-\x09])(.)(..)", re.DOTALL)  # Record, dataset, length
EXTENDED_LENGTH_FLAG = 0x8000

RESOURCE_SIGNATURE = re.compile(rb"8BIM|PHUT|AgHg|DCSR|MeSa")
IPTC_RESOURCE = 0x0404
IPTC_DIGEST_RESOURCE = 0x0425
XMP_RESOURCE = 0x0424
EXIF_RESOURCES = (0x0422, 0x0423)
THUMBNAIL_RESOURCES = (0x0409, 0x040C)


def filter_iptc(records: bytes, context: FilterContext) -> bytes:
    """Remove the datasets that name a location, and keep all other bytes."""
    if context.keep_location:
        return records
    output_slices = []
    offset = 0
    while header := DATASET_HEADER.search(records, offset):
        value_offset = header.end()
        length = int.from_bytes(header[3])
        if length & EXTENDED_LENGTH_FLAG:  # The other bits count the bytes of the real length.
            value_offset += length - EXTENDED_LENGTH_FLAG
            length = int.from_bytes(records[header.end() : value_offset])
        end = min(value_offset + length, len(records))
        if (ord(header[1]), ord(header[2])) in LOCATION_DATASETS:
            context.record_drop(LOCATION)
            output_slices.append(records[offset : header.start()])
        else:
            output_slices.append(records[offset:end])
        offset = end
    return b"".join([*output_slices, records[offset:]])


def filter_photoshop(block: bytes, context: FilterContext) -> bytes:
    """Remove thumbnails and the location from Photoshop's image resources."""
    resources = []
    new_digests = {}
    for resource_id, header, body in _iter_resources(block):
        if resource_id in THUMBNAIL_RESOURCES:
            context.record_drop(THUMBNAIL)
            continue
        if resource_id in EXIF_RESOURCES and not context.keep_location:
            context.record_drop(SECOND_EXIF)
            continue
        if resource_id == IPTC_RESOURCE:
            old_digest = _compute_digest(body)
            body = filter_iptc(body, context)
            new_digests[old_digest] = _compute_digest(body)
        elif resource_id == XMP_RESOURCE:
            body = filter_xmp(body, context)
        resources.append((resource_id, header, body))

    packed_resources = []
    for resource_id, header, body in resources:
        # With a stale digest, readers would prefer the IPTC to the XMP.
        if resource_id == IPTC_DIGEST_RESOURCE:
            body = new_digests.get(body, body)
        padding = bytes(len(body) % 2)
        packed_resources.append(header + len(body).to_bytes(4) + body + padding)
    return erase_previews(b"".join(packed_resources), context)


def _iter_resources(block: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each resource's ID, its header up to the length field, and its body."""
    offset = 0
    # Searching for the signature tolerates writers that omit the padding after a body.
    while signature := RESOURCE_SIGNATURE.search(block, offset):
        name_offset = signature.end() + 2
        resource_id = int.from_bytes(block[signature.end() : name_offset])
        name_byte_count = 1 + int.from_bytes(block[name_offset : name_offset + 1])
        length_offset = name_offset + name_byte_count + name_byte_count % 2
        body_offset = length_offset + 4
        if body_offset > len(block):
            return
        offset = body_offset + int.from_bytes(block[length_offset:body_offset])
        yield resource_id, block[signature.start() : length_offset], block[body_offset:offset]


def _compute_digest(records: bytes) -> bytes:
    return hashlib.md5(records, usedforsecurity=False).digest()
