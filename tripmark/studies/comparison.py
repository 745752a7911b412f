"""Comparing any runs by the params in which they differ and by their headline metrics."""

import json
import textwrap
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from ruamel.yaml import YAML, YAMLError

from tripmark.errors import TripmarkError
from tripmark.evaluation.registry import HEADLINE_METRICS
from tripmark.project import paths
from tripmark.project.params import flatten_params, read_params_file, validate_params
from tripmark.project.schema import PROFILE_NAMES
from tripmark.studies.experiments import (
    list_finished_experiments,
    read_metrics,
    read_tracked_file,
    run_git,
)
from tripmark.studies.tables import (
    TEXT_WIDTH,
    escape_markdown,
    format_estimate,
    format_latex_tables,
    format_markdown_table,
    format_text_table,
)

WORKSPACE = "workspace"
LOCK_FILE = Path("dvc.lock")


@dataclass(frozen=True)
class RunRecord:
    name: str
    params: dict[str, Any]
    """The values in effect, by dotted name without the profile's prefix."""
    metrics: pd.DataFrame
    """The `value`, `low` and `high` of each key of HEADLINE_METRICS, or NaN."""
    outdated_params: list[str]
    """The params that changed after the stages last ran. If there are any, `metrics` is all NaN."""


def load_run_records(names: Sequence[str]) -> list[RunRecord]:
    """Load the experiments, Git revisions or workspace that `names` refer to.

    Without names, load the current commit's experiments, or HEAD if it has none, and the workspace.
    """
    read_params_file()  # Outside a project, this raises a clearer error than Git's.
    with chdir(paths.find_project_root()):
        head_experiments = list_finished_experiments(run_git("rev-parse", "HEAD").strip())
        # Experiments on different commits can share a name. The current commit's takes precedence.
        experiments = list_finished_experiments() | head_experiments
        if not names:
            names = [*(head_experiments or ["HEAD"]), WORKSPACE]
        commits = {name: _resolve_commit(name, experiments) for name in names}
        return [_load_run_record(name, commit) for name, commit in commits.items()]


def _resolve_commit(name: str, experiments: dict[str, str]) -> str | None:
    if not isinstance(name, str):
        raise TripmarkError(f"Expected the name of an experiment as a string, but got {name!r}.")
    if name == WORKSPACE:
        return None
    if name in experiments:
        return experiments[name]
    try:
        return run_git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()
    except TripmarkError:
        raise TripmarkError(
            f"{name} is not a finished experiment, a Git revision or `{WORKSPACE}`. "
            "`dvc exp list --all-commits` lists the experiments."
        ) from None


def _load_run_record(name: str, commit: str | None) -> RunRecord:
    try:
        content = _read_yaml(paths.PARAMS, commit)
        params = validate_params(content)
        outdated_params = _list_outdated_params(content, params.profile, commit)
    except (TripmarkError, YAMLError) as error:
        raise TripmarkError(f"Could not read the params of {name}: {error}") from None
    # The settings of the other watermark methods have no effect.
    values = params.model_dump(mode="json", exclude={"method", "watermarks"})
    values["watermarks"] = {params.watermark: params.method.model_dump(mode="json")}

    metrics = read_metrics(commit).reindex(HEADLINE_METRICS.values()).set_axis(HEADLINE_METRICS)
    if outdated_params:
        metrics.loc[:] = float("nan")
    return RunRecord(name, flatten_params(values), metrics, outdated_params)


def _read_yaml(path: Path, commit: str | None) -> dict[str, Any]:
    return YAML(typ="safe").load(read_tracked_file(path, commit) or "") or {}


def _list_outdated_params(
    params_content: dict[str, Any], profile: str, commit: str | None
) -> list[str]:
    """Return the params whose value differs from the one with which a stage last ran."""
    current_values = flatten_params(params_content)
    # `plan` records every param, those of the inactive profile included.
    stage_names = _read_yaml(paths.PIPELINE, commit).get("stages", {}).keys() - {"plan"}
    inactive_prefixes = tuple(f"{name}." for name in PROFILE_NAMES if name != profile)
    outdated_names = set()
    for stage_name, stage in _read_yaml(LOCK_FILE, commit).get("stages", {}).items():
        if stage_name not in stage_names:
            continue
        recorded_blocks = stage.get("params", {}).get(paths.PARAMS.name) or {}
        if any(name.startswith(inactive_prefixes) for name in recorded_blocks):
            outdated_names.add("profile")
        recorded_values = flatten_params(recorded_blocks)
        block_prefixes = tuple(f"{block_name}." for block_name in recorded_blocks)
        added_names = [name for name in current_values if name.startswith(block_prefixes)]
        for name in (*recorded_values, *added_names):
            if recorded_values.get(name) != current_values.get(name):
                outdated_names.add(name)
    return sorted(outdated_names)


def list_differing_params(records: Sequence[RunRecord]) -> list[str]:
    """Return the names of the params that do not have one value in all `records`."""
    names = sorted({name for record in records for name in record.params})
    return [
        name
        for name in names
        if any(record.params.get(name) != records[0].params.get(name) for record in records)
    ]


def build_comparison_frame(records: Sequence[RunRecord]) -> pd.DataFrame:
    """Build the data frame that `tripmark.api.compare` documents."""
    param_names = list_differing_params(records)
    rows = []
    for record in records:
        row = {name: record.params.get(name) for name in param_names}
        for key, estimate in record.metrics.iterrows():
            row[str(key)] = estimate["value"]
            row[f"{key}_low"] = estimate["low"]
            row[f"{key}_high"] = estimate["high"]
        rows.append(row)
    return pd.DataFrame(rows, index=pd.Index([record.name for record in records], name="run"))


def format_comparison(records: Sequence[RunRecord], output_format: str) -> str:
    """Format a table with a column for each record, as "text", "markdown" or "latex"."""
    param_names = list_differing_params(records)
    columns = {}
    for record in records:
        param_cells = [_format_param(record, name) for name in param_names]
        metric_cells = [format_estimate(estimate) for _, estimate in record.metrics.iterrows()]
        columns[record.name] = param_cells + metric_cells
    table = pd.DataFrame(columns, index=[*param_names, *HEADLINE_METRICS])

    notes = ["In brackets, the 95 % interval over images."]
    for record in records:
        if record.outdated_params:
            notes.append(
                f"{record.name} has no current metrics: {', '.join(record.outdated_params)} "
                "changed after its last complete run."
            )
    if output_format == "latex":
        return format_latex_tables(table, " ".join(notes)).rstrip()
    if output_format == "markdown":
        markdown_table = format_markdown_table(table.reset_index(names=""))
        return "\n\n".join([markdown_table, *map(escape_markdown, notes)])
    wrapped_notes = (textwrap.fill(note, TEXT_WIDTH) for note in notes)
    return "\n".join([format_text_table(table), "", *wrapped_notes])


def _format_param(record: RunRecord, name: str) -> str:
    if name not in record.params:
        return "n/a"
    value = record.params[name]
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value)
