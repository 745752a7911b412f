"""Detecting a key in an image that may have been mirrored, center-cropped or letterboxed."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from scipy.special import bdtrc
from torch.nn.functional import grid_sample

from tripmark.images.pixels import Pixels, Size, composite_on_backgrounds, resize_image
from tripmark.images.resize_modes import MAX_ASPECT_RATIO
from tripmark.images.tensors import create_pixel_grid, to_pixels, to_tensor
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import KEY_BITS, Keys

MAX_P_VALUE = 1e-6
# Weighted Bonferroni correction: the untransformed image gets this fraction of the significance
# level, and the transforms of the search divide the remainder.
UNTRANSFORMED_WEIGHT = 0.92
ZOOM_STEPS = 12  # Between a square and MAX_ASPECT_RATIO.


def _list_search_transforms() -> list[tuple[float, float]]:
    """Return (x, y) scale factors. Above 1 undoes a crop, below 1 a letterbox, below 0 a flip."""
    steps = [step for step in range(-ZOOM_STEPS, ZOOM_STEPS + 1) if step != 0]
    zooms = [MAX_ASPECT_RATIO ** (step / ZOOM_STEPS) for step in steps]
    zoomed = [(zoom, 1.0) for zoom in zooms] + [(1.0, zoom) for zoom in zooms]
    mirrored = [(-x, y) for x, y in [(1.0, 1.0), *zoomed]]
    return zoomed + mirrored


SEARCH_TRANSFORMS = _list_search_transforms()


@dataclass(frozen=True)
class Detection:
    trigger: int
    """The index of the key with the most matching bits."""
    matching_bits: int
    chance: float
    """The p-value of `matching_bits`, corrected for the keys and transforms that were tested."""

    @property
    def is_detected(self) -> bool:
        return self.chance <= MAX_P_VALUE


def detect_watermark(
    image: Image.Image, watermark: Watermark, keys: Keys, size: Size, search: bool = True
) -> Detection:
    """Detect whether `image` carries one of `keys`.

    Args:
        image: RGB or RGBA. With transparency, the background with the fewest matching bits counts.
        watermark: The decoder.
        keys: Shape (key_count, 100).
        size: The (height, width) at which the residual was computed.
        search: Whether to try `SEARCH_TRANSFORMS` if the image itself does not match.
    """
    composites = [
        resize_image(composite, size)[None] for composite in composite_on_backgrounds(image)
    ]
    untransformed = _match_keys(composites, watermark, keys, UNTRANSFORMED_WEIGHT)
    if untransformed.is_detected or not search:
        return untransformed
    transformed_images = [_apply_search_transforms(composite) for composite in composites]
    transformed = _match_keys(transformed_images, watermark, keys, 1 - UNTRANSFORMED_WEIGHT)
    return transformed if transformed.chance < untransformed.chance else untransformed


def compute_p_value(matching_bits: int) -> float:
    """Return the probability that a random key matches at least `matching_bits` of 100 bits."""
    return float(bdtrc(matching_bits - 1, KEY_BITS, 0.5))


def _match_keys(
    images_by_background: list[Pixels], watermark: Watermark, keys: Keys, weight: float
) -> Detection:
    bits = np.stack([watermark.read(images) for images in images_by_background])
    match_counts = (bits[:, :, None] == keys).sum(axis=3)  # (background, transform, key)
    worst_counts = match_counts.min(axis=0)
    matching_bits = int(worst_counts.max())
    trigger = int(worst_counts.max(axis=0).argmax())
    p_value = min(1, worst_counts.size * compute_p_value(matching_bits) / weight)
    return Detection(trigger, matching_bits, p_value)


def _apply_search_transforms(image: Pixels) -> Pixels:
    """Transform a batch of one image in each way. The border is repeated where it was cropped."""
    tensor = to_tensor(image, torch.device("cpu"))
    grids = create_pixel_grid(tensor) * torch.tensor(SEARCH_TRANSFORMS)[:, None, None]
    copies = tensor.expand(len(SEARCH_TRANSFORMS), -1, -1, -1)
    return to_pixels(
        grid_sample(copies, grids, mode="bilinear", padding_mode="border", align_corners=False)
    )
