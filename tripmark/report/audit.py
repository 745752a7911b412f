"""The audit's metrics, charts and HTML page."""

import json
from collections.abc import Mapping
from typing import Any, Self

import pandas as pd
from matplotlib.figure import Figure

from tripmark.audit.defences import DEFENCES, Defence
from tripmark.evaluation.rates import compute_mean_interval, compute_rates
from tripmark.evaluation.registry import RATE_NAMES
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.report import paper
from tripmark.report.charts import RATE_AXIS_LIMITS, plot_interval_curve
from tripmark.report.figures import to_png
from tripmark.report.labels import get_label
from tripmark.report.templates import render


class AuditReport:
    """The rates of an audit.

    Args:
        input_errors: The error table of the attacks on inputs, with `method` and `strength`.
        model_errors: The error table of retraining, with `steps`.
        scan_score: The scan's score, in [0, 1].
        threshold: The MSE below which an output counts as the target.
    """

    def __init__(
        self,
        input_errors: pd.DataFrame,
        model_errors: pd.DataFrame,
        scan_score: float,
        threshold: float,
    ) -> None:
        input_rates = _compute_rates_with_means(input_errors, threshold, "method", "strength")
        self._removal_rates = input_rates.loc["asr"]
        self._forgery_rates = input_rates.loc["ear"]
        model_rates = _compute_rates_with_means(model_errors, threshold, "steps")
        self._retraining_rates = model_rates.loc["asr"]
        self._clip_names = list(self._retraining_rates.filter(like="clip"))
        self._model_errors = model_errors
        self._scan_score = scan_score
        self._threshold = threshold

    @classmethod
    def load(cls, threshold: float) -> Self:
        """Load the outputs of the audit's earlier stages."""
        return cls(
            input_errors=pd.read_parquet(paths.AUDIT / "inputs.parquet"),
            model_errors=pd.read_parquet(paths.AUDIT / "model.parquet"),
            scan_score=json.loads((paths.AUDIT / "scan/score.json").read_bytes()),
            threshold=threshold,
        )

    def select_metrics(self) -> dict[str, Any]:
        """Return each method's result at its highest strength, so all runs have the same keys."""
        removal = self._removal_rates.sort_index().groupby("method").last()
        forgery = self._forgery_rates.sort_index().groupby("method").last()
        retraining = self._retraining_rates.iloc[-1].rename({"value": "asr"})
        return {
            "cleaned": removal.rename(columns={"value": "asr"})[["asr", "psnr"]].to_dict("index"),
            "copied": forgery["value"].to_dict(),
            "retrained": retraining.filter(["asr", "clip_dir"]).to_dict(),
            "scan": self._scan_score,
        }

    def plot_charts(self) -> dict[str, Figure]:
        """Plot the charts, by the stem of their PDF files."""
        return {"removal": self._plot_removal(), "retraining": self._plot_retraining()}

    def render_page(self, params: Params, charts: Mapping[str, Figure]) -> bytes:
        """Render the HTML page, with the result of `plot_charts`."""
        return render(
            "audit.html.jinja",
            params=params,
            is_miniature=paper.is_miniature(params),
            get_defence=_get_defence,
            threshold=self._threshold,
            image_count=self._model_errors["id"].nunique(),
            removal_rates=self._removal_rates,
            forgery_rates=self._forgery_rates,
            retraining_rates=self._retraining_rates,
            clip_names=self._clip_names,
            scan_score=self._scan_score,
            charts={name: to_png(chart) for name, chart in charts.items()},
            scan_image=(paths.AUDIT / "scan/picture.png").read_bytes(),
            target=(paths.TARGETS / "0.png").read_bytes(),
        )

    def _plot_removal(self) -> Figure:
        figure = Figure(figsize=(8, 3.5), layout="constrained")
        axes = figure.subplots()
        for method, rates in self._removal_rates.groupby("method", sort=False):
            plot_interval_curve(axes, rates.set_index("psnr"), _get_defence(str(method)).label)
        axes.set(xlabel="PSNR to the unmarked original (dB)", ylabel="Remaining ASR")
        axes.set(ylim=RATE_AXIS_LIMITS, xinverted=True)
        figure.legend(loc="outside right center", frameon=False)
        return figure

    def _plot_retraining(self) -> Figure:
        figure = Figure(figsize=(8, 3), layout="constrained")
        asr_axes, clip_axes = figure.subplots(1, 2)
        plot_interval_curve(asr_axes, self._retraining_rates, "ASR")
        asr_axes.set(xlabel="Steps on clean pairs", ylabel="Remaining ASR", ylim=RATE_AXIS_LIMITS)
        for name in self._clip_names:
            intervals = self._model_errors.groupby("steps")[name].apply(compute_mean_interval)
            plot_interval_curve(clip_axes, intervals.unstack(), get_label(name))
        clip_axes.set(xlabel="Steps on clean pairs", ylabel="Score of clean edits")
        clip_axes.legend(frameon=False)
        return figure


def _get_defence(name: str) -> Defence:
    return DEFENCES.get(name, Defence(get_label(name), "Strength"))


def _compute_rates_with_means(
    errors: pd.DataFrame, threshold: float, *group_columns: str
) -> pd.DataFrame:
    """Extend `compute_rates` with the mean PSNR and CLIP scores of each group."""
    rate_names = errors["input"].map(RATE_NAMES).rename("rate")
    group_keys = [rate_names, *(errors[name] for name in group_columns)]
    means = errors.filter(regex="psnr|clip").groupby(group_keys).mean().dropna(axis="columns")
    return compute_rates(errors, threshold, *group_columns).join(means)
