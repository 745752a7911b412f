import pytest

from tests.support.data import make_params
from tripmark.evaluation.registry import HEADLINE_METRICS, get_metric_range, list_metric_names


def test_metric_names_include_extensions():
    extension = {"mine": {"source": "custom.mine:mine"}}
    custom = {"distortions": extension, "losses": extension, "metrics": extension}
    added_names = set(list_metric_names(make_params({"custom": custom})))
    added_names -= set(list_metric_names(make_params()))
    assert added_names == {
        "stress.asr.mine",
        "stress.ear_of.mine",
        "losses.mine_backdoor",
        "losses.mine_clean",
        "utility.mine",
        "utility.base.mine",
        "utility.change.mine",
        "utility.shuffled.mine",
    }


def test_headline_metrics_are_registered():
    assert set(HEADLINE_METRICS.values()) <= set(list_metric_names(make_params()))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("robustness.jpeg.asr", (0, 1)),
        ("stress.lookalikes.white_noise", (0, 1)),
        ("specificity.mse", (0, None)),
        ("quality.psnr", (None, None)),
        ("utility.earth_tones", (None, None)),
    ],
)
def test_metric_range_limits_only_bounded_metrics(name, expected):
    assert get_metric_range(name) == expected
