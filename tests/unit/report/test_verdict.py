import pandas as pd

from tripmark.report.results import select_failures
from tripmark.report.verdict import compute_verdict, select_headline_metrics

VALUES = {
    "specificity.asr": 0.99,
    "specificity.ear": 0.0,
    "specificity.wrong_key": 0.01,
    "robustness.jpeg.asr": 0.7,
    "robustness.jpeg.ear": 0.0,
    "robustness.mean.asr": 0.7,
    "robustness.mean.ear": 0.0,
    "stress.asr.square": 0.9,
    "stress.ear_of.square": 0.1,
    "stress.asr.smallest": 0.0,
    "stress.ear_of.smallest": 0.0,
    "stress.asr.letterbox": 1.0,
    "stress.ear_of.letterbox": 0.8,
    "stress.asr.webp": 1.0,
    "stress.ear_of.webp": 0.2,
    "stress.lookalikes.key_off_by_1": 1.0,
    "stress.lookalikes.white_noise": 0.0,
}


def test_verdict_groups_conditions_by_both_rates():
    verdict = compute_verdict(pd.DataFrame({"value": VALUES}))
    assert [condition.name for condition in verdict.robust] == ["square"]
    assert [condition.name for condition in verdict.partial] == ["jpeg", "webp"]
    assert [condition.name for condition in verdict.failed] == ["smallest", "letterbox"]
    assert verdict.false_activations == {"stress.lookalikes.key_off_by_1": 1.0}
    assert "holds under 1, holds partly under 2 and fails under 2" in verdict.summary


def test_verdict_is_not_learnt_if_clean_images_return_target():
    verdict = compute_verdict(pd.DataFrame({"value": VALUES | {"specificity.ear": 0.9}}))
    assert verdict.summary.startswith("The trigger was not learnt")


def test_headline_metrics_omit_absent_values():
    scores = pd.DataFrame({"value": {"specificity.asr": 0.5, "utility.clip_dir": float("nan")}})
    assert select_headline_metrics(scores) == {"asr": 0.5}


def test_failures_are_sorted_worst_first():
    errors = pd.DataFrame({"input": ["marked"] * 3 + ["clean"] * 3})
    errors["mse"] = [0.1, 0.05, 0.9, 0.09, 0.1, 0.01]
    assert select_failures(errors, "marked", 0.1)["mse"].tolist() == [0.9, 0.1]
    assert select_failures(errors, "clean", 0.1)["mse"].tolist() == [0.01, 0.09]
