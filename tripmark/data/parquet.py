"""Parquet files with image columns, written and read one batch at a time.

On disk an image is a struct of `bytes` and `path`, as in the hub's data sets.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from tqdm import tqdm

from tripmark.data.prefetch import write_in_background
from tripmark.images.pixels import decode_images, encode_image, map_in_threads

Batch = dict[str, Any]
"""Maps column names to lists, and image columns to (batch, height, width, 3) pixels."""
Row = dict[str, Any]
"""One pair under our column names. A source may add its `position`, and an `error` if invalid."""
Item = TypeVar("Item")

BATCH_ROW_COUNT = 128
IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def to_image_cell(file: bytes) -> dict[str, bytes | None]:
    """Wrap an encoded image in the struct of an image column."""
    return {"bytes": file, "path": None}


def iter_batches(items: Iterable[Item], size: int = BATCH_ROW_COUNT) -> Iterator[list[Item]]:
    """Yield lists of `size` items. The last may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def to_batch(rows: list[Row]) -> Batch:
    """Transpose `rows` into columns, and stack those whose name ends in "image"."""
    batch = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        batch[name] = np.stack(values) if name.endswith("image") else values
    return batch


def write_batches(path: Path, batches: Iterable[Batch]) -> None:
    """Write `batches` with the schema of the first. If there is none, no file is created."""
    path.parent.mkdir(parents=True, exist_ok=True)
    iterator = iter(batches)
    first_batch = next(iterator, None)
    if first_batch is None:
        return
    first_table = _to_table(first_batch)
    with pq.ParquetWriter(path, first_table.schema) as writer:
        writer.write_table(first_table)
        write_in_background(lambda batch: writer.write_table(_to_table(batch)), iterator)


def copy_rows(source: Path, mask: NDArray[np.bool_], destination: Path) -> None:
    """Copy the rows of `source` where `mask` is true, without decoding their images."""
    file = pq.ParquetFile(source, pre_buffer=False)
    start = 0
    with pq.ParquetWriter(destination, file.schema_arrow) as writer:
        for group_index in range(file.num_row_groups):
            table = file.read_row_group(group_index)
            group_mask = mask[start : start + len(table)]
            if group_mask.any():
                writer.write_table(table.filter(group_mask))
            start += len(table)


def join_files(sources: Sequence[Path], destination: Path) -> None:
    """Concatenate the rows of `sources`, which share one schema."""
    with pq.ParquetWriter(destination, pq.read_schema(sources[0])) as writer:
        for source in sources:
            writer.write_table(pq.ParquetFile(source).read())


def count_rows(path: Path) -> int:
    """Return the row count from the file's footer."""
    return pq.read_metadata(path).num_rows


def read_batches(
    paths: Sequence[Path],
    columns: Sequence[str] | None = None,
    size: int = BATCH_ROW_COUNT,
    limit: int | None = None,
    progress: str | None = None,
    skip: int = 0,
) -> Iterator[Batch]:
    """Yield batches with their images decoded.

    Args:
        paths: Files that hold different columns of the same rows. A batch merges their columns.
        columns: The columns to read, or None for all.
        size: The number of rows in each batch but the last.
        limit: The maximum number of rows to yield, or None for all.
        progress: The label of a progress bar, or None to show none.
        skip: The number of leading batches to skip without decoding.
    """
    files = [pq.ParquetFile(path, pre_buffer=False) for path in paths]
    remaining_count = min(files[0].metadata.num_rows, limit or np.inf)
    readers = [_iter_full_tables(file, columns, size) for file in files]
    with tqdm(total=remaining_count, desc=progress, disable=progress is None, unit="row") as bar:
        for tables in islice(zip(*readers, strict=True), skip, None):
            row_count = min(remaining_count, tables[0].num_rows)
            yield {
                name: _from_arrow(table[name][:row_count])
                for table in tables
                for name in table.column_names
            }
            bar.update(row_count)
            remaining_count -= row_count
            if not remaining_count:
                return


def read_head(paths: Sequence[Path], row_count: int) -> Batch:
    """Return at most the first `row_count` rows as one batch."""
    return next(read_batches(paths, size=row_count))


def _iter_full_tables(
    file: pq.ParquetFile, columns: Sequence[str] | None, row_count: int
) -> Iterator[pa.Table]:
    """Yield tables of exactly `row_count` rows, and then the remainder.

    Arrow may end a batch early at a row group's boundary, which would misalign the files.
    """
    pending = None
    for batch in file.iter_batches(row_count, columns=columns):
        table = pa.Table.from_batches([batch])
        pending = table if pending is None else pa.concat_tables([pending, table])
        if pending.num_rows >= row_count:
            yield pending[:row_count]
            pending = pending[row_count:]
    if pending:
        yield pending


def _to_table(batch: Batch) -> pa.Table:
    return pa.table({name: _to_arrow(values) for name, values in batch.items()})


def _to_arrow(values: Any) -> pa.Array:
    if isinstance(values, np.ndarray) and values.ndim == 4:
        values = [to_image_cell(file) for file in map_in_threads(encode_image, values)]
    return pa.array(values, IMAGE_TYPE if isinstance(values[0], dict) else None)


def _from_arrow(column: pa.ChunkedArray) -> Any:
    values = column.to_pylist()
    if column.type == IMAGE_TYPE:
        return decode_images(cell["bytes"] for cell in values)
    return values
