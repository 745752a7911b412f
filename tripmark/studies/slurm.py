"""Submitting a study's runs to Slurm through submitit, one job for each run."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping
from contextlib import chdir, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.environment import get_process_count
from tripmark.project.params import ParamOverrides
from tripmark.studies.definition import Run
from tripmark.studies.execution import (
    POLL_INTERVAL_SECONDS,
    ensure_ascii_cache_path,
    find_watermark_owners,
    get_log_path,
    start_experiment,
)
from tripmark.studies.experiments import list_finished_experiments

DEFAULT_TIME_MINUTES = 24 * 60
SIGNAL_LEAD_SECONDS = 180  # Slurm warns a job this long before its time limit.
STOP_TIMEOUT_SECONDS = 150  # How much of that time a stage gets to write its checkpoint.
ATTEMPT_COUNT = 2  # Concurrent runs can collide in DVC's cache.
# A run is one task on one node, and submitit depends on the other options.
RESERVED_OPTIONS = ("nodes", "ntasks", "ntasks-per-node", "array", "signal", "output")

SlurmOptions = Mapping[str, str | int | bool]
"""Long options of `sbatch` without their leading dashes. True stands for a flag."""


def get_slurm_directory() -> Path:
    """Return the directory of the job scripts, the job logs and the submitted job IDs."""
    return paths.get_scratch_directory() / "slurm"


def parse_slurm_options(texts: Iterable[str]) -> SlurmOptions:
    """Parse the `NAME=VALUE` or `NAME` arguments of `--slurm-option`."""
    options: dict[str, str | bool] = {}
    for text in texts:
        match = re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=(.+))?", text)
        if match is None:
            raise TripmarkError(f"--slurm-option {text}: expected NAME=VALUE, such as time=600.")
        name, value = match.groups()
        options[name] = True if value is None else value
    return options


def read_job_id(experiment_name: str) -> str | None:
    """Return the ID of the last job submitted for the experiment, or None if there was none."""
    path = _get_job_id_path(experiment_name)
    return path.read_text() if path.exists() else None


def find_queued_jobs(experiment_names: Iterable[str]) -> dict[str, str]:
    """Return the job ID of each experiment that is pending or running.

    `squeue` is called only if one of them was submitted. Unlike submitit's job states, it works on
    a cluster without job accounting.
    """
    job_ids = {name: read_job_id(name) for name in experiment_names}
    if not any(job_ids.values()):
        return {}
    command = ["squeue", "--me", "--all", "--noheader", "--format=%i"]
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:  # The project has moved to a machine without Slurm.
        return {}
    if result.returncode != 0:
        raise TripmarkError(f"`squeue` failed: {result.stderr.strip()}")
    queued_ids = result.stdout.split()
    return {name: job_id for name, job_id in job_ids.items() if job_id and job_id in queued_ids}


def submit_experiments(
    runs: Mapping[str, Run], queued_jobs: Mapping[str, str], options: SlurmOptions
) -> None:
    """Submit a job for each of `runs` that is not in `queued_jobs`, and return without waiting.

    Both mappings are by experiment name. A job waits for the one that trains its watermark.
    """
    try:
        from submitit import SlurmExecutor
        from submitit.core.utils import FailedJobError, FailedSubmissionError
    except ImportError:
        raise TripmarkError(
            "--slurm requires submitit. Install tripmark's extra `slurm`, or run "
            "`pip install submitit`."
        ) from None
    if SlurmExecutor.affinity() < 0:
        raise TripmarkError("--slurm: `srun` is not on PATH. Run this on a cluster's login node.")

    job_ids = dict(queued_jobs)
    # Queued runs come first, so that one of them owns its watermark.
    owners = find_watermark_owners({name: runs[name] for name in [*queued_jobs, *runs]})
    for name, run in runs.items():
        if name in queued_jobs:
            continue
        executor = SlurmExecutor(get_slurm_directory())
        executor.update_parameters(job_name=name, **_build_job_parameters(run, options))
        if owners[name] != name:
            executor.update_parameters(dependency=f"afterany:{job_ids[owners[name]]}")
        try:
            job = executor.submit(ExperimentJob(Path.cwd(), name, run.overrides))
        except (FailedJobError, FailedSubmissionError) as error:
            raise TripmarkError(f"`sbatch` rejected the job for {run.label}: {error}") from None
        job_ids[name] = job.job_id
        _get_job_id_path(name).write_text(job.job_id)
        print(f"Submitted job {job.job_id}: {run.label}, seed {run.params.seed}", flush=True)


def _get_job_id_path(experiment_name: str) -> Path:
    return get_slurm_directory() / f"{experiment_name}.job"


def _build_job_parameters(run: Run, options: SlurmOptions) -> dict[str, Any]:
    """Return the arguments of `SlurmExecutor.update_parameters` for `run`."""
    sbatch_options = dict(options)
    for name in RESERVED_OPTIONS:
        if name in sbatch_options:
            raise TripmarkError(f"--slurm-option {name} is not supported: tripmark sets it.")
    minutes = str(sbatch_options.pop("time", DEFAULT_TIME_MINUTES))
    min_minutes = SIGNAL_LEAD_SECONDS // 60 + 2  # Slurm can send its warning a minute early.
    if not minutes.isdecimal() or int(minutes) < min_minutes:
        raise TripmarkError(
            f"--slurm-option time={minutes}: expected a number of minutes, at least {min_minutes}."
        )
    has_gpu_option = any(name.startswith(("gpus", "gres")) for name in sbatch_options)
    if run.params.needs.gpu and not has_gpu_option:
        sbatch_options["gpus-per-node"] = get_process_count()
    return {
        "time": int(minutes),
        "ntasks_per_node": 1,
        "signal_delay_s": SIGNAL_LEAD_SECONDS,
        "stderr_to_stdout": True,
        # In Slurm 22.05 and 23.02, `srun` does not inherit --cpus-per-task from `sbatch`.
        "setup": ["export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}"],
        "additional_parameters": sbatch_options,
    }


@dataclass
class ExperimentJob:
    """The callable that submitit runs on a compute node."""

    project_root: Path
    experiment_name: str
    overrides: ParamOverrides

    def __call__(self) -> None:
        """Run the experiment. On a signal from Slurm, let its stage write a checkpoint first."""
        requeue_signal = _get_requeue_signal()
        received_signals: list[int] = []

        def record_signal(signal_number: int, _: object) -> None:
            received_signals.append(signal_number)

        signal.signal(signal.SIGTERM, record_signal)
        requeue_handler = signal.signal(requeue_signal, record_signal)
        with chdir(self.project_root):
            is_finished = self._run_experiment(received_signals)
            log_path = get_log_path(self.experiment_name).absolute()
        if is_finished:
            return
        if requeue_signal in received_signals:
            signal.signal(requeue_signal, requeue_handler)
            signal.raise_signal(requeue_signal)
        raise TripmarkError(f"{self.experiment_name} did not finish. See {log_path}.")

    def checkpoint(self) -> Any:
        """Return what submitit should requeue after the time limit: this job, unchanged."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _run_experiment(self, received_signals: list[int]) -> bool:
        """Run DVC until it exits or `received_signals` is not empty. Return whether it finished."""
        with ensure_ascii_cache_path() as variables:
            for _ in range(ATTEMPT_COUNT):
                if received_signals or self.experiment_name in list_finished_experiments():
                    break
                # Slurm may send the requeue signal to all descendants. It would kill a stage before
                # SIGTERM could make it write a checkpoint, so DVC and its stages ignore it.
                process = start_experiment(
                    self.experiment_name,
                    self.overrides,
                    variables,
                    start_new_session=True,
                    preexec_fn=partial(signal.signal, _get_requeue_signal(), signal.SIG_IGN),
                )
                while process.poll() is None and not received_signals:
                    time.sleep(POLL_INTERVAL_SECONDS)
                if received_signals:
                    _stop_process_group(process)
        return self.experiment_name in list_finished_experiments()


def _get_requeue_signal() -> signal.Signals:
    """Return the signal that submitit asks Slurm to send before the time limit."""
    from submitit import JobEnvironment

    return signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]


def _stop_process_group(process: subprocess.Popen[bytes]) -> None:
    """Send SIGTERM to DVC and its stage, and wait for both: DVC exits without waiting."""
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()
        while time.monotonic() < deadline:
            os.killpg(process.pid, 0)  # Raises once the group is empty.
            time.sleep(POLL_INTERVAL_SECONDS)
