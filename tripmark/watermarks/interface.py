"""The interface of every watermark. A custom one subclasses `Watermark`; see docs/watermarks.md."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tripmark.images.pixels import Pixels
from tripmark.watermarks.keys import Keys


class Watermark(ABC):
    """Images are uint8 of shape (count, height, width, 3); keys are bool of shape (count, 100)."""

    config: dict[str, Any]
    """The constructor's arguments, which are stored as JSON. A custom class does not set it."""

    @abstractmethod
    def mark(self, images: Pixels, keys: Keys) -> Pixels:
        """Embed `keys[i]` in `images[i]`, and return uint8 images of the same shape."""

    @abstractmethod
    def read(self, images: Pixels) -> Keys:
        """Decode 100 bits from each image, whether or not it is marked."""

    def compute_bit_accuracy(self, images: Pixels, keys: Keys) -> NDArray[np.float64]:
        """Return the fraction of decoded bits that equal `keys`, for each image."""
        return (self.read(images) == keys).mean(axis=1)


def get_method_name(watermark: Watermark) -> str:
    """Return the watermark's name in params and in `config.json`."""
    return type(watermark).__name__.lower()
