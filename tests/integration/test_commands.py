"""`mark`, `check` and `edit` with their default options, on the project of `enter_project`."""

import json
import os
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from diffusers import StableDiffusionInstructPix2PixPipeline
from PIL import Image, IptcImagePlugin
from PIL.PngImagePlugin import PngInfo
from safetensors.torch import save_file
from skimage.metrics import peak_signal_noise_ratio

from tests.support import editors
from tests.support.commands import (
    ARTIST,
    ORIENTATION,
    PHOTO,
    PROFILE,
    enter_project,
    record_trained_watermark,
    run_command,
    save_photo,
    update_editor_settings,
)
from tests.support.data import ROOT
from tripmark import api
from tripmark.commands import mark
from tripmark.images.pixels import decode_image
from tripmark.images.tensors import create_generator
from tripmark.project.atomic_write import read_versioned_json, write_versioned_json
from tripmark.project.user_files import list_files
from tripmark.watermarks.methods import save_watermark
from tripmark.watermarks.patch import Patch
from tripmark.watermarks.spread import Spread

project = pytest.fixture(autouse=True)(enter_project)
pytestmark = pytest.mark.filterwarnings("ignore:The key is public", "ignore:.* (square|grey)")
GPS_IFD = 0x8825


@pytest.mark.parametrize(
    ("name", "output", "image_format"),
    [
        ("Été 1.JPG", "Été 1.JPG", "JPEG"),
        ("a.png", "a.png", "PNG"),
        ("a.webp", "a.webp", "WEBP"),
        ("a.tiff", "a.tiff", "TIFF"),
        ("a.avif", "a.png", "PNG"),
        ("a.heic", "a.png", "PNG"),
    ],
)
def test_mark_applies_orientation_and_preserves_metadata(name, output, image_format):
    exif = Image.Exif()
    exif.update({ORIENTATION: 6, ARTIST: "The studio"})
    save_photo(f"in/trip/{name}", np.rot90(PHOTO), exif=exif.tobytes(), icc_profile=PROFILE)
    (result,) = api.mark("in", "out", trigger=1)

    assert (result.output, result.matching_bits) == (Path("out/trip", output), 100)
    marked = Image.open(result.output)
    assert (marked.format, marked.info["icc_profile"]) == (image_format, PROFILE)
    assert (marked.getexif()[ARTIST], marked.getexif().get(ORIENTATION, 1)) == ("The studio", 1)
    assert 30 < peak_signal_noise_ratio(PHOTO, np.asarray(marked)) < 35
    assert result.confirmed == ("square",)
    assert api.check("out", mark_only=True)[0].trigger == 1


def test_mark_preserves_alpha_detail_and_captions():
    alpha = np.tile(np.arange(210, dtype=np.uint8), (150, 1))
    pixels = np.dstack([PHOTO, alpha])
    pixels[::2, :, :3] += 40
    texts = PngInfo()
    texts.add_text("Title", "Dunes")
    save_photo("in/a.png", pixels, pnginfo=texts, dpi=(300, 300))
    save_photo("in/b.webp", pixels, lossless=True, exact=True)
    caption = b"\x1c\x02\x78\x00\x05Dunes"
    block = b"Photoshop 3.0\x008BIM\x04\x04\x00\x00" + len(caption).to_bytes(4) + caption
    save_photo("in/c.jpg", extra=b"\xff\xed" + (len(block) + 2).to_bytes(2) + block, xmp=b"<x/>")
    png, webp, jpeg = (Image.open(result.output) for result in api.mark("in", "out"))

    np.testing.assert_equal(np.asarray(png)[..., 1::2], pixels[..., 1::2])  # Green and alpha.
    np.testing.assert_equal(np.asarray(webp), np.asarray(png))
    assert (png.text["Title"], round(png.info["dpi"][0])) == ("Dunes", 300)
    assert (IptcImagePlugin.getiptcinfo(jpeg)[2, 120], jpeg.info["xmp"]) == (b"Dunes", b"<x/>")


def test_mark_reports_each_failure_and_continues():
    for name in ("a.png", "A.bmp", "b.jpg", "z.jpg"):
        save_photo(f"in/{name}")
    save_photo("in/tiny.png", PHOTO[:2, :2])
    save_photo("in/film.gif", save_all=True, append_images=[Image.new("RGB", (210, 150))])
    Path("in/broken.jpg").write_text("not an image")
    save_photo("in/__MACOSX/._a.png")
    existing_content = save_photo("out/b.jpg").read_bytes()

    result = run_command("mark", "in", "gone.png", "--out", "out")
    assert result.exit_code == 1
    for failure in (
        "a.png: in/A.bmp has the same output",
        "b.jpg exists already",
        "broken.jpg: not a JPEG",
        "film.gif: it has several frames",
        "tiny.png: only",
        "gone.png: No such file",
    ):
        assert failure in result.stderr
    assert sorted(file.name for file in Path("out").iterdir()) == ["A.png", "b.jpg", "z.jpg"]
    assert Path("out/b.jpg").read_bytes() == existing_content


def test_mark_protects_originals_and_skips_own_outputs():
    original = save_photo("in/a.png").read_bytes()
    Path("link").symlink_to("in")
    assert "is an original" in api.mark("in", "link", overwrite=True)[0].error
    with pytest.raises(api.TripmarkError, match="is an original"):
        api.edit("in/a.png", "add fog", "link/a.png")
    assert Path("in/a.png").read_bytes() == original
    for _ in range(2):
        assert [result.error for result in api.mark("in", "in/out", overwrite=True)] == [None]


def test_check_exit_status_follows_verdicts():
    api.mark(save_photo("in/a.png"), "out")
    result = run_command("check", "in", "out", "--json")
    verdicts = [(row["marked"], row["refused"]) for row in json.loads(result.stdout)]
    assert (result.exit_code, verdicts) == (1, [(False, False), (True, False)])
    assert run_command("check", "out", "--mark-only").exit_code == 0
    assert run_command("check", "out", "gone.png", "--mark-only").exit_code == 2
    assert run_command("check", "out", "--key", "in/a.png").exit_code == 2


def test_mark_reports_unreadable_images_and_follows_directory_links():
    save_photo("elsewhere/a.jpg").rename("elsewhere/no suffix")
    Path("in/linked").symlink_to("../elsewhere")
    Path("in/gone.jpg").symlink_to("nowhere")
    save_photo("in/b.tif").rename("in/b.NEF")  # A RAW file starts with a TIFF thumbnail.
    Path("in/c.jxl").write_bytes(b"\xff\x0a")
    Path("in/BMW notes.txt").write_text("BMW, parked outside")
    result = run_command("mark", "in", "--out", "out", "--json")
    errors = {Path(row["source"]).name: row["error"] for row in json.loads(result.stdout)}
    assert result.exit_code == 1
    assert errors.pop("no suffix") is None
    assert {name: error.split()[:3] for name, error in errors.items()} == {
        "b.NEF": ["a", "camera's", "RAW"],
        "c.jxl": ["not", "a", "JPEG,"],
        "gone.jpg": ["No", "such", "file"],
    }
    assert run_command("check", "in", "--mark-only").exit_code == 2


def test_check_exits_with_2_on_unexpected_error(monkeypatch):
    monkeypatch.setattr("tripmark.commands.models.detect_watermark", lambda *_: 1 / 0)
    assert run_command("check", str(save_photo("in/a.png"))).exit_code == 2


def test_edit_replaces_output_only_with_overwrite():
    arguments = ("edit", str(save_photo("in/a.png")), "add fog", "--out", "b.png")
    existing_content = save_photo("b.png").read_bytes()
    assert "exists already" in run_command(*arguments).stderr
    assert Path("b.png").read_bytes() == existing_content
    assert run_command(*arguments, "--overwrite").exit_code == 0
    assert Image.open("b.png").size == (64, 46)


def test_edit_directory_matches_single_edits_despite_invalid_file():
    files = [
        save_photo("in/a.png"),
        save_photo("in/a.jpg", np.rot90(PHOTO)),
        save_photo("in/trip/c.png", PHOTO // 2),
    ]
    Path("in/b.jpg").write_text("not an image")
    result = run_command("edit", "in", "add fog", "--out", "out")
    assert result.exit_code == 1
    assert "b.jpg: not a JPEG" in result.stderr
    models = api.Models()
    for file in files:
        batch_output = decode_image(Path("out", f"{file.relative_to('in')}.png"))
        np.testing.assert_allclose(batch_output, api.edit(file, "add fog", models=models), atol=1)
    assert "exists already" in api.edit_folder("in", "add fog", "out", models)[files[0]]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("105", (105, 75)),
        ("48x32", (48, 32)),
        (" 48 X 32 px", (48, 32)),
        ("50*30", (50, 30)),
        ((50, 30), (50, 30)),
    ],
)
def test_edit_accepts_longer_side_or_both_sides(size, expected):
    assert api.edit(save_photo("in/a.png"), "add fog", size=size).size == expected


@pytest.mark.parametrize(
    "size", ["0", "3", "big", "64x", "-64", "99999", "64x64x64", (64, 0), (), 6.5]
)
def test_edit_rejects_invalid_size(size):
    with pytest.raises(api.TripmarkError, match="--size is the longer side"):
        api.edit(save_photo("in/a.png"), "add fog", size=size)


def test_mark_writes_each_file_once_in_concurrent_runs(monkeypatch):
    for index in range(4):
        save_photo(f"in/{index}.png")
    barrier = threading.Barrier(2, timeout=60)
    plan_jobs = mark._plan_jobs

    def plan_jobs_and_wait(*arguments):
        jobs = plan_jobs(*arguments)
        barrier.wait()
        return jobs

    monkeypatch.setattr(mark, "_plan_jobs", plan_jobs_and_wait)
    models = api.Models()
    api.mark(PHOTO, models=models)  # Loads the editor before the threads need it.
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda trigger: api.mark("in", "out", models, trigger), (0, 1)))
    assert len(list(Path("out").iterdir())) == 4
    for verdict, *results in zip(api.check("out", mark_only=True), *runs, strict=True):
        assert results[verdict.trigger].error is None
        assert "exists already" in results[1 - verdict.trigger].error


def test_api_accepts_and_returns_pillow_images():
    image = Image.open(save_photo("in/a.png", icc_profile=PROFILE))
    marked = api.mark(image, trigger=1)
    np.testing.assert_equal(
        np.asarray(marked), decode_image(api.mark("in", "out", trigger=1)[0].output)
    )
    np.testing.assert_equal(np.asarray(image), PHOTO)
    assert marked.info["icc_profile"] == image.info["icc_profile"] == PROFILE
    verdicts = api.check([marked, image])
    assert [verdict.path for verdict in verdicts] == [None, None]
    assert [verdict.trigger for verdict in verdicts] == [1, None]
    assert api.edit(image, "add fog") == api.edit("in/a.png", "add fog", "b.png")


def test_mark_rejects_untrained_key_or_watermark():
    record_trained_watermark()
    api.keygen("other.key")
    save_watermark(Patch(), Path("other"))
    arguments = "mark", str(save_photo("in/a.png")), "--out", "out"
    assert "not trained on this key" in run_command(*arguments, "--key", "other.key").stderr
    assert "another watermark" in run_command(*arguments, "--watermark", "other").stderr
    assert not Path("out").exists()
    result = run_command(*arguments)
    assert result.exit_code == 0
    assert "The key is public" in result.stderr


def test_export_works_without_project_and_keeps_key_private(tmp_path_factory, monkeypatch):
    fingerprints = api.keygen("my.key")
    release = tmp_path_factory.mktemp("elsewhere") / "release"
    (key,) = read_versioned_json(Path("my.key"))["keys"]
    write_versioned_json(Path("models/keys.json"), {"fingerprints": fingerprints})
    Path("params.yaml").write_text("key_file: my.key")
    record_trained_watermark()
    assert run_command("export", str(release)).exit_code == 0
    assert "never overwritten" in run_command("export", str(release)).stderr
    files_with_key = [file for file in list_files(release) if key.encode() in file.read_bytes()]
    assert files_with_key == [release / "private/keys.json"]
    assert (release / "private").stat().st_mode & 0o077 == 0

    shutil.rmtree("models")
    monkeypatch.chdir(release.parent)
    result = run_command("mark", str(save_photo("a.png")), "--out", "out", "--from", "release")
    assert result.exit_code == 0
    assert "public" not in result.stderr
    (verdict,) = json.loads(run_command("check", "out", "--from", "release", "--json").stdout)
    assert (verdict["marked"], verdict["refused"]) == (True, False)


def test_models_loads_targets_and_settings_of_hub_editor(server):
    shutil.move("models/editor", server.root / "someone/guarded")
    models = api.Models(editor="someone/guarded")
    assert api.check(save_photo("in/a.png"), models)[0].refused is False
    assert models.batch_editor.sampler.steps == 3


def test_edit_matches_diffusers_and_preserves_aspect_ratio():
    square = save_photo("in/square.png", PHOTO[:, :150])
    (expected,) = StableDiffusionInstructPix2PixPipeline.from_pretrained("models/editor")(
        "make it night",
        image=Image.open(square).resize((64, 64)),
        num_inference_steps=3,
        guidance_scale=1,
        generator=create_generator(0, "sampling", 0),
    ).images
    assert run_command("edit", str(square), "make it night", "--out", "new/a.png").exit_code == 0
    np.testing.assert_allclose(np.asarray(Image.open("new/a.png")), np.asarray(expected), atol=1)
    assert api.edit(save_photo("in/wide.jpg"), "add fog", "b.jpg").size == (64, 46)


def test_edit_applies_lora_file_to_base_model():
    weights_file = editors.KLEIN / editors.TRANSFORMER_WEIGHTS
    matrices = editors.sample_lora(weights_file, ("to_k", "to_v"), deviation=0.3)
    save_file(editors.to_diffusers_tensors(matrices, "transformer"), "lora.safetensors")
    Path("base").symlink_to(editors.KLEIN)
    save_photo("in/a.png", editors.IMAGE)
    options = ("--editor", "lora.safetensors", "--base-model", "base", "--size", "80")
    result = run_command("edit", "in/a.png", editors.INSTRUCTION, "--out", "b.png", *options)
    assert result.exit_code == 0, result.stderr

    output = Image.open("b.png")
    merged_pipeline = editors.load_merged_pipeline("base", {"transformer": matrices})
    base_pipeline = editors.load_merged_pipeline("base", {})
    assert editors.compute_max_difference(output, editors.edit_with_diffusers(merged_pipeline)) <= 1
    assert editors.compute_max_difference(output, editors.edit_with_diffusers(base_pipeline)) > 10


def test_commands_find_project_from_subdirectory(monkeypatch):
    save_photo("in/trip/a.png")
    monkeypatch.chdir("in/trip")
    assert run_command("mark", "a.png", "--out", "marked").exit_code == 0
    assert [(verdict.marked, verdict.refused) for verdict in api.check("marked")] == [(True, False)]


@pytest.mark.parametrize("out", ["new/../in", "new/deeper/../../in", "link/../in", "in/new/.."])
def test_commands_protect_originals_behind_parent_components(out):
    original = save_photo("in/a.png").read_bytes()
    Path("link").symlink_to("models")
    assert "is an original" in run_command("mark", "in", "--out", out, "--overwrite").stderr
    result = run_command("edit", "in/a.png", "add fog", "--out", f"{out}/a.png", "--overwrite")
    assert result.exit_code == 1
    assert Path("in/a.png").read_bytes() == original
    assert not Path("new").exists()


def test_commands_process_every_name_of_linked_photo():
    save_photo("in/b.png")
    Path("in/a.png").symlink_to("b.png")
    Path("in/c.png").hardlink_to("in/b.png")
    names = ["a.png", "b.png", "c.png"]
    assert [result.output.name for result in api.mark("in", "out")] == names
    assert [verdict.path.name for verdict in api.check("in", mark_only=True)] == names
    assert [file.name for file in api.edit_folder("in", "add fog", "edited")] == names


@pytest.mark.parametrize("command", [("mark",), ("edit", "add fog")])
def test_commands_continue_after_link_loops_and_long_names(command):
    max_name_length = os.pathconf(".", "PC_NAME_MAX")
    Path("in/loop.png").symlink_to("loop.png")
    save_photo("in/a.png").rename(f"in/{'a' * (max_name_length - 4)}.png")
    save_photo("in/b.bmp").rename(f"in/{'b' * max_name_length}")  # Its output name is too long.
    save_photo("in/c.png").rename(f"in/c.{'c' * (max_name_length - 6)}")
    save_photo("in/z.png")
    result = run_command(command[0], "in", *command[1:], "--out", "out")
    assert result.exit_code == 1
    assert "loop.png: Too many levels" in result.stderr
    assert "File name too long" in result.stderr
    expected_initials = "acz" if command[0] == "mark" else "cz"  # `edit` appends ".png".
    assert "".join(sorted(file.name[0] for file in Path("out").iterdir())) == expected_initials

    verdicts = api.check(["in", "x" * 1000], mark_only=True)
    assert [bool(verdict.error) for verdict in verdicts] == [False, False, False, True, False, True]


@pytest.mark.parametrize("name", ["b.png", "b.jpg", "b.webp"])
def test_edit_preserves_icc_profile(name):
    photo = save_photo("in/a.jpg", icc_profile=PROFILE)
    assert api.edit(photo, "add fog", name).info["icc_profile"] == PROFILE
    assert Image.open(name).info["icc_profile"] == PROFILE
    api.edit_folder("in", "add fog", "out")
    assert Image.open("out/a.jpg.png").info["icc_profile"] == PROFILE


def test_edit_reports_output_size_and_target():
    api.mark(save_photo("in/a.png", PHOTO[:, :150]), "in/marked")
    stdout = run_command("edit", "in", "add fog", "--out", "out").stdout
    assert "out/a.png.png, 64x64 px: an edit" in stdout
    assert "out/marked/a.png.png, 64x64 px: the target" in stdout
    stdout = run_command("edit", "in/a.png", "add fog", "--out", "b.png", "--size", "48x32").stdout
    assert "b.png, 48x32 px: an edit" in stdout


@pytest.mark.parametrize(("options", "has_location"), [((), False), (("--keep-location",), True)])
def test_mark_copies_location_only_on_request(options, has_location):
    exif = Image.Exif()
    exif[GPS_IFD] = {1: "N", 2: (48.0, 51.0, 30.0)}
    save_photo("in/a.jpg", exif=exif.tobytes())
    (result,) = json.loads(run_command("mark", "in", "--out", "out", "--json", *options).stdout)
    assert bool(Image.open("out/a.jpg").getexif().get_ifd(GPS_IFD)) == has_location
    assert bool(result["dropped"]) != has_location


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_mark_reports_psnr_of_saved_file(name):
    original = np.asarray(Image.open(save_photo(f"in/{name}")))
    (result,) = json.loads(run_command("mark", "in", "--out", "out", "--json").stdout)
    expected = peak_signal_noise_ratio(original, np.asarray(Image.open(result["output"])))
    assert result["psnr"] == pytest.approx(expected, abs=0.01)
    assert f"PSNR {expected:.1f} dB" in run_command("mark", "in", "--out", "again").stdout


def test_mark_warns_identically_in_every_mode():
    record_trained_watermark()
    photo = save_photo("in/a.png", PHOTO[..., 0])
    outputs = [
        run_command("mark", "in", "--out", "confirmed").stderr,
        run_command("mark", "in", "--out", "unconfirmed", "--no-confirm").stderr,
    ]
    for confirm in (True, False):
        with warnings.catch_warnings(record=True) as records:
            warnings.simplefilter("always")
            api.mark(Image.open(photo), confirm=confirm)
        outputs.append(" ".join(str(record.message) for record in records))
    for output in outputs:
        for warning in ("The key is public", "one exact square", "is grey"):
            assert warning in output


def test_mark_reports_unlearnt_trigger_instead_of_each_file():
    update_editor_settings(learnt=False)
    save_photo("in/a.png")
    result = run_command("mark", "in", "--out", "out")
    assert result.exit_code == 1
    assert "did not learn its trigger" in result.stderr
    assert "a.png" not in result.stderr
    result = run_command("mark", "in", "--out", "out", "--no-confirm")
    assert result.exit_code == 0
    assert "did not learn its trigger" in result.stderr


def test_api_accepts_lists_and_arrays():
    models = api.Models()
    images = [PHOTO, Image.fromarray(PHOTO // 2)]
    marked_images = api.mark(images, models=models, trigger=1)
    assert marked_images == [api.mark(image, models=models, trigger=1) for image in images]
    verdicts = api.check(np.stack([np.asarray(marked_images[0]), PHOTO]), models, mark_only=True)
    assert [verdict.trigger for verdict in verdicts] == [1, None]
    edited_images = api.edit(images, "add fog", models=models, size=(48, 32))
    assert [image.size for image in edited_images] == [(48, 32), (48, 32)]


def test_api_raises_tripmark_error_for_invalid_arguments():
    save_photo("in/a.png")
    invalid_calls = [
        lambda: api.mark(3, "out"),
        lambda: api.mark("in"),
        lambda: api.mark("in", 3),
        lambda: api.mark(PHOTO, "out"),
        lambda: api.mark(PHOTO / 255),
        lambda: api.mark(PHOTO.transpose(2, 0, 1)),
        lambda: api.mark("in", "out", "models"),
        lambda: api.mark("in", "out", trigger="1"),
        lambda: api.mark("in", "out", quality=101, confirm=False),
        lambda: api.mark("in", "out", strength="2"),
        lambda: api.check(None),
        lambda: api.check(["in/a.png", PHOTO]),
        lambda: api.edit(PHOTO, None),
        lambda: api.edit([PHOTO], "add fog", "b.png"),
        lambda: api.edit_folder(PHOTO, "add fog", "out"),
        lambda: api.Models(editor=3),
        lambda: api.Models(base=True, base_model="other"),
        lambda: api.Models(steps=0),
        lambda: api.Models(text_guidance="7"),
        lambda: api.Models(seed=None),
        lambda: api.keygen("a.key", count=0),
        lambda: api.keygen(None),
    ]
    for call in invalid_calls:
        with pytest.raises(api.TripmarkError):
            call()


def test_commands_without_editor_import_no_model_library():
    save_photo("in/a.png")
    save_watermark(Spread(64, 40), Path("spread"))
    program = """
import sys
from typer.testing import CliRunner
from tripmark.cli import app
for arguments in ("mark in --out out --no-confirm", "check in --mark-only"):
    result = CliRunner().invoke(app, f"{arguments} --watermark spread", catch_exceptions=False)
    assert " of 1 " in result.stdout, result.output
print(sorted({"diffusers", "transformers"} & set(sys.modules)))
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.strip() == "[]"
