"""The spread watermark, its perceptual mask, and the detector's search over transforms."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.stats import binom
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from tests.support.commands import PHOTO, Tints
from tests.support.data import make_pairs, make_params
from tripmark.data.parquet import write_batches
from tripmark.images.decode import DecodedImage
from tripmark.images.metrics import compute_flat_psnr
from tripmark.watermarks.detection import SEARCH_TRANSFORMS, detect_watermark
from tripmark.watermarks.keys import sample_keys
from tripmark.watermarks.methods import load_or_train_watermark, load_watermark, save_watermark
from tripmark.watermarks.residuals import add_residual, compute_residual
from tripmark.watermarks.spread import Spread
from tripmark.watermarks.stegastamp import StegaStamp
from tripmark.watermarks.training import train_watermark

pytestmark = pytest.mark.slow

IMAGES = make_pairs(32)["original_image"]
KEYS = sample_keys(0, "key", range(32))


def mark_photo(watermark, photo, key=KEYS[0]):
    photo = Image.fromarray(photo)
    residual = compute_residual(watermark, photo, key, (64, 64))
    return add_residual(DecodedImage(photo), residual).image


def test_trained_spread_detects_key_after_reload(tmp_path):
    photos = tmp_path / "photos.parquet"
    write_batches(photos, [{"image": IMAGES}])
    phase = {"steps": 60, "batch_size": 8, "learning_rate": 0.02}
    params = make_params({"watermark": "spread", "demo.watermarks.spread.training.refine": phase})
    train = partial(train_watermark, photos, None, "fp32", None)
    save_watermark(
        load_or_train_watermark("spread", params.method, photos, 0, train), tmp_path / "stored"
    )
    watermark = load_watermark(tmp_path / "stored")
    for photo in (data.chelsea(), data.coffee()):
        marked = mark_photo(watermark, photo)
        unmarked = Image.fromarray(photo)
        assert detect_watermark(marked, watermark, KEYS[:1], (64, 64)).is_detected
        assert not detect_watermark(unmarked, watermark, KEYS[:1], (64, 64)).is_detected


@given(st.integers(0, 31), st.floats(30, 42))
def test_spread_is_flip_symmetric_within_psnr_limit(index, psnr):
    torch.manual_seed(index)
    watermark = Spread(64, psnr)
    image = IMAGES[index : index + 1]
    key = KEYS[index : index + 1]
    result = watermark.mark(image, key)
    assert peak_signal_noise_ratio(image, result) > psnr - 0.15
    mirrored = watermark.mark(image[:, :, ::-1].copy(), key)
    np.testing.assert_allclose(mirrored[:, :, ::-1], result, atol=1)


@pytest.mark.parametrize("method", [Spread, partial(StegaStamp, masked=True)])
def test_mask_attenuates_residual_in_flat_region(method):
    torch.manual_seed(0)
    photo = np.repeat(data.gravel()[..., None], 3, axis=2)
    photo[:256] = 150
    residual = np.asarray(mark_photo(method(64, 32), photo), dtype=float) - photo
    assert residual[:220].std() < residual[290:].std() / 5


def test_flat_psnr_matches_hand_calculation():
    original = np.random.default_rng(0).integers(50, 200, (40, 70, 3), np.uint8)  # 2 x 4 blocks
    original[16:32, 16:48] = 90
    changed = original + np.uint8(20)
    changed[16:32, 16:32] = 91
    changed[16:32, 32:48] = 93
    assert compute_flat_psnr(original, changed) == pytest.approx(10 * np.log10(255**2 / 5))


@pytest.mark.parametrize(
    "transform",
    [
        ImageOps.mirror,
        lambda photo: ImageOps.fit(photo, (150, 150)),
        lambda photo: ImageOps.pad(photo, (200, 200), color="grey"),
        lambda photo: ImageOps.pad(ImageOps.mirror(photo), (380, 150), color="black"),
    ],
)
def test_search_detects_transformed_watermark_with_corrected_p_value(transform):
    image = transform(mark_photo(Tints(), PHOTO, KEYS[1]))
    assert not detect_watermark(image, Tints(), KEYS[:2], (64, 64), search=False).is_detected
    detection = detect_watermark(image, Tints(), KEYS[:2], (64, 64))
    assert (detection.is_detected, detection.trigger) == (True, 1)
    uncorrected_p_value = binom.sf(detection.matching_bits - 1, 100, 0.5)
    assert detection.chance >= 2 * len(SEARCH_TRANSFORMS) * uncorrected_p_value


def test_corrected_p_value_is_conservative_on_unmarked_image():
    image = Image.fromarray(IMAGES[0])
    keys = sample_keys(1, "key", range(60))
    p_values = np.array(
        [detect_watermark(image, Tints(), key[None], (64, 64)).chance for key in keys]
    )
    assert (p_values < 0.2).mean() <= 0.3
