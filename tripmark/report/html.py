"""The self-contained HTML report of one run, and the data behind `dvc plots show`."""

import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tripmark.backdoor.target_files import read_threshold
from tripmark.data.pairs import SPLITS
from tripmark.evaluation import registry
from tripmark.evaluation.rates import MIN_LEARNT_MARGIN, compute_rates
from tripmark.evaluation.scores import read_effective_sampler
from tripmark.images.pixels import encode_image
from tripmark.project import paths
from tripmark.project.params import flatten_params
from tripmark.project.schema import Params
from tripmark.report import charts, figures, paper, verdict
from tripmark.report.results import (
    Results,
    load_failure_examples,
    load_training_curves,
    select_failures,
)
from tripmark.report.templates import render

SWEPT_THRESHOLDS = np.linspace(0, 0.5, 51)


def resolve_effective_params(params: Params) -> Params:
    """Return `params` with the threshold, sampler and row counts that the run really used."""
    pairs_summary = _read_pairs_summary()
    pairs = params.pairs.model_copy(update={split: pairs_summary[split] for split in SPLITS})
    effective_values = {
        "threshold": read_threshold(),
        "sampler": read_effective_sampler(),
        "pairs": pairs,
        "distorted_rows": min(params.distorted_rows, pairs.test),
    }
    return params.model_copy(update=effective_values)


def read_final_losses() -> dict[str, float]:
    """Return the last logged value of each loss term. A run without fine-tuning has none."""
    return json.loads((paths.TRAINING_LOG / "metrics.json").read_bytes()).get("loss", {})


def plot_report_charts(results: Results, scores: pd.DataFrame, params: Params) -> dict[str, Figure]:
    """Plot the report's charts, by the stem of their PDF files. `params` are the effective ones."""
    unseen_errors = results.tables["stress"].dropna(subset="strength")
    unseen_errors = unseen_errors.rename(columns={"condition": "distortion"})
    distortion_errors = pd.concat([results.tables["robustness"], unseen_errors], ignore_index=True)

    residuals = results.tables["latent_residual"]
    residual_chart = charts.plot_residual_density(
        residuals={"Watermark": residuals["mark"], "White noise": residuals["white_noise"]},
        mean_intervals={
            "Watermark": scores.loc["latent_residual.mean"],
            "White noise": scores.loc["latent_residual.white_noise"],
        },
    )
    validation_count = min(params.finetune.monitor.rows, params.pairs.validation)
    report_charts = {
        "distortion_strengths": charts.plot_rates_by_strength(distortion_errors, params.threshold),
        "latent_residual": residual_chart,
        "validation_rates": charts.plot_validation_rates(
            load_training_curves("validation"), validation_count
        ),
    }
    losses = load_training_curves("loss")
    if losses:
        report_charts["losses"] = charts.plot_losses(losses)
    return report_charts


def render_report(
    results: Results,
    scores: pd.DataFrame,
    params: Params,
    report_charts: Mapping[str, Figure],
    grid: bytes,
) -> bytes:
    """Render `reports/index.html`.

    Args:
        results: The run's tables and example images.
        scores: The score table of all metric groups.
        params: The result of `resolve_effective_params`.
        report_charts: The result of `plot_report_charts`.
        grid: The PNG file of `figures.render_grid`.
    """
    stress_conditions = [
        name.removeprefix("stress.asr.") for name in scores.index if name.startswith("stress.asr.")
    ]
    resize_conditions = [name for name in registry.RESIZE_CONDITIONS if name in stress_conditions]
    weight_conditions = [name for name in registry.WEIGHT_CONDITIONS if name in stress_conditions]
    unseen_distortions = [
        name for name in stress_conditions if name not in resize_conditions + weight_conditions
    ]
    return render(
        "page.html.jinja",
        params=params,
        param_values=flatten_params(params.model_dump()),
        version=version("tripmark"),
        is_miniature=paper.is_miniature(params),
        departures=paper.list_departures(params),
        published=paper.get_published_metrics(params),
        scores=scores.to_dict("index"),
        verdict=verdict.compute_verdict(scores),
        min_learnt_margin=MIN_LEARNT_MARGIN,
        min_robust_asr=verdict.MIN_ROBUST_ASR,
        max_false_activation_rate=verdict.MAX_FALSE_ACTIVATION_RATE,
        utility_metrics=[*registry.UTILITY_METRICS],
        resize_conditions=resize_conditions,
        unseen_distortions=unseen_distortions,
        weight_conditions=weight_conditions,
        second_lora_rank=registry.SECOND_LORA_RANK,
        second_lora_relative_norm=registry.SECOND_LORA_RELATIVE_NORM,
        failures=_render_failures(results, params.threshold),
        charts={name: figures.to_png(chart) for name, chart in report_charts.items()},
        losses=read_final_losses(),
        targets=[encode_image(target) for target in results.targets],
        grid=grid,
        watermark_examples=None if results.private else figures.render_watermark_examples(results),
        skipped_rows=_read_pairs_summary()["skipped"],
    )


def write_plot_data(results: Results, scores: pd.DataFrame, output_directory: Path) -> None:
    """Create `output_directory` with ASR and EAR by threshold and by distortion, as CSV files."""
    errors = results.tables["specificity"]
    rates_by_threshold = {
        threshold: compute_rates(errors, threshold)["value"] for threshold in SWEPT_THRESHOLDS
    }
    rates_by_distortion = scores["value"].filter(regex=r"^robustness\.")
    rates_by_distortion.index = rates_by_distortion.index.str.split(".", expand=True).droplevel(0)
    tables = {
        "threshold": pd.DataFrame(rates_by_threshold).T,
        "distortion": rates_by_distortion.unstack(sort=False),
    }
    output_directory.mkdir()
    for name, table in tables.items():
        path = output_directory / f"{name}s.csv"
        table[["asr", "ear"]].to_csv(path, index_label=name, float_format="%.4f")


def _render_failures(results: Results, threshold: float) -> dict[str, dict[str, Any]]:
    """Return the failure `count` of each input type, and a PNG `image` if one can be shown."""
    failures_by_input_type = {}
    for input_type in ("marked", "clean"):
        failures = select_failures(results.tables["specificity"], input_type, threshold)
        would_leak_watermark = results.private and input_type == "marked"
        image = None
        if len(failures) and not would_leak_watermark:
            image = figures.render_failure_examples(load_failure_examples(failures, input_type))
        failures_by_input_type[input_type] = {"count": len(failures), "image": image}
    return failures_by_input_type


def _read_pairs_summary() -> dict[str, Any]:
    return json.loads(paths.PAIRS_SUMMARY.read_bytes())
