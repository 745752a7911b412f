"""`tripmark compare`, as a data frame."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def compare(*experiments: str) -> "pd.DataFrame":
    """Compare runs by their params and headline metrics.

    Args:
        experiments: Experiment names, Git revisions, or "workspace". By default, the current
            commit's experiments (or HEAD, if it has none) and the workspace.

    Returns:
        A row for each run. The columns are the params that differ, and then each key of
        `reports/metrics/summary.json` with its 95 % interval: `asr`, `asr_low`, `asr_high` and so
        on. A metric is NaN if the run lacks it, or if its params changed after it was computed.
    """
    # pandas and DVC are slow to import, and most of the API needs neither.
    from tripmark.studies.comparison import build_comparison_frame, load_run_records

    return build_comparison_frame(load_run_records(experiments))
