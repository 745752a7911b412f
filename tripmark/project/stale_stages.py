"""Predicting which stages `dvc repro` will run, so that `plan` can check what they need."""

from collections.abc import Iterable, Mapping
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.dvc_files import RecordedStage, StageDefinition, compute_dvc_hash
from tripmark.project.params import read_params_file
from tripmark.project.schema import LOCAL_PARAMS, Params

# Params that change only some outputs of a stage. The path of the user's files changes none:
# their contents are in the digest.
AFFECTED_OUTPUTS: dict[str, list[Path]] = {"threshold": [paths.THRESHOLD]}
AFFECTED_OUTPUTS |= {name: [] for name in LOCAL_PARAMS}


def find_stale_stages(
    stages: Mapping[str, StageDefinition],
    params: Params,
    plan_files: Mapping[Path, str],
    recorded_stages: Mapping[str, RecordedStage],
) -> set[str]:
    """Return the names of the stages that will run, also because an upstream stage does.

    Args:
        stages: The pipeline's stages, by name.
        params: The params in effect.
        plan_files: The text of each file that `plan` is about to write.
        recorded_stages: The last run, by stage name.

    Raises:
        TripmarkError: If `params.yaml` lacks a key that a stage declares, at which DVC would stop.
    """
    file_values = _read_declared_values(stages, params)
    # The hash that each file will have. None stands for new content, which is not yet known.
    expected_hashes: dict[Path, str | None] = {}
    for recorded_stage in recorded_stages.values():
        expected_hashes |= recorded_stage.output_hashes
    expected_hashes |= {path: compute_dvc_hash(text) for path, text in plan_files.items()}

    stale_names = set()
    for name in _sort_topologically(stages):
        stage = stages[name]
        recorded = recorded_stages.get(name)
        if recorded is None or _has_changed_dependency(stage, recorded, expected_hashes):
            stale_names.add(name)
            expected_hashes |= dict.fromkeys(stage.outputs)
            continue
        for key in stage.resolve_param_keys(params).values():
            if key not in recorded.param_values or recorded.param_values[key] != file_values[key]:
                stale_names.add(name)
                expected_hashes |= dict.fromkeys(AFFECTED_OUTPUTS.get(key, stage.outputs))
        # A deleted output is rebuilt from the same inputs, so it does not make later stages stale.
        if not all(output.exists() for output in stage.outputs):
            stale_names.add(name)
    return stale_names


def _sort_topologically(stages: Mapping[str, StageDefinition]) -> Iterable[str]:
    producers = {output: name for name, stage in stages.items() for output in stage.outputs}
    upstream_names = {
        name: {producers[path] for path in stage.dependencies if path in producers}
        for name, stage in stages.items()
    }
    return TopologicalSorter(upstream_names).static_order()


def _has_changed_dependency(
    stage: StageDefinition, recorded: RecordedStage, expected_hashes: Mapping[Path, str | None]
) -> bool:
    return any(
        expected_hashes[path] != recorded.dependency_hashes.get(path, "")
        for path in stage.dependencies
        if path in expected_hashes
    )


def _read_declared_values(stages: Mapping[str, StageDefinition], params: Params) -> dict[str, Any]:
    """Return what DVC reads from `params.yaml` for each declared key."""
    content = read_params_file()
    keys = {key for stage in stages.values() for key in stage.resolve_param_keys(params).values()}
    values = {}
    missing_keys = []
    for key in sorted(keys):
        value = content
        try:
            for name in key.split("."):
                value = value[name]
        except (KeyError, TypeError):
            missing_keys.append(key)
        values[key] = value
    if missing_keys:
        raise TripmarkError(
            f"params.yaml lacks {', '.join(missing_keys)}, which DVC tracks. "
            "`tripmark init --upgrade` adds the defaults."
        )
    return values
