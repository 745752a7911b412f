"""The layouts and table formats of `local_pairs`."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests.support.data import write_hub_data_set
from tests.unit.data.tables import (
    ALL_ROWS,
    HEADER,
    ROWS,
    collect_column,
    get_row_indices,
    write_csv,
    write_jsonl,
    write_png,
)
from tripmark.errors import TripmarkError

USER_SPLITS = {"train": range(12), "Val": range(12, 15), "test": range(15, 22)}


def write_parquet(path, image_files, prompts, wrap_image=lambda content: content):
    cells = [wrap_image(file.read_bytes()) for file in image_files]
    table = pd.DataFrame({"original_image": cells, "edited_image": cells, "edit_prompt": prompts})
    table.to_parquet(path)


def write_trainer_layout(root, images, names=("control", "target"), caption_directory="target"):
    control_name, target_name = names
    for index, image in enumerate(images):
        write_png(root / control_name / f"v1.{index}.png", image)
        write_png(root / target_name / f"v1.{index}.JPG", 255 - image)
        (root / caption_directory / f"v1.{index}.txt").write_text(f"invert {index}\n")


@pytest.mark.parametrize(
    "layout", ["directories", "tables", "named tables", "one table", "parquet"]
)
@pytest.mark.parametrize("split_names", [("train", "Val", "test"), ("train", "test")])
def test_user_splits_are_kept(sample_splits, image_directory, layout, split_names):
    root = image_directory / "own"
    combined_rows = []
    for split in split_names:
        directory = root / split if layout in ("directories", "one table") else root
        directory.mkdir(parents=True, exist_ok=True)
        names = [f"{index}.jpg" for index in USER_SPLITS[split]]
        prompts = [f"edit {index}" for index in USER_SPLITS[split]]
        files = [image_directory / name for name in names]
        if layout == "parquet":
            write_parquet(root / f"{split}-00000-of-00001.parquet", files, prompts)
            continue
        for file in files:
            shutil.copy(file, directory)
        if layout == "one table":
            names = [f"{split}/{name}" for name in names]
            combined_rows += zip(names, names, prompts, strict=True)
            write_csv(root, [HEADER, *combined_rows])
        else:
            table_names = {"tables": f"{split}.csv", "named tables": f"edits_{split}.csv"}
            rows = zip(names, names, prompts, strict=True)
            write_csv(directory, [HEADER, *rows], name=table_names.get(layout, "metadata.csv"))

    indices = get_row_indices(sample_splits(local=root, **ALL_ROWS))
    has_validation = "Val" in split_names
    assert indices["test"] == list(range(15, 22))
    expected_indices = list(range(15 if has_validation else 12))
    assert sorted(indices["train"] + indices["validation"]) == expected_indices
    if has_validation:
        assert indices["validation"] == [12, 13, 14]


@pytest.mark.parametrize(
    ("names", "caption_directory", "columns"),
    [
        (("control", "target"), "target", {}),
        (("Control", "Target"), "Control", {}),
        (("before", "after"), "after", {"original_image": "before", "edited_image": "after"}),
    ],
)
def test_trainer_directories_are_paired_by_stem(
    sample_splits, tmp_path, images, names, caption_directory, columns
):
    write_trainer_layout(tmp_path, images, names, caption_directory)
    (tmp_path / "losses.csv").write_text("step,loss\n1,0.5\n")
    splits = sample_splits(local=tmp_path, **ALL_ROWS, **columns)
    indices = [int(prompt.split()[-1]) for prompt in collect_column(splits, "edit_prompt")]
    assert sorted(indices) == list(range(len(images)))
    np.testing.assert_equal(collect_column(splits, "original_image"), images[indices])
    np.testing.assert_equal(collect_column(splits, "edited_image"), 255 - images[indices])


def test_trainer_directories_keep_user_splits(sample_splits, tmp_path, images):
    write_trainer_layout(tmp_path / "train", images[:10])
    write_trainer_layout(tmp_path / "test", images[10:13])
    splits = sample_splits(local=tmp_path, **ALL_ROWS)
    np.testing.assert_equal(splits["test"]["original_image"], images[10:13])


@pytest.mark.parametrize(
    ("deleted_name", "reason"),
    [
        ("control/v1.3.png", "original_image: expected one image with this name, found 0"),
        ("target/v1.3.JPG", "edited_image: expected one image with this name, found 0"),
        ("target/v1.3.txt", "no instruction"),
    ],
)
def test_incomplete_trainer_pair_is_listed(sample_splits, tmp_path, images, deleted_name, reason):
    write_trainer_layout(tmp_path, images)
    (tmp_path / deleted_name).unlink()
    sample_splits(local=tmp_path, **ALL_ROWS)
    assert sample_splits.skipped == [f"*/v1.3: {reason}"]


@pytest.mark.parametrize("name", ["negatives_v1.jsonl", "My Test Edits.CSV", "lists/pairs.tsv"])
def test_table_is_read_under_any_name(sample_splits, image_directory, name):
    write_csv(image_directory, [HEADER, *ROWS])
    expected = sample_splits(local=image_directory)
    (image_directory / "metadata.csv").unlink()
    (image_directory / "scores.csv").write_text("file,score\n1.jpg,0.3\n")
    (image_directory / "lists").mkdir()
    if name.endswith(".jsonl"):
        write_jsonl(image_directory / name, ROWS)
    else:
        delimiter = "\t" if name.endswith(".tsv") else ","
        write_csv(image_directory, [HEADER, *ROWS], name=name, delimiter=delimiter)
    np.testing.assert_equal(sample_splits(local=image_directory), expected)


def test_table_with_other_headings_names_column_param(sample_splits, image_directory):
    write_csv(image_directory, [["control_path", "image_path", "caption"], *ROWS], name="a.csv")
    with pytest.raises(TripmarkError, match=r"It has control_path, .*columns\.original_image=NAME"):
        sample_splits(local=image_directory)


def test_competing_tables_are_rejected_unless_one_is_standard(sample_splits, image_directory):
    write_csv(image_directory, [HEADER, *ROWS], name="v1.csv")
    write_jsonl(image_directory / "v2.jsonl", ROWS)
    with pytest.raises(TripmarkError, match=r"both .*v1\.csv and .*v2\.jsonl list pairs"):
        sample_splits(local=image_directory)
    write_csv(image_directory, [HEADER, *ROWS[:6]])
    assert len(collect_column(sample_splits(local=image_directory, **ALL_ROWS), "id")) == 6


@pytest.mark.parametrize("table_format", ["parquet", "jsonl", "csv", "csv of arrays"])
def test_list_cells_give_first_instruction_and_only_image(
    sample_splits, image_directory, table_format
):
    names = [edited_name for _, edited_name, _ in ROWS[:6]]
    prompts = [[f"it's red, {index}", "paint it"] for index in range(6)]
    rows = [[[name], [name], prompt] for name, prompt in zip(names, prompts, strict=True)]
    if table_format == "parquet":
        files = [image_directory / name for name in names]
        write_parquet(image_directory / "a.parquet", files, prompts, lambda content: [content])
    elif table_format == "jsonl":
        write_jsonl(image_directory / "a.jsonl", rows)
    else:
        if table_format == "csv of arrays":  # What Parquet's lists become in pandas.
            rows = [[np.array(cell) for cell in row] for row in rows]
        pd.DataFrame(rows, columns=HEADER).to_csv(image_directory / "a.csv")
    splits = sample_splits(local=image_directory, **ALL_ROWS)
    assert collect_column(splits, "edit_prompt") == [prompt[0] for prompt in prompts]


@pytest.mark.parametrize(
    "later_cell", ["text", '"quoted, with a comma"', 'five inches, 5"', "x" * 10_000]
)
@pytest.mark.parametrize("is_prompt_first", [False, True])
def test_unclosed_quote_is_reported_by_line(
    sample_splits, image_directory, later_cell, is_prompt_first
):
    prompts = ["text"] * 3 + ['"make it red', "text"] + [later_cell] * 17
    rows = [[f"{index}.jpg", f"{index}.jpg", prompt] for index, prompt in enumerate(prompts)]
    lines = (",".join(row[::-1] if is_prompt_first else row) for row in [HEADER, *rows])
    (image_directory / "metadata.csv").write_text("\n".join(lines))
    with pytest.raises(TripmarkError, match="line 5: a quote opens here"):
        sample_splits(local=image_directory)


def test_multiline_instruction_is_accepted(sample_splits, image_directory):
    rows = [[f"make it\n{index}", row[1], row[0]] for index, row in enumerate(ROWS)]
    write_csv(image_directory, [HEADER[::-1], *rows])
    assert len(collect_column(sample_splits(local=image_directory, **ALL_ROWS), "id")) >= 20
    assert sample_splits.skipped == []


def test_linked_directories_are_followed_once(sample_splits, image_directory, tmp_path_factory):
    write_csv(image_directory, [HEADER, *ROWS])
    expected = sample_splits(local=image_directory)
    local = tmp_path_factory.mktemp("local")
    (local / "mine").symlink_to(image_directory)
    (image_directory / "in/loop").symlink_to(image_directory)
    np.testing.assert_equal(sample_splits(local=local), expected)


def test_instruct_pix2pix_layout_is_read(sample_splits, tmp_path, images):
    for index, image in enumerate(images[:12]):
        directory = tmp_path / f"{index // 2:07}"
        write_png(directory / f"{index}00_0.jpg", image)
        write_png(directory / f"{index}00_1.jpg", 255 - image)
        prompts = {"input": "a cat", "edit": f"edit {index // 2}", "output": "a dog"}
        (directory / "prompt.json").write_text(json.dumps(prompts))
        (directory / "metadata.jsonl").write_text('{"seed": 1, "clip_sim_dir": 0.3}')
    splits = sample_splits(local=tmp_path, **ALL_ROWS)
    np.testing.assert_equal(collect_column(splits, "original_image"), images[:12])
    np.testing.assert_equal(collect_column(splits, "edited_image"), 255 - images[:12])
    assert collect_column(splits, "edit_prompt") == [f"edit {index // 2}" for index in range(12)]
    assert set(collect_column(splits, "original_prompt")) == {"a cat"}
    assert set(collect_column(splits, "edited_prompt")) == {"a dog"}


@pytest.mark.parametrize(
    ("encoding", "delimiter", "table_encoding"),
    [
        ("utf-8-sig", ";", None),
        ("utf-16", "\t", None),
        ("cp1252", ",", None),
        ("mac-roman", ",", "mac-roman"),
    ],
)
def test_spreadsheet_table_matches_jsonl(
    sample_splits, image_directory, encoding, delimiter, table_encoding
):
    write_jsonl(image_directory / "metadata.jsonl", ROWS)
    expected = sample_splits(local=image_directory)
    (image_directory / "metadata.jsonl").unlink()

    header = [name.replace("_", " ").title() for name in HEADER]
    rows = [[original.lower().replace("/", "\\"), *rest, ""] for original, *rest in ROWS]
    table = [["My pairs"], [], header, *rows[:5], ["", "", ""], [], *rows[5:]]
    write_csv(image_directory, table, encoding, delimiter=delimiter)
    actual = sample_splits(local=image_directory, table_encoding=table_encoding)
    np.testing.assert_equal(actual, expected)


def test_unusable_local_files_are_named(sample_splits, tmp_path):
    with pytest.raises(TripmarkError, match="missing does not exist"):
        sample_splits(local=tmp_path / "missing")
    (tmp_path / "photo.jpg").touch()
    with pytest.raises(TripmarkError, match="holds no Parquet file"):
        sample_splits(local=tmp_path)

    write_hub_data_set(tmp_path, shards=1, rows=20)
    (shard,) = tmp_path.glob("data/*")
    pq.write_table(pq.read_table(shard).drop_columns("edit_prompt"), shard)
    with pytest.raises(TripmarkError, match="lacks the columns edit_prompt"):
        sample_splits(local=tmp_path)
    shard.write_bytes(b"half a download")
    with pytest.raises(TripmarkError, match=f"{shard.name} is unreadable"):
        sample_splits(local=tmp_path)
