import numpy as np
import pytest
import torch
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.commands import Tints
from tests.support.data import encode_image_file, make_pairs
from tripmark.data.parquet import write_batches
from tripmark.editors.klein import Klein
from tripmark.evaluation.registry import RESIZE_CONDITIONS
from tripmark.evaluation.resize_conditions import iter_resized_requests
from tripmark.images.resize_modes import ResizePolicy
from tripmark.watermarks.detection import detect_watermark
from tripmark.watermarks.keys import sample_keys

SIDE_POLICY = ResizePolicy(smallest=64, largest=128, step=4, min_side_length=16)
AREA_POLICY = ResizePolicy(
    smallest=64, largest=128, step=8, min_side_length=64, client=Klein.client_resize
)
KLEIN_4B_POLICY = ResizePolicy(512, 1024, step=16, min_side_length=64, client=Klein.client_resize)


@given(st.integers(1, 5000), st.integers(1, 5000), st.floats(16, 2048))
def test_any_photo_gets_valid_size(width, height, longer_side):
    photo = Image.new("1", (width, height))
    for policy in (AREA_POLICY, SIDE_POLICY):
        size = policy.compute_size(photo, longer_side)
        assert min(size) >= policy.min_side_length
        assert all(length % policy.step == 0 for length in size)
    if max(width, height) <= 2 * min(width, height) and longer_side >= 64:
        new_height, new_width = SIDE_POLICY.compute_size(photo, longer_side)
        assert new_width / new_height == pytest.approx(width / height, rel=0.1)


@pytest.mark.parametrize("photo_size", [(3000, 2000), (2000, 2000), (1800, 4200), (4032, 3024)])
def test_klein_size_matches_diffusers_pipeline(photo_size):
    photo = Image.new("1", photo_size)
    scaled = Flux2ImageProcessor._resize_to_target_area(photo, 1024 * 1024)
    expected_size = (scaled.height // 16 * 16, scaled.width // 16 * 16)
    longer_side = KLEIN_4B_POLICY.get_max_longer_side(photo)
    assert KLEIN_4B_POLICY.compute_size(photo, longer_side) == expected_size


def test_client_view_matches_nearest_exact():
    pixels = np.random.default_rng(0).integers(256, size=(321, 481, 3), dtype=np.uint8)
    view = AREA_POLICY.apply_all_modes(Image.fromarray(pixels))["client"]
    images = torch.tensor(pixels).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(images, (104, 152), mode="nearest-exact")
    np.testing.assert_array_equal(view, expected[0].permute(1, 2, 0))


@pytest.mark.parametrize(
    ("policy", "absent_conditions", "largest_size"),
    [(SIDE_POLICY, {"client"}, (84, 128)), (AREA_POLICY, set(), (104, 152))],
)
def test_resized_requests_carry_key_of_each_row(tmp_path, policy, absent_conditions, largest_size):
    keys = sample_keys(0, "key", range(2))
    photo = encode_image_file(np.full((200, 300, 3), 128, np.uint8))
    file = tmp_path / "test.parquet"
    write_batches(file, [make_pairs(2) | {"trigger": [1, 0], "original_photo": [photo, photo]}])
    requests = {
        (request["condition"][0], request["input"][0]): request["image"]
        for guided in (False, True)
        for request in iter_resized_requests([file], 2, 0, keys, Tints(), policy, guided)
    }

    expected_conditions = {*RESIZE_CONDITIONS, "other_key_framed"} - absent_conditions
    assert {condition for condition, _ in requests} == expected_conditions
    sizes = [requests[name, "clean"][0].shape[:2] for name in ("square", "smallest", "largest")]
    assert sizes == [(64, 64), (64, 96), largest_size]
    for (condition, input_type), images in requests.items():
        if condition == "centre_crop":  # It removes a third of this watermark's bits.
            continue
        detections = [
            detect_watermark(Image.fromarray(image), Tints(), keys, (64, 64)) for image in images
        ]
        expected_triggers = [1, 0] if input_type == "marked" else []
        assert [result.trigger for result in detections if result.is_detected] == expected_triggers
