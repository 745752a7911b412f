"""What is timed: the paper profile on random weights on a GPU, and the demo on a CPU."""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch

from benchmarks.full_size import build_full_size_editor
from tripmark.backdoor.targets import render_sign
from tripmark.data.native_resolution import PHOTO_COLUMNS
from tripmark.data.parquet import Batch, to_batch, write_batches
from tripmark.data.synthetic import generate_pairs
from tripmark.editors.families import load_editor
from tripmark.editors.interface import Editor
from tripmark.images.pixels import Pixels, resize_image
from tripmark.project.params import ParamOverrides
from tripmark.project.schema import Params
from tripmark.studies.definition import plan_run

MINIATURE_DIRECTORY = Path("models/miniature")


def create_params(device: torch.device, preset: str | None = None, mse_weight: float = 1) -> Params:
    """Create the default params of the profile for `device`, with `preset` or `mse_weight`."""
    profile = "paper" if device.type == "cuda" else "demo"
    overrides: ParamOverrides = {"preset": preset} if preset else {"loss.mse": mse_weight}
    # With framing, the images would be larger than the baseline's.
    overrides["finetune.framing"] = False
    return plan_run("", {"profile": profile}, overrides).params


def is_klein(params: Params) -> bool:
    return "klein" in params.editor.source.lower()


def get_miniature_directory(params: Params) -> Path:
    """Return the miniature of the same family as the editor in `params`."""
    return MINIATURE_DIRECTORY / ("klein" if is_klein(params) else "editor")


@dataclass(frozen=True)
class BenchmarkConfig:
    params: Params
    device: torch.device
    temporary_directory: Path
    row_count: int
    as_command: bool = False
    """Whether to time a new process, including its imports, instead of a Python call."""

    @property
    def is_on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def baseline_dtype(self) -> torch.dtype:
        """The dtype of the authors' frozen networks."""
        return torch.float16 if self.is_on_gpu else torch.float32

    def create_editor(self) -> Editor:
        editor = load_editor(get_miniature_directory(self.params))
        return build_full_size_editor(editor) if self.is_on_gpu else editor

    @cached_property
    def pairs(self) -> Batch:
        rows = list(islice(generate_pairs(self.params.size, 0), self.row_count))
        return to_batch(rows) | {"id": list(range(self.row_count))}

    @cached_property
    def input_files(self) -> tuple[Path, Path]:
        """The Parquet files of the pairs, and of mirror images in place of their marked copies."""
        pairs_file = self.temporary_directory / "pairs.parquet"
        empty_photo_columns = dict.fromkeys(PHOTO_COLUMNS.values(), [b""] * self.row_count)
        write_batches(pairs_file, [self.pairs | empty_photo_columns])

        marked_file = self.temporary_directory / "marked.parquet"
        mirrored = self.pairs["original_image"][:, :, ::-1]
        marked = {"trigger": [0] * self.row_count, "marked_image": mirrored}
        if self.params.finetune.decoys:
            marked["other_key_image"] = mirrored
        write_batches(marked_file, [marked])
        return pairs_file, marked_file

    @property
    def targets(self) -> Pixels:
        return resize_image(render_sign("no-entry"), self.params.size)[None]
