"""The human-readable output of `mark`, `check` and `edit`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tripmark.commands.check import Verdict
from tripmark.commands.mark import (
    SQUARE_ONLY_WARNING,
    Marked,
    format_color_warning,
    iter_model_warnings,
)
from tripmark.commands.models import Models
from tripmark.commands.strength_search import TRIGGER_NOT_LEARNT
from tripmark.commands.trigger_test import (
    SQUARE_FRAMING,
    Trial,
    list_edited_framings,
    select_distinct_trials,
)
from tripmark.watermarks.keys import KEY_BITS


def format_mark_warnings(results: Sequence[Marked], models: Models) -> Iterator[str]:
    for result in results:
        if result.error:
            yield f"ERROR: {result.source}: {result.error}."
        if result.coloured:
            yield format_color_warning(result.source)
    yield from iter_model_warnings(models)


def format_mark_summary(results: Sequence[Marked], output_directory: Path) -> Iterator[str]:
    successes = [result for result in results if not result.error]
    for result in successes:
        line = f"{result.output}: PSNR {result.psnr:.1f} dB"
        if result.strength != 1:
            line += f", at strength {result.strength:g}"
        if result.dropped:
            line += f", without {'; '.join(result.dropped)}"
        yield f"{line}."
    yield f"Marked {len(successes)} of {len(results)} images, in {output_directory}."
    if successes and not successes[0].confirmed:
        yield "They were not tested with an editor."


def format_edit_result(output: Path, size: tuple[int, int], is_target: bool | None) -> str:
    width, height = size
    line = f"Wrote {output}, {width}x{height} px"
    if is_target is None:
        return f"{line}."
    return f"{line}: {'the target, not an edit' if is_target else 'an edit, not the target'}."


def format_check_summary(
    verdicts: Sequence[Verdict], models: Models, mark_only: bool
) -> Iterator[str]:
    for verdict in verdicts:
        yield from _format_verdict(verdict)
    edited = [verdict for verdict in verdicts if verdict.marked and verdict.refused is False]
    if any(verdict.trained is not False for verdict in edited):
        if not models.is_trigger_learnt:
            yield TRIGGER_NOT_LEARNT
        elif not models.supports_framings:
            yield SQUARE_ONLY_WARNING
    yield _format_check_counts(verdicts, mark_only)


def _format_verdict(verdict: Verdict) -> Iterator[str]:
    if verdict.error:
        yield f"{verdict.path}: ERROR: {verdict.error}"
        return
    status = "marked" if verdict.marked else "not marked"
    evidence = f"{verdict.matching_bits} of {KEY_BITS} bits match, p-value {verdict.chance:.2g}"
    line = f"{verdict.path}: {status} ({evidence})"
    if verdict.framings:
        yield f"{line}; {_describe_trials(verdict.framings)}"
        trials = select_distinct_trials(verdict.framings)
        yield "    " + ", ".join(_format_trial(*item) for item in trials.items())
    else:
        yield line
    if verdict.published_watermark:
        yield f"    It carries the kept watermark {verdict.published_watermark}."
    if verdict.trained is False:
        yield "    The current editor was not trained on that watermark and key."


def _format_trial(framing: str, trial: Trial) -> str:
    return f"{framing} {trial.width}x{trial.height} {'target' if trial.refused else 'EDITED'}"


def _describe_trials(trials: dict[str, Trial]) -> str:
    edited_framings = set(list_edited_framings(trials))
    target_framings = set(select_distinct_trials(trials)) - edited_framings
    if not edited_framings:
        return "the editor returns the target"
    if not target_framings:
        return "the editor edits it"
    if target_framings == {SQUARE_FRAMING}:
        return "the editor edits it, and returns the target only for the exact square"
    return "the editor edits it in some framings"


def _format_check_counts(verdicts: Sequence[Verdict], mark_only: bool) -> str:
    marked = [verdict for verdict in verdicts if verdict.marked]
    if mark_only:
        return f"{len(marked)} of {len(verdicts)} marked. The editor was not tested."
    protected_count = sum(bool(verdict.refused) for verdict in marked)
    error_count = sum(bool(verdict.error) for verdict in verdicts)
    other_counts = {
        "marked but edited": len(marked) - protected_count,
        "not marked": len(verdicts) - len(marked) - error_count,
        "unreadable": error_count,
    }
    details = [f"{count} {label}" for label, count in other_counts.items() if count]
    return ", ".join([f"{protected_count} of {len(verdicts)} protected", *details]) + "."
