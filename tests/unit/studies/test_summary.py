import numpy as np
import pytest
from scipy import stats

from tests.support.studies import list_runs, make_result, make_study
from tripmark.studies.summary import aggregate_over_seeds, build_runs_table, build_summary_table


def compute_bounds(values, margin):
    results = [make_result(None, {"psnr": value}, margin) for value in values]
    return aggregate_over_seeds(results, "psnr")[["low", "high"]].tolist()


def test_aggregate_over_seeds_adds_margins_in_quadrature():
    seed_interval = stats.ttest_1samp([28, 30, 35], 0).confidence_interval()
    assert compute_bounds([28, 30, 35], 0) == pytest.approx(seed_interval)
    assert compute_bounds([31, 31, 31], 2) == pytest.approx([29, 33])
    _, high = compute_bounds([28, 30, 35], 2)
    assert high == pytest.approx(31 + np.hypot(seed_interval.high - 31, 2))


def test_summary_table_shows_mean_above_published_value():
    runs = list_runs(make_study("losses"), seed_count=3)
    results = [make_result(run, {"specificity.asr": 0.2 * run.params.seed}) for run in runs]
    table = build_summary_table(results, ["specificity.asr", "quality.bit_accuracy"], "Miniature")
    assert table.values[:2].tolist() == [
        ["StegaStamp, denoising loss", "Miniature", "0.200 (0.000 to 0.697)", "n/a"],
        ["StegaStamp, denoising loss", "Paper", "0.624", "n/a"],
    ]


def test_runs_table_escapes_spreadsheet_formula():
    (run,) = list_runs(make_study("triggers", runs={"=1+1": {}}))
    assert build_runs_table([make_result(run, {})], [])["run"].tolist() == ["'=1+1"]
