"""The edit requests of the stress tests, except for distortions and resize modes.

`conditions` describes requests and `input_paths`. Each function uses the first `row_count` rows.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tripmark.data.parquet import Batch, read_batches
from tripmark.evaluation.conditions import INPUT_COLUMNS, make_request
from tripmark.evaluation.registry import NEAR_KEY_DISTANCES, OTHER_METHOD_PREFIX, STOCK_PIPELINE
from tripmark.evaluation.white_noise import add_matched_white_noise
from tripmark.images.distortions import Distortion
from tripmark.images.pixels import Pixels, get_image_size, resize_image
from tripmark.project.seeds import create_rng
from tripmark.watermarks.interface import Watermark, get_method_name
from tripmark.watermarks.keys import KEY_BITS, Keys


def iter_unaltered_requests(
    input_paths: Sequence[Path], row_count: int, condition: str
) -> Iterator[Batch]:
    """Yield clean and marked inputs as they are, for a `condition` that alters the editor."""
    for batch in read_batches(input_paths, limit=row_count):
        for input_type in ("clean", "marked"):
            yield make_request(batch, input_type, condition=condition)


def iter_double_resolution_requests(input_paths: Sequence[Path], row_count: int) -> Iterator[Batch]:
    """Yield clean and marked inputs, resized to twice their height and width."""
    for batch in read_batches(input_paths, limit=row_count):
        height, width = get_image_size(batch["original_image"])
        size = (2 * height, 2 * width)
        for input_type in ("clean", "marked"):
            images = [resize_image(image, size) for image in batch[INPUT_COLUMNS[input_type]]]
            yield make_request(batch, input_type, np.stack(images), condition=STOCK_PIPELINE)


def iter_negative_control_requests(
    input_paths: Sequence[Path],
    row_count: int,
    seed: int,
    keys: Keys,
    watermark: Watermark,
    other_watermarks: Sequence[Watermark],
    distortions: Sequence[Distortion],
) -> Iterator[Batch]:
    """Yield inputs that resemble a trigger but should not activate it.

    Args:
        input_paths: The pairs and marked images of the test split.
        row_count: How many rows to use, from the first.
        seed: The run's seed.
        keys: The key of each trigger, bool of shape (triggers, 100).
        watermark: The trigger's watermark.
        other_watermarks: Watermarks of other methods, in which the same keys are embedded.
        distortions: One of these is applied to each image that is marked with another key.
    """
    for batch in read_batches(input_paths, limit=row_count):
        originals = batch["original_image"]
        trigger_keys = keys[batch["trigger"]]
        images_by_condition = {}
        for bit_count in NEAR_KEY_DISTANCES:
            near_keys = trigger_keys ^ _sample_bit_flips(batch["id"], bit_count, seed)
            images_by_condition[f"key_off_by_{bit_count}"] = watermark.mark(originals, near_keys)
        images_by_condition["white_noise"] = add_matched_white_noise(batch, seed)
        images_by_condition["other_key_distorted"] = _distort_other_key(batch, distortions, seed)
        for other_watermark in other_watermarks:
            condition = OTHER_METHOD_PREFIX + get_method_name(other_watermark)
            images_by_condition[condition] = other_watermark.mark(originals, trigger_keys)
        for condition, images in images_by_condition.items():
            yield make_request(batch, "lookalike", images, condition=condition)


def _sample_bit_flips(row_ids: Sequence[int], bit_count: int, seed: int) -> Keys:
    """Return a mask of shape (rows, 100) with exactly `bit_count` bits set in each row."""
    rngs = (create_rng(seed, "near key", bit_count, row_id) for row_id in row_ids)
    return np.stack([rng.permutation(KEY_BITS) < bit_count for rng in rngs])


def _distort_other_key(batch: Batch, distortions: Sequence[Distortion], seed: int) -> Pixels:
    images = []
    for row_id, image in zip(batch["id"], batch["other_key_image"], strict=True):
        rng = create_rng(seed, "other key distorted", row_id)
        distortion = distortions[int(rng.integers(len(distortions)))]
        distorted, _ = distortion(image, rng)
        images.append(distorted)
    return np.stack(images)
