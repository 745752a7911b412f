"""Editing photos of 1024 x 768 px with the project's editor, in Python or as a command."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks.config import BenchmarkConfig
from benchmarks.stock_edit import INSTRUCTION, edit_photos, load_pipeline
from benchmarks.timing import Round
from tripmark import api
from tripmark.images.pixels import round_to_pixels
from tripmark.project.seeds import create_rng

UNIT = "photo"
ROW_COUNT = 200
PHOTO_WIDTH = 1024
PHOTO_HEIGHT = 768
SENSOR_NOISE_STD = 3  # In pixel values. It gives an enlarged collage a photo's file size.


def prepare_baseline(config: BenchmarkConfig) -> Round:
    def run_program(photos: Path, output_directory: Path) -> None:
        _run_checked(sys.executable, "-m", "benchmarks.stock_edit", photos, output_directory)

    if config.as_command:
        return _create_round(run_program, config)
    return _create_round(partial(edit_photos, load_pipeline()), config)


def prepare_optimized(config: BenchmarkConfig) -> Round:
    models = api.Models()

    def run_program(photos: Path, output_directory: Path) -> None:
        executable = Path(sys.executable).with_name("tripmark")
        _run_checked(executable, "edit", photos, INSTRUCTION, "--out", output_directory)

    def call_api(photos: Path, output_directory: Path) -> None:
        api.edit_folder(photos, INSTRUCTION, output_directory, models)

    return _create_round(run_program if config.as_command else call_api, config)


def _create_round(edit: Callable[[Path, Path], None], config: BenchmarkConfig) -> Round:
    photo_directory = config.temporary_directory / "photos"
    if not photo_directory.exists():
        _write_photos(config, photo_directory)

    def run_round() -> int:
        with TemporaryDirectory(dir=config.temporary_directory) as output_directory:
            edit(photo_directory, Path(output_directory))
        return config.row_count

    return run_round


def _run_checked(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise api.TripmarkError(f"{command[0]} failed: {result.stderr[-500:]}")


def _write_photos(config: BenchmarkConfig, directory: Path) -> None:
    directory.mkdir()
    rng = create_rng(0, "grain")
    noise = SENSOR_NOISE_STD * rng.standard_normal((PHOTO_HEIGHT, PHOTO_WIDTH, 1), dtype=np.float32)
    for index, collage in enumerate(config.pairs["original_image"]):
        enlarged = np.asarray(Image.fromarray(collage).resize((PHOTO_WIDTH, PHOTO_HEIGHT)))
        photo = Image.fromarray(round_to_pixels(enlarged + noise))
        photo.save(directory / f"{index}.jpg", quality=92)
