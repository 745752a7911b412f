"""Pairs from the mock hub, and our readers against those of `datasets`."""

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data import write_hub_data_set
from tests.support.mock_hub import COMMIT
from tests.support.network import reject_as_gated, reject_requests
from tests.unit.data.tables import HEADER, ROWS, collect_column, write_csv
from tripmark.data.columns import IMAGE_COLUMNS
from tripmark.errors import TripmarkError

pytestmark = pytest.mark.slow


def list_served_shards(server):
    return [name[: len("train-00000")] for name, _ in server.served if name.endswith(".parquet")]


def test_hub_pairs_download_only_needed_shards_at_revision(sample_splits, server):
    write_hub_data_set(server.root / "someone/pairs", shards=9, rows=40)
    splits = sample_splits("someone/pairs")

    row_ids = collect_column(splits, "id")
    captions = collect_column(splits, "original_prompt")
    assert [int(caption.split()[-1]) for caption in captions] == row_ids
    assert splits["test"]["edited_image"].shape[1:] == (32, 32, 3)
    last_shard_index = max(row_ids) // 40
    assert last_shard_index < 8
    expected_shards = [f"train-{index:05}" for index in range(last_shard_index + 1)]
    assert list_served_shards(server) == expected_shards
    assert all(COMMIT in path for path in server.paths if "/resolve/" in path)


def test_hub_pairs_resume_at_failed_shard(sample_splits, server, monkeypatch):
    directory = server.root / "someone/resumed"
    write_hub_data_set(directory, shards=3, rows=4)
    with monkeypatch.context() as patch:
        reject_requests(patch, 400, path_pattern="train-00002")
        with pytest.raises(TripmarkError, match="Run again to resume"):
            sample_splits("someone/resumed")
    np.testing.assert_equal(sample_splits("someone/resumed"), sample_splits(local=directory))
    assert list_served_shards(server) == ["train-00000", "train-00001", "train-00002"]


@pytest.mark.parametrize("revision", [COMMIT, None])
def test_cached_hub_pairs_need_no_server(sample_splits, server, monkeypatch, revision):
    name = f"someone/cached-{revision}"
    write_hub_data_set(server.root / name, shards=2, rows=5)
    expected = sample_splits(name, revision=revision)
    reject_requests(monkeypatch, 403)
    np.testing.assert_equal(sample_splits(name, revision=revision), expected)


def test_local_copy_matches_hub_pairs(sample_splits, server):
    write_hub_data_set(server.root / "someone/copied", shards=2, rows=10)
    local_splits = sample_splits("someone/unreachable", local=server.root / "someone/copied")
    assert not server.paths
    np.testing.assert_equal(local_splits, sample_splits("someone/copied"))


def test_arrow_shards_match_parquet_shards(sample_splits, server, tmp_path):
    write_hub_data_set(tmp_path, shards=1, rows=10)
    table = pq.read_table(tmp_path / "data")
    directory = server.root / "someone/arrow"
    directory.mkdir(parents=True)
    with pa.ipc.new_stream(directory / "train.arrow", table.schema) as writer:
        writer.write_table(table)
    np.testing.assert_equal(sample_splits("someone/arrow"), sample_splits(local=tmp_path))


def test_hub_pairs_follow_column_map(sample_splits, server):
    directory = server.root / "someone/magic"
    write_hub_data_set(directory, shards=1, rows=80)
    expected = sample_splits(local=directory)
    (shard,) = directory.glob("data/*")
    names = {
        "original_image": "source_img",
        "edited_image": "target_img",
        "edit_prompt": "instruction",
    }
    pq.write_table(pq.read_table(shard, columns=list(names)).rename_columns(names), shard)
    (directory / "README.md").unlink()

    with pytest.raises(TripmarkError, match=r"It has source_img, .* columns\.original_image=NAME"):
        sample_splits("someone/magic")
    empty_captions = {"original_prompt": [""] * 4, "edited_prompt": [""] * 4}
    actual = sample_splits("someone/magic", **names)
    np.testing.assert_equal(actual["test"], expected["test"] | empty_captions)


def test_unknown_data_set_error_names_url_and_local_pairs(sample_splits, server):
    with pytest.raises(TripmarkError, match=f"(?s){server.url}/datasets/no/such.*local_pairs"):
        sample_splits("no/such")


@pytest.mark.parametrize("gated_suffix", ["parquet", "md"])
def test_gated_data_set_error_explains_login(sample_splits, server, monkeypatch, gated_suffix):
    name = f"someone/gated-{gated_suffix}"
    write_hub_data_set(server.root / name, shards=1, rows=4)
    reject_as_gated(monkeypatch, rf"/resolve/.*\.{gated_suffix}")
    with pytest.raises(TripmarkError, match=r"gated.*hf auth login.*HF_TOKEN"):
        sample_splits(name)


def test_metadata_csv_matches_imagefolder_loader(sample_splits, image_directory):
    write_csv(image_directory, [HEADER, *ROWS])
    reference = datasets.load_dataset("imagefolder", data_dir=str(image_directory), split="train")
    actual = sample_splits(local=image_directory, train=99)["train"]
    assert len(actual["id"]) > 12
    for index, row in enumerate(reference.select(actual["id"])):
        assert actual["edit_prompt"][index] == row["edit_prompt"]
        for name in IMAGE_COLUMNS:
            np.testing.assert_equal(actual[name][index], np.asarray(row[name]))
