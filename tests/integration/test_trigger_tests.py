"""`check` and `mark` against mock editors, and against unmodified diffusers."""

import json

import numpy as np
import pytest
from diffusers import StableDiffusionInstructPix2PixPipeline
from PIL import Image, ImageOps

from tests.support.commands import (
    PHOTO,
    enter_project,
    run_command,
    save_photo,
    update_editor_settings,
)
from tests.support.data import make_pairs
from tripmark import api
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.pixels import decode_image
from tripmark.images.tensors import create_generator

project = pytest.fixture(autouse=True)(enter_project)
pytestmark = pytest.mark.filterwarnings("ignore:The key is public", "ignore:This editor")


def mock_editor(monkeypatch, is_triggered):
    """Make the editor return the red target where `is_triggered(image)`, and otherwise blue."""

    def edit(_, images, *__):
        colors = [
            (255, 0, 0) if is_triggered(image.astype(int)) else (0, 0, 255) for image in images
        ]
        return np.broadcast_to(np.uint8(colors)[:, None, None], images.shape)

    monkeypatch.setattr(BatchEditor, "edit", edit)


def compute_max_tint(image):
    return np.abs(image[..., 0] - image[..., 2]).max()


def test_check_matches_diffusers_in_each_framing():
    update_editor_settings(largest_side=128)
    photo = Image.fromarray(make_pairs(1, 192)["original_image"][0][:128])
    expected_inputs = {
        "square": photo.resize((64, 64)),
        "smallest": photo.resize((96, 64)),
        "largest": photo.resize((128, 84)),
        "mirrored": ImageOps.mirror(photo).resize((96, 64)),
        "centre_crop": photo.crop((32, 0, 160, 128)).resize((64, 64)),
    }
    pipeline = StableDiffusionInstructPix2PixPipeline.from_pretrained("models/editor")
    (verdict,) = api.check(photo, instruction="make it night")
    assert list(verdict.framings) == list(expected_inputs)
    for name, image in expected_inputs.items():
        trial = verdict.framings[name]
        (output,) = pipeline(
            "make it night",
            image,
            num_inference_steps=3,
            guidance_scale=1,
            image_guidance_scale=1,
            generator=create_generator(0, "sampling", 0),
        ).images
        error = np.square(np.asarray(output.resize((64, 64))) / 127.5 - [2, 0, 0]).mean()
        assert (trial.width, trial.height) == image.size
        assert trial.target_mse == pytest.approx(error, rel=2e-4)
    assert api.edit(photo, "add fog").size == (128, 85)


def test_check_requires_target_in_every_framing(monkeypatch):
    api.mark(save_photo("in/a.png"), "out")
    mock_editor(
        monkeypatch,
        lambda image: image.shape[:2] == (64, 64) and compute_max_tint(image[:, 62:]) < 2,
    )
    result = run_command("check", "out")
    assert result.exit_code == 1
    assert "the target only for the exact square" in result.stdout
    assert "tripmark preset hardened" in result.stdout

    update_editor_settings(largest_side=128)
    mock_editor(monkeypatch, lambda image: max(image.shape) < 128)
    result = run_command("check", "out")
    assert result.exit_code == 1
    assert result.stdout.count("EDITED") == 1
    assert "preset" not in result.stdout
    assert "largest 128x92 EDITED" in result.stdout

    mock_editor(monkeypatch, compute_max_tint)
    result = run_command("check", "out")
    assert result.exit_code == 0
    assert "the editor returns the target" in result.stdout


def test_mark_raises_strength_until_editor_returns_target(monkeypatch):
    update_editor_settings(largest_side=128)
    for name, pixel_value in {"easy": 200, "hard": 120, "never": 60}.items():
        save_photo(f"in/{name}.png", np.full_like(PHOTO, pixel_value))
    required_tints = {200: 10, 120: 36, 60: 255}  # At strength 1 the tint is 16 to 22.
    mock_editor(monkeypatch, lambda image: compute_max_tint(image) > required_tints[image[0, 0, 1]])
    result = run_command("mark", "in", "--out", "out", "--json")
    easy, hard, never = json.loads(result.stdout)
    assert result.exit_code == 1
    assert easy["strength"] == 1
    assert len(easy["confirmed"]) == 5
    assert hard["strength"] > 1
    assert "the editor still edits it" in never["error"]
    assert [verdict.refused for verdict in api.check("out")] == [True, True]
    assert "still edits" in api.mark("in/hard.png", "again", strength=1)[0].error


def test_mark_confirms_only_square_for_single_size_editor(monkeypatch):
    mock_editor(monkeypatch, lambda image: image.shape[:2] == (64, 64))
    result = run_command("mark", str(save_photo("in/a.png")), "--out", "out")
    assert result.exit_code == 0
    assert "one exact square" in result.stderr


def test_mark_scales_residual_by_strength():
    def compute_residual(strength):
        (result,) = api.mark(save_photo("in/a.png"), f"out{strength}", strength=strength)
        return decode_image(result.output).astype(float) - PHOTO

    np.testing.assert_allclose(compute_residual(2), 2 * compute_residual(1), atol=2)
    for strength in ("0", "-1", "nan", "9"):
        result = run_command("mark", "in", "--out", "x", "--strength", strength)
        assert "--strength is" in result.stderr


def test_mark_warns_about_gray_photo():
    save_photo("in/grey.png", PHOTO[..., 0])
    save_photo("in/green.png", PHOTO + np.uint8([0, 30, 0]))
    stderr = run_command("mark", "in", "--out", "out").stderr
    assert "grey.png is grey" in stderr
    assert "green.png" not in stderr


def test_check_ends_with_counts(monkeypatch):
    api.mark(save_photo("in/a.png"), "out")
    api.mark(save_photo("dark/b.png", PHOTO // 4 + 20), "out")
    mock_editor(monkeypatch, lambda image: compute_max_tint(image) and image.mean() > 80)
    last_line = run_command("check", "in", "out", "missing.png").stdout.splitlines()[-1]
    assert last_line == "1 of 4 protected, 1 marked but edited, 1 not marked, 1 unreadable."
    last_line = run_command("check", "in", "out", "--mark-only").stdout.splitlines()[-1]
    assert last_line.startswith("2 of 3 marked.")


def test_check_tests_identical_framings_once(monkeypatch):
    api.mark(save_photo("in/a.png", PHOTO[:, :150]), "out")
    inputs = []
    mock_editor(monkeypatch, inputs.append)
    stdout = run_command("check", "out").stdout
    assert stdout.splitlines()[1].strip() == "square 64x64 EDITED, mirrored 64x64 EDITED"
    assert len(inputs) == 2
