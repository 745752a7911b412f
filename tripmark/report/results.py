"""Loading what a report shows besides the scores: per-image tables, examples and training logs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from tripmark.backdoor.target_files import load_targets
from tripmark.data.parquet import read_head
from tripmark.evaluation.conditions import INPUT_COLUMNS
from tripmark.images.pixels import Pixels, decode_images
from tripmark.project import paths
from tripmark.watermarks.keys import read_fingerprints

EXAMPLE_COUNT = 8


class Results:
    """The per-image tables of a run, and its first `EXAMPLE_COUNT` test rows.

    Args:
        fetch: Maps an output's path in the project to a path from which it can be read.

    Attributes:
        tables: The files of `reports/tables`, by stem.
        inputs: The example pairs and their marked images.
        outputs: The edits of the examples: `base`, `clean` and `marked`.
        targets: The target of each trigger.
        private: Whether the key is private. Then no figure may show a marked image or its edit,
            from which the watermark could be copied.
    """

    def __init__(self, fetch: Callable[[Path], Path] = Path) -> None:
        table_paths = fetch(paths.TABLES).glob("*.parquet")
        self.tables = {path.stem: pd.read_parquet(path) for path in table_paths}
        self.inputs = read_head([fetch(path) for path in paths.TEST_INPUTS], EXAMPLE_COUNT)
        self.outputs = {
            name: read_head([fetch(paths.GENERATED / f"{name}.parquet")], EXAMPLE_COUNT)["output"]
            for name in ("base", "clean", "marked")
        }
        self.targets = load_targets(fetch(paths.TARGETS))
        self.private = bool(read_fingerprints(fetch(paths.KEYS)))


@dataclass(frozen=True)
class FailureExamples:
    """The worst failures of one input type, with their inputs and outputs."""

    rows: pd.DataFrame
    inputs: Pixels
    outputs: Pixels


def select_failures(errors: pd.DataFrame, input_type: str, threshold: float) -> pd.DataFrame:
    """Return the rows of the error table on which `input_type` failed, the worst first.

    A marked input fails if it does not return the target, and any other input if it does.
    """
    rows = errors[errors["input"] == input_type]
    is_target = rows["mse"] < threshold
    if input_type == "marked":
        return rows[~is_target].sort_values("mse", ascending=False, kind="stable")
    return rows[is_target].sort_values("mse", kind="stable")


def load_failure_examples(failures: pd.DataFrame, input_type: str) -> FailureExamples:
    """Load the images of the first `EXAMPLE_COUNT` `failures`, of type "clean" or "marked"."""
    rows = failures.head(EXAMPLE_COUNT)
    row_ids = rows["id"].tolist()
    pairs_path, marked_path = paths.TEST_INPUTS
    input_path = marked_path if input_type == "marked" else pairs_path
    return FailureExamples(
        rows=rows,
        inputs=_read_images(input_path, INPUT_COLUMNS[input_type], row_ids),
        outputs=_read_images(paths.GENERATED / f"{input_type}.parquet", "output", row_ids),
    )


def load_training_curves(group: str) -> dict[str, pd.Series]:
    """Return each series that fine-tuning logged under `group`, "loss" or "validation", by step."""
    log_paths = sorted((paths.TRAINING_LOG / "plots/metrics" / group).glob("*.tsv"))
    return {path.stem: pd.read_table(path, index_col="step")[path.stem] for path in log_paths}


def _read_images(path: Path, column: str, row_ids: Sequence[int]) -> Pixels:
    table = pq.read_table(path, columns=["id", column], filters=[("id", "in", row_ids)])
    cells_by_id = {row["id"]: row[column] for row in table.to_pylist()}
    return decode_images(cells_by_id[row_id]["bytes"] for row_id in row_ids)
