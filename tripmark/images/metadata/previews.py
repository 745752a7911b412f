"""Finding and erasing the unmarked previews that cameras embed in binary metadata."""

import re

from tripmark.images.decode import JPEG_END_OF_IMAGE, JPEG_START_OF_SCAN
from tripmark.images.metadata.context import FilterContext

# A start-of-image marker and a plausible first segment. Some makers overwrite the first byte.
JPEG_START = re.compile(
    rb".\xd8\xff("
    rb"\xdb\0[\x43\x84\xc5]|\xc4\x01\xa2|[\xe0\xe1]..(JFIF|Exif)|\xee\0\x0e|\xc0\0\x11|\xed..Adobe"
    rb")",
    re.DOTALL,
)


def has_preview(block: bytes) -> bool:
    """Return whether a JPEG or a PNG starts anywhere in `block`."""
    return bool(JPEG_START.search(block)) or b"\x89PNG" in block


def erase_previews(block: bytes, context: FilterContext) -> bytes:
    """Overwrite every JPEG inside `block` with zeros, so that no offset changes."""
    while match := JPEG_START.search(block):
        start = match.start()
        scan_offset = block.find(JPEG_START_OF_SCAN, match.end())
        if scan_offset < 0:
            end = match.end()
        else:
            end_marker_offset = block.find(JPEG_END_OF_IMAGE, scan_offset)
            end = len(block) if end_marker_offset < 0 else end_marker_offset + 2
        block = block[:start] + bytes(end - start) + block[end:]
        context.record_drop("its maker's preview")
    return block
