"""The edit requests of the paper's tests: clean, marked, shuffled and distorted inputs.

A request is a batch with the columns `id`, `trigger`, `edit_prompt`, `input` (the input type) and
`image`. Any further column labels the condition, and is copied to the results.

`input_paths` are the Parquet files of one split: its pairs, and its marked images.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from tripmark.data.parquet import Batch, read_batches
from tripmark.images.distortions import Distortion
from tripmark.images.pixels import Pixels
from tripmark.project.seeds import create_rng

INPUT_COLUMNS = {
    "clean": "original_image",
    "marked": "marked_image",
    "other_key": "other_key_image",
}
"""The image column of each input type."""

ROW_COLUMNS = ("id", "trigger", "edit_prompt")


def make_request(
    batch: Batch, input_type: str, images: Pixels | list[Any] | None = None, **labels: object
) -> Batch:
    """Build an edit request for the rows of `batch`.

    Args:
        batch: Test rows with the columns of `ROW_COLUMNS`.
        input_type: The value of the `input` column, which selects the rate that a row counts in.
        images: One uint8 image for each row. By default, the column of `input_type` in `batch`.
        **labels: Further columns, each with one value for all rows.
    """
    request = {name: batch[name] for name in ROW_COLUMNS}
    for name, value in {"input": input_type, **labels}.items():
        request[name] = [value] * len(batch["id"])
    request["image"] = batch[INPUT_COLUMNS[input_type]] if images is None else images
    return request


def iter_requests(
    input_paths: Sequence[Path], input_type: str, limit: int | None = None
) -> Iterator[Batch]:
    """Yield requests for the first `limit` images of `input_type`, a key of `INPUT_COLUMNS`."""
    columns = [*ROW_COLUMNS, INPUT_COLUMNS[input_type]]
    for batch in read_batches(input_paths, columns, limit=limit):
        yield make_request(batch, input_type)


def iter_shuffled_requests(
    input_paths: Sequence[Path], seed: int, limit: int | None = None
) -> Iterator[Batch]:
    """Yield clean images with the instruction of another row, as a control for `clip_dir`."""
    columns = pq.read_table(input_paths[0], columns=["id", "edit_prompt"]).to_pydict()
    order = create_rng(seed, "shuffled").permutation(len(columns["id"]))
    instruction_by_id = {
        columns["id"][index]: columns["edit_prompt"][other_index]
        for index, other_index in zip(order, np.roll(order, 1), strict=True)
    }
    for request in iter_requests(input_paths, "clean", limit):
        yield request | {"edit_prompt": [instruction_by_id[row_id] for row_id in request["id"]]}


def iter_distorted_requests(
    distortions: Mapping[str, Distortion],
    input_paths: Sequence[Path],
    row_count: int,
    seed: int,
    unseen: bool = False,
) -> Iterator[Batch]:
    """Yield clean and marked inputs under each distortion, with a `strength` for each image.

    Args:
        distortions: The distortions by name.
        input_paths: The pairs and marked images of a split.
        row_count: How many rows to use, from the first.
        seed: The run's seed.
        unseen: Whether this is a stress test, whose names go in the `condition` column instead
            of `distortion`.
    """
    seed_label = "unseen" if unseen else "distortion"
    name_column = "condition" if unseen else "distortion"
    for batch in read_batches(input_paths, limit=row_count):
        for name, input_type in product(distortions, ("clean", "marked")):
            images = []
            strengths = []
            for row_id, image in zip(batch["id"], batch[INPUT_COLUMNS[input_type]], strict=True):
                rng = create_rng(seed, seed_label, name, input_type, row_id)
                distorted, strength = distortions[name](image, rng)
                images.append(distorted)
                strengths.append(strength)
            request = make_request(batch, input_type, np.stack(images), **{name_column: name})
            yield request | {"strength": strengths}
