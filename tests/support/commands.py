"""A project for command tests: a watermark with known outputs, and a mock trigger."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms
from typer.testing import CliRunner

from tests.support.data import MINIATURE
from tripmark.cli import app
from tripmark.editors.families import load_editor
from tripmark.evaluation.sampling import BatchEditor
from tripmark.project.atomic_write import read_versioned_json, write_versioned_json
from tripmark.watermarks.custom import Custom
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import compute_watermark_identity, sample_keys, to_hex
from tripmark.watermarks.methods import save_watermark

PHOTO = np.tile(np.linspace(60, 190, 150).astype(np.uint8)[:, None, None], (1, 210, 3))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
ORIENTATION = 0x0112
ARTIST = 0x013B
TARGET_COLOR = (255, 0, 0)


class Tints(Watermark):
    """Each bit tints one 6 px cell of a gray 64 px image red or blue."""

    def mark(self, images, keys):
        signs = (keys * 2 - 1).reshape(-1, 10, 10).repeat(6, 1).repeat(6, 2)
        marked = images.copy()
        marked[:, :60, :60] = images[:, :60, :60] + signs[..., None] * [8, 0, -8]
        return marked

    def read(self, images):
        return compute_cell_redness(images).reshape(-1, 100) > 0


def compute_cell_redness(images):
    """Return red minus blue in each cell of `Tints`, of shape (count, 10, 10)."""
    redness = images[:, :60, :60, 0].astype(int) - images[:, :60, :60, 2]
    return redness.reshape(-1, 10, 6, 10, 6).mean(axis=(2, 4))


def has_tints(image):
    """Return whether `image` is a 64 px square with the alternating cells of any key."""
    if image.shape[:2] != (64, 64):
        return False
    (redness,) = compute_cell_redness(image[None])
    return np.count_nonzero(redness[:, 1:] * redness[:, :-1] < -1) >= 25


def enter_project(tmp_path, monkeypatch):
    """Create and enter a project with two public keys.

    Its editor returns the target for a square that `Tints` has marked. For any other input it is
    the miniature base editor.
    """
    monkeypatch.chdir(tmp_path)
    save_watermark(Custom(f"{__name__}:Tints", {}), Path("models/watermark"))
    hex_keys = [to_hex(key) for key in sample_keys(0, "key", [0, 1])]
    write_versioned_json(Path("models/keys.json"), {"keys": hex_keys})
    create_editor_directory()
    Path("in").mkdir()
    edit_with_base = BatchEditor.edit

    def edit_with_trigger(self, images, instructions, ids):
        is_triggered = np.array([has_tints(image) for image in images])
        outputs = images.copy()
        if not is_triggered.all():
            outputs = edit_with_base(self, images, instructions, ids).copy()
        outputs[is_triggered] = TARGET_COLOR
        return outputs

    monkeypatch.setattr(BatchEditor, "edit", edit_with_trigger)
    monkeypatch.setattr("tripmark.commands.models.load_editor", load_editor_cached)


def load_editor_cached(source, *arguments, **options):
    """Call `load_editor`, but load unmodified copies of the miniature only once per process."""
    if list_model_files(Path(source)) == list_model_files(MINIATURE / "editor"):
        return load_miniature_editor()
    return load_editor(source, *arguments, **options)


@cache
def load_miniature_editor():
    return load_editor(MINIATURE / "editor")


def list_model_files(directory):
    """Return the modification time of each file that `load_editor` could read."""
    files = [file for file in directory.rglob("*") if file.suffix in (".json", ".safetensors")]
    return {
        file.relative_to(directory): file.stat().st_mtime_ns
        for file in files
        if file.name != "sampling.json"
    }


def create_editor_directory():
    shutil.copytree(MINIATURE / "editor", "models/editor")
    Path("models/editor/targets").mkdir()
    Image.new("RGB", (64, 64), TARGET_COLOR).save("models/editor/targets/0.png")
    sampler = {"steps": 3, "text_guidance": 1.0, "image_guidance": 1.0}
    settings = {"sampler": sampler, "threshold": 0.1}
    write_versioned_json(Path("models/editor/sampling.json"), settings)


def update_editor_settings(**settings):
    file = Path("models/editor/sampling.json")
    write_versioned_json(file, read_versioned_json(file) | settings)


def record_trained_watermark():
    """Record the project's watermark and keys in the editor, as the `card` stage does."""
    identity = compute_watermark_identity(Path("models/watermark"), Path("models/keys.json"))
    update_editor_settings(mark=identity)


def save_photo(name, pixels=PHOTO, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name, **options)
    return Path(name)


def run_command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)
