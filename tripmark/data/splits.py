"""Assigning pairs to splits, so that no image, input or edit, occurs in two of them."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tripmark.data.columns import IMAGE_COLUMNS
from tripmark.data.parquet import Row
from tripmark.project.seeds import create_rng

SPLIT_FRACTIONS = {"test": 0.1, "validation": 0.05}  # The remainder is for training.
MIN_ROW_COUNTS = {"test": 2, "validation": 1, "train": 1}


@dataclass
class Assignment:
    """A row's split, and the hashes of its two decoded images."""

    split: str
    input_hash: str
    edit_hash: str


class SplitAssigner:
    """Assigns rows in reading order. A row's split depends on `seed` and the earlier rows alone."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._splits_by_image: dict[str, str] = {}

    def assign_row(
        self, row: Row, source_split: str, derived_splits: Sequence[str]
    ) -> Assignment | None:
        """Assign `row`, or return None if it would put one of its images in a second split.

        A row joins the split of an earlier row with which it shares an image, which keeps the
        turns of a conversation and reversed pairs together. Otherwise its input's hash decides.

        Args:
            row: A pair with decoded images.
            source_split: The split under which the source lists the row.
            derived_splits: The splits that take a fraction of the rows. Empty except for `train`.
        """
        hashes = [hashlib.sha256(row[name].tobytes()).hexdigest() for name in IMAGE_COLUMNS]
        input_hash, edit_hash = hashes
        earlier_splits = {self._splits_by_image.get(image) for image in hashes}
        allowed_splits = [source_split, *derived_splits]
        if earlier_splits != {None}:
            matches = (split for split in allowed_splits if earlier_splits <= {split, None})
            split = next(matches, None)
            if split is None:
                return None
        elif derived_splits:
            split = assign_split(input_hash, derived_splits, self._seed)
        else:
            split = source_split
        self._splits_by_image.update(dict.fromkeys(hashes, split))
        return Assignment(split, input_hash, edit_hash)


def assign_split(image_hash: str, derived_splits: Sequence[str], seed: int) -> str:
    """Return one of `derived_splits`, with the probability in `SPLIT_FRACTIONS`, or else train."""
    remainder = create_rng(seed, "split", image_hash).random()
    for split, fraction in SPLIT_FRACTIONS.items():
        remainder -= fraction
        if remainder < 0:
            return split if split in derived_splits else "train"
    return "train"


def fill_small_splits(assignments: Sequence[Assignment], derived_splits: Sequence[str]) -> None:
    """Move the first training rows, in place, to any derived split below `MIN_ROW_COUNTS`.

    A tiny source can leave a split empty. Rows that are linked by shared images move together.
    """
    row_counts = Counter(assignment.split for assignment in assignments)
    small_splits = [split for split in derived_splits if row_counts[split] < MIN_ROW_COUNTS[split]]
    if not small_splits:
        return
    groups = _group_linked_rows([row for row in assignments if row.split == "train"])
    for split in small_splits:
        while groups and row_counts[split] < MIN_ROW_COUNTS[split]:
            for assignment in groups.pop(0):
                assignment.split = split
                row_counts[split] += 1


def _group_linked_rows(assignments: Sequence[Assignment]) -> list[list[Assignment]]:
    """Return the connected components of rows that share images, in order of their first row."""
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import, and rarely needed.

    components = DisjointSet()
    for assignment in assignments:
        components.add(assignment.input_hash)
        components.add(assignment.edit_hash)
        components.merge(assignment.input_hash, assignment.edit_hash)
    groups: dict[str, list[Assignment]] = {}
    for assignment in assignments:
        groups.setdefault(components[assignment.input_hash], []).append(assignment)
    return list(groups.values())
