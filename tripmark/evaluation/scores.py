"""Storing each metric with its confidence interval, which only the scoring stages compute.

A score table is a data frame indexed by metric name, with the columns of `SCORE_COLUMNS`:

- `value`, `low`, `high`: the estimate and its 95 % interval over the test images.
- `image_count`: the number of test images behind the estimate.
- `absent_reason`: why `value` is NaN, or an empty string.
"""

import pandas as pd

from tripmark.evaluation.registry import REPORT_ONLY_PREFIXES
from tripmark.project import paths
from tripmark.project.atomic_write import read_versioned_json
from tripmark.project.schema import SamplerConfig
from tripmark.project.stage import StageContext

INTERVAL_COLUMNS = ["value", "low", "high"]
SCORE_COLUMNS = [*INTERVAL_COLUMNS, "image_count", "absent_reason"]
METRIC_GROUPS = ("specificity", "robustness", "stress", "quality", "latent_residual", "utility")


def write_scores(
    context: StageContext, group: str, image_table: pd.DataFrame, scores: pd.DataFrame
) -> None:
    """Write the per-image table, the score table and the DVC metrics of one metric group.

    Args:
        context: The running stage.
        group: One of `METRIC_GROUPS`, which is the stem of all three files.
        image_table: The raw values, with a row for each image and condition.
        scores: A score table whose names lack the group prefix. `absent_reason` is optional.
    """
    scores = scores.reindex(columns=SCORE_COLUMNS)
    scores["absent_reason"] = scores["absent_reason"].astype("str").fillna("")
    dvc_metrics = {
        name: value
        for name, value in scores["value"].dropna().items()
        if not f"{group}.{name}".startswith(REPORT_ONLY_PREFIXES)
    }
    context.write_metrics(group, dvc_metrics)
    image_table_path = context.create_temporary_path(paths.TABLES / f"{group}.parquet")
    image_table.to_parquet(image_table_path, index=False)
    scores_path = context.create_temporary_path(paths.INTERVALS / f"{group}.parquet")
    scores.add_prefix(f"{group}.", axis="index").rename_axis(None).to_parquet(scores_path)


def load_scores(*groups: str) -> pd.DataFrame:
    """Return the score table of `groups`, indexed by dotted names such as `specificity.asr`."""
    return pd.concat(pd.read_parquet(paths.INTERVALS / f"{group}.parquet") for group in groups)


def read_effective_sampler() -> SamplerConfig:
    """Return the sampler that produced the scores. A distilled editor overrides the params."""
    return SamplerConfig(**read_versioned_json(paths.EFFECTIVE_SAMPLER))
