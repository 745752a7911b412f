"""A study's statistics: each run's mean over seeds with its interval, and the published values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tripmark.evaluation.rates import compute_mean_interval
from tripmark.evaluation.registry import get_metric_range
from tripmark.project.params import set_params
from tripmark.report import paper
from tripmark.report.labels import format_number, get_label
from tripmark.studies.definition import Run
from tripmark.studies.tables import format_estimate

SPREADSHEET_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class RunResult:
    run: Run
    experiment: str
    metrics: pd.DataFrame | None
    """The `value`, `low` and `high` of each metric, by dotted name. None if the run failed."""

    def get_value(self, metric: str) -> float:
        """Return the value of `metric`, or NaN if the run failed or lacks it."""
        if self.metrics is None:
            return math.nan
        return self.metrics["value"].get(metric, math.nan)


def group_by_label(results: Sequence[RunResult]) -> dict[str, list[RunResult]]:
    """Group the results that differ only in their seed."""
    groups: dict[str, list[RunResult]] = {}
    for result in results:
        groups.setdefault(result.run.label, []).append(result)
    return groups


def aggregate_over_seeds(results: Sequence[RunResult], metric: str) -> pd.Series | None:
    """Return the mean `value` of `metric`, and the `low` and `high` of its 95 % interval.

    The seeds share their test images, so the margins over seeds and over images are independent,
    and add in quadrature. The result is None unless every seed has the metric.
    """
    rows = []
    for result in results:
        if result.metrics is None or metric not in result.metrics.index:
            return None
        rows.append(result.metrics.loc[metric])
    by_seed = pd.DataFrame(rows)
    mean = by_seed["value"].mean()
    bounds = by_seed[["low", "high"]].mean()
    if len(by_seed) > 1:
        seed_margin = compute_mean_interval(by_seed["value"])["high"] - mean
        image_margins = (bounds - mean).fillna(0)
        bounds = mean + np.hypot(image_margins, seed_margin) * [-1, 1]
    return pd.Series({"value": mean, **bounds.clip(*get_metric_range(metric))})


def compute_mean_metrics(results: Sequence[RunResult]) -> dict[str, Any]:
    """Return one run's means over seeds and their `intervals`, nested by metrics file and key."""
    content: dict[str, Any] = {
        "profile": results[0].run.params.profile,
        "seeds": [result.run.params.seed for result in results],
    }
    failed_seeds = _list_failed_seeds(results)
    if failed_seeds or results[0].metrics is None:
        return content | {"failed": failed_seeds}
    for metric in results[0].metrics.index:
        estimate = aggregate_over_seeds(results, metric)
        if estimate is None:
            continue
        value, *bounds = estimate.round(4).dropna().tolist()
        set_params(content, {metric: value})
        if bounds:
            set_params(content, {f"intervals.{metric}": bounds})
    return content


def build_summary_table(
    results: Sequence[RunResult], metrics: Sequence[str], source_label: str
) -> pd.DataFrame:
    """Build a table of strings, with a row for each run and one for its published values.

    `source_label` fills the "From" column of the measured rows. A run with a failed seed shows no
    mean, which would hide the failure.
    """
    rows = []
    for label, group in group_by_label(results).items():
        failed_seeds = ", ".join(map(str, _list_failed_seeds(group)))
        if failed_seeds:
            cells = [f"failed (seed {failed_seeds})"] * len(metrics)
        else:
            cells = [format_estimate(aggregate_over_seeds(group, metric)) for metric in metrics]
        rows.append([label, source_label, *cells])

        published = paper.get_published_metrics(group[0].run.params)
        if any(metric in published for metric in metrics):
            cells = [format_number(published.get(metric)) for metric in metrics]
            rows.append([label, "Paper", *cells])
    return pd.DataFrame(rows, columns=["Run", "From", *map(get_label, metrics)])


def build_runs_table(results: Sequence[RunResult], metrics: Sequence[str]) -> pd.DataFrame:
    """Build the CSV file's table, with a row for each run and seed."""
    rows = []
    for result in results:
        params = result.run.params
        label = result.run.label
        row = {
            "run": f"'{label}" if label.startswith(SPREADSHEET_FORMULA_PREFIXES) else label,
            "seed": params.seed,
            "profile": params.profile,
            "protocol": params.protocol,
            "experiment": result.experiment,
            "status": "failed" if result.metrics is None else "done",
        }
        row |= {metric: result.get_value(metric) for metric in metrics}
        published = paper.get_published_metrics(params)
        row |= {f"paper.{metric}": published[metric] for metric in metrics if metric in published}
        rows.append(row)
    return pd.DataFrame(rows)


def _list_failed_seeds(results: Sequence[RunResult]) -> list[int]:
    return [result.run.params.seed for result in results if result.metrics is None]
