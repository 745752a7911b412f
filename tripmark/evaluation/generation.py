"""Sampling the test outputs once. Every score is computed from the files written here."""

import gc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from tripmark.data.parquet import Batch, count_rows, iter_batches, join_files, write_batches
from tripmark.data.prefetch import prefetch_items, write_in_background
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.pixels import Size, resize_image
from tripmark.project.atomic_write import AtomicWriter
from tripmark.training.distributed import get_distributed_state

RequestFactory = Callable[[int], Iterable[Batch]]
"""A row count -> the requests for that many test rows, with equally many images for each row."""


def run_edit_batch(batch_editor: BatchEditor, request: Batch, size: Size | None = None) -> Batch:
    """Edit the images of `request`.

    Args:
        batch_editor: The editor and its sampler.
        request: A batch with the columns `id`, `image` and `edit_prompt`.
        size: The (height, width) to resize outputs to. Required if the images differ in size.

    Returns:
        `request` with an `output` column in place of `image` and `edit_prompt`.
    """
    result = dict(request)
    images = result.pop("image")
    instructions = result.pop("edit_prompt")
    outputs = batch_editor.edit_mixed_sizes(images, instructions, request["id"])
    if size:
        outputs = [resize_image(output, size) for output in outputs]
    result["output"] = np.stack(outputs)
    return result


def iter_full_batches(requests: Iterable[Batch]) -> Iterator[Batch]:
    """Merge `requests` in order, since on a GPU a short batch costs as much as a full one."""
    rows = (
        dict(zip(request, values, strict=True))
        for request in requests
        for values in zip(*request.values(), strict=True)
    )
    for batch_rows in iter_batches(rows):
        yield {name: [row[name] for row in batch_rows] for name in batch_rows[0]}


def release_unused_memory() -> None:
    """Release any editor that is no longer referenced. Call it before loading another."""
    gc.collect()  # Pipelines and modules contain reference cycles.
    torch.cuda.empty_cache()


class OutputGenerator:
    """Edits named sets of requests, resumably, and keeps no reference to an editor.

    Each batch is saved as a shard. Several processes divide the shards among themselves.

    Args:
        checkpoint_directory: Holds the shards. Those that exist are not sampled again.
        pairs_path: The test pairs, whose number limits every row count.
        output_size: The (height, width) to resize outputs to, if any.
        prefetch: Build the next requests in a thread. They must then not use the GPU, whose
            first calls are checked and captured process-wide.
    """

    def __init__(
        self,
        checkpoint_directory: Path,
        pairs_path: Path,
        output_size: Size | None = None,
        prefetch: bool = False,
    ) -> None:
        self._checkpoint_directory = checkpoint_directory
        self._max_row_count = count_rows(pairs_path)
        self._output_size = output_size
        self._prefetch = prefetch
        self._shard_paths: dict[str, list[Path]] = {}

    def generate(
        self,
        name: str,
        batch_editor: BatchEditor,
        create_requests: RequestFactory,
        row_count: int | None = None,
    ) -> None:
        """Edit the requests for `row_count` test rows, or for all, as the output set `name`."""
        state = get_distributed_state()
        row_count = min(row_count or self._max_row_count, self._max_row_count)
        images_per_row = sum(len(request["id"]) for request in create_requests(1))
        requests = create_requests(row_count)
        if self._prefetch:
            requests = prefetch_items(requests)
        shard_paths = self._shard_paths.setdefault(name, [])

        def iter_new_shards(progress_bar: tqdm) -> Iterator[tuple[Path, Batch]]:
            for shard_index, request in enumerate(iter_full_batches(requests)):
                shard_path = self._checkpoint_directory / name / f"{shard_index}.parquet"
                shard_paths.append(shard_path)
                is_local = shard_index % state.num_processes == state.process_index
                if is_local and not shard_path.exists():
                    yield shard_path, run_edit_batch(batch_editor, request, self._output_size)
                progress_bar.update(len(request["id"]))

        with tqdm(
            desc=f"Edit {name}",
            total=images_per_row * row_count,
            unit="image",
            disable=not state.is_main_process,
        ) as progress_bar:
            write_in_background(lambda shard: _write_shard(*shard), iter_new_shards(progress_bar))

    def join_shards(self, output_directory: Path) -> None:
        """Write `NAME.parquet` for each output set. Every process must have finished."""
        output_directory.mkdir()
        for name, shard_paths in self._shard_paths.items():
            join_files(shard_paths, output_directory / f"{name}.parquet")


def _write_shard(shard_path: Path, results: Batch) -> None:
    with AtomicWriter() as writer:
        write_batches(writer.create_temporary_path(shard_path), [results])
