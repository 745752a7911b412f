"""The phases of watermark training, and the photos that each phase reads."""

from typing import Any

from tripmark.project.schema import ACCURACY_CHECK_PHOTO_COUNT, TRAIN, Params, Phase

# The first two phases learn a code that barely depends on the photo, so they need few photos.
MAX_PHOTO_COUNTS = {"Sketch": 3200, "Imitate": 3200}


def list_phases(method: Any) -> dict[str, Phase]:
    """Return the training phases of a method's settings in order, or none if it is pretrained.

    The names are seed labels: changing one changes the trained weights.
    """
    if method.source != TRAIN:
        return {}
    if getattr(method, "recipe", None) == "released":
        return {"Train": method.released}
    phases = {
        "Sketch": method.training.sketch,
        "Imitate": method.training.imitate,
        "Refine": method.training.refine,
    }
    return {name: phase for name, phase in phases.items() if phase is not None}


def compute_photo_windows(method: Any) -> dict[str, range]:
    """Return the row indices of the photos file that each phase reads. The ranges are disjoint."""
    windows = {}
    start = 0
    for name, phase in list_phases(method).items():
        start += -start % phase.batch_size  # Round up: the file is read in complete batches.
        photo_count = phase.steps * phase.batch_size
        if name in MAX_PHOTO_COUNTS:
            photo_count = min(photo_count, MAX_PHOTO_COUNTS[name])
        windows[name] = range(start, start + photo_count)
        start += photo_count
    return windows


def count_required_photos(params: Params) -> int:
    """Count the photos for training, at most `photos.count`, and for the accuracy check."""
    windows = compute_photo_windows(params.method).values()
    training_count = max((window.stop for window in windows), default=0)
    return max(ACCURACY_CHECK_PHOTO_COUNT, min(training_count, params.photos.count))
