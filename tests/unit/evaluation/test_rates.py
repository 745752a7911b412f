import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tripmark.evaluation.rates import (
    compute_mean_interval,
    compute_rates,
    compute_robustness_scores,
    compute_specificity_scores,
    compute_stress_scores,
    compute_target_mse,
)

THRESHOLD = 0.1


def make_flat_images(*pixel_values):
    return np.stack([np.full((2, 2, 3), value, np.uint8) for value in pixel_values])


def compute_values(compute_scores, errors):
    return compute_scores(errors.assign(id=errors.index), THRESHOLD)["value"].to_dict()


def test_specificity_matches_manual_calculation():
    # 51 levels are 0.4 on [-1, 1], so the MSE is 0.16 and a miss. On [0, 1] it would be a hit.
    results = {
        "input": ["marked"] * 3 + ["clean"] * 2 + ["other_key"],
        "trigger": [0] * 6,
        "output": make_flat_images(0, 51, 255, 255, 128, 51),
    }
    errors = compute_target_mse([results], make_flat_images(0, 255))
    expected = {"mse": 4.16 / 3, "asr": 1 / 3, "ear": 1 / 2, "wrong_key": 0}
    assert compute_values(compute_specificity_scores, errors) == pytest.approx(expected)


def test_mse_equal_to_threshold_is_miss():
    errors = pd.DataFrame({"input": ["marked"], "trigger": [0], "mse": [THRESHOLD]})
    assert compute_values(compute_specificity_scores, errors)["asr"] == 0


def test_specificity_scores_each_of_several_keys():
    outputs = make_flat_images(0, 0, 255, 0)
    results = {"input": ["marked"] * 4, "trigger": [0, 0, 1, 1], "output": outputs}
    errors = compute_target_mse([results], make_flat_images(0, 255))
    values = compute_values(compute_specificity_scores, errors)
    assert values["asr_by_key.0"] == 1
    assert values["asr_by_key.1"] == 0.5
    assert values["wrong_target"] == 0.25


def test_robustness_matches_manual_calculation():
    errors = pd.DataFrame(
        {
            "distortion": ["jpeg"] * 4 + ["blur"] * 4,
            "input": ["clean", "clean", "marked", "marked"] * 2,
            "mse": [1, 1, 0, 0, 0, 1, 1, 0],
        }
    )
    assert compute_values(compute_robustness_scores, errors) == {
        "jpeg.asr": 1,
        "blur.asr": 0.5,
        "mean.asr": 0.75,
        "jpeg.ear": 0,
        "blur.ear": 0.5,
        "mean.ear": 0.25,
    }


def test_stress_pools_ear_without_weight_conditions():
    rows = [
        ("webp", "marked", 0),
        ("webp", "marked", 1),
        ("webp", "clean", 1),
        ("webp", "clean", 1),
        ("flip", "marked", 1),
        ("flip", "clean", 0),
        ("noise", "lookalike", 0),
        ("int8", "marked", 0),
        ("int8", "clean", 0),
    ]
    errors = pd.DataFrame(rows, columns=["condition", "input", "mse"])
    assert compute_values(compute_stress_scores, errors) == {
        "asr.webp": 0.5,
        "asr.flip": 0,
        "asr.int8": 1,
        "ear": 1 / 3,
        "lookalikes.noise": 1,
        "ear_of.webp": 0,
        "ear_of.flip": 1,
        "ear_of.int8": 1,
    }


@given(st.integers(1, 2000), st.floats(0, 1))
def test_rate_interval_matches_scipy(image_count, fraction):
    hit_count = round(image_count * fraction)
    expected = stats.binomtest(hit_count, image_count).proportion_ci(method="wilson")
    row_ids = np.arange(image_count)
    errors = pd.DataFrame({"id": row_ids, "input": "marked", "mse": row_ids >= hit_count})
    asr = compute_rates(errors, THRESHOLD).loc["asr"]
    assert (asr["low"], asr["high"]) == pytest.approx(tuple(expected), abs=1e-9)
    assert asr["image_count"] == image_count


@given(st.integers(2, 200))
def test_mean_interval_matches_scipy(value_count):
    values = np.random.default_rng(value_count).normal(size=value_count)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    interval = compute_mean_interval(pd.Series(values))
    assert (interval["low"], interval["high"]) == pytest.approx(tuple(expected))
