import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.data import ROOT, encode_image_file, make_pairs
from tripmark.errors import UnreadableImageError
from tripmark.images.decode import read_image
from tripmark.images.encode import encode_with_metadata
from tripmark.images.pixels import decode_image

GRAY = np.tile(np.arange(64, 192, 2, dtype=np.uint8), (32, 1))
RGB = np.dstack([GRAY] * 3)

# Run in a new process, because the tests' own is configured like the command line.
GLOBAL_SETTINGS_SCRIPT = """
import logging, sys, warnings
import imagecodecs, numpy, pillow_heif, tifffile
from PIL import Image

def get_settings():
    level = logging.getLogger("tifffile").level
    return Image.MAX_IMAGE_PIXELS, list(warnings.filters), level, "HEIF" in Image.OPEN

settings = get_settings()
import tripmark.images.encode
from tripmark.images.pixels import decode_image

assert decode_image(sys.stdin.buffer).shape == (32, 64, 3)
assert get_settings() == settings
"""


def pack_box(box_type, body):
    return struct.pack(">I", 8 + len(body)) + box_type + body


def encode_avif_with_gain_map(pixels):
    """Return an AVIF whose item 2, of type tmap, derives from the image and a gain map, item 3."""
    original = encode_image_file(pixels, "AVIF", speed=10)
    boxes = []
    for box_type in (b"ispe", b"pixi", b"av1C", b"colr", b"mdat"):
        start = original.index(box_type) - 4
        boxes.append(original[start : start + int.from_bytes(original[start : start + 4])])
    *properties, media_box = boxes
    coded_image = media_box[8:]
    # The rationals of ISO 21496-1: two headrooms, the gain's range, its gamma and two offsets.
    rationals = [(0, 1), (2, 1), (0, 1), (2, 1), (1, 1), (1, 64), (1, 64)]
    tone_map = bytes(5) + b"\x40" + np.array(rationals, ">u4").tobytes()
    items = {1: (b"av01", coded_image), 2: (b"tmap", tone_map), 3: (b"av01", coded_image)}

    def pack_header(data_offset):
        locations = b""
        infos = b""
        for item_id, (item_type, data) in items.items():
            locations += struct.pack(">3H2I", item_id, 0, 1, data_offset, len(data))
            is_hidden = item_id == 3
            infos += pack_box(b"infe", struct.pack(">B2xBH2x4sx", 2, is_hidden, item_id, item_type))
            data_offset += len(data)
        # Each item's ID, its number of properties and their indices. 0x80 means essential.
        associations = b"\0\1\4\1\2\x83\4" + b"\0\2\3\1\2\4" + b"\0\3\4\1\2\x83\4"
        property_boxes = pack_box(b"ipco", b"".join(properties))
        property_boxes += pack_box(b"ipma", struct.pack(">4xI", 3) + associations)
        meta_boxes = [
            pack_box(b"hdlr", bytes(8) + b"pict" + bytes(13)),
            pack_box(b"pitm", struct.pack(">4xH", 1)),
            pack_box(b"iloc", struct.pack(">4xBxH", 0x44, 3) + locations),
            pack_box(b"iinf", struct.pack(">4xH", 3) + infos),
            pack_box(b"iref", bytes(4) + pack_box(b"dimg", struct.pack(">4H", 2, 2, 1, 3))),
            pack_box(b"iprp", property_boxes),
        ]
        file_type = pack_box(b"ftyp", b"avif" + bytes(4) + b"avifmif1miaftmap")
        return file_type + pack_box(b"meta", bytes(4) + b"".join(meta_boxes))

    header = pack_header(data_offset=len(pack_header(0)) + 8)
    return header + pack_box(b"mdat", b"".join(data for _, data in items.values()))


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *(("JPEG", mode) for mode in ("L", "RGB", "CMYK")),
        *(("PNG", mode) for mode in ("L", "LA", "P", "RGBA", "I;16")),
        *(("TIFF", mode) for mode in ("CMYK", "I;16", "LA", "LAB")),
        ("WEBP", "RGBA"),
        ("HEIF", "RGB"),
        ("AVIF", "RGB"),
    ],
)
def test_decode_image_reads_every_format_and_mode(image_format, mode):
    if mode.startswith("I"):
        image = Image.fromarray(GRAY.astype(np.uint16) * 257).convert(mode)
    else:
        image = Image.fromarray(GRAY).convert("RGB" if mode == "LAB" else "L").convert(mode)
    file = io.BytesIO()
    options = {} if image_format == "TIFF" else {"quality": 98}
    image.save(file, image_format, **options)
    np.testing.assert_allclose(decode_image(file.getvalue()), RGB, atol=3)


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF"])
def test_decode_image_reads_generic_mif1_brand(image_format):
    content = bytearray(encode_image_file(RGB, image_format, quality=98))
    content[8:12] = b"mif1"
    np.testing.assert_allclose(decode_image(bytes(content)), RGB, atol=3)


@pytest.mark.parametrize("side_length", [17_000, 100_000])
def test_decode_image_rejects_oversized_header(side_length):
    content = bytearray(encode_image_file(GRAY, "PNG"))
    content[16:24] = struct.pack(">II", side_length, side_length)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UnreadableImageError, match="limit of 256 megapixels"):
        decode_image(bytes(content))


def test_pillow_limit_applies_only_where_its_decoder_enforces_it(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for image_format in ("JPEG", "PNG"):
        assert decode_image(encode_image_file(RGB, image_format)).shape == RGB.shape
    with pytest.raises(UnreadableImageError, match=r"PIL\.Image\.MAX_IMAGE_PIXELS"):
        decode_image(encode_image_file(RGB, "TIFF"))


def test_importing_and_decoding_change_no_global_setting():
    command = [sys.executable, "-c", GLOBAL_SETTINGS_SCRIPT]
    subprocess.run(command, input=encode_image_file(RGB, "HEIF"), cwd=ROOT, check=True)


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF", "HEIF"]), st.floats(0, 0.9))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_decode_image_rejects_truncated_file(image_format, fraction):
    content = encode_image_file(make_pairs(1, 32)["original_image"][0], image_format)
    with pytest.raises(UnreadableImageError):
        decode_image(content[: int(fraction * len(content))])


@pytest.mark.parametrize("bit_depth", [10, 12])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_deep_avif_animation_gives_first_frame_as_unmarkable(bit_depth, has_alpha):
    frames = np.stack([RGB, 255 - RGB, RGB // 2])
    if has_alpha:
        frames = np.insert(frames, 3, 200, axis=-1)
    samples = frames.astype(np.uint16) << (bit_depth - 8)
    decoded = read_image(imagecodecs.avif_encode(samples, 95, bitspersample=bit_depth, speed=10))
    assert "several frames" in decoded.unmarkable
    np.testing.assert_allclose(np.asarray(decoded.image), frames[0], atol=3)


def test_avif_gain_map_is_reported_as_dropped():
    _, dropped = encode_with_metadata(read_image(encode_avif_with_gain_map(RGB)), quality=95)
    assert dropped == ["its gain or depth maps"]
    _, dropped = encode_with_metadata(read_image(encode_image_file(RGB, "AVIF")), quality=95)
    assert dropped == []
