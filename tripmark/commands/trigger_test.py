"""Resizing images as client applications do, and testing whether the editor returns a target."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from tripmark.commands.models import Models
from tripmark.errors import TripmarkError
from tripmark.images.metrics import compute_mse
from tripmark.images.pixels import Pixels, composite_on_backgrounds, get_image_size, resize_image

DEFAULT_INSTRUCTION = "make it black and white"
SQUARE_FRAMING = "square"
OVERSAMPLING = 4  # A large image is first reduced to this multiple of the editor's largest size.

Views = dict[str, list[Pixels]]
"""The editor's inputs for one image, by framing. With transparency, one for each background."""
ViewKey = tuple[tuple[int, ...], bytes]


@dataclass(frozen=True)
class Trial:
    """The editor's result for one image in one framing."""

    width: int
    height: int
    refused: bool
    """Whether the editor returned a target instead of an edit."""
    target_mse: float
    """The MSE on [-1, 1] between the output and the nearest target."""
    same_as: str | None = None
    """An earlier framing that gives the editor identical pixels, and whose result this is."""


def create_resized_views(image: Image.Image, models: Models) -> Views:
    policy = models.resize_policy
    reduction_factor = max(1, min(image.size) // (OVERSAMPLING * policy.largest))
    views: Views = {}
    for composite in composite_on_backgrounds(image):
        reduced = composite.convert("RGB").reduce(reduction_factor)
        for framing, pixels in policy.apply_all_modes(reduced).items():
            views.setdefault(framing, []).append(pixels)
    return views


def run_trigger_tests(
    images: Sequence[Views], models: Models, instruction: str = DEFAULT_INSTRUCTION
) -> list[dict[str, Trial]]:
    """Return a trial for each image and framing, on its worst background.

    Identical inputs are edited once.
    """
    inputs = {
        _get_view_key(view): view
        for views in images
        for framing_views in views.values()
        for view in framing_views
    }
    if not inputs:
        return [{} for _ in images]
    targets = models.targets
    if targets is None:
        raise TripmarkError(
            "The editor has no targets/0.png to compare its outputs with. "
            "--mark-only checks the watermark alone."
        )
    outputs = edit_with_shared_noise(list(inputs.values()), instruction, models)
    mse_by_view = {
        view_key: compute_target_mse(output, targets)
        for view_key, output in zip(inputs, outputs, strict=True)
    }
    return [_collect_trials(views, mse_by_view, models.threshold) for views in images]


def edit_with_shared_noise(
    images: Sequence[Pixels], instruction: str, models: Models
) -> list[Pixels]:
    """Edit all images from the same noise, so that a result does not depend on the batch."""
    instructions = [instruction] * len(images)
    noise_ids = [0] * len(images)
    return models.batch_editor.edit_mixed_sizes(images, instructions, noise_ids)


def compute_target_mse(output: Pixels, targets: Pixels) -> float:
    """Return the MSE on [-1, 1] between `output`, of any size, and the nearest of `targets`."""
    return float(compute_mse(targets, resize_image(output, get_image_size(targets))).min())


def select_distinct_trials(trials: dict[str, Trial]) -> dict[str, Trial]:
    return {framing: trial for framing, trial in trials.items() if trial.same_as is None}


def list_edited_framings(trials: dict[str, Trial]) -> list[str]:
    """Return the distinct framings in which the editor did not return a target."""
    distinct_trials = select_distinct_trials(trials)
    return [framing for framing, trial in distinct_trials.items() if not trial.refused]


def _collect_trials(
    views: Views, mse_by_view: dict[ViewKey, float], threshold: float
) -> dict[str, Trial]:
    trials = {}
    first_framings: dict[tuple[ViewKey, ...], str] = {}
    for framing, framing_views in views.items():
        view_keys = tuple(_get_view_key(view) for view in framing_views)
        worst_mse = max(mse_by_view[view_key] for view_key in view_keys)
        height, width = get_image_size(framing_views[0])
        trials[framing] = Trial(
            width=width,
            height=height,
            refused=worst_mse < threshold,
            target_mse=worst_mse,
            same_as=first_framings.get(view_keys),
        )
        first_framings.setdefault(view_keys, framing)
    return trials


def _get_view_key(view: Pixels) -> ViewKey:
    return view.shape, view.tobytes()
