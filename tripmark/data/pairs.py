"""Sampling a source of pairs into disjoint training, validation and test files."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tripmark.data.cells import to_image_file, to_text
from tripmark.data.columns import IMAGE_COLUMNS, TEXT_COLUMNS
from tripmark.data.invalid_rows import InvalidRowError, SkippedRowLog
from tripmark.data.native_resolution import encode_native_cells
from tripmark.data.pair_sources import Sources
from tripmark.data.parquet import Row, copy_rows, iter_batches, to_batch, write_batches
from tripmark.data.photos import HeldOutPhotoIndex
from tripmark.data.splits import (
    MIN_ROW_COUNTS,
    SPLIT_FRACTIONS,
    Assignment,
    SplitAssigner,
    fill_small_splits,
)
from tripmark.errors import TripmarkError, UnreadableImageError
from tripmark.images.pixels import Pixels, Size, decode_on_white, resize_image
from tripmark.project.schema import PairSettings

SPLITS = ("train", "validation", "test")


def sample_pairs(
    sources: Sources,
    settings: PairSettings,
    held_out: HeldOutPhotoIndex,
    size: Size,
    seed: int,
    output_directory: Path,
    max_side_length: int = 0,
) -> None:
    """Write the first rows of each split to SPLIT.parquet, and their counts to summary.json.

    A row's `id` is its index in its source.

    Args:
        sources: The rows, from `open_pairs`.
        settings: The `pairs` block, with the maximum row count of each split.
        held_out: The user's test photos. If there are any, they replace the test split.
        size: Images are resized to this (height, width), without keeping their aspect ratio.
        seed: Determines the splits.
        output_directory: Where to write.
        max_side_length: If this exceeds `size`, training images are also stored at their native
            aspect ratio, with a longer side of at most this many pixels.
    """
    selector = _PairSelector(sources, settings, held_out, seed)

    def to_stored_row(split: str, row: Row) -> Row:
        resized_images = {name: resize_image(row[name], size) for name in IMAGE_COLUMNS}
        return row | resized_images | encode_native_cells(row, split, size, max_side_length)

    combined_path = output_directory / "combined.parquet"
    rows = (to_stored_row(split, row) for split, row in selector.iter_selected_rows())
    write_batches(combined_path, map(to_batch, iter_batches(rows)))

    fill_small_splits(selector.assignments, selector.missing_splits)
    row_splits = np.array([assignment.split for assignment in selector.assignments], dtype=str)
    row_counts = {split: int((row_splits == split).sum()) for split in SPLITS}
    summary = row_counts | {"skipped": selector.skipped.reasons}
    counts_text = ", ".join(f"{split} {count:,}" for split, count in row_counts.items())
    print(f"{counts_text}, skipped {len(selector.skipped.reasons)}")
    if selector.excluded_count:
        print(f"{selector.excluded_count:,} rows are excluded: another split has their images.")

    for split, min_row_count in MIN_ROW_COUNTS.items():
        if row_counts[split] < min_row_count:
            raise TripmarkError(
                f"There are too few usable pairs: the {split} split has {row_counts[split]}, "
                f"expected at least {min_row_count}. Pairs that share an image stay in one split."
            )
        copy_rows(combined_path, row_splits == split, output_directory / f"{split}.parquet")
    combined_path.unlink()
    (output_directory / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")


def fetch_pairs(
    sources: Sources, settings: PairSettings, held_out: HeldOutPhotoIndex, seed: int
) -> None:
    """Download the shards that `sample_pairs` reads with the same arguments.

    The rows are decoded, because their splits decide how many shards are needed.
    """
    for _ in _PairSelector(sources, settings, held_out, seed).iter_selected_rows():
        pass


class _PairSelector:
    """Reads the sources until every split is full.

    Attributes:
        assignments: One for each selected row, in order.
        missing_splits: The splits that have no source, and are filled from `train`.
        excluded_count: The number of valid rows that would have leaked an image between splits.
    """

    def __init__(
        self, sources: Sources, settings: PairSettings, held_out: HeldOutPhotoIndex, seed: int
    ) -> None:
        # With test photos, the derived test rows still stay out of training, which is unchanged.
        self._derived_splits = [split for split in SPLIT_FRACTIONS if split not in sources]
        if held_out.files:
            sources = sources | {"test": held_out.iter_pairs(settings.test)}
        self._sources = sources
        self._held_out = held_out
        self._assigner = SplitAssigner(seed)
        self._remaining_counts = {split: getattr(settings, split) for split in SPLITS}
        self.assignments: list[Assignment] = []
        self.missing_splits = [split for split in SPLIT_FRACTIONS if split not in sources]
        self.skipped = SkippedRowLog(requested_count=sum(self._remaining_counts.values()))
        self.excluded_count = 0

    def iter_selected_rows(self) -> Iterator[tuple[str, Row]]:
        """Yield each selected row with its split, with images decoded at their native size."""
        with tqdm(desc="Pairs", total=self.skipped.requested_count) as progress:
            # Training rows come last, so that a shared image excludes them and not a test row.
            for source_split in (*SPLIT_FRACTIONS, "train"):
                for selection in self._select_from_source(source_split):
                    progress.update()
                    yield selection
        self.skipped.check_limit(self.skipped.read_count)

    def _select_from_source(self, source_split: str) -> Iterator[tuple[str, Row]]:
        target_splits = [source_split]
        derived_splits: Sequence[str] = ()
        if source_split == "train":
            target_splits += self.missing_splits
            derived_splits = self._derived_splits
        for row in _iter_valid_rows(self._sources.get(source_split, ()), self.skipped):
            assignment = self._assigner.assign_row(row, source_split, derived_splits)
            if assignment is None or self._is_test_photo_leak(row, assignment.split):
                self.excluded_count += 1
            elif assignment.split in target_splits and self._remaining_counts[assignment.split]:
                self._remaining_counts[assignment.split] -= 1
                self.assignments.append(assignment)
                yield assignment.split, row
            if not any(self._remaining_counts[split] for split in target_splits):
                return

    def _is_test_photo_leak(self, row: Row, split: str) -> bool:
        return split != "test" and any(row[name] in self._held_out for name in IMAGE_COLUMNS)


def _iter_valid_rows(source: Iterable[Row], skipped: SkippedRowLog) -> Iterator[Row]:
    for index, row in enumerate(source):
        skipped.read_count += 1
        try:
            decoded_row = _decode_row(row)
        except InvalidRowError as cause:
            skipped.add_row(row.get("position", f"row {index}"), cause)
        else:
            yield {"id": index} | decoded_row


def _decode_row(row: Row) -> Row:
    if "error" in row:
        raise InvalidRowError(row["error"])
    texts = {name: to_text(row.get(name), name) for name in TEXT_COLUMNS}
    if not texts["edit_prompt"]:
        raise InvalidRowError("no instruction")
    images = {name: _decode_image_cell(row[name], name) for name in IMAGE_COLUMNS}
    return texts | images


def _decode_image_cell(cell: Any, column: str) -> Pixels:
    if isinstance(cell, np.ndarray):
        return cell
    file = to_image_file(cell, column)
    try:
        return decode_on_white(file)
    except UnreadableImageError as cause:
        name = file.name if isinstance(file, Path) else column
        raise InvalidRowError(f"{name}: {cause}") from None
