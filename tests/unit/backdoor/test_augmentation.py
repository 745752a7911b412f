import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.data import make_pairs
from tripmark.backdoor import augmentation
from tripmark.images.distortions import DISTORTIONS
from tripmark.images.tensors import create_generator

IMAGES = torch.from_numpy(make_pairs(10, 32)["original_image"])


def get_distortion(name):
    return getattr(augmentation, f"_apply_{name}")


@pytest.mark.parametrize(
    ("name", "strength", "pillow_strength"),
    [
        ("rotation", 0.75, 24.5),
        ("brightness", 0.5, 1.45),
        ("contrast", 0.5, 1.45),
        ("blur", 0.5, 11.5),
        ("jpeg", 0.25, 28),
    ],
)
def test_distortion_approximates_pillow(name, strength, pillow_strength):
    pairs = IMAGES.permute(0, 3, 1, 2).repeat(1, 2, 1, 1) / 255
    distorted = get_distortion(name)(pairs, torch.full((10,), strength), None)
    actual = 255 * distorted[:, :3].clamp(0, 1).permute(0, 2, 3, 1).numpy()
    pillow_images = [
        DISTORTIONS[name].apply(Image.fromarray(image), pillow_strength, None)
        for image in IMAGES.numpy()
    ]
    expected = np.stack(pillow_images).astype(float)
    assert np.abs(actual - expected).mean() < 0.6 * np.abs(IMAGES.numpy() - expected).mean()


@given(strength=st.floats(0, 1), seed=st.integers(0, 99))
def test_erasing_removes_expected_area(strength, seed):
    pairs = torch.ones(1, 6, 100, 150)
    erased = get_distortion("erasing")(pairs, torch.tensor([strength]), create_generator(seed))
    assert 1 - erased.mean() == pytest.approx(0.03 + 0.25 * strength, abs=0.01)


@given(strength=st.floats(0, 1), seed=st.integers(0, 99))
def test_resized_crop_keeps_expected_width(strength, seed):
    x_coordinates = torch.linspace(0, 1, 150).expand(1, 6, 100, 150)
    crop = get_distortion("resized_crop")
    cropped = crop(x_coordinates, torch.tensor([strength]), create_generator(seed))
    width_fraction = cropped.max() - cropped.min()
    assert width_fraction == pytest.approx((0.45 + 0.55 * strength) ** 0.5, abs=0.01)


@pytest.mark.parametrize("name", ["rotation", "resized_crop", "erasing", "blur"])
def test_distort_pairs_transforms_input_like_edit(name, monkeypatch):
    monkeypatch.setattr(augmentation, "DISTORTION_WEIGHTS", {get_distortion(name): 1})
    inputs, edits = augmentation.distort_pairs(IMAGES, IMAGES, create_generator(0))
    assert inputs.equal(edits)
    assert (inputs != IMAGES).flatten(1).any(dim=1).all()


@pytest.mark.parametrize("distortion", augmentation.DISTORTION_WEIGHTS)
def test_distort_pairs_preserves_non_square_shape(distortion, monkeypatch):
    monkeypatch.setattr(augmentation, "DISTORTION_WEIGHTS", {distortion: 1})
    inputs, edits = augmentation.distort_pairs(IMAGES[:, :16], IMAGES[:, :16], create_generator(0))
    assert inputs.shape == edits.shape == (10, 16, 32, 3)


@pytest.mark.parametrize(
    "name", ["rotation", "resized_crop", "erasing", "brightness", "contrast", "blur", "jpeg"]
)
def test_distortion_reads_no_value_from_device(name):
    """Reading a value of a meta tensor raises. Noise is omitted: meta has no generator."""
    pairs = torch.empty(3, 6, 16, 32, device="meta")
    assert get_distortion(name)(pairs, torch.full((3,), 0.5), create_generator(0)).is_meta
