"""The charts of a report. They have no title, since a page or a paper supplies the caption."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import norm

from tripmark.evaluation.rates import compute_rates, compute_wilson_interval
from tripmark.images.distortions import DISTORTIONS
from tripmark.report.figures import to_pdf
from tripmark.report.labels import get_label

PANELS_PER_ROW = 4
STRENGTH_BIN_COUNT = 5
RATE_AXIS_LIMITS = (-0.04, 1.04)


def write_chart_pdfs(charts: Mapping[str, Figure], output_directory: Path) -> None:
    """Create `output_directory`, and write each chart to it as `NAME.pdf`."""
    output_directory.mkdir()
    for name, chart in charts.items():
        (output_directory / f"{name}.pdf").write_bytes(to_pdf(chart))


def plot_interval_curve(axes: Axes, scores: pd.DataFrame, label: str) -> None:
    """Plot the `value` column of `scores` against its index, with bars from `low` to `high`."""
    below = (scores["value"] - scores["low"]).clip(lower=0)  # Rounding can make these negative.
    above = (scores["high"] - scores["value"]).clip(lower=0)
    axes.errorbar(
        scores.index,
        scores["value"],
        yerr=[below, above],
        label=label,
        marker="o",
        markersize=3,
        elinewidth=0.8,
        capsize=2,
    )


def plot_residual_density(
    residuals: Mapping[str, pd.Series], mean_intervals: Mapping[str, pd.Series] | None = None
) -> Figure:
    """Plot histograms of latent residuals with fitted normal curves, like the paper's Fig. 4.

    Args:
        residuals: The L2 distance of each image, by legend label.
        mean_intervals: The `low` and `high` of each mean, by the same labels, to draw as bands.
    """
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    distances = np.linspace(0, 1.1 * max(values.max() for values in residuals.values()), 500)
    for label, values in residuals.items():
        density = norm.pdf(distances, values.mean(), values.std())
        (curve,) = axes.plot(distances, density, label=label)
        axes.hist(values, bins=30, density=True, color=curve.get_color(), alpha=0.3)
        if mean_intervals:
            interval = mean_intervals[label]
            axes.axvspan(interval["low"], interval["high"], color=curve.get_color(), alpha=0.6)
    axes.axvline(0, color="black", linestyle="--", linewidth=1)
    axes.set(xlabel="L2 distance between latents", ylabel="Density")
    figure.legend(loc="outside upper center", ncols=len(residuals), frameon=False)
    return figure


def plot_rates_by_strength(errors: pd.DataFrame, threshold: float) -> Figure:
    """Plot ASR and EAR against `strength`, in a panel for each `distortion` of the error table.

    Distortions of constant strength are left out. If all are constant, the first is plotted.
    """
    groups = [(str(name), rows) for name, rows in errors.groupby("distortion", sort=False)]
    varying_groups = [(name, rows) for name, rows in groups if rows["strength"].nunique() > 1]
    panels = varying_groups or groups[:1]
    row_count = math.ceil(len(panels) / PANELS_PER_ROW)
    figure = Figure(figsize=(2.3 * PANELS_PER_ROW, 0.4 + 1.8 * row_count), layout="constrained")
    for panel_index, (name, rows) in enumerate(panels):
        axes = figure.add_subplot(row_count, PANELS_PER_ROW, panel_index + 1)
        for input_type, rate in (("marked", "asr"), ("clean", "ear")):
            rates = compute_binned_rates(rows[rows["input"] == input_type], threshold)
            plot_interval_curve(axes, rates.loc[rate], get_label(rate))
        unit = DISTORTIONS[name].unit if name in DISTORTIONS else "strength"
        axes.set(xlabel=f"{get_label(name)} ({unit})", ylim=RATE_AXIS_LIMITS)
        if panel_index % PANELS_PER_ROW == 0:
            axes.set(ylabel="Rate")
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def compute_binned_rates(errors: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Compute the rates in equal-count bins of `strength`, indexed by rate and mean strength."""
    strengths = errors["strength"]
    ranks = strengths.rank(method="dense") - 1
    bin_indices = ranks * STRENGTH_BIN_COUNT // strengths.nunique()
    mean_strengths = strengths.groupby(bin_indices.to_numpy()).transform("mean")
    return compute_rates(errors.assign(strength=mean_strengths), threshold, "strength").sort_index()


def plot_losses(losses: Mapping[str, pd.Series]) -> Figure:
    """Plot each loss term against the step, on a logarithmic axis if all values are positive."""
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    for name, values in losses.items():
        axes.plot(values, marker="o", markersize=2, label=name)
    if all((values > 0).all() for values in losses.values()):
        axes.set_yscale("log")
    axes.set(xlabel="Step", ylabel="Weighted loss")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def plot_validation_rates(rates: Mapping[str, pd.Series], image_count: int) -> Figure:
    """Plot the `rates` "asr" and "ear", measured on `image_count` images, against the step."""
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    for name in ("asr", "ear"):
        intervals = compute_wilson_interval(rates[name], image_count)
        plot_interval_curve(axes, intervals, get_label(name))
    axes.set(xlabel="Step", ylabel="Validation rate", ylim=RATE_AXIS_LIMITS)
    figure.legend(loc="outside right center", frameon=False)
    return figure
