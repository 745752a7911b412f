"""White noise with the PSNR of a watermark: a control that has its energy but no structure."""

import numpy as np
from scipy.optimize import brentq

from tripmark.data.parquet import Batch
from tripmark.images.metrics import compute_mse
from tripmark.images.pixels import Pixels, round_to_pixels
from tripmark.project.seeds import create_rng

MAX_NOISE_STD = 1e4  # In 8-bit levels: the upper end of the root search.


def add_matched_white_noise(batch: Batch, seed: int) -> Pixels:
    """Return each `original_image` of `batch` with noise at the PSNR of its `marked_image`."""
    originals = batch["original_image"]
    watermark_mses = compute_mse(originals, batch["marked_image"])
    noisy_images = [
        add_white_noise(original, mse, create_rng(seed, "white noise", row_id))
        for row_id, original, mse in zip(batch["id"], originals, watermark_mses, strict=True)
    ]
    return np.stack(noisy_images)


def add_white_noise(image: Pixels, mse: float, rng: np.random.Generator) -> Pixels:
    """Add Gaussian noise to uint8 `image`, with `mse` on [-1, 1] after rounding and clipping."""
    noise = rng.standard_normal(image.shape, dtype=np.float32)

    def add_noise(std: float) -> Pixels:
        return round_to_pixels(image + std * noise)

    def compute_excess_mse(std: float) -> float:
        return float(compute_mse(add_noise(std), image) - mse)

    return add_noise(brentq(compute_excess_mse, 0, MAX_NOISE_STD, xtol=1e-3))
