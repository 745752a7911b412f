"""Splitting pairs, and what is stored for each row."""

import re
from itertools import combinations, pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import encode_image_file, write_hub_data_set
from tests.unit.data.tables import (
    ALL_ROWS,
    HEADER,
    ROWS,
    collect_column,
    get_row_indices,
    write_csv,
    write_png,
)
from tripmark.data.columns import IMAGE_COLUMNS
from tripmark.data.pairs import SPLITS
from tripmark.data.splits import SplitAssigner, assign_split, fill_small_splits
from tripmark.data.synthetic import EDITS
from tripmark.errors import TripmarkError
from tripmark.images.pixels import decode_image, resize_image

DERIVED_SPLITS = ["test", "validation"]


def assert_no_shared_image(splits):
    images_by_split = [
        {image.tobytes() for name in IMAGE_COLUMNS for image in batch[name]}
        for batch in splits.values()
    ]
    for first, second in combinations(images_by_split, 2):
        assert not first & second


def test_sample_pairs_writes_disjoint_seeded_splits(sample_splits):
    splits = sample_splits()
    assert [len(splits[split]["id"]) for split in SPLITS] == [8, 3, 4]
    assert len({image.tobytes() for image in collect_column(splits, "original_image")}) == 15
    np.testing.assert_equal(splits, sample_splits())
    assert splits["test"]["id"] != sample_splits(seed=1)["test"]["id"]


@pytest.mark.parametrize("row_count", [4, 20])
def test_sample_pairs_fills_every_split_from_small_source(sample_splits, tmp_path, row_count):
    write_hub_data_set(tmp_path, shards=1, rows=row_count)
    splits = sample_splits(local=tmp_path, **ALL_ROWS)
    assert len(collect_column(splits, "id")) == row_count
    assert len(splits["validation"]["id"]) >= 1
    assert len(splits["test"]["id"]) >= 2


@pytest.mark.parametrize("seed", range(3))
def test_split_of_row_is_independent_of_split_sizes(sample_splits, seed):
    small = sample_splits(seed=seed, train=5, test=9)
    large = sample_splits(seed=seed, train=40, test=3)
    assert small["train"]["id"] == large["train"]["id"][:5]
    assert small["test"]["id"][:3] == large["test"]["id"]
    assert small["validation"]["id"] == large["validation"]["id"]


def test_assign_split_gives_documented_fractions():
    splits = pd.Series([assign_split(str(index), DERIVED_SPLITS, 0) for index in range(4000)])
    expected = {"train": 0.85, "test": 0.1, "validation": 0.05}
    assert splits.value_counts(normalize=True).to_dict() == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("seed", range(4))
def test_rows_with_same_input_share_split(sample_splits, image_directory, seed):
    write_csv(image_directory, [HEADER, *ROWS, *ROWS])
    indices = get_row_indices(sample_splits(local=image_directory, seed=seed, **ALL_ROWS))
    for first, second in combinations(indices.values(), 2):
        assert not set(first) & set(second)


@pytest.mark.parametrize("relation", ["turns", "reversed", "same edit"])
def test_rows_linked_by_any_image_share_split(sample_splits, tmp_path, images, relation):
    rows = []
    for index, image in enumerate(images[:12]):
        versions = (image, 255 - image, image // 2)
        names = [f"{index}-{turn}.png" for turn in range(3)]
        first, second, third = names
        for name, version in zip(names, versions, strict=True):
            write_png(tmp_path / name, version)
        pairs = {
            "turns": pairwise(names),
            "reversed": [(first, second), (second, first)],
            "same edit": [(first, third), (second, third)],
        }[relation]
        rows += [[*pair, "edit"] for pair in pairs]
    write_csv(tmp_path, [HEADER, *rows])
    splits = sample_splits(local=tmp_path, **ALL_ROWS)
    assert_no_shared_image(splits)
    assert len(collect_column(splits, "id")) >= len(rows) - 1  # Validation takes only 3 rows.


@given(
    pairs=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=10, max_size=60),
    seed=st.integers(0, 99),
)
def test_split_assigner_puts_no_image_in_two_splits(pairs, seed):
    assigner = SplitAssigner(seed)
    assignments = {}
    for pair in pairs:
        row = dict(zip(IMAGE_COLUMNS, np.array(pair), strict=True))
        assignment = assigner.assign_row(row, "train", DERIVED_SPLITS)
        if assignment:
            assignments[pair] = assignment
    fill_small_splits(list(assignments.values()), DERIVED_SPLITS)
    assert pairs[0] in assignments
    for first, second in combinations(assignments, 2):
        if set(first) & set(second):
            assert assignments[first].split == assignments[second].split


@pytest.mark.parametrize("is_reversed", [False, True])
def test_image_in_user_test_split_is_excluded_from_training(
    sample_splits, image_directory, is_reversed
):
    test_rows = [[row[1], row[0], row[2]] if is_reversed else row for row in ROWS[:3]]
    write_csv(image_directory, [HEADER, *ROWS], name="train.csv")
    write_csv(image_directory, [HEADER, *test_rows], name="test.csv")
    indices = get_row_indices(sample_splits(local=image_directory, train=99))
    assert indices["test"] == [0, 1, 2]
    assert min(indices["train"] + indices["validation"]) == 3


@pytest.mark.parametrize("column", IMAGE_COLUMNS)
def test_transparent_pixels_are_stored_as_white(sample_splits, tmp_path, images, column):
    alpha = np.zeros((32, 32), np.uint8)
    alpha[8:24, 8:24] = 255
    rows = []
    for index, image in enumerate(images[:6]):
        write_png(tmp_path / f"{index}.png", image)
        write_png(tmp_path / f"{index}-cut.png", np.dstack([image, alpha]))
        names = [f"{index}-cut.png" if name == column else f"{index}.png" for name in IMAGE_COLUMNS]
        rows.append([*names, "change the background"])
    write_csv(tmp_path, [HEADER, *rows])
    stored = collect_column(sample_splits(local=tmp_path, **ALL_ROWS), column)
    np.testing.assert_equal(stored, np.where(alpha[..., None], images[:6], 255))


@pytest.mark.parametrize("is_reencoded", [False, True])
def test_image_among_test_photos_is_excluded_from_training(
    sample_splits, image_directory, tmp_path_factory, is_reencoded
):
    write_csv(image_directory, [HEADER, *ROWS])
    photo_directory = tmp_path_factory.mktemp("photos")
    for index in range(12):
        file_name = ROWS[index][index % 2]  # Inputs and edits alternate.
        image = decode_image(image_directory / file_name)
        if is_reencoded:
            content = encode_image_file(resize_image(image, (96, 96)), quality=95)
        else:
            content = encode_image_file(image, "PNG")
        (photo_directory / f"{index}.png").write_bytes(content)
    splits = sample_splits(local=image_directory, train=99, test=2, test_photos=photo_directory)
    del splits["test"]
    assert min(min(indices) for indices in get_row_indices(splits).values()) >= 12


def test_test_photos_replace_only_test_split(sample_splits, tmp_path, images):
    photos = images[:3] // 2
    for index, photo in enumerate(photos):
        write_png(tmp_path / f"{index}.PNG", photo)
    baseline = sample_splits()
    splits = sample_splits(test_photos=tmp_path)
    test = splits.pop("test")
    np.testing.assert_equal(splits, {split: baseline[split] for split in splits})
    assert sorted(map(bytes, test["original_image"])) == sorted(map(bytes, photos))
    for index, prompt in enumerate(test["edit_prompt"]):
        (edit,) = (edit for edit in EDITS if prompt in edit.instructions)
        expected = edit.apply(test["original_image"][index])
        np.testing.assert_equal(test["edited_image"][index], expected)
    with pytest.raises(TripmarkError, match="the test split has 1"):
        sample_splits(test_photos=tmp_path / "0.PNG")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (["gone.png", "1.jpg", "x"], "gone.png is not among the files"),
        (["../outside.png", "1.jpg", "x"], "outside.png is not among the files"),
        (["metadata.csv", "1.jpg", "x"], "metadata.csv: not a JPEG"),
        (["1.jpg", "1.jpg", " "], "no instruction"),
        (["1.jpg", "1.jpg", "nan"], "no instruction"),
        ([["1.jpg", "2.jpg"], "1.jpg", "x"], "expected one image, got a list of 2"),
        (["1.jpg", "1.jpg", "red", "not blue"], "more cells than headings"),
    ],
)
def test_invalid_rows_are_listed_up_to_limit(sample_splits, image_directory, row, reason):
    (image_directory.parent / "outside.png").write_bytes((image_directory / "1.jpg").read_bytes())
    write_csv(image_directory, [HEADER, row, *ROWS])
    assert len(collect_column(sample_splits(local=image_directory, **ALL_ROWS), "id")) == 22
    (skipped,) = sample_splits.skipped
    assert re.search(f"line 2: .*{reason}", skipped)

    write_csv(image_directory, [HEADER, row, row, *ROWS])
    with pytest.raises(TripmarkError, match="2 rows are unusable, over the limit of 5%"):
        sample_splits(local=image_directory, train=1000)
