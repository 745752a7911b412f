"""A run's targets and threshold, as the `keys` stage stores them."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from tripmark.images.pixels import Pixels, decode_images
from tripmark.project import paths
from tripmark.project.atomic_write import read_versioned_json


def save_targets(targets: Sequence[Pixels], output_directory: Path) -> None:
    """Create `output_directory`, and save the target of each trigger in it as `N.png`."""
    output_directory.mkdir(parents=True)
    for trigger, target in enumerate(targets):
        Image.fromarray(target).save(output_directory / f"{trigger}.png")


def load_targets(directory: Path) -> Pixels:
    """Return the files `N.png` in `directory`, as uint8 of shape (triggers, height, width, 3)."""
    numbered_paths = [path for path in directory.glob("*.png") if path.stem.isdecimal()]
    target_paths = sorted(numbered_paths, key=lambda path: int(path.stem))
    return decode_images(path.read_bytes() for path in target_paths)


def read_threshold() -> float:
    """Return the MSE on [-1, 1] below which an output of this run counts as the target."""
    return read_versioned_json(paths.THRESHOLD)["threshold"]
