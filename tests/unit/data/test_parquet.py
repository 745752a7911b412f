import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tripmark.data.parquet import iter_batches, read_batches, write_batches
from tripmark.data.shards import ShardedTensorDataset, write_shards

BATCH_SIZES = st.integers(1, 12)


@given(
    row_count=st.integers(1, 30),
    id_batch_size=BATCH_SIZES,
    image_batch_size=BATCH_SIZES,
    read_batch_size=BATCH_SIZES,
    limit=st.none() | BATCH_SIZES,
)
def test_read_batches_aligns_files_with_different_row_groups(
    tmp_path_factory, row_count, id_batch_size, image_batch_size, read_batch_size, limit
):
    rng = np.random.default_rng(row_count)
    images = rng.integers(256, size=(row_count, 3, 2, 3), dtype=np.uint8)
    directory = tmp_path_factory.mktemp("parquet")
    paths = [directory / "ids.parquet", directory / "images.parquet"]
    row_ids = list(range(row_count))
    write_batches(paths[0], ({"id": ids} for ids in iter_batches(row_ids, id_batch_size)))
    image_batches = ({"image": images[ids]} for ids in iter_batches(row_ids, image_batch_size))
    write_batches(paths[1], image_batches)

    batches = list(read_batches(paths, size=read_batch_size, limit=limit))
    assert [row_id for batch in batches for row_id in batch["id"]] == row_ids[:limit]
    for batch in batches:
        np.testing.assert_equal(batch["image"], images[batch["id"]])


@given(shard_size=BATCH_SIZES, indices=st.lists(st.integers(0, 39), min_size=1))
def test_sharded_dataset_takes_arbitrary_rows(tmp_path_factory, shard_size, indices):
    values = torch.arange(80.0).view(40, 2)
    directory = tmp_path_factory.mktemp("shards") / "rows"
    write_shards(directory, ({"values": shard} for shard in values.split(shard_size)))
    dataset = ShardedTensorDataset(directory)
    assert len(dataset) == 40
    assert dataset.take(indices)["values"].equal(values[indices])
