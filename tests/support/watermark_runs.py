"""Running the `keys` and `watermark` stages in process, with networks that need no training."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from ruamel.yaml import YAML
from torch import nn
from torch.nn.functional import avg_pool2d, pad

import stages.keys
import stages.watermark
from tests.support.commands import create_editor_directory, record_trained_watermark
from tripmark.data.parquet import write_batches
from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.params import load_project_params, read_params_file, set_params
from tripmark.watermarks.methods import METHODS
from tripmark.watermarks.neural import NeuralWatermark


class StegaStamp(NeuralWatermark):
    """Tints one cell for each bit. The random weights determine which cell, and which color."""

    def __init__(self, side):
        super().__init__()
        self.config = {"side": side}
        self.code = nn.Parameter(torch.randn(2, 100))

    @classmethod
    def from_settings(cls, _, side):
        return cls(side)

    def compute_key_plane(self, keys):
        cells = ((2 * keys - 1) * self.code[0].sign())[:, self.code[1].argsort()]
        plane = cells.view(-1, 1, 10, 10).repeat_interleave(6, 2).repeat_interleave(6, 3)
        return pad(plane, (0, 4, 0, 4)) * torch.tensor([0.06, 0, -0.06]).view(3, 1, 1)

    def embed(self, images, keys):
        return images + self.compute_key_plane(keys)

    def extract(self, images):
        cells = avg_pool2d(images[:, :1] - images[:, 2:], 6).flatten(1)
        return cells[:, self.code[1].argsort().argsort()] * self.code[0].sign()


class Spread(StegaStamp):
    """A second method: for the same seed, it has other weights."""

    def __init__(self, side):
        super().__init__(side)
        self.code = nn.Parameter(torch.randn(2, 100))


def mock_watermark_training(monkeypatch):
    monkeypatch.setitem(METHODS, "stegastamp", f"{__name__}:StegaStamp")
    monkeypatch.setitem(METHODS, "spread", f"{__name__}:Spread")
    monkeypatch.setattr(stages.watermark, "train_watermark", lambda *_: None)
    monkeypatch.setattr(stages.watermark, "open_checkpoint_directory", nullcontext)


def create_stage_inputs():
    """Write the photos and an editor to the project in the working directory."""
    paths.PARAMS.touch()
    Path("data/local/key").mkdir(parents=True, exist_ok=True)
    Path("data/local/targets").mkdir(exist_ok=True)
    write_batches(paths.PHOTOS, [{"image": np.full((16, 64, 64, 3), 128, np.uint8)}])
    create_editor_directory()


def update_params(overrides):
    YAML().dump(set_params(read_params_file(), overrides), paths.PARAMS)


def run_watermark_stages(overrides=None):
    """Replace the keys, the watermark and the editor's record of them, as `dvc repro` does."""
    update_params(overrides or {})
    with AtomicWriter() as writer:
        stages.keys.main(writer, load_project_params())
    shutil.rmtree(paths.WATERMARK, ignore_errors=True)
    with AtomicWriter() as writer:
        stages.watermark.main(writer, load_project_params())
    record_trained_watermark()
