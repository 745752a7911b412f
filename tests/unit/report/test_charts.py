import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tripmark.report.charts import (
    compute_binned_rates,
    plot_rates_by_strength,
    plot_validation_rates,
)
from tripmark.report.figures import to_pdf

RATES = {"asr": pd.Series({10: 0.25, 20: 1.0}), "ear": pd.Series({10: 0.0, 20: 0.0})}
ERRORS = pd.DataFrame({"id": range(10), "strength": range(9, -1, -1), "mse": [1] * 5 + [0] * 5})


def test_binned_rates_match_manual_calculation():
    rates = compute_binned_rates(ERRORS.assign(input="marked"), 0.1)
    assert rates.loc["asr", "value"].to_dict() == {0.5: 1, 2.5: 1, 4.5: 0.5, 6.5: 0, 8.5: 0}


def test_strength_chart_names_distortion_on_axis_without_title():
    errors = pd.concat([ERRORS.assign(input="marked"), ERRORS.assign(input="clean")])
    figure = plot_rates_by_strength(errors.assign(distortion="jpeg"), 0.1)
    (axes,) = figure.axes
    assert axes.get_xlabel() == "JPEG (quality)"
    assert axes.get_title() == figure.get_suptitle() == ""


def test_validation_chart_draws_wilson_intervals():
    (axes,) = plot_validation_rates(RATES, image_count=8).axes
    (asr_bars,) = axes.containers[0].lines[2]
    actual = np.array(asr_bars.get_segments())[..., 1]
    expected = [stats.binomtest(hits, 8).proportion_ci(method="wilson") for hits in (2, 8)]
    assert actual == pytest.approx(np.array(expected))


def test_pdf_bytes_are_independent_of_date(monkeypatch):
    pdfs = []
    for timestamp in ("1000000000", "2000000000"):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", timestamp)
        pdfs.append(to_pdf(plot_validation_rates(RATES, image_count=8)))
    assert pdfs[0] == pdfs[1]
