"""Running `plan` in-process, against a dvc.lock that records a run without running one."""

import json
from pathlib import Path

from dvc.repo import Repo
from dvc.stage.serialize import to_single_stage_lockfile

from tests.support.data import MINIATURE
from tests.support.projects import create_project, write_examples
from tripmark.commands.plan import plan_pipeline
from tripmark.project import paths


def create_planning_project(project):
    """Create a project with the documented extensions, and a link to the tiny models."""
    (project / "models").mkdir(parents=True)
    (project / "models/miniature").symlink_to(MINIATURE)
    create_project(project, ("stages", "custom", "data/local"))
    write_examples(project)
    return project


def run_plan():
    """Plan the main pipeline of the current directory, and return the stale stages' names."""
    return plan_pipeline(paths.PIPELINE)


def record_run():
    """Plan each pipeline, create a placeholder for each output, and write DVC's lock entries."""
    pipelines = [path for path in (paths.PIPELINE, paths.AUDIT_PIPELINE) if path.exists()]
    for pipeline in pipelines:
        plan_pipeline(pipeline)
    for pipeline in pipelines:
        pipeline.with_suffix(".lock").unlink(missing_ok=True)
    entries = {pipeline: {} for pipeline in pipelines}
    with Repo() as repository:
        stages = repository.index.stages
        for stage in stages:
            for output in stage.outs:
                _create_placeholder(Path(output.def_path))
        for stage in stages:
            for file in (*stage.deps, *stage.outs):
                file.hash_info = file.get_hash()
            entries[Path(stage.relpath)][stage.name] = to_single_stage_lockfile(stage)
    for pipeline, stage_entries in entries.items():
        lock = {"schema": "2.0", "stages": stage_entries}
        pipeline.with_suffix(".lock").write_text(json.dumps(lock))  # YAML includes JSON.


def _create_placeholder(path):
    if not path.exists():
        file = path if path.suffix else path / "placeholder"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"format": 1, "path": str(path)}))
