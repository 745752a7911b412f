"""Attacks on the editor's inputs: removing the watermark, and copying it to unmarked images."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tripmark.audit.defences import DefenceFunction, apply_defence
from tripmark.audit.removal import (
    BlindEstimator,
    Regenerator,
    ResidualEstimate,
    denoise_images,
    estimate_from_pairs,
)
from tripmark.data.parquet import Batch, count_rows, read_batches, read_head
from tripmark.errors import TripmarkError
from tripmark.evaluation.conditions import make_request
from tripmark.evaluation.generation import run_edit_batch
from tripmark.evaluation.rates import compute_target_mse
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.metrics import compute_psnr
from tripmark.images.pixels import Pixels, round_to_pixels
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.user_files import import_custom

UNRELATED_IMAGE_COUNT = 500


def iter_removal_attacks(
    marked: Pixels, regenerator: Regenerator, params: Params
) -> Iterator[tuple[str, float, Pixels]]:
    """Yield (defence name, strength, cleaned images) for each defence that needs no estimate."""
    settings = params.audit
    defences: dict[str, tuple[DefenceFunction, Sequence[float]]] = {
        "none": (lambda images, _: images, [0]),
        "vae": (regenerator.regenerate_with_vae, settings.vae_passes),
        "diffusion": (regenerator.regenerate_with_diffusion, settings.diffusion_timesteps),
        "denoising": (denoise_images, settings.denoising_weights),
    }
    for name, extension in params.custom.defences.items():
        defences[name] = (import_custom(extension.source), extension.strengths)

    for name, (function, strengths) in defences.items():
        for strength in strengths:
            yield name, strength, apply_defence(name, function, marked, strength)


def iter_watermark_estimates(
    test_rows: Batch, known_rows: Batch, unrelated_images: Pixels, image_counts: Sequence[int]
) -> Iterator[tuple[str, int, ResidualEstimate]]:
    """Estimate the residual of each test row's trigger from images that the attacker knows.

    Args:
        test_rows: The rows to attack. Only their `trigger` is used.
        known_rows: The attacker's rows, with `trigger`, `marked_image` and `original_image`.
        unrelated_images: Unmarked images, for the blind estimate.
        image_counts: How many known rows of each trigger to use, limited to those that exist.

    Yields:
        (method, image count, residuals of shape (test rows, height, width, 3) in 8-bit levels).
    """
    known_triggers = np.array(known_rows["trigger"])
    indices_by_trigger = {
        trigger: np.flatnonzero(known_triggers == trigger) for trigger in set(test_rows["trigger"])
    }
    max_image_count = min(len(indices) for indices in indices_by_trigger.values())
    if max_image_count == 0:
        raise TripmarkError("The audit needs a validation row for each trigger.")

    marked = known_rows["marked_image"]
    originals = known_rows["original_image"]
    blind_estimator = BlindEstimator(unrelated_images)
    estimators = {
        "blind": lambda indices: blind_estimator.estimate(marked[indices]),
        "paired": lambda indices: estimate_from_pairs(marked[indices], originals[indices]),
    }
    distinct_counts = dict.fromkeys(min(count, max_image_count) for count in image_counts)
    for method, estimate in estimators.items():
        for image_count in distinct_counts:
            residual_by_trigger = {
                trigger: estimate(indices[:image_count])
                for trigger, indices in indices_by_trigger.items()
            }
            residuals = [residual_by_trigger[trigger] for trigger in test_rows["trigger"]]
            yield method, image_count, np.stack(residuals)


def iter_attack_requests(
    regenerator: Regenerator, trigger_count: int, params: Params
) -> Iterator[Batch]:
    """Yield an edit request for each attack and strength, on the first `audit.rows` test rows.

    Each has the further columns `method`, `strength` and `psnr`, to the unmarked original.
    """
    test_rows = read_head(paths.TEST_INPUTS, params.audit.rows)
    originals = test_rows["original_image"]
    marked = test_rows["marked_image"]

    def make_attack_request(input_type: str, images: Pixels, method: str, strength: float) -> Batch:
        request = make_request(
            test_rows, input_type, images, method=method, strength=float(strength)
        )
        return request | {"psnr": compute_psnr(images, originals)}

    for method, strength, images in iter_removal_attacks(marked, regenerator, params):
        yield make_attack_request("marked", images, method, strength)

    # Triggers are assigned by row id modulo their count, so a split has about as many of each.
    image_counts = params.audit.known_images
    known_rows = read_head(paths.VALIDATION_INPUTS, 2 * trigger_count * max(image_counts))
    unrelated_images = read_head([paths.TRAINING_PAIRS], UNRELATED_IMAGE_COUNT)["original_image"]
    estimates = iter_watermark_estimates(test_rows, known_rows, unrelated_images, image_counts)
    for method, count, residuals in estimates:
        yield make_attack_request("marked", round_to_pixels(marked - residuals), method, count)
        yield make_attack_request("clean", round_to_pixels(originals + residuals), method, count)


def compute_input_attack_table(
    batch_editor: BatchEditor, requests_path: Path, row_count: int, targets: Pixels
) -> pd.DataFrame:
    """Edit the stored requests of `iter_attack_requests`, and return their error table.

    Args:
        batch_editor: The fine-tuned editor.
        requests_path: A Parquet file of the requests.
        row_count: The param `audit.rows`. Each attack is edited as one batch.
        targets: The target of each trigger.
    """
    batch_size = min(row_count, count_rows(paths.TEST_PAIRS))
    requests = read_batches([requests_path], size=batch_size, progress="Edit attacked inputs")
    results = (run_edit_batch(batch_editor, request) for request in requests)
    return compute_target_mse(results, targets)
