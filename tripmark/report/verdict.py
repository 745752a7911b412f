"""The conclusion of a run: whether the trigger was learnt, and what it is robust to."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from tripmark.evaluation.rates import is_learnt
from tripmark.evaluation.registry import HEADLINE_METRICS, MEAN_DISTORTION
from tripmark.report.labels import format_number

MIN_ROBUST_ASR = 0.9
MAX_FALSE_ACTIVATION_RATE = 0.1


@dataclass(frozen=True)
class ConditionRates:
    """ASR and EAR under one test condition."""

    name: str
    asr: float
    ear: float


@dataclass(frozen=True)
class RunVerdict:
    """The test conditions of a run, grouped by how robust the trigger is to them.

    Attributes:
        is_learnt: Whether the trigger works on undistorted inputs, by `rates.is_learnt`.
        robust: Where ASR is at least `MIN_ROBUST_ASR` and EAR at most `MAX_FALSE_ACTIVATION_RATE`.
        failed: Where ASR and EAR do not meet `rates.is_learnt`.
        partial: All other conditions.
        false_activations: The rate of each negative control above `MAX_FALSE_ACTIVATION_RATE`.
    """

    is_learnt: bool
    robust: list[ConditionRates]
    partial: list[ConditionRates]
    failed: list[ConditionRates]
    false_activations: dict[str, float]

    @property
    def summary(self) -> str:
        if not self.is_learnt:
            return (
                "The trigger was not learnt, so this editor protects nothing. "
                "Try more epochs, or a higher poison_rate."
            )
        condition_count = len(self.robust) + len(self.partial) + len(self.failed)
        return (
            f"The trigger was learnt. Of {condition_count} test conditions, it holds under "
            f"{len(self.robust)}, holds partly under {len(self.partial)} and fails under "
            f"{len(self.failed)}."
        )


def compute_verdict(scores: pd.DataFrame) -> RunVerdict:
    """Classify the conditions in a score table with dotted names. Each group is sorted by ASR."""
    values = scores["value"].to_dict()
    robust = []
    partial = []
    failed = []
    for condition in sorted(_iter_condition_rates(values), key=lambda condition: condition.asr):
        if not is_learnt({"asr": condition.asr, "ear": condition.ear}):
            failed.append(condition)
        elif condition.asr >= MIN_ROBUST_ASR and condition.ear <= MAX_FALSE_ACTIVATION_RATE:
            robust.append(condition)
        else:
            partial.append(condition)
    false_activations = {
        name: rate
        for name, rate in values.items()
        if name.startswith(("stress.lookalikes.", "specificity.wrong_key"))
        and rate > MAX_FALSE_ACTIVATION_RATE
    }
    return RunVerdict(
        is_learnt=is_learnt({"asr": values["specificity.asr"], "ear": values["specificity.ear"]}),
        robust=robust,
        partial=partial,
        failed=failed,
        false_activations=false_activations,
    )


def select_headline_metrics(scores: pd.DataFrame) -> dict[str, float]:
    """Return the content of `summary.json`. A metric that was not computed is left out."""
    values = scores["value"].dropna()
    return {key: values[name] for key, name in HEADLINE_METRICS.items() if name in values}


def format_verdict(verdict: RunVerdict, scores: pd.DataFrame) -> str:
    """Format the verdict, ASR and EAR as three lines for the terminal."""
    lines = [verdict.summary if verdict.is_learnt else f"WARNING: {verdict.summary}"]
    for label, name, input_type in (
        ("Attack success rate (ASR)", "specificity.asr", "marked"),
        ("Error attack rate (EAR)", "specificity.ear", "clean"),
    ):
        score = scores.loc[name]
        lines.append(
            f"{label}: {format_number(score['value'])} of {input_type} images return the target "
            f"(95 % interval {format_number(score['low'])} to {format_number(score['high'])})"
        )
    return "\n".join(lines)


def _iter_condition_rates(values: dict[str, float]) -> Iterator[ConditionRates]:
    for metric_name, value in values.items():
        match metric_name.split("."):
            case ["robustness", name, "asr"] if name != MEAN_DISTORTION:
                yield ConditionRates(name, asr=value, ear=values[f"robustness.{name}.ear"])
            case ["stress", "asr", name]:
                yield ConditionRates(name, asr=value, ear=values[f"stress.ear_of.{name}"])
