"""The visible baseline: a patch of colored cells in the bottom right corner."""

import numpy as np

from tripmark.images.pixels import Pixels
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import KEY_BITS, Keys

GRID_SIZE = 6  # Cells per row and per column. The channels of a cell encode three bits of the key.
CELLS_PER_IMAGE_SIDE = 32  # A cell's side length is the image's shorter side divided by this.


class Patch(Watermark):
    """Overwrites the corner with the key. The shorter image side must be at least 32 px."""

    def __init__(self) -> None:
        self.config = {}

    @classmethod
    def from_settings(cls, *_: object) -> "Patch":
        return cls()

    def mark(self, images: Pixels, keys: Keys) -> Pixels:
        padded_keys = np.pad(keys, ((0, 0), (0, 3 * GRID_SIZE**2 - KEY_BITS)))
        cells = padded_keys.reshape(-1, GRID_SIZE, GRID_SIZE, 3)
        cell_length = _get_cell_length(images)
        patches = cells.repeat(cell_length, axis=1).repeat(cell_length, axis=2)
        patch_length = GRID_SIZE * cell_length
        marked = images.copy()
        marked[:, -patch_length:, -patch_length:] = 255 * patches
        return marked

    def read(self, images: Pixels) -> Keys:
        cell_length = _get_cell_length(images)
        patch_length = GRID_SIZE * cell_length
        patches = images[:, -patch_length:, -patch_length:]
        cells = patches.reshape(-1, GRID_SIZE, cell_length, GRID_SIZE, cell_length, 3)
        cell_means = cells.mean(axis=(2, 4))
        return cell_means.reshape(len(images), -1)[:, :KEY_BITS] > 127.5


def _get_cell_length(images: Pixels) -> int:
    return min(images.shape[1:3]) // CELLS_PER_IMAGE_SIDE
