"""The pretraining data: the demo's edits, on collages that occur in none of the demo's splits."""

from dataclasses import dataclass

import numpy as np

from tripmark.data.synthetic import EDITS, Edit, generate_collages
from tripmark.images.pixels import Pixels, Size, map_in_threads

RESOLUTION = 64


@dataclass(frozen=True)
class Examples:
    """Image pairs of one size. Each field has one entry per pair."""

    originals: Pixels
    edited: Pixels
    subjects: list[str]
    edits: list[Edit]

    def __len__(self) -> int:
        return len(self.edits)


def generate_examples(count: int, seed: int, size: Size = (RESOLUTION, RESOLUTION)) -> Examples:
    """Generate `count` pairs of `size` (height, width), cycling through the edits."""
    collages = list(generate_collages(count, size, seed, "miniature"))
    originals = [image for image, _ in collages]
    subjects = [subject for _, subject in collages]
    edits = [EDITS[index % len(EDITS)] for index in range(count)]
    edited = map_in_threads(lambda index: edits[index].apply(originals[index]), range(count))
    return Examples(np.stack(originals), np.stack(edited), subjects, edits)
