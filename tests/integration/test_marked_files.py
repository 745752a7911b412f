"""Marked copies against their originals, with libvips as the independent decoder."""

import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import pyvips
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, IptcImagePlugin
from PIL.PngImagePlugin import PngInfo

from tests.support.commands import ORIENTATION, PHOTO, PROFILE, enter_project, save_photo
from tests.support.data import encode_image_file
from tests.support.metadata import (
    insert_chunks,
    insert_segments,
    pack_exif,
    pack_photoshop_resource,
    pack_segment,
)
from tripmark import api
from tripmark.errors import UnreadableImageError
from tripmark.images.pixels import decode_image

project = pytest.fixture(autouse=True)(enter_project)
pytestmark = pytest.mark.filterwarnings("ignore:The key is public", "ignore:.* (square|gr[ae]y)")

# No rotation or reflection of it equals another. The test watermark needs red to equal blue.
GRADIENT = np.uint8(np.add.outer(np.linspace(50, 150, 150), np.linspace(0, 50, 210)))
SCENE = np.dstack([GRADIENT] * 3)
SCENE[:40, :70, 1] = 210
SMALL_JPEG = encode_image_file(SCENE[::8, ::8])
MAX_WATERMARK_ERROR = 10


def render_with_libvips(file):
    """Return upright sRGB and alpha as floats from 0 to 255."""
    image = pyvips.Image.new_from_buffer(Path(file).read_bytes(), "").autorot()
    if image.get_typeof("icc-profile-data"):
        image = image.icc_transform("srgb", embedded=True)
    image = image.colourspace("srgb")
    return (image if image.hasalpha() else image.addalpha()).numpy().astype(float)


def mark_file(file):
    (result,) = api.mark(file, "out", overwrite=True, confirm=False)
    assert result.error is None
    return result


def assert_visually_equal(copy, original):
    """Compare up to the test watermark, which changes red and blue but not green or alpha."""
    assert copy.shape == original.shape
    assert np.abs(copy - original).mean(axis=(0, 1)).max() < MAX_WATERMARK_ERROR
    assert np.abs(copy - original)[..., 1].mean() < 2.5
    assert np.abs((copy - original)[..., :3].mean()) < 2
    np.testing.assert_allclose(copy[..., 3], original[..., 3], atol=1)


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    suffix=st.sampled_from(["tif", "png", "jpg", "webp"]),
    mode=st.sampled_from(["rgb", "gray", "palette"]),
    bit_depth=st.sampled_from([8, 16]),
    orientation=st.integers(1, 8),
    has_alpha=st.booleans(),
    layout=st.fixed_dictionaries(
        {
            "planar": st.booleans(),
            "compression": st.sampled_from([None, "lzw", "zlib"]),
            "byteorder": st.sampled_from("<>"),
        }
    ),
)
def test_mark_preserves_appearance_format_and_bit_depth(
    suffix, mode, bit_depth, orientation, has_alpha, layout
):
    bit_depth = bit_depth if suffix in ("tif", "png") and mode != "palette" else 8
    pixels = SCENE[..., 1:2] if mode == "gray" else SCENE
    has_alpha = has_alpha and suffix != "jpg"
    if has_alpha:
        pixels = np.dstack([pixels, np.tile(np.linspace(255, 200, 210).astype(np.uint8), (150, 1))])
    pixels = pixels if bit_depth == 8 else pixels.astype(np.uint16) * 257
    file = Path(f"in/a.{suffix}")
    exif = pack_exif((ORIENTATION, 3, 1, bytes([orientation, 0])))
    if suffix == "tif" and mode != "palette":
        planar = layout.pop("planar") and pixels.shape[2] > 2  # libvips misreads two planes.
        tifffile.imwrite(
            file,
            np.moveaxis(pixels, 2, 0) if planar else pixels.squeeze(),
            photometric="rgb" if mode == "rgb" else "minisblack",
            planarconfig="separate" if planar else "contig",
            extrasamples=["unassalpha"] if has_alpha else [],
            extratags=[(ORIENTATION, 3, 1, orientation)],
            **layout,
        )
    elif bit_depth == 16:
        file.write_bytes(insert_chunks(imagecodecs.png_encode(pixels.squeeze()), eXIf=exif[6:]))
    else:
        image = Image.fromarray(pixels.squeeze())
        if mode == "palette" and suffix in ("png", "tif"):
            image = image.quantize(method=Image.Quantize.FASTOCTREE)
        image.save(file, exif=exif)

    output = mark_file(file).output
    assert_visually_equal(render_with_libvips(output), render_with_libvips(file))
    assert output.suffix == file.suffix
    sample_format = pyvips.Image.new_from_buffer(output.read_bytes(), "").format
    assert sample_format == {8: "uchar", 16: "ushort"}[bit_depth]


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_mark_preserves_low_bytes_of_16_bit_image(suffix):
    low_bytes = np.random.default_rng(0).integers(256, size=(150, 210, 1), dtype=np.uint16)
    pixels_16bit = SCENE.astype(np.uint16) * 256 + low_bytes
    imagecodecs.imwrite(f"in/a.{suffix}", pixels_16bit)
    copy = pyvips.Image.new_from_buffer(mark_file(f"in/a.{suffix}").output.read_bytes(), "").numpy()
    np.testing.assert_equal(copy[..., 1], pixels_16bit[..., 1])


@pytest.mark.parametrize(
    "case", ["white is zero", "12 bits", "premultiplied", "two planes", "lab", "gray profile"]
)
def test_mark_reads_unusual_tiff(case):
    gray = SCENE[..., 1].astype(np.uint16)
    expected = np.dstack([SCENE[..., 1]] * 3 + [np.full_like(GRADIENT, 255)])
    if case == "white is zero":
        tifffile.imwrite("in/a.tif", 65535 - 257 * gray, photometric="miniswhite")
    elif case == "12 bits":
        packed = imagecodecs.packints_encode(gray * 16 + gray // 16, 12, runlen=210)
        tifffile.imwrite(
            "in/a.tif",
            iter([packed]),
            shape=gray.shape,
            dtype="u2",
            rowsperstrip=150,
            compression="zlib",
        )
        with tifffile.TiffFile("in/a.tif", mode="r+") as file:
            file.pages.first.tags["BitsPerSample"].overwrite(12)
            file.pages.first.tags["Compression"].overwrite(1)
    elif case == "premultiplied":
        expected[..., 3] = 204
        tifffile.imwrite(
            "in/a.tif",
            np.uint16(np.dstack([gray * 0.8, np.full_like(gray, 204)]) * 257),
            extrasamples=["assocalpha"],
            photometric="minisblack",
        )
    elif case == "two planes":
        planes = np.uint8([gray, np.full_like(gray, 255)])
        tifffile.imwrite(
            "in/a.tif",
            planes,
            planarconfig="separate",
            extrasamples=["unassalpha"],
            photometric="minisblack",
        )
    elif case == "lab":
        profiles = map(ImageCms.createProfile, ("sRGB", "LAB"))
        ImageCms.profileToProfile(
            Image.fromarray(expected[..., :3]), *profiles, outputMode="LAB"
        ).save("in/a.tif")
    else:
        tifffile.imwrite(
            "in/a.tif", 257 * gray, iccprofile=imagecodecs.cms_profile("gray", gamma=1.6)
        )
        expected = render_with_libvips("in/a.tif")
    assert_visually_equal(render_with_libvips(mark_file("in/a.tif").output), expected.astype(float))


@pytest.mark.parametrize(
    ("pixels", "options", "cause"),
    [
        (SCENE[..., 0].astype("i4") << 23, {}, "white level is unknown"),
        (SCENE / np.float32(255), {"photometric": "rgb"}, "white level is unknown"),
        (np.zeros((99, 99, 4), "u2"), {"photometric": "separated"}, "would lose its depth"),
        (np.zeros((2, 99, 99), "u1"), {"photometric": "minisblack"}, "several frames"),
    ],
)
def test_mark_rejects_tiff_without_faithful_copy(pixels, options, cause):
    tifffile.imwrite("in/a.tif", pixels, **options)
    assert cause in api.mark("in", "out", confirm=False)[0].error


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "mistyped",
    [
        (282, 2, 3, b"72\0"),
        (296, 5, 1, bytes(8)),
        (34665, 2, 3, b"no\0"),
        (34853, 4, 1, b"\xff" * 4),
    ],
)
def test_mark_tolerates_mistyped_tag(suffix, mistyped):
    exif = pack_exif((ORIENTATION, 3, 1, b"\6\0"), mistyped)
    save_photo(f"in/a.{suffix}", np.rot90(SCENE), exif=exif)
    assert_upright_and_markable(f"in/a.{suffix}")


def test_mark_tolerates_mistyped_tiff_tag():
    tags = [(ORIENTATION, 3, 1, 6), (318, 2, 0, "no")]
    tifffile.imwrite("in/a.tif", np.rot90(SCENE), extratags=tags)
    assert_upright_and_markable("in/a.tif")


def assert_upright_and_markable(name):
    assert np.abs(decode_image(Path(name)) - SCENE.astype(int)).mean() < 2
    assert api.check(mark_file(name).output, mark_only=True)[0].marked


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic"])
def test_mark_preserves_exif_except_orientation_and_thumbnails(suffix):
    def build_exif(orientation, preview, thumbnail):
        notes = b"Maker\0" + preview + b"after"
        credit = "© Café Co\0".encode()
        entries = (ORIENTATION, 3, 1, bytes([orientation, 0])), (33432, 2, len(credit), credit)
        return pack_exif(*entries, (37500, 7, len(notes), notes), thumbnail=thumbnail)

    save_photo(f"in/a.{suffix}", SCENE, exif=build_exif(3, SMALL_JPEG, SMALL_JPEG))
    result = mark_file(f"in/a.{suffix}")
    expected = build_exif(1, bytes(len(SMALL_JPEG)), b"")[6:]
    assert expected in result.output.read_bytes()
    assert SMALL_JPEG[-60:] not in result.output.read_bytes()
    assert set(result.dropped) == {"its thumbnail", "its maker's preview"}


def test_mark_preserves_tiff_text_exif_and_resolution():
    exif = Image.Exif()
    exif[33432] = "© Café Co".encode()
    exif.get_ifd(0x8769)[0x9003] = "2020:01:02 03:04:05"
    save_photo("in/a.tif", exif=exif.tobytes(), dpi=(300, 300))
    with (
        tifffile.TiffFile("in/a.tif") as original,
        tifffile.TiffFile(mark_file("in").output) as copy,
    ):
        for name in ("Copyright", "ExifTag", "XResolution"):
            assert copy.pages.first.tags[name].value == original.pages.first.tags[name].value


XMP = """<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
 xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:i="http://ns.adobe.com/xap/1.0/g/img/"
 xmlns:cam="http://ns.google.com/photos/1.0/camera/" xmlns:g="http://ns.adobe.com/hdr-gain-map/1.0/"
 xmp:Label='Café'  {}>{}</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>"""


def test_mark_preserves_accurate_xmp_exactly():
    xmp = XMP.format("", "").encode()
    assert xmp in mark_file(save_photo("in/a.jpg", xmp=xmp)).output.read_bytes()


def test_mark_drops_and_reports_embedded_jpeg_content():
    thumbnails = "<xmp:Thumbnails><rdf:Alt><rdf:li i:image='/9j/4AAQ'/></rdf:Alt></xmp:Thumbnails>"
    xmp = XMP.format('cam:MotionPhoto="1" g:Version="1.0"', thumbnails).encode()
    photoshop = pack_photoshop_resource(0x040C, bytes(28) + SMALL_JPEG)
    photoshop += pack_photoshop_resource(0x0404, b"\x1c\x02\x78\0\5Dunes")
    segments = [
        pack_segment(0xED, b"Photoshop 3.0\0" + photoshop),
        pack_segment(0xEB, b"JP\0\1\0\0\0\1jumdc2pa"),
        pack_segment(0xE4, b"Maker" + SMALL_JPEG),
        pack_segment(0xFE, b"JPEG by Ann"),
    ]
    second_image = Image.fromarray(SCENE[::8, ::8])
    mpo = encode_image_file(SCENE, "MPO", xmp=xmp, save_all=True, append_images=[second_image])
    video = b"\0\0\0\x18ftypmp42"
    Path("in/a.jpg").write_bytes(insert_segments(mpo, b"".join(segments)) + video)

    result = mark_file("in")
    content = result.output.read_bytes()
    copy = Image.open(result.output)
    assert content.count(b"\xff\xd8\xff") == 1
    for signature in (b"/9j/", b"MotionPhoto", b"Version=", b"c2pa", b"ftyp", b"MPF"):
        assert signature not in content
    assert 'xmp:Label="Café"' in copy.info["xmp"].decode()
    assert IptcImagePlugin.getiptcinfo(copy)[2, 120] == b"Dunes"
    assert copy.info["comment"] == b"JPEG by Ann"
    for word in ("C2PA", "video", "gain or depth", "thumbnail", "preview", "XMP"):
        assert word in " ".join(result.dropped)


def test_mark_reports_dropped_burst_frames():
    save_photo("in/a.heic", save_all=True, append_images=[Image.fromarray(SCENE)])
    assert mark_file("in").dropped == ("its other frames",)


@pytest.mark.parametrize(
    "chunk",
    [{"gAMA": (100_000).to_bytes(4)}, {"cICP": bytes([9, 16, 0, 1])}, {"cHRM": bytes(range(32))}],
)
def test_mark_preserves_png_color_chunks(chunk):
    original = insert_chunks(encode_image_file(SCENE, "PNG"), **chunk)
    Path("in/a.png").write_bytes(original)
    assert original[33 : 45 + len(*chunk.values())] in mark_file("in").output.read_bytes()


@pytest.mark.parametrize("suffix", ["hif", "avif"])
def test_mark_preserves_hdr_transfer_primaries_and_depth(suffix):
    pixels_16bit = np.rot90(SCENE).astype(np.uint16, order="C") * 257
    if suffix == "avif":
        content = imagecodecs.avif_encode(
            pixels_16bit >> 6, 100, bitspersample=10, primaries=9, transfer=16, matrix=9
        )
        Path("in/a.avif").write_bytes(content)
    else:
        tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
        pillow_heif.encode(
            "RGB;16",
            (150, 210),
            pixels_16bit.tobytes(),
            "in/a.hif",
            quality=95,
            full_range_flag=1,
            **tags,
        )
    output = mark_file("in").output
    assert b"cICP" + bytes([9, 16, 0, 1]) in output.read_bytes()
    assert output.read_bytes()[24] == 16
    assert np.abs(render_with_libvips(output)[..., 1] - pixels_16bit[..., 1] / 257).mean() < 1


def test_mark_adds_profile_for_wide_gamut_heic():
    tags = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6}
    save_photo("in/a.heic", SCENE, full_range_flag=1, quality=95, **tags)
    expected = pyvips.Image.new_from_array(SCENE, interpretation="srgb").icc_transform(
        "srgb", input_profile="p3"
    )
    actual = render_with_libvips(mark_file("in").output)[:40, :70, :3].mean(axis=(0, 1))
    assert actual == pytest.approx(expected.numpy()[:40, :70].mean(axis=(0, 1)), abs=6)
    assert actual[0] < SCENE[:40, :70, 0].mean() - 30


def test_mark_preserves_bmp_profile():
    without_profile = encode_image_file(SCENE, "BMP")
    pixels = without_profile[54:]
    header = (124).to_bytes(4, "little") + without_profile[18:54] + bytes(16) + b"DEBM" + bytes(52)
    header += struct.pack("<III", 124 + len(pixels), len(PROFILE), 0)
    Path("in/a.bmp").write_bytes(
        without_profile[:10] + (138).to_bytes(4, "little") + header + pixels + PROFILE
    )
    copy = Image.open(mark_file("in").output)
    assert copy.info["icc_profile"] == PROFILE
    np.testing.assert_equal(np.asarray(copy)[..., 1], SCENE[..., 1])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_mark_preserves_transparent_value_of_gray_png(dtype):
    gray = SCENE[..., 0].astype(dtype) * (np.iinfo(dtype).max // 255)
    gray[:3, :3] = 7
    save_photo("in/a.png", gray, transparency=7)
    np.testing.assert_equal(render_with_libvips(mark_file("in").output)[..., 3] == 0, gray == 7)


def test_mark_requires_watermark_on_white_and_black_backgrounds():
    for name, opaque in ("large", np.s_[5:-5, 5:-5]), ("small", np.s_[50:100, 80:130]):
        alpha = np.zeros((150, 210), np.uint8)
        alpha[opaque] = 255
        save_photo(f"in/{name}.png", np.dstack([PHOTO, alpha]))
    large, small = api.mark("in", "out", confirm=False)
    assert "Too little of it is opaque" in small.error
    for background in (0, 255):
        flattened = pyvips.Image.new_from_file(large.output).flatten(background=background).numpy()
        assert api.check(Image.fromarray(flattened), mark_only=True)[0].marked

    hidden = api.mark(Image.fromarray(PHOTO), confirm=False)
    hidden.putalpha(Image.fromarray(alpha))
    assert not api.check(hidden, mark_only=True)[0].marked


@pytest.mark.parametrize("seed", range(4))
def test_jpeg_without_end_marker_is_read_unless_truncated(seed):
    complete = encode_image_file(SCENE)
    trailer = np.random.default_rng(seed).bytes(20_000)
    Path("in/a.jpg").write_bytes(complete[:-2] + trailer)
    np.testing.assert_equal(decode_image(Path("in/a.jpg")), decode_image(complete))
    assert mark_file("in").dropped == ("the data after its image",)
    with pytest.raises(UnreadableImageError):
        decode_image(complete[: -200 * (seed + 1)])


def test_mark_applies_orientation_in_png_text_once():
    exif = pack_exif((ORIENTATION, 3, 1, b"\6\0"), (315, 2, 4, b"Ann\0"))
    texts = PngInfo()
    texts.add_text("Raw profile type exif", f"\nexif\n{len(exif):8}\n{exif.hex()}\n", zip=True)
    copy = Image.open(mark_file(save_photo("in/a.png", np.rot90(SCENE), pnginfo=texts)).output)
    np.testing.assert_equal(np.asarray(copy)[..., 1], SCENE[..., 1])
    assert dict(copy.getexif()) == {ORIENTATION: 1, 315: "Ann"}
    assert copy.text == {}
