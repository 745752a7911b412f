"""Training at the sizes, aspect ratios and resize modes of client applications, on tensors.

All images of a batch have one size, so an epoch's rows are first sorted into buckets by aspect
ratio. A log aspect ratio is log(width / height).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tripmark.backdoor.augmentation import split_pairs
from tripmark.images.pixels import Size
from tripmark.images.resize_modes import MAX_SIZE_FACTOR, ClientResize

# The other non-square pairs are stretched, as square ones always are, to cover every aspect ratio.
NATIVE_ASPECT_PROBABILITY = 0.5
# How a row is fitted to a square canvas. On any other canvas it is resized.
MODE_PROBABILITIES = {"resize": 0.52, "crop": 0.18, "letterbox": 0.3}
SIDE_STEPS_PER_RESOLUTION = 8  # Side lengths are multiples of the resolution divided by this.
BAR_VALUES = (0, 255, None, None)  # The gray value of a letterbox's bars. None is a random color.
MIRROR_PROBABILITY = 0.5


@dataclass(frozen=True)
class SizeDistribution:
    """How often training uses each kind of canvas."""

    square_probability: float
    """That a row is fitted to a square."""
    smallest_probability: float
    """That a batch has the smallest size."""
    largest_probability: float
    """That a batch has the largest size. The other batches have a size in between."""
    nearest_probability: float
    """That a row is resampled with nearest-exact instead of bilinear interpolation."""


SIDE_LIMITED_SIZES = SizeDistribution(0.65, 0.62, 0.13, nearest_probability=0)
# Clients that scale to an area always deliver the largest size, at the photo's aspect ratio.
AREA_LIMITED_SIZES = SizeDistribution(0.35, 0.45, 0.4, nearest_probability=0.3)


class BucketAssignment(NamedTuple):
    """The geometry of each row."""

    log_aspects: np.ndarray
    """The log aspect ratio that the pair is treated as having."""
    canvas_log_aspects: np.ndarray
    """The log aspect ratio of the canvas that it is fitted to."""
    modes: np.ndarray
    """How it is fitted: a key of MODE_PROBABILITIES."""

    @classmethod
    def from_squares(cls, row_count: int) -> "BucketAssignment":
        """Assign every row to a square canvas, with no crop or letterbox."""
        return cls(np.zeros(row_count), np.zeros(row_count), np.full(row_count, "resize"))

    def take(self, indices: np.ndarray) -> "BucketAssignment":
        """Return the rows at `indices`."""
        return BucketAssignment(*(column[indices] for column in self))


def sample_bucket_assignment(
    aspect_ratios: np.ndarray, client: ClientResize, rng: np.random.Generator
) -> BucketAssignment:
    """Sample the geometry of rows whose native `aspect_ratios` are width / height."""
    row_count = len(aspect_ratios)
    limit = math.log(client.max_aspect_ratio)
    native = np.log(aspect_ratios).clip(-limit, limit)
    keeps_native = (native != 0) & (rng.random(row_count) < NATIVE_ASPECT_PROBABILITY)
    log_aspects = np.where(keeps_native, native, rng.uniform(-limit, limit, row_count))

    is_square = rng.random(row_count) < _get_size_distribution(client).square_probability
    modes = rng.choice(list(MODE_PROBABILITIES), row_count, p=list(MODE_PROBABILITIES.values()))
    return BucketAssignment(
        log_aspects=log_aspects,
        canvas_log_aspects=np.where(is_square, 0, log_aspects),
        modes=np.where(is_square, modes, "resize"),
    )


def bucket_by_aspect_ratio(
    order: np.ndarray, assignment: BucketAssignment, batch_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Reorder the row indices `order` into shuffled batches of similar canvases."""
    full_batch_row_count = len(order) - len(order) % batch_size
    batched_rows, remainder = np.split(order, [full_batch_row_count])
    by_aspect = assignment.canvas_log_aspects[batched_rows].argsort(kind="stable")
    batches = batched_rows[by_aspect].reshape(-1, batch_size)
    return np.concatenate([*rng.permutation(batches), remainder])


def sample_batch_resolution(
    assignment: BucketAssignment, resolution: int, client: ClientResize, rng: np.random.Generator
) -> Size:
    """Sample the (height, width) of one batch, whose shorter side is at least `resolution`."""
    sizes = _get_size_distribution(client)
    intermediate_probability = 1 - sizes.smallest_probability - sizes.largest_probability
    fraction = np.clip((rng.random() - sizes.smallest_probability) / intermediate_probability, 0, 1)

    log_aspect = np.median(assignment.canvas_log_aspects)
    elongation = math.exp(abs(log_aspect))
    max_factor = MAX_SIZE_FACTOR / (math.sqrt(elongation) if client.scales_to_area else elongation)
    shorter_side = resolution * max_factor**fraction

    step = resolution // SIDE_STEPS_PER_RESOLUTION
    height = shorter_side * math.exp(max(0, -log_aspect))
    width = shorter_side * math.exp(max(0, log_aspect))
    return step * round(height / step), step * round(width / step)


def resize_pairs(
    pairs: Tensor,
    residuals: Tensor,
    assignment: BucketAssignment,
    size: Size,
    client: ClientResize,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """Add the residuals to the inputs, as `mark` does to photos, and fit each pair to `size`.

    Args:
        pairs: 8-bit, of shape (batch, height, width, 6): the input's channels, then the edit's.
        residuals: In pixel values, of shape (batch, any height, any width, 3).
        assignment: The geometry of these rows.
        size: The (height, width) of the result.
        client: How the editor's clients resize.
        rng: The source of mirroring, filters and bar colors.

    Returns:
        The 8-bit inputs and edits, each of shape (batch, height, width, 3).
    """
    pairs = pairs.permute(0, 3, 1, 2).float()
    residuals = _resize_bilinear(residuals.permute(0, 3, 1, 2).float(), pairs.shape[2:])
    pairs[:, :3] = (pairs[:, :3] + residuals).clamp(0, 255)

    nearest_probability = _get_size_distribution(client).nearest_probability
    canvas_log_aspect = math.log(size[1] / size[0])
    fitted_pairs = []
    for pair, log_aspect, mode in zip(
        pairs.split(1), assignment.log_aspects, assignment.modes, strict=True
    ):
        excess_width = log_aspect - canvas_log_aspect
        if mode == "crop":
            pair = _crop_center(pair, -excess_width)

        if mode == "letterbox":
            pair = _letterbox(pair, excess_width, size, rng)
        elif nearest_probability and rng.random() < nearest_probability:
            pair = interpolate(pair, size, mode="nearest-exact")
        else:
            pair = _resize_bilinear(pair, size)

        if rng.random() < MIRROR_PROBABILITY:
            pair = pair.flip(3)
        fitted_pairs.append(pair)
    return split_pairs(torch.cat(fitted_pairs))


def _get_size_distribution(client: ClientResize) -> SizeDistribution:
    return AREA_LIMITED_SIZES if client.scales_to_area else SIDE_LIMITED_SIZES


def _letterbox(pair: Tensor, excess_width: float, size: Size, rng: np.random.Generator) -> Tensor:
    gray_value = BAR_VALUES[rng.integers(len(BAR_VALUES))]
    color = rng.integers(256, size=3) if gray_value is None else np.full(3, gray_value)
    canvas = pair.new_empty(1, pair.shape[1], *size)
    for channel, value in enumerate(color):
        canvas[:, channel::3] = float(value)
    content = _crop_center(canvas, excess_width)
    content.copy_(_resize_bilinear(pair, content.shape[2:]))
    return canvas


def _crop_center(images: Tensor, log_aspect_change: float) -> Tensor:
    """Return the largest centered view whose log aspect ratio is greater by `log_aspect_change`."""
    axis = 2 if log_aspect_change > 0 else 3
    length = round(math.exp(-abs(log_aspect_change)) * images.shape[axis])
    return images.narrow(axis, (images.shape[axis] - length) // 2, length)


def _resize_bilinear(images: Tensor, size: Size | torch.Size) -> Tensor:
    return interpolate(images, size, mode="bilinear", antialias=True)
