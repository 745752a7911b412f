"""Rows of named tensors in safetensors shards, read from disk one row at a time."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from tripmark.data.prefetch import write_in_background

Tensors = dict[str, Tensor]
"""Named tensors whose first dimension is the row."""


def write_shards(directory: Path, batches: Iterable[Tensors]) -> None:
    """Create `directory`, and write each batch to a numbered shard in it."""
    directory.mkdir(parents=True)

    def write_shard(indexed_batch: tuple[int, Tensors]) -> None:
        shard_index, batch = indexed_batch
        contiguous = {name: values.cpu().contiguous() for name, values in batch.items()}
        save_file(contiguous, directory / f"{shard_index:05}.safetensors")

    write_in_background(write_shard, enumerate(batches))


class ShardedTensorDataset:
    """The rows that `write_shards` wrote to `directory`.

    A shard is mapped only while a row is copied, so memory use does not grow with the row count.
    """

    def __init__(self, directory: Path) -> None:
        self._paths = sorted(directory.glob("*.safetensors"))
        self._first_row_indices = np.cumsum([0, *map(_count_rows, self._paths)])

    def __len__(self) -> int:
        return self._first_row_indices[-1]

    def take(self, indices: Iterable[int]) -> Tensors:
        """Return the rows at `indices`, in that order, as `numpy.take` does."""
        rows = [self._read_row(index) for index in indices]
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    def read_column(self, name: str) -> Tensor:
        """Return the tensor `name` for all rows. It is loaded into memory, so it must be small."""
        return torch.cat([safe_open(path, "pt").get_tensor(name) for path in self._paths])

    def _read_row(self, index: int) -> Tensors:
        shard_index = self._first_row_indices.searchsorted(index, side="right") - 1
        offset = int(index - self._first_row_indices[shard_index])
        with safe_open(self._paths[shard_index], "pt") as shard:
            names = shard.offset_keys()
            return {name: shard.get_slice(name)[offset : offset + 1] for name in names}


def _count_rows(path: Path) -> int:
    with safe_open(path, "pt") as shard:
        first_name = shard.keys()[0]
        return shard.get_slice(first_name).get_shape()[0]
