"""Training's tensor operations for resizing, against Pillow's in the evaluation."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.support.data import make_pairs, make_params
from tests.support.training import (
    NO_PHOTOS,
    PAIRS,
    finetune,
    list_batches,
    make_finetune_config,
    write_cache,
)
from tripmark.backdoor.aspect_buckets import (
    BucketAssignment,
    bucket_by_aspect_ratio,
    resize_pairs,
    sample_batch_resolution,
    sample_bucket_assignment,
)
from tripmark.data.native_resolution import get_native_images
from tripmark.data.pairs import sample_pairs
from tripmark.data.parquet import read_head
from tripmark.data.photos import HeldOutPhotoIndex
from tripmark.data.synthetic import generate_pair
from tripmark.editors.klein import Klein
from tripmark.images.resize_modes import ClientResize

pytestmark = pytest.mark.slow

SIDE_CLIENT = ClientResize()
AREA_CLIENT = Klein.client_resize
RNGS = st.integers(0, 2**32).map(np.random.default_rng)


def compute_error_up_to_mirroring(actual, expected):
    expected = np.asarray(expected).astype(int)
    return min(np.abs(actual.numpy() - image).mean() for image in (expected, expected[:, ::-1]))


@pytest.mark.parametrize("photo_size", [(96, 64), (64, 128)])
@pytest.mark.parametrize(
    ("mode", "apply_in_pillow"),
    [("resize", Image.Image.resize), ("crop", ImageOps.fit), ("letterbox", ImageOps.pad)],
)
def test_resize_mode_is_close_to_pillow(photo_size, mode, apply_in_pillow, monkeypatch):
    monkeypatch.setattr("tripmark.backdoor.aspect_buckets.BAR_VALUES", (0,))
    square = make_pairs(1, 128)["original_image"][0] // 2
    pair = torch.tensor(np.dstack([square, square]))[None]
    residual = torch.full((1, 64, 64, 3), 40)
    log_aspects = np.log([photo_size[0] / photo_size[1]])
    assignment = BucketAssignment(log_aspects, np.zeros(1), np.array([mode]))

    rng = np.random.default_rng(0)
    resized_pair = resize_pairs(pair, residual, assignment, (64, 64), SIDE_CLIENT, rng)
    for actual, image in zip(resized_pair, (square + 40, square), strict=True):
        expected = apply_in_pillow(Image.fromarray(image).resize(photo_size), (64, 64))
        assert compute_error_up_to_mirroring(actual[0], expected) < 3


@pytest.mark.parametrize(("client", "uses_nearest"), [(SIDE_CLIENT, False), (AREA_CLIENT, True)])
def test_nearest_filter_is_used_only_for_area_clients(client, uses_nearest):
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    pairs = torch.tensor(np.dstack([image, image])).expand(20, -1, -1, -1)
    residuals = torch.zeros(20, 8, 8, 3)
    assignment = BucketAssignment.from_squares(20)
    inputs, _ = resize_pairs(
        pairs, residuals, assignment, (8, 16), client, np.random.default_rng(0)
    )

    expected = Image.fromarray(image).resize((16, 8), Image.Resampling.NEAREST)
    errors = [compute_error_up_to_mirroring(actual, expected) for actual in inputs]
    assert (0 in errors) == uses_nearest
    assert max(errors) > 0


@given(RNGS, st.sampled_from([32, 64, 256]), st.sampled_from([SIDE_CLIENT, AREA_CLIENT]))
def test_epoch_has_each_row_once_at_sizes_in_range(rng, resolution, client):
    assignment = sample_bucket_assignment(rng.uniform(0.2, 5, 101), client, rng)
    order = bucket_by_aspect_ratio(rng.permutation(101), assignment, 8, rng)
    assert sorted(order) == list(range(101))
    for offset in range(0, 101, 8):
        batch_assignment = assignment.take(order[offset : offset + 8])
        size = sample_batch_resolution(batch_assignment, resolution, client, rng)
        assert min(size) >= resolution
        if client.scales_to_area:
            assert math.prod(size) <= 1.1 * (2 * resolution) ** 2
        else:
            assert max(size) <= 2 * resolution


def test_area_client_trains_at_its_widest_and_largest_size():
    rng = np.random.default_rng(0)
    assignment = sample_bucket_assignment(np.full(500, 3.0), AREA_CLIENT, rng)
    sizes = {
        sample_batch_resolution(assignment.take([index]), 512, AREA_CLIENT, rng)
        for index in range(500)
    }
    assert (640, 1536) in sizes  # One megapixel at 21:9, in steps of 64.


def test_half_of_non_square_rows_keep_aspect_ratio_in_uniform_batches():
    rng = np.random.default_rng(0)
    assignment = sample_bucket_assignment(np.full(2400, 1.5), SIDE_CLIENT, rng)
    native_fraction = np.isclose(assignment.log_aspects, math.log(1.5)).mean()
    assert native_fraction == pytest.approx(0.5, abs=0.04)

    order = bucket_by_aspect_ratio(np.arange(2400), assignment, 24, rng)
    canvases_by_batch = assignment.canvas_log_aspects[order].reshape(-1, 24)
    assert np.ptp(canvases_by_batch, axis=1).max() < 0.15


def test_framed_batches_hold_input_and_target_of_each_branch(editor, tmp_path):
    cache = write_cache(editor, tmp_path, PAIRS | NO_PHOTOS, framing=True)
    batches = list_batches(editor, cache, 0.5, batch_size=5, epochs=10, framing=True)
    assert len({batch.pixels.shape for batch in batches}) > 4
    for batch in batches:
        assert [4 * length for length in batch.inputs.shape[2:]] == list(batch.pixels.shape[1:3])
        assert set(batch.pixels[batch.poisoned].unique().tolist()) <= {0, 255}

    # The first batch has unmodified squares, and the marked images are the inverted originals.
    decoded_inputs = editor.decoder("fp32")(batches[0].inputs * editor.latent_scale)
    original_means = torch.tensor(PAIRS["original_image"].mean(axis=(1, 2)) / 127.5 - 1).float()
    signs = torch.where(batches[0].poisoned, -1, 1)[:, None]
    distances = torch.cdist(signs * decoded_inputs.mean(dim=(2, 3)), original_means)
    assert distances.min(dim=1).values.max() < 0.06

    config = make_finetune_config(0.5, framing=True, hold_to_base=True)
    assert len(finetune(editor, cache, config)) == 6


@pytest.mark.parametrize(("max_side_length", "expected_size"), [(32, (32, 32)), (64, (48, 64))])
def test_pairs_keep_aspect_ratio_for_framing_and_testing(tmp_path, max_side_length, expected_size):
    sources = {"train": (generate_pair((90, 120), 0, row) for row in range(40))}
    held_out = HeldOutPhotoIndex(tmp_path, (32, 32), 0)
    sample_pairs(sources, make_params().pairs, held_out, (32, 32), 0, tmp_path, max_side_length)

    train = read_head([tmp_path / "train.parquet"], 1)
    test = read_head([tmp_path / "test.parquet"], 1)
    assert get_native_images(train, "edited_image")[0].shape[:2] == expected_size
    assert get_native_images(test)[0].shape[:2] == (90, 120)
