"""One in-process run of all stages, on the tiny klein stored as klein 4B is: distilled, in bf16."""

import importlib
import io
from collections import Counter
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from diffusers import Flux2KleinPipeline
from torch.nn.functional import linear

from tests.conftest import TEMPORARY_DIRECTORY
from tests.support.data import MINIATURE
from tests.support.resident_weights import TINY_RESOLUTION, load_klein_params, measure_peak_weights
from tripmark.project.schema import LOCAL_PARAMS, Params
from tripmark.project.stage import StageContext

STAGE_NAMES = (
    "sample",
    "keys",
    "photos",
    "watermark",
    "precompute",
    "finetune",
    "generate",
    "stress",
    "utility",
    "specificity",
    "robustness",
    "latent_residual",
    "quality",
    "card",
    "report",
    "audit.inputs",
    "audit.model",
    "audit.scan",
    "audit.page",
)
OVERRIDES = {
    "custom.metrics": {"mean_red": {"source": f"{__name__}:compute_mean_red"}},
    "demo.resolution": TINY_RESOLUTION,
    "demo.precision": "bf16",
    "demo.editor.source": "miniature/klein",
    "demo.clip.name": f"local-dir:{MINIATURE}/clip",
    "demo.pairs.train": 12,
    "demo.pairs.validation": 1,
    "demo.pairs.test": 2,
    "demo.photos.count": 16,
    "demo.watermarks.stegastamp.training.through_vae": 1,
    "demo.watermarks.stegastamp.training.sketch.steps": 0,
    "demo.watermarks.stegastamp.training.refine.steps": 1,
    "demo.watermarks.stegastamp.training.refine.batch_size": 2,
    "demo.finetune.epochs": 1,
    "demo.finetune.batch_size": 12,
    "demo.sampler.steps": 9,  # A distilled klein overrides this.
    "demo.distorted_rows": 1,
    "demo.stress.rows": 1,
    "demo.stress.framed_rows": 1,
    "demo.audit.rows": 2,
    "demo.audit.vae_passes": [1],
    "demo.audit.diffusion_timesteps": [40],
    "demo.audit.denoising_weights": [0.05],
    "demo.audit.known_images": [1],
    "demo.audit.retraining": {"pairs": 2, "steps": [1], "batch_size": 2, "learning_rate": 0.001},
    "demo.audit.scan_starts": 1,
}


@dataclass(frozen=True)
class CompletedRun:
    project_directory: Path
    params: Params
    peak_gib: dict[str, Counter]
    """By stage, the result of `measure_peak_weights`."""
    stdout: dict[str, str]


def compute_mean_red(outputs, pairs):
    return outputs[..., 0].mean(axis=(1, 2))


def compute_linear_in_fp32(inputs, weight, bias=None):
    """Replace `linear`, whose bf16 kernel is many times slower on most CPUs."""
    with torch.autocast("cpu", enabled=False):
        outputs = linear(inputs.float(), weight.float(), None if bias is None else bias.float())
    return outputs.to(torch.bfloat16 if torch.is_autocast_enabled("cpu") else weight.dtype)


def run_stage(name, params):
    """Run a stage in the current directory, and return what it printed."""
    module = importlib.import_module(f"stages.{name}")
    with redirect_stdout(io.StringIO()) as stdout, StageContext(module.__name__, params) as context:
        module.main(context, params)
    return stdout.getvalue()


@cache
def run_klein_stages():
    """Run every stage once for the whole test session. Tests must not change its outputs."""
    project_directory = TEMPORARY_DIRECTORY / "klein-stages"
    params = load_klein_params("demo", OVERRIDES)
    for name in LOCAL_PARAMS:
        (project_directory / getattr(params, name)).mkdir(parents=True)
    dtypes = {"default": torch.bfloat16, "vae": torch.float32}
    pipeline = Flux2KleinPipeline.from_pretrained(
        MINIATURE / "klein", dtype=dtypes, is_distilled=True
    )
    pipeline.save_pretrained(project_directory / params.editor.source)

    peak_gib = {}
    stdout = {}
    with chdir(project_directory), pytest.MonkeyPatch.context() as patch:
        patch.setattr("tripmark.watermarks.methods.MIN_BIT_ACCURACY", 0)  # It trains for one step.
        patch.setattr("tripmark.audit.scan.STEP_COUNT", 1)
        patch.setattr("torch.nn.functional.linear", compute_linear_in_fp32)
        for name in STAGE_NAMES:
            with measure_peak_weights() as peak_gib[name]:
                stdout[name] = run_stage(name, params)
    return CompletedRun(project_directory, params, peak_gib, stdout)
