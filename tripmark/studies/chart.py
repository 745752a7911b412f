"""A study's chart. It has no title, since a page or a paper supplies the caption."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas.api.types import is_numeric_dtype

from tripmark.project.params import get_param
from tripmark.report.charts import plot_interval_curve
from tripmark.report.labels import get_label
from tripmark.studies.definition import Chart
from tripmark.studies.experiments import INTERVAL_COLUMNS
from tripmark.studies.summary import RunResult, aggregate_over_seeds, group_by_label

MAX_PANELS_PER_ROW = 3
# In inches.
PANEL_SIZE = 2.3
MARGIN_SIZE = 0.7
CATEGORY_HEIGHT = 0.22
CATEGORY_LABEL_WIDTH = 1.5
# Labels are the user's text, in which a dollar sign does not start a formula.
LITERAL_TEXT: dict[Any, Any] = {"text.parse_math": False}


@rc_context(LITERAL_TEXT)
def plot_chart(chart: Chart, results: Sequence[RunResult]) -> Figure:
    """Plot a panel for each metric of `chart.y`, with the means and 95 % intervals of the tables.

    A non-numeric `chart.x` goes on the vertical axis, where long names fit.
    """
    groups = {
        label: group
        for label, group in group_by_label(results).items()
        if all(result.metrics is not None for result in group)
    }
    x_values = pd.Series(
        {label: _get_group_value(group, chart.x) for label, group in groups.items()}
    )
    series_values = pd.Series(
        {label: str(_get_group_value(group, chart.series)) for label, group in groups.items()}
    )
    is_categorical = not is_numeric_dtype(x_values)
    category_count = max(1, x_values.nunique())

    column_count = min(MAX_PANELS_PER_ROW, len(chart.y))
    row_count = math.ceil(len(chart.y) / column_count)
    width = MARGIN_SIZE + PANEL_SIZE * column_count
    panel_height = PANEL_SIZE
    if is_categorical:
        width += CATEGORY_LABEL_WIDTH
        panel_height = max(PANEL_SIZE, CATEGORY_HEIGHT * category_count)
    figure = Figure(figsize=(width, MARGIN_SIZE + panel_height * row_count), layout="constrained")

    for panel_index, metric in enumerate(chart.y):
        axes = figure.add_subplot(row_count, column_count, panel_index + 1)
        for series_name, members in series_values.groupby(series_values, sort=False):
            estimates = _build_estimate_table([groups[label] for label in members.index], metric)
            estimates.index = pd.Index(x_values[members.index])
            if is_categorical:
                _plot_categories(axes, estimates, str(series_name))
            else:
                plot_interval_curve(axes, estimates.sort_index(), str(series_name))
        if is_categorical:
            # Fixed limits keep the panels aligned when a run lacks one of the metrics.
            axes.set(xlabel=get_label(metric), ylim=(category_count - 0.5, -0.5))
            axes.tick_params(labelleft=panel_index % column_count == 0)
        else:
            axes.set(xlabel=get_label(chart.x), ylabel=get_label(metric))
        axes.grid(axis="y", color="0.92")
    if groups:
        handles, labels = axes.get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _build_estimate_table(groups: Sequence[Sequence[RunResult]], metric: str) -> pd.DataFrame:
    """Return a row of INTERVAL_COLUMNS for each group. It is NaN if the group lacks `metric`."""
    estimates = (aggregate_over_seeds(group, metric) for group in groups)
    rows: list[dict[str, float]] = [
        {} if estimate is None else estimate.to_dict() for estimate in estimates
    ]
    return pd.DataFrame(rows, columns=INTERVAL_COLUMNS, dtype=float)


def _plot_categories(axes: Axes, estimates: pd.DataFrame, label: str) -> None:
    values = estimates["value"]
    margins = [(values - estimates["low"]).abs(), (estimates["high"] - values).abs()]
    categories = estimates.index.map(str)
    axes.errorbar(values, categories, xerr=margins, label=label, fmt="o", markersize=3, capsize=2)


def _get_group_value(group: Sequence[RunResult], name: str) -> object:
    """Return a run's attribute or param `name`, or the mean over seeds of that metric."""
    run = group[0].run
    if name == "label":
        return run.label
    if name == "preset":
        # The label "paper" could be mistaken for the published values.
        return "the paper's recipe" if run.preset == "paper" else run.preset or "none"
    if name == "loss":
        return " + ".join(term for term, weight in run.params.loss if weight)
    try:
        return get_param(run.params, name)
    except AttributeError:
        return pd.Series([result.get_value(name) for result in group]).mean()
