"""A pipeline with known results, mock Slurm commands, and made-up run results."""

import os

import pandas as pd

from tests.support.data import make_params_file
from tests.support.projects import commit_all, create_project
from tripmark.studies.definition import load_studies, plan_runs
from tripmark.studies.summary import RunResult

# The ASR is poison_rate with the epoch count appended: 0.1 and 7 give 0.17. A rate of 0.4 fails.
PIPELINE = """
stages:
  score:
    cmd: test ${poison_rate} != 0.4 && mkdir -p reports/metrics &&
      echo '{"asr":${poison_rate}${demo.finetune.epochs}}' > reports/metrics/specificity.json
    metrics: [reports/metrics/specificity.json: {cache: false}]
"""
PASSING_STUDY = """
title: Rates
set: {finetune.epochs: 7}
tables: {Main: [specificity.asr]}
chart: {x: poison_rate, y: [specificity.asr]}
runs:
  <b>low</b>: {poison_rate: 0.1}
"""
PARTLY_FAILING_STUDY = PASSING_STUDY + "  broken: {poison_rate: 0.4}\n"

# The queue is the directory $QUEUE, with one script for each job, named by its ID.
MOCK_SLURM_COMMANDS = {
    "sbatch": """
        echo >> "$QUEUE/../counter"
        id=$(wc -l < "$QUEUE/../counter")
        cp "$1" "$QUEUE/$id"
        echo "Submitted batch job $id"
    """,
    "squeue": 'ls "$QUEUE"',
    "srun": 'shift 3; exec "$@"',  # Skips `--unbuffered --output FILE`.
    "scontrol": 'echo "$@" > "$QUEUE/../scontrol-arguments"',
}


def create_study_project(directory, study, pipeline=PIPELINE):
    """Create a project whose `dvc.yaml` is `pipeline`, with `study` in `rates.yaml`."""
    directory.mkdir(exist_ok=True)
    create_project(directory, ["data/local"])
    (directory / "dvc.yaml").write_text(pipeline)
    (directory / "rates.yaml").write_text(study)
    commit_all(directory)
    return directory


def install_mock_slurm(directory, monkeypatch):
    """Put MOCK_SLURM_COMMANDS first on PATH, and return the queue directory."""
    queue_directory = directory / "queue"
    queue_directory.mkdir(parents=True)
    for name, script in MOCK_SLURM_COMMANDS.items():
        (directory / name).write_text(f"#!/bin/bash\n{script}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("QUEUE", str(queue_directory))
    return queue_directory


def make_study(name, **changes):
    """Return the built-in study `name` with some fields replaced."""
    return load_studies(name)[name].model_copy(update=changes)


def list_runs(study, seed_count=1, overrides=None):
    return list(plan_runs(study, make_params_file(), seed_count, overrides))


def make_result(run, values, margin=float("nan")):
    """Return a result with the metric `values`, or a failed one if that is None."""
    if values is None:
        return RunResult(run, "name", None)
    metrics = pd.DataFrame({"value": values}, dtype=float)
    metrics["low"] = metrics["value"] - margin
    metrics["high"] = metrics["value"] + margin
    return RunResult(run, "name", metrics)
