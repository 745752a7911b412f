"""Pixel-wise distances between images."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tripmark.images.pixels import Pixels, get_image_size

FLAT_BLOCK_SIDE = 16
MIN_MSE = 4e-10  # Corresponds to 100 dB.


def compute_mse(first: NDArray[np.number], second: NDArray[np.number]) -> NDArray[np.float64]:
    """Return each image's mean squared error on [-1, 1], the scale of the paper's threshold.

    The arguments broadcast to (..., height, width, 3), with values from 0 to 255.
    """
    difference = (first.astype(np.float64) - second) / 127.5
    return np.square(difference).mean(axis=(-3, -2, -1))


def compute_psnr(first: Pixels, second: Pixels) -> NDArray[np.float64]:
    """Return each image's PSNR in dB. Equal images get 100 dB, so that a mean stays finite."""
    return 10 * np.log10(4 / np.maximum(compute_mse(first, second), MIN_MSE))


def compute_flat_psnr(original: Pixels, changed: Pixels) -> float:
    """Return the PSNR over the quarter of the blocks in which `original` varies least.

    Both images have shape (height, width, 3).
    """
    block_side = min(FLAT_BLOCK_SIDE, *get_image_size(original))
    original_blocks = _split_into_blocks(original, block_side)
    changed_blocks = _split_into_blocks(changed, block_side)
    brightness_variances = original_blocks.mean(axis=3).var(axis=(1, 2))
    flat_count = max(1, len(original_blocks) // 4)
    flat_indices = brightness_variances.argsort(kind="stable")[:flat_count]
    flat_original = np.vstack(list(original_blocks[flat_indices]))
    flat_changed = np.vstack(list(changed_blocks[flat_indices]))
    return float(compute_psnr(flat_original, flat_changed))


def _split_into_blocks(image: Pixels, block_side: int) -> Pixels:
    block_shape = (block_side, block_side, 3)
    windows = sliding_window_view(image, block_shape)
    return windows[::block_side, ::block_side].reshape(-1, *block_shape)
