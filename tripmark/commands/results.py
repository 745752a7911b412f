"""Loading a run's metrics and per-image tables as data frames."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from tripmark.errors import TripmarkError
from tripmark.project import paths

if TYPE_CHECKING:
    import pandas as pd


def load_metrics(run: str | None = None) -> "pd.DataFrame":
    """Load each metric with its 95 % interval.

    Args:
        run: A DVC experiment or a Git revision. By default, the workspace.

    Returns:
        The columns `value`, `low` and `high`, indexed by dotted names such as `specificity.asr`.
    """
    return _read_parquet(paths.METRIC_INTERVALS, run)


def load_table(name: str, run: str | None = None) -> "pd.DataFrame":
    """Load a table with a row for each image and condition.

    Args:
        name: The stem of a file in `reports/tables`, such as "specificity".
        run: A DVC experiment or a Git revision. By default, the workspace.
    """
    return _read_parquet(paths.TABLES / f"{name}.parquet", run)


def _read_parquet(path: Path, run: str | None) -> "pd.DataFrame":
    import dvc.api  # These are slow to import, and `mark` needs none of them.
    import pandas as pd
    from dvc.exceptions import DvcException

    project_root = paths.find_project_root().resolve()
    try:
        if run is None:
            return pd.read_parquet(project_root / path)
        content = dvc.api.read(path.as_posix(), repo=str(project_root), rev=run, mode="rb")
    except (OSError, DvcException) as error:
        raise TripmarkError(f"Could not read {path} of {run or 'the workspace'}: {error}") from None
    return pd.read_parquet(io.BytesIO(content))
