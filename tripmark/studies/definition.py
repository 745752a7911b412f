"""The schema of a study file, and its expansion into runs."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError

from tripmark.errors import TripmarkError
from tripmark.evaluation.registry import list_metric_names
from tripmark.project import paths
from tripmark.project.params import (
    ParamOverrides,
    add_profile_prefix,
    flatten_params,
    set_params,
    validate_params,
)
from tripmark.project.presets import load_preset
from tripmark.project.schema import Params, Settings

BUILT_IN_DIRECTORY = Path(__file__).with_name("definitions")
RUN_ATTRIBUTES = ("label", "preset", "loss")  # What a chart can show besides params and metrics.


class Chart(Settings):
    x: str
    """A param, a metric, or one of RUN_ATTRIBUTES."""
    y: list[str]
    """One panel for each metric."""
    series: str = "watermark"
    """One curve for each value of this param or attribute."""


class Study(Settings):
    title: str
    set: ParamOverrides = Field(default_factory=dict)
    """Overrides for every run. Here and in a run, `preset` names presets that apply first."""
    runs: dict[str, ParamOverrides] = Field(min_length=1)
    """The overrides of each run, by label."""
    tables: dict[str, list[str]] = Field(min_length=1)
    """The metrics of each table, by title."""
    chart: Chart
    pictures: bool = False
    """Whether the page shows each run's example images."""
    main: str | None = None
    """The label of the run whose metrics are repeated at the top level of the JSON file."""

    @model_validator(mode="after")
    def _check_main_label(self) -> Self:
        if self.main is not None and self.main not in self.runs:
            raise ValueError(f"main is {self.main}, which is not among the runs")
        return self


@dataclass(frozen=True)
class Run:
    """One run of a study, with one seed."""

    label: str
    overrides: ParamOverrides
    """The changes to the workspace's `params.yaml`, by full dotted name."""
    params: Params
    preset: str | None
    """The names of its presets, separated by spaces."""


def load_studies(name: str) -> dict[str, Study]:
    """Load the built-in study or the file `name`, and return the studies by file stem.

    A file that is a list of names loads each of those studies.
    """
    path = Path(name) if Path(name).is_file() else BUILT_IN_DIRECTORY / f"{name}.yaml"
    if not path.is_file():
        built_in_names = ", ".join(sorted(file.stem for file in BUILT_IN_DIRECTORY.glob("*.yaml")))
        raise TripmarkError(
            f"There is no study {name}. Expected a YAML file, or one of: {built_in_names}."
        )
    try:
        content = YAML(typ="safe").load(path)
        if not isinstance(content, list):
            return {path.stem: Study.model_validate(content)}
    except (YAMLError, ValidationError) as error:
        raise TripmarkError(f"Invalid study file {path}: {error}") from None
    studies: dict[str, Study] = {}
    for member_name in content:
        studies |= load_studies(member_name)
    return studies


def plan_runs(
    study: Study,
    workspace_params: dict[str, Any],
    seed_count: int,
    overrides: ParamOverrides | None = None,
) -> Iterator[Run]:
    """Yield each run of `study` for `seed_count` consecutive seeds, with validated params.

    `workspace_params` is the content of `params.yaml`. `overrides` apply after the study's.
    """
    overrides = overrides or {}
    if "seed" in overrides:
        workspace_params = workspace_params | {"seed": overrides["seed"]}
    first_seed = validate_params(workspace_params).seed
    for seed in range(first_seed, first_seed + seed_count):
        for label, run_overrides in study.runs.items():
            layers = (study.set, run_overrides, overrides, {"seed": seed})
            yield plan_run(label, workspace_params, *layers)


def plan_run(label: str, workspace_params: dict[str, Any], *layers: ParamOverrides) -> Run:
    """Apply `layers` of overrides to `workspace_params`. A later layer takes precedence."""
    profile = str(validate_params(workspace_params).profile)
    for layer in layers:
        profile = str(layer.get("profile", profile))
    overrides = add_profile_prefix(profile, *layers)
    preset = _join_preset_names(overrides.pop("preset", None))
    if preset:
        editor_source = validate_params(workspace_params | {"profile": profile}).editor.source
        overrides = load_preset(preset, profile, editor_source) | overrides
    params = validate_params(set_params(deepcopy(workspace_params), overrides))
    return Run(label, overrides, params, preset)


def _join_preset_names(names: object) -> str | None:
    if isinstance(names, list):
        return " ".join(map(str, names))
    return None if names is None else str(names)


def check_names(study: Study, runs: Iterable[Run]) -> None:
    """Raise TripmarkError if a table or the chart names a metric that none of `runs` can have."""
    metric_names: set[str] = set()
    axis_names = set(RUN_ATTRIBUTES)
    for run in runs:
        metric_names.update(list_metric_names(run.params))
        axis_names.update(flatten_params(run.params.model_dump()))

    # The metrics of a stage that the user has added cannot be listed, so any name is accepted.
    file_stems = set(re.findall(r"reports/metrics/(\w+)\.json", paths.PIPELINE.read_text()))
    built_in_stems = {name.partition(".")[0] for name in metric_names} | {"summary"}
    custom_stems = file_stems - built_in_stems

    requested_names = [name for names in study.tables.values() for name in names]
    requested_names += study.chart.y
    requested_names += [
        name for name in (study.chart.x, study.chart.series) if name not in axis_names
    ]
    for name in requested_names:
        if name in metric_names or name.partition(".")[0] in custom_stems:
            continue
        message = f"The study names {name}, which is not a metric of its runs."
        suggestions = get_close_matches(name, metric_names, n=1)
        if suggestions:
            message += f" Did you mean {suggestions[0]}?"
        raise TripmarkError(message)


def parse_overrides(texts: Iterable[str]) -> ParamOverrides:
    """Parse the `NAME=VALUE` arguments of `-S`, whose values are YAML."""
    overrides = {}
    for text in texts:
        message = f"-S {text}: should be NAME=VALUE, such as profile=paper."
        name, separator, value = text.partition("=")
        if not separator:
            raise TripmarkError(message)
        try:
            overrides[name] = YAML(typ="safe").load(value)
        except YAMLError:
            raise TripmarkError(message) from None
    return overrides
