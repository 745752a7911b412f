from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tripmark.data.parquet import read_head, write_batches
from tripmark.evaluation.generation import OutputGenerator, iter_full_batches
from tripmark.evaluation.stress_conditions import iter_unaltered_requests

pytestmark = pytest.mark.slow

ROW_COUNT = 70
IMAGES = np.random.default_rng(0).integers(256, size=(ROW_COUNT, 2, 2, 3), dtype=np.uint8)


class InvertingEditor:
    def __init__(self):
        self.image_count = 0

    def edit_mixed_sizes(self, images, instructions, ids):
        self.image_count += len(images)
        return [~image for image in images]


@pytest.fixture
def generate_outputs(tmp_path):
    """Return a function that edits clean and marked images, and returns the editor that it used."""
    pairs_path = tmp_path / "pairs.parquet"
    pairs = {
        "id": list(range(ROW_COUNT)),
        "trigger": [0] * ROW_COUNT,
        "edit_prompt": [""] * ROW_COUNT,
        "original_image": IMAGES,
        "marked_image": IMAGES // 2,
    }
    write_batches(pairs_path, [pairs])

    def generate(output_directory, row_count):
        editor = InvertingEditor()
        generator = OutputGenerator(tmp_path / "shards", pairs_path)
        create_requests = partial(iter_unaltered_requests, [pairs_path], condition="test")
        generator.generate("inverted", editor, create_requests, row_count)
        generator.join_shards(output_directory)
        return editor

    return generate


@given(st.lists(st.integers(1, 200), min_size=1, max_size=5))
def test_full_batches_preserve_rows_in_order(row_counts):
    id_groups = np.split(np.arange(sum(row_counts)), np.cumsum(row_counts)[:-1])
    batches = list(iter_full_batches({"id": list(ids), "image": -ids} for ids in id_groups))
    assert all(len(batch["id"]) == 128 for batch in batches[:-1])
    rows = [row for batch in batches for row in zip(batch["id"], batch["image"], strict=True)]
    assert rows == [(row_id, -row_id) for row_id in range(sum(row_counts))]


@pytest.mark.parametrize(("row_count", "image_count"), [(3, 6), (None, 140), (1000, 140)])
def test_progress_total_equals_image_count(
    generate_outputs, tmp_path, capsys, row_count, image_count
):
    assert generate_outputs(tmp_path / "outputs", row_count).image_count == image_count
    assert f" {image_count}/{image_count} " in capsys.readouterr().err


def test_generator_resumes_with_missing_shards_only(generate_outputs, tmp_path):
    generate_outputs(tmp_path / "first", ROW_COUNT)
    (tmp_path / "shards/inverted/1.parquet").unlink()
    assert generate_outputs(tmp_path / "second", ROW_COUNT).image_count == 140 - 128
    outputs = read_head([tmp_path / "second/inverted.parquet"], 140)["output"]
    np.testing.assert_equal(outputs, ~np.concatenate([IMAGES, IMAGES // 2]))
