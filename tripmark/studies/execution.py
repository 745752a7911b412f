"""Executing a study's runs as temporary DVC experiments, each in its own process.

DVC's queue is not used, because it waits indefinitely if it loses a worker.
"""

import re
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.environment import start_dvc
from tripmark.project.params import (
    ParamOverrides,
    format_override,
    read_params_file,
    set_params,
    validate_params,
)
from tripmark.studies.definition import Run
from tripmark.studies.disk import get_watermark_cache_key
from tripmark.studies.experiments import compute_experiment_name, list_finished_experiments

POLL_INTERVAL_SECONDS = 0.2
FIRST_STAGE_PATTERN = re.compile(rb"^(Running stage|Stage) '", re.MULTILINE)


def get_log_path(experiment_name: str) -> Path:
    return paths.get_scratch_directory() / f"{experiment_name}.log"


def lock_workspace() -> FileLock:
    """Return the lock that a study holds while it reads or changes the workspace's params.

    `dvc exp run --temp` writes its overrides to `params.yaml` until it has copied the workspace.
    """
    return FileLock(paths.get_scratch_directory() / "workspace.lock")


def find_watermark_owners(runs: Mapping[str, Run]) -> dict[str, str]:
    """Map each experiment name to the one among `runs` that should train its watermark.

    An owner maps to itself. The others must start after it, or each would repeat the training.
    """
    owners: dict[object, str] = {}
    return {
        name: owners.setdefault(get_watermark_cache_key(run.params), name)
        for name, run in runs.items()
    }


def run_experiments(runs: Mapping[str, Run], job_count: int) -> None:
    """Execute `runs`, given by experiment name, on this machine, `job_count` at a time."""
    with ensure_ascii_cache_path() as variables:
        if job_count > 1:
            owners = set(find_watermark_owners(runs).values())
            owner_runs = {name: run for name, run in runs.items() if name in owners}
            other_runs = {name: run for name, run in runs.items() if name not in owners}
            _run_concurrently(owner_runs, job_count, variables)
            _run_concurrently(other_runs, job_count, variables)
        # Concurrent runs can collide in DVC's cache, so those that failed are retried serially.
        finished = list_finished_experiments()
        remaining_runs = {name: run for name, run in runs.items() if name not in finished}
        _run_concurrently(remaining_runs, 1, variables)


def _run_concurrently(runs: Mapping[str, Run], job_count: int, variables: dict[str, str]) -> None:
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for name, run in runs.items():
            while sum(process.poll() is None for process in processes) >= job_count:
                time.sleep(POLL_INTERVAL_SECONDS)
            print(f"Running {run.label}, seed {run.params.seed}: {get_log_path(name)}", flush=True)
            processes.append(start_experiment(name, run.overrides, variables))
    finally:
        for process in processes:
            process.wait()


def start_experiment(
    name: str, overrides: ParamOverrides, variables: dict[str, str], **popen_options: Any
) -> subprocess.Popen[bytes]:
    """Start `dvc exp run --temp`, and return its process once it has copied the workspace.

    Args:
        name: The result of `compute_experiment_name` when the run was planned.
        overrides: The run's changes to `params.yaml`.
        variables: Additional environment variables.
        popen_options: Further arguments for `subprocess.Popen`.

    Raises:
        TripmarkError: If the workspace no longer gives that `name`.
    """
    with lock_workspace():
        params = validate_params(set_params(read_params_file(), overrides))
        if compute_experiment_name(params) != name:
            raise TripmarkError(
                "The project's params, code or data have changed since the study began. "
                "Run it again."
            )
        arguments = ["exp", "run", "--temp", "-n", name]
        arguments += [f"-S++{format_override(key, value)}" for key, value in overrides.items()]
        log_path = get_log_path(name)
        with log_path.open("wb") as log:
            process = start_dvc(arguments, variables, stdout=log, stderr=log, **popen_options)
        while process.poll() is None and not FIRST_STAGE_PATTERN.search(log_path.read_bytes()):
            time.sleep(POLL_INTERVAL_SECONDS)
    return process


@contextmanager
def ensure_ascii_cache_path() -> Iterator[dict[str, str]]:
    """Yield the environment variables with which DVC reaches its cache by an ASCII path.

    DVC passes that path to a temporary experiment in an ASCII file, so another needs a link.
    """
    cache_directory = Path(".dvc/cache").absolute()
    if str(cache_directory).isascii():
        yield {}
        return
    cache_directory.mkdir(exist_ok=True)
    with TemporaryDirectory() as config_directory:
        Path(config_directory, "cache").symlink_to(cache_directory)
        Path(config_directory, "config").write_text("[cache]\ndir = cache\n")
        yield {"DVC_SYSTEM_CONFIG_DIR": config_directory}
