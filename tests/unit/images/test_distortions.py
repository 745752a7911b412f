from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.transform import ProjectiveTransform
from torchvision.transforms import functional

from tests.support.data import encode_image_file, make_pairs, make_params
from tripmark.images.distortions import (
    DISTORTIONS,
    create_unseen_distortions,
    create_waves_distortions,
)
from tripmark.images.pixels import decode_image, resize_image

(IMAGE,) = make_pairs(1)["original_image"]
RNGS = st.integers(0, 2**32).map(np.random.default_rng)


def distort(image, name, strength, rng):
    return np.asarray(DISTORTIONS[name].apply(Image.fromarray(image), strength, rng))


@given(st.sampled_from(list(DISTORTIONS)), st.sampled_from([(64, 64), (40, 96), (96, 40)]), RNGS)
def test_distortion_changes_pixels_but_preserves_size(name, size, rng):
    params = make_params()
    image = resize_image(IMAGE, size)
    distortions = create_waves_distortions(params.distortions)
    distortions |= create_unseen_distortions(params.custom)
    distortion = distortions[name]
    distorted, strength = distortion(image, rng)
    assert distortion.bounds[0] <= strength <= distortion.bounds[1]
    assert distorted.shape == image.shape
    assert (distorted != image).any()


@pytest.mark.parametrize(
    ("name", "strength", "oracle"),
    [
        ("rotation", 23.5, functional.rotate),
        ("brightness", 1.7, functional.adjust_brightness),
        ("contrast", 1.7, functional.adjust_contrast),
        ("jpeg", 30, lambda _, quality: decode_image(encode_image_file(IMAGE, quality=quality))),
    ],
)
def test_deterministic_distortion_matches_reference_library(name, strength, oracle):
    expected = np.asarray(oracle(Image.fromarray(IMAGE), strength))
    np.testing.assert_equal(distort(IMAGE, name, strength, None), expected)


@pytest.mark.parametrize(("resolution", "sigma"), [(256, 8), (64, 2)])
def test_blur_sigma_is_relative_to_256_px(resolution, sigma):
    (image,) = make_pairs(1, resolution)["original_image"]
    expected = gaussian_filter(image.astype(float), (sigma, sigma, 0), mode="nearest")
    assert np.abs(distort(image, "blur", 8, None) - expected).mean() < 1


@given(RNGS)
def test_erasing_zeroes_square_of_given_area(rng):
    erased = distort(np.full((256, 256, 3), 9, np.uint8), "erasing", 0.05, rng)
    assert (erased[..., 0] == 0).sum() == 57 * 57


@given(RNGS)
def test_resized_crop_of_half_area_spans_181_px(rng):
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[None, :, None], (256, 256, 3))
    assert np.ptp(distort(ramp, "resized_crop", 0.5, rng)) + 1 == 181


def test_noise_std_is_on_unit_range():
    noisy = distort(np.full((128, 128, 3), 128, np.uint8), "noise", 0.1, np.random.default_rng(0))
    assert noisy.std() == pytest.approx(25.5, rel=0.02)


def test_jpeg_qualities_are_integers_including_both_bounds():
    rng = np.random.default_rng(0)
    jpeg = replace(DISTORTIONS["jpeg"], bounds=[10, 12])
    assert {jpeg(IMAGE, rng)[1] for _ in range(50)} == {10, 11, 12}


def test_flips_match_array_reversal():
    np.testing.assert_equal(distort(IMAGE, "horizontal_flip", 1, None), IMAGE[:, ::-1])
    np.testing.assert_equal(distort(IMAGE, "vertical_flip", 1, None), IMAGE[::-1])


def test_webp_matches_pillow():
    expected = decode_image(encode_image_file(IMAGE, "WEBP", quality=30))
    np.testing.assert_equal(distort(IMAGE, "webp", 30, None), expected)


def test_only_downscaling_removes_one_pixel_stripes():
    stripes = np.tile(np.uint8([0, 200])[:, None], (64, 32, 3))
    assert distort(stripes, "downscaling", 0.5, None)[:, 8:-8] == pytest.approx(100, abs=2)
    assert np.ptp(distort(stripes, "upscaling", 2, None)[:, 8:-8]) > 80


@given(RNGS)
def test_perspective_moves_each_corner_by_strength(rng):
    """Each pixel stores its coordinates, so the transform can be estimated from the output."""
    y, x = np.mgrid[:250, :250]
    warped = distort(np.uint8(np.dstack([x, y, np.full_like(x, 255)])), "perspective", 0.1, rng)
    interior = np.s_[60:190:10, 60:190:10]
    source_points = warped[interior][..., :2].reshape(-1, 2)
    destination_points = np.dstack([x, y])[interior].reshape(-1, 2)
    transform = ProjectiveTransform.from_estimate(source_points + 1.0, destination_points + 0.5)
    corners = np.array([(0, 0), (250, 0), (250, 250), (0, 250)])
    assert np.linalg.norm(transform(corners) - corners, axis=1) == pytest.approx(25, abs=2)
