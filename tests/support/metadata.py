"""Packing image metadata by hand, including forms that libraries would repair."""

import struct
import zlib

EXIF_PREFIX = b"Exif\0\0"


def pack_exif(*entries, thumbnail=b""):
    """Return a little-endian EXIF block. Each entry is (tag, field type, count, value bytes)."""
    data_offset = 14 + 12 * len(entries)
    table = b""
    data = b""
    for tag, field_type, count, value in sorted(entries):
        field = value
        if len(value) > 4:
            field = struct.pack("<I", data_offset + len(data))
            data += value
        table += struct.pack("<HHI4s", tag, field_type, count, field)
    thumbnail_ifd_offset = 0
    if thumbnail:
        thumbnail_ifd_offset = data_offset + len(data)
        offset_entry = struct.pack("<HHII", 513, 4, 1, thumbnail_ifd_offset + 30)
        length_entry = struct.pack("<HHII", 514, 4, 1, len(thumbnail))
        data += struct.pack("<H", 2) + offset_entry + length_entry + bytes(4) + thumbnail
    header = b"II*\0" + struct.pack("<IH", 8, len(entries))
    return EXIF_PREFIX + header + table + struct.pack("<I", thumbnail_ifd_offset) + data


def pack_segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def insert_segments(jpeg, segments):
    """Insert packed `segments` before the first quantization table."""
    return jpeg.replace(b"\xff\xdb", segments + b"\xff\xdb", 1)


def pack_photoshop_resource(resource_id, body):
    header = b"8BIM" + resource_id.to_bytes(2) + bytes(2) + len(body).to_bytes(4)
    return header + body + bytes(len(body) % 2)


def insert_chunks(png, **bodies_by_type):
    """Insert chunks after the PNG's header."""
    packed = b""
    for chunk_type, body in bodies_by_type.items():
        typed_body = chunk_type.encode() + body
        packed += len(body).to_bytes(4) + typed_body + zlib.crc32(typed_body).to_bytes(4)
    return png[:33] + packed + png[33:]
