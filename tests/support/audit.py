"""Small images and a known watermark residual, for the tests of the audit."""

import numpy as np
from scipy.ndimage import gaussian_filter

from tests.support.data import make_pairs

PAIRS = make_pairs(120, side=32)
IMAGES = PAIRS["original_image"]


def make_color_residual(seed):
    """Return a smooth pattern of shape (32, 32, 3) that changes color but not brightness."""
    pattern = gaussian_filter(np.random.default_rng(seed).normal(size=(32, 32, 3)), (1, 1, 0))
    pattern -= pattern.mean(axis=2, keepdims=True)
    return 8 * pattern / pattern.std()
