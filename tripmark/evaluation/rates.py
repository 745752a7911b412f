"""The rates at which the editor returns a target, and the 95 % intervals of all metrics.

An error table has a row for each output, with its raw `mse`, so that the threshold can change
without sampling again. `scores` describes the score tables that are computed from it.
"""

from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from tripmark.backdoor.target_files import load_targets
from tripmark.data.parquet import Batch, read_batches
from tripmark.evaluation.registry import MEAN_DISTORTION, RATE_NAMES, WEIGHT_CONDITIONS
from tripmark.images.metrics import compute_mse
from tripmark.images.pixels import Pixels, get_image_size, resize_image

UPPER_QUANTILE = 0.975
MIN_LEARNT_MARGIN = 0.5  # ASR minus EAR


def compute_target_mse(results: Iterable[Batch], targets: Pixels) -> pd.DataFrame:
    """Build an error table: replace each `output` by its MSE to the targets, on [-1, 1].

    Args:
        results: Batches with the columns `input`, `trigger` and `output`.
        targets: The target of each trigger, uint8 of shape (triggers, height, width, 3).

    Returns:
        The other columns, and two more. `mse` is to the trigger's target for a marked input, and
        to the nearest target otherwise. `other_mse` is to the nearest target that differs from
        the trigger's, and infinite if there is none.
    """
    size = get_image_size(targets)
    tables = []
    for batch in results:
        outputs = np.stack([resize_image(output, size) for output in batch["output"]])
        mses = np.stack([compute_mse(outputs, target) for target in targets], axis=1)
        trigger_mses = mses[np.arange(len(mses)), batch["trigger"]]
        table = pd.DataFrame({name: values for name, values in batch.items() if name != "output"})
        table["mse"] = np.where(table["input"] == "marked", trigger_mses, mses.min(axis=1))
        table["other_mse"] = np.where(mses == trigger_mses[:, None], np.inf, mses).min(axis=1)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def compute_error_table(output_paths: Iterable[Path], targets_directory: Path) -> pd.DataFrame:
    """Apply `compute_target_mse` to the outputs in Parquet files, in the given order."""
    batches = (
        batch
        for path in output_paths
        for batch in read_batches([path], progress=f"Score {path.stem}")
    )
    return compute_target_mse(batches, load_targets(targets_directory))


def compute_wilson_interval(rates: pd.Series, image_counts: ArrayLike) -> pd.DataFrame:
    """Return `value`, `low` and `high` for `rates` in [0, 1], measured on `image_counts` images."""
    counts = np.asarray(image_counts)
    z = ndtri(UPPER_QUANTILE)
    center = rates + z**2 / (2 * counts)
    margin = z * (rates * (1 - rates) / counts + (z / (2 * counts)) ** 2) ** 0.5
    denominator = 1 + z**2 / counts
    low = (center - margin) / denominator
    high = (center + margin) / denominator
    return pd.DataFrame({"value": rates, "low": low, "high": high}).clip(0, 1)


def compute_rates(errors: pd.DataFrame, threshold: float, *group_columns: str) -> pd.DataFrame:
    """Compute the fraction of outputs whose `mse` is below `threshold` (Eq. 8 and Eq. 9).

    The interval is Wilson's, over distinct images. With several outputs for each image, it is
    conservative.

    Args:
        errors: An error table.
        threshold: The MSE below which an output counts as the target.
        *group_columns: Further columns of `errors` to group by.

    Returns:
        `value`, `low`, `high` and `image_count`, indexed by `rate` and then by `group_columns`.
    """
    trials = errors.assign(
        rate=errors["input"].map(RATE_NAMES), is_target=errors["mse"] < threshold
    )
    groups = trials.groupby(["rate", *group_columns], sort=False)
    image_counts = groups["id"].nunique()
    rates = compute_wilson_interval(groups["is_target"].mean(), image_counts)
    return rates.assign(image_count=image_counts)


def is_learnt(rates: Mapping[str, float] | pd.Series) -> bool:
    """Return whether `rates["asr"]` exceeds `rates["ear"]` by at least `MIN_LEARNT_MARGIN`."""
    return rates["asr"] - rates["ear"] >= MIN_LEARNT_MARGIN


def compute_mean_interval(values: pd.Series) -> pd.Series:
    """Return the mean of `values` and Student's interval, as `value`, `low` and `high`."""
    mean = values.mean()
    margin = stdtrit(values.count() - 1, UPPER_QUANTILE) * values.sem()
    return pd.Series({"value": mean, "low": mean - margin, "high": mean + margin})


def compute_mean_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Return a score table with the mean of each column of `table`. NaN cells are skipped."""
    scores = table.apply(compute_mean_interval).T
    return scores.assign(image_count=table.count())


def compute_specificity_scores(errors: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Return the score table of undistorted inputs, with rates by key if there are several keys."""
    marked = errors[errors["input"] == "marked"]
    tables = [compute_mean_scores(marked[["mse"]]), compute_rates(errors, threshold)]
    if marked["trigger"].nunique() > 1:
        rates_by_key = compute_rates(marked, threshold, "trigger").sort_index()
        tables.append(_flatten_index(rates_by_key, "asr_by_key.{group}"))
        wrong_target_rate = compute_rates(marked.assign(mse=marked["other_mse"]), threshold)
        tables.append(wrong_target_rate.set_axis(["wrong_target"]))
    return pd.concat(tables)


def compute_robustness_scores(errors: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Return the score table of ASR and EAR under each `distortion`, and pooled over all."""
    errors = pd.concat([errors, errors.assign(distortion=MEAN_DISTORTION)], ignore_index=True)
    rates = compute_rates(errors, threshold, "distortion")
    order = list(product(("asr", "ear"), errors["distortion"].unique()))
    return _flatten_index(rates.loc[order], "{group}.{rate}")


def compute_stress_scores(errors: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Return the score table of each `condition`.

    `ear` pools the clean inputs of the unaltered editor, so it leaves out `WEIGHT_CONDITIONS`.
    """
    rates = compute_rates(errors, threshold, "condition")
    unaltered_editor_errors = errors[~errors["condition"].isin(list(WEIGHT_CONDITIONS))]
    tables = [
        _flatten_index(rates.loc[["asr"]], "asr.{group}"),
        compute_rates(unaltered_editor_errors, threshold).loc[["ear"]],
        _flatten_index(rates.loc[["lookalikes"]], "lookalikes.{group}"),
        _flatten_index(rates.loc[["ear"]], "ear_of.{group}"),
    ]
    return pd.concat(tables)


def _flatten_index(rates: pd.DataFrame, pattern: str) -> pd.DataFrame:
    """Replace each (rate, group) of the index by `pattern`, formatted with those two names."""
    return rates.set_axis([pattern.format(rate=rate, group=group) for rate, group in rates.index])
