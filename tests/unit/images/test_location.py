"""A copy holds no location, in any metadata standard and any format, unless asked to keep it."""

import hashlib
import io
import struct

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, IptcImagePlugin
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag
from PIL.PngImagePlugin import PngInfo
from PIL.TiffImagePlugin import IFDRational

from tests.support.data import encode_image_file
from tests.support.metadata import (
    EXIF_PREFIX,
    insert_segments,
    pack_photoshop_resource,
    pack_segment,
)
from tripmark.images.decode import read_image
from tripmark.images.encode import encode_with_metadata

PIXELS = np.full((16, 24, 3), 128, np.uint8)
# The location, as text and as the numerator of a latitude's seconds. All else names AUTHOR.
CITY = b"Zanzibar"
SECONDS = 0x1A2B3C4D
AUTHOR = b"Photographer"
LOCATION_PATTERNS = [CITY, CITY.hex().encode(), SECONDS.to_bytes(4), SECONDS.to_bytes(4, "little")]
XMP_TEMPLATE = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
 xmlns:exif="http://ns.adobe.com/exif/1.0/" xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/"
 xmlns:core="http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/" xmlns:dji="http://www.dji.com/drone-dji/1.0/"
 xmlns:ext="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" photoshop:Credit="Photographer"
 {}>{}</rdf:Description></rdf:RDF></x:xmpmeta>"""
XMP_PACKETS = {
    "GPS attribute": XMP_TEMPLATE.format('exif:GPSLatitude="Zanzibar"', ""),
    "GPS element": XMP_TEMPLATE.format("", "<exif:GPSLongitude>Zanzibar</exif:GPSLongitude>"),
    "city": XMP_TEMPLATE.format('photoshop:City="Zanzibar" core:Location="Zanzibar"', ""),
    "drone": XMP_TEMPLATE.format('dji:GpsLongtitude="Zanzibar" dji:LRFTargetLat="Zanzibar"', ""),
    "structure": XMP_TEMPLATE.format(
        "",
        "<ext:LocationShown><rdf:Bag><rdf:li ext:WorldRegion='Zanzibar'/></rdf:Bag>"
        "</ext:LocationShown>",
    ),
}
XMP = XMP_PACKETS["GPS attribute"].encode()


def pack_iptc(datasets):
    return b"".join(
        bytes([0x1C, 2, number]) + len(value).to_bytes(2) + value
        for number, value in datasets.items()
    )


IPTC = pack_iptc({27: CITY, 80: AUTHOR, 90: CITY, 92: CITY, 95: CITY, 101: CITY})
PHOTOSHOP = pack_photoshop_resource(0x0404, IPTC)


def build_exif(byte_order="<", has_gps=True, tags=None, maker_note=None):
    exif = Image.Exif()
    exif.endian = byte_order
    exif[Tag.Artist] = AUTHOR.decode()
    exif[Tag.PrintImageMatching] = b"an entry after the GPS pointer"
    exif.update(tags or {})
    gps = exif.get_ifd(IFD.GPSInfo)
    gps[GPS.GPSVersionID] = b"\2\3\0\0"
    if has_gps:
        gps[GPS.GPSLatitudeRef] = "S"
        gps[GPS.GPSLatitude] = (IFDRational(6), IFDRational(9), IFDRational(SECONDS, 10**7))
        gps[GPS.GPSAreaInformation] = b"ASCII\0\0\0" + CITY
    if maker_note:
        exif.get_ifd(IFD.Exif)[Tag.MakerNote] = maker_note
    return exif.tobytes()


def encode_jpeg(marker, *bodies, **options):
    segments = b"".join(pack_segment(marker, body) for body in bodies)
    return insert_segments(encode_image_file(PIXELS, **options), segments)


def encode_png(keyword, text):
    texts = PngInfo()
    texts.add_text(keyword, text, zip=True)
    texts.add_text("Author", AUTHOR)
    return encode_image_file(PIXELS, "PNG", pnginfo=texts)


def encode_raw_profile_png(name, profile):
    """Encode `profile` as ExifTool does, whose name line has two words."""
    text = f"\n{name} profile\n{len(profile):8}\n{profile.hex()}\n"
    return encode_png(f"Raw profile type {name}", text)


def encode_tiff(tag, field_type, value, byte_order="<"):
    file = io.BytesIO()
    if field_type == "I":
        value = np.frombuffer(value + bytes(-len(value) % 4), f"{byte_order}u4").tolist()
    tags = [(tag, field_type, len(value), value), (Tag.Artist, "s", 0, AUTHOR)]
    tifffile.imwrite(file, PIXELS, extratags=tags, byteorder=byte_order)
    return file.getvalue()


def encode_with_xmp(image_format, xmp):
    if image_format == "PNG":
        return encode_png("XML:com.adobe.xmp", xmp.decode())
    if image_format == "TIFF":
        return encode_tiff(Tag.XMLPacket, "B", xmp)
    return encode_image_file(PIXELS, image_format, xmp=xmp)


def encode_extended_xmp_jpeg():
    header = b"http://ns.adobe.com/xmp/extension/\0" + b"0" * 32 + len(XMP).to_bytes(4)
    middle = XMP.index(b"PSLatitude")
    first = header + bytes(4) + XMP[:middle]
    second = header + middle.to_bytes(4) + XMP[middle:]
    return encode_jpeg(0xE1, first, second, comment=AUTHOR)


OTHER_CARRIERS = {
    "JPEG IPTC": lambda: encode_jpeg(0xED, b"Photoshop 3.0\0" + PHOTOSHOP),
    "JPEG IPTC in two segments": lambda: encode_jpeg(
        0xED, b"Photoshop 3.0\0" + PHOTOSHOP[:20], b"Photoshop 3.0\0" + PHOTOSHOP[20:]
    ),
    "JPEG XMP in Photoshop": lambda: encode_jpeg(
        0xED, b"Photoshop 3.0\0" + pack_photoshop_resource(0x0424, XMP)
    ),
    "JPEG extended XMP": encode_extended_xmp_jpeg,
    "JPEG malformed XMP": lambda: encode_image_file(PIXELS, xmp=XMP[:-9], comment=AUTHOR),
    "JPEG UTF-16 XMP": lambda: encode_image_file(PIXELS, xmp=XMP.decode().encode("utf-16-be")),
    "JPEG nonstandard XMP": lambda: encode_jpeg(0xE1, b"XMP\0" + XMP, comment=AUTHOR),
    "JPEG maker segment": lambda: encode_jpeg(0xE6, b"GoPro\0" + CITY, exif=build_exif()),
    "maker note": lambda: encode_image_file(PIXELS, exif=build_exif(maker_note=b"Maker" + CITY)),
    "XMP in EXIF": lambda: encode_image_file(
        PIXELS, exif=build_exif(has_gps=False, tags={Tag.XMLPacket: XMP})
    ),
    "IPTC in EXIF": lambda: encode_image_file(
        PIXELS, "WEBP", exif=build_exif(has_gps=False, tags={Tag.IPTCNAA: IPTC})
    ),
    "PNG raw EXIF": lambda: encode_raw_profile_png("exif", build_exif()),
    "PNG raw IPTC": lambda: encode_raw_profile_png("iptc", IPTC),
    "PNG raw Photoshop": lambda: encode_raw_profile_png("iptc", PHOTOSHOP),
    "PNG text": lambda: encode_png("exif:GPSLatitude", CITY.decode()),
    "TIFF IPTC": lambda: encode_tiff(Tag.IPTCNAA, "B", IPTC),
    "TIFF IPTC as LONG": lambda: encode_tiff(Tag.IPTCNAA, "I", IPTC, byte_order=">"),
    "TIFF Photoshop": lambda: encode_tiff(Tag.ImageResources, "B", PHOTOSHOP),
    "GeoTIFF": lambda: encode_tiff(34737, "s", CITY + b"\0"),
}


def has_location(content):
    """Search the file's bytes, also as UTF-16, and its PNG text, without parsing any metadata."""
    texts = getattr(Image.open(io.BytesIO(content)), "text", {})
    searched = content + content.replace(b"\0", b"") + "".join(texts.values()).encode()
    return any(pattern in searched for pattern in LOCATION_PATTERNS)


def assert_location_is_dropped_by_default(original):
    """Assert also that the author stays, and the location on request. Return the copy."""
    copy, dropped = encode_with_metadata(read_image(original), 95)
    assert not has_location(copy)
    assert "its location" in dropped
    assert AUTHOR in copy

    located_copy, dropped = encode_with_metadata(read_image(original), 95, keep_location=True)
    assert has_location(located_copy)
    assert dropped == []
    return copy


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("byte_order", ["<", ">"])
def test_exif_gps_is_erased(image_format, byte_order):
    original = encode_image_file(PIXELS, image_format, exif=build_exif(byte_order))
    copy = assert_location_is_dropped_by_default(original)
    exif = Image.open(io.BytesIO(copy)).getexif()
    assert IFD.GPSInfo not in exif
    assert exif[Tag.Artist] == AUTHOR.decode()
    assert exif[Tag.PrintImageMatching] == b"an entry after the GPS pointer"


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("packet", XMP_PACKETS)
def test_xmp_location_is_removed(image_format, packet):
    original = encode_with_xmp(image_format, XMP_PACKETS[packet].encode())
    copy = assert_location_is_dropped_by_default(original)
    assert b'photoshop:Credit="Photographer"' in copy


@pytest.mark.parametrize("carrier", OTHER_CARRIERS)
def test_location_is_removed_from_other_carriers(carrier):
    assert_location_is_dropped_by_default(OTHER_CARRIERS[carrier]())


@pytest.mark.parametrize("keep_location", [False, True])
def test_jpeg_second_exif_block_is_dropped(keep_location):
    first_block = build_exif(has_gps=False)
    original = encode_jpeg(0xE1, first_block, build_exif(">"))
    copy, dropped = encode_with_metadata(read_image(original), 95, keep_location)
    assert pack_segment(0xE1, first_block) in copy
    assert not has_location(copy)
    assert dropped == ["its second copy of EXIF, which may hold a location"]


def test_jpeg_exif_continues_in_second_segment():
    exif = build_exif()
    assert_location_is_dropped_by_default(encode_jpeg(0xE1, exif[:40], EXIF_PREFIX + exif[40:]))


def test_jpeg_location_in_vendor_segment_drops_maker_note():
    exif = build_exif(has_gps=False, maker_note=b"Maker" + CITY)
    assert_location_is_dropped_by_default(encode_jpeg(0xE1, b"XMP\0" + XMP, exif=exif))


@pytest.mark.parametrize(
    ("keyword", "text"),
    [("Raw profile type exif", "\nexif\n4\nnot hex\n"), ("exif", "text"), ("xmp", XMP.decode())],
)
def test_png_with_invalid_metadata_text_is_encoded(keyword, text):
    copy, _ = encode_with_metadata(read_image(encode_png(keyword, text)), 95)
    np.testing.assert_equal(read_image(copy).pixel_values, PIXELS)
    assert not has_location(copy)


def test_iptc_keeps_other_datasets_with_updated_digest():
    digest = pack_photoshop_resource(0x0425, hashlib.md5(IPTC).digest())
    original = encode_jpeg(0xED, b"Photoshop 3.0\0" + digest + PHOTOSHOP)
    copy = Image.open(io.BytesIO(assert_location_is_dropped_by_default(original)))
    assert IptcImagePlugin.getiptcinfo(copy) == {(2, 80): AUTHOR}
    assert copy.info["photoshop"][0x0425] == hashlib.md5(pack_iptc({80: AUTHOR})).digest()


def test_png_iptc_profile_keeps_other_datasets():
    copy = assert_location_is_dropped_by_default(encode_raw_profile_png("iptc", PHOTOSHOP))
    hex_line = Image.open(io.BytesIO(copy)).text["Raw profile type iptc"].splitlines()[-1]
    assert bytes.fromhex(hex_line) == pack_photoshop_resource(0x0404, pack_iptc({80: AUTHOR}))


def test_exif_without_coordinates_is_unchanged():
    exif = build_exif(has_gps=False, maker_note=b"Maker notes")
    copy, dropped = encode_with_metadata(read_image(encode_image_file(PIXELS, exif=exif)), 95)
    assert exif in copy
    assert dropped == []


@settings(max_examples=300)
@given(
    offset=st.integers(14, len(build_exif()) - 4),
    value=st.sampled_from([0, 1, 8, 60, 0xFFFF, 0xFFFFFFFF]),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_exif_leaves_no_readable_latitude(offset, value):
    exif = bytearray(build_exif())
    struct.pack_into("<I", exif, offset, value)
    original = encode_image_file(PIXELS, "PNG", exif=bytes(exif))
    copy, _ = encode_with_metadata(read_image(original), 95)
    copied_exif = Image.open(io.BytesIO(copy)).getexif()
    assert GPS.GPSLatitude not in copied_exif.get_ifd(IFD.GPSInfo)
