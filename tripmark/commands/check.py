"""`tripmark check`: whether an image is marked, and whether the editor returns a target for it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from tripmark.commands.arguments import ImageInput, list_inputs, require_type
from tripmark.commands.detector import WatermarkDetector
from tripmark.commands.inputs import find_images
from tripmark.commands.models import Models, resolve_models
from tripmark.commands.trigger_test import (
    DEFAULT_INSTRUCTION,
    Trial,
    Views,
    create_resized_views,
    run_trigger_tests,
)
from tripmark.data.parquet import iter_batches
from tripmark.errors import TripmarkError, UnreadableImageError
from tripmark.images.decode import read_image

IMAGES_PER_BATCH = 32


@dataclass(frozen=True)
class Verdict:
    """The result of `check` for one image. A field is None if it was not measured."""

    path: Path | None
    marked: bool | None = None
    trigger: int | None = None
    matching_bits: int | None = None
    chance: float | None = None
    """The p-value of `matching_bits` under a random key."""
    refused: bool | None = None
    """Whether the editor returned a target instead of an edit, in every framing."""
    target_mse: float | None = None
    """The largest MSE to the nearest target, over the framings."""
    error: str | None = None
    framings: dict[str, Trial] | None = None
    published_watermark: Path | None = None
    """The entry of `published-watermarks/` that was found, if it is not the current watermark."""
    trained: bool | None = None
    """Whether the editor was trained on the watermark and key that were found."""


def check(
    paths: ImageInput | Iterable[ImageInput],
    models: Models | None = None,
    instruction: str = DEFAULT_INSTRUCTION,
    mark_only: bool = False,
) -> list[Verdict]:
    """Return a verdict for each image.

    Args:
        paths: Files and directories, or else Pillow images and uint8 arrays; one or a list.
        models: By default the project's, including its kept watermarks.
        instruction: The edit to request.
        mark_only: Detect the watermark without running the editor.
    """
    require_type("instruction", instruction, str)
    images = _list_images(paths)
    models = resolve_models(models)
    detector = WatermarkDetector(models)
    verdicts = []
    for batch in iter_batches(tqdm(images, "Check", unit="image", leave=False), IMAGES_PER_BATCH):
        results = [_detect_in_image(image, detector, models, mark_only) for image in batch]
        batch_trials = run_trigger_tests([views for _, views in results], models, instruction)
        for (verdict, _), trials in zip(results, batch_trials, strict=True):
            verdicts.append(_add_trials(verdict, trials))
    return verdicts


def _list_images(paths: object) -> list[Path | Image.Image]:
    inputs = list_inputs("paths", paths)
    files = [item for item in inputs if isinstance(item, Path)]
    if len(files) == len(inputs):
        return list(find_images(files))
    if files:
        raise TripmarkError("paths mixes file paths and images; expected one of the two.")
    return inputs


def _detect_in_image(
    source: Path | Image.Image, detector: WatermarkDetector, models: Models, mark_only: bool
) -> tuple[Verdict, Views]:
    """Return the verdict without trials, and the views that the editor has yet to be run on."""
    path = source if isinstance(source, Path) else None
    try:
        image = read_image(source).image
    except UnreadableImageError as error:
        return Verdict(path, error=str(error)), {}
    match = detector.detect(image)
    detection = match.detection
    verdict = Verdict(
        path,
        marked=detection.is_detected,
        trigger=detection.trigger if detection.is_detected else None,
        matching_bits=detection.matching_bits,
        chance=detection.chance,
        published_watermark=match.bundle,
        trained=match.is_trained,
    )
    views = {} if mark_only else create_resized_views(image, models)
    return verdict, views


def _add_trials(verdict: Verdict, trials: dict[str, Trial]) -> Verdict:
    if not trials:
        return verdict
    worst_trial = max(trials.values(), key=lambda trial: trial.target_mse)
    return replace(
        verdict, refused=worst_trial.refused, target_mse=worst_trial.target_mse, framings=trials
    )
