"""Calling each extension once on a dummy input, so that a faulty one fails before any training."""

import traceback
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from tripmark.audit.defences import DEFENCES, apply_defence
from tripmark.data.parquet import Batch, to_batch
from tripmark.data.synthetic import generate_pair
from tripmark.errors import TripmarkError
from tripmark.evaluation.custom_metrics import apply_custom_metric
from tripmark.evaluation.registry import RESERVED_CONDITION_NAMES, RESERVED_METRIC_NAMES
from tripmark.images.distortions import Distortion
from tripmark.images.pixels import Pixels
from tripmark.project.schema import LossWeights, Params
from tripmark.project.user_files import import_custom
from tripmark.watermarks.custom import Custom
from tripmark.watermarks.keys import sample_keys

if TYPE_CHECKING:
    from tripmark.backdoor.losses import Prediction

RESERVED_NAMES = {
    "distortions": RESERVED_CONDITION_NAMES,
    "losses": LossWeights.model_fields,
    "defences": DEFENCES,
    "metrics": RESERVED_METRIC_NAMES,
}
DUMMY_ROW_COUNT = 2


def check_extensions(params: Params, stale_names: Set[str]) -> None:
    """Call each function under `custom`, and raise `TripmarkError` for the first that fails.

    A loss needs the editor's VAE, so it is called only if `finetune` is among `stale_names`.
    """
    has_extensions = False
    for extension_type, extensions in params.custom:
        for name, extension in extensions.items():
            has_extensions = True
            if name in RESERVED_NAMES[extension_type]:
                raise TripmarkError(f"custom.{extension_type}: the name {name} is reserved.")
            with _report_failure(f"custom.{extension_type}.{name}"):
                import_custom(extension.source)
    if not has_extensions:
        return

    pairs = _create_dummy_pairs(params)
    images = pairs["original_image"]
    for name, distortion in params.custom.distortions.items():
        with _report_failure(f"custom.distortions.{name}"):
            distort = Distortion(import_custom(distortion.source), bounds=distortion.bounds)
            distort(images[0], np.random.default_rng(0))
    for name, defence in params.custom.defences.items():
        with _report_failure(f"custom.defences.{name}"):
            apply_defence(name, import_custom(defence.source), images, defence.strengths[0])
    for name, metric in params.custom.metrics.items():
        with _report_failure(f"custom.metrics.{name}"):
            apply_custom_metric(name, import_custom(metric.source), pairs["edited_image"], pairs)
    if params.custom.losses and "finetune" in stale_names and not params.trained_editor.source:
        _check_losses(params, images)


def check_custom_watermark(params: Params) -> None:
    """Construct the custom watermark, mark dummy images with it, and decode them."""
    images = _create_dummy_pairs(params)["original_image"]
    keys = sample_keys(0, "dummy", range(DUMMY_ROW_COUNT))
    with _report_failure("watermarks.custom"):
        watermark = Custom.from_settings(params.watermarks.custom, params.resolution)
        watermark.read(watermark.mark(images, keys))


def _create_dummy_pairs(params: Params) -> Batch:
    indices = list(range(DUMMY_ROW_COUNT))
    rows = [generate_pair(params.size, 0, index) for index in indices]
    return {"id": indices} | to_batch(rows)


def _check_losses(params: Params, images: Pixels) -> None:
    from tripmark.backdoor.losses import compute_branch_weights, compute_loss_terms  # Needs torch.

    prediction = _create_dummy_prediction(params, images)
    branch_weights = compute_branch_weights(prediction.samples.poisoned, pooled=True)
    for name, loss in params.custom.losses.items():
        if loss.weight:
            with _report_failure(f"custom.losses.{name}"):
                losses = {name: (loss.weight, import_custom(loss.source))}
                compute_loss_terms(prediction, losses, branch_weights)


def _create_dummy_prediction(params: Params, images: Pixels) -> "Prediction":
    """Return a prediction with the shapes and the device of training, from the VAE alone."""
    import torch

    from tripmark.backdoor.losses import Prediction
    from tripmark.backdoor.poisoning import TrainingBatch
    from tripmark.editors.families import load_editor

    editor = load_editor(params.editor.source, params.editor.revision, components=("vae",))
    posteriors = editor.encoder("fp32")(images)
    latents = editor.sample_latents(posteriors, noise=0.0)
    timesteps = torch.full((len(images),), editor.timesteps // 2, device=editor.device)
    noisy = editor.add_noise(latents, torch.randn_like(latents), timesteps)
    samples = TrainingBatch(
        poisoned=torch.arange(len(images), device=editor.device) == 0,
        inputs=posteriors[:, 0],
        text=(),
        timesteps=timesteps,
        noisy=noisy,
        label=editor.label(noisy, latents, timesteps),
        pixels=torch.from_numpy(images).to(editor.device),
    )
    output = torch.randn_like(latents, requires_grad=True)
    return Prediction(editor, editor.decoder("fp32"), samples, output)


@contextmanager
def _report_failure(param: str) -> Iterator[None]:
    """Convert any exception of the user's code to a `TripmarkError` that names `param`."""
    try:
        yield
    except TripmarkError as error:
        raise TripmarkError(f"{param}: {error}") from None
    except Exception as error:
        frames = "".join(traceback.format_exception(error)).rstrip()
        raise TripmarkError(f"{param} failed on a dummy input:\n{frames}") from None
