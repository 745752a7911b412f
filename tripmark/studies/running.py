"""`tripmark study`, as a function."""

from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.environment import GIB
from tripmark.project.params import ParamOverrides, read_params_file
from tripmark.studies.definition import Run, Study, check_names, load_studies, plan_runs
from tripmark.studies.disk import estimate_study_bytes
from tripmark.studies.execution import get_log_path, lock_workspace, run_experiments
from tripmark.studies.experiments import (
    compute_experiment_name,
    fetch_results,
    list_finished_experiments,
    read_metrics,
)
from tripmark.studies.slurm import (
    SlurmOptions,
    find_queued_jobs,
    get_slurm_directory,
    read_job_id,
    submit_experiments,
)
from tripmark.studies.summary import RunResult, group_by_label
from tripmark.studies.writing import write_study

Plan = list[tuple[str, Run]]
"""A study's runs, each with its experiment name."""


def run_study(
    name: str,
    seeds: int = 1,
    jobs: int = 1,
    dry_run: bool = False,
    changes: ParamOverrides | None = None,
    slurm: bool = False,
    slurm_options: SlurmOptions | None = None,
    collect: bool = False,
) -> None:
    """Run a study's unfinished experiments, and write its files to `reports/studies`.

    Args:
        name: A built-in study, or the path of a study file.
        seeds: The number of seeds for each run.
        jobs: The number of concurrent runs on this machine.
        dry_run: Only list the runs.
        changes: Param overrides for every run, which apply after the study's.
        slurm: Submit the unfinished runs to Slurm, and return without waiting for them.
        slurm_options: Options for `sbatch`, such as `{"partition": "gpu", "time": 600}`.
        collect: Run nothing, and write the files from the submitted runs.

    Raises:
        TripmarkError: For an invalid study, or after the files are written if a run failed.
    """
    if slurm_options and not slurm:
        raise TripmarkError("--slurm-option requires --slurm.")
    if slurm and jobs > 1:
        raise TripmarkError("--jobs cannot be combined with --slurm: Slurm schedules the runs.")
    studies = load_studies(name)
    read_params_file()  # Outside a project, fail before the lock creates a directory.
    with chdir(paths.find_project_root()):
        plans = _plan_studies(studies, seeds, changes)
        runs = {experiment: run for plan in plans.values() for experiment, run in plan}
        # The queue is read first: a job that ends between the two queries then counts as done.
        queued_jobs = find_queued_jobs(runs)
        finished = list_finished_experiments()
        unfinished_runs = {key: run for key, run in runs.items() if key not in finished}
        queued_jobs = {key: job_id for key, job_id in queued_jobs.items() if key not in finished}
        _print_plans(plans, unfinished_runs, queued_jobs)
        if dry_run:
            return

        if slurm and not collect and unfinished_runs:
            submit_experiments(unfinished_runs, queued_jobs, slurm_options or {})
            print("When the jobs have ended, run the same command with --collect.")
            return
        if queued_jobs:
            job_ids = ", ".join(queued_jobs.values())
            raise TripmarkError(f"These Slurm jobs are still pending or running: {job_ids}.")
        if collect:
            _check_runs_were_submitted(unfinished_runs)
        else:
            run_experiments(unfinished_runs, jobs)

        finished = list_finished_experiments()
        for study_name, study in studies.items():
            _write_results(study, plans[study_name], finished, paths.STUDIES / study_name)
        failed_logs = [str(get_log_path(key).resolve()) for key in runs if key not in finished]
        if failed_logs:
            if collect:
                failed_logs.append(str(get_slurm_directory().resolve()))
            raise TripmarkError(f"These runs failed. See the logs: {', '.join(failed_logs)}")


def _plan_studies(
    studies: Mapping[str, Study], seed_count: int, overrides: ParamOverrides | None
) -> dict[str, Plan]:
    plans = {}
    with lock_workspace():
        workspace_params = read_params_file()
        for study_name, study in studies.items():
            runs = list(plan_runs(study, workspace_params, seed_count, overrides))
            check_names(study, runs)
            plans[study_name] = [(compute_experiment_name(run.params), run) for run in runs]
    return plans


def _print_plans(
    plans: Mapping[str, Plan], unfinished_runs: Mapping[str, Run], queued_jobs: Mapping[str, str]
) -> None:
    for study_name, plan in plans.items():
        for experiment, run in plan:
            if experiment not in unfinished_runs:
                status = "done"
            elif experiment in queued_jobs:
                status = "queued"
            elif read_job_id(experiment):
                status = "failed"
            else:
                status = "to run"
            print(f"{status:<7} {experiment}  {study_name}: {run.label}, seed {run.params.seed}")
    disk_gib = estimate_study_bytes(run.params for run in unfinished_runs.values()) / GIB
    print(
        f"{len(unfinished_runs)} distinct runs to do, "
        f"adding about {disk_gib:.1f} GiB to DVC's cache.",
        flush=True,
    )


def _check_runs_were_submitted(unfinished_runs: Mapping[str, Run]) -> None:
    for experiment, run in unfinished_runs.items():
        if read_job_id(experiment) is None:
            raise TripmarkError(
                f"--collect: no job was submitted for {run.label}, seed {run.params.seed}. "
                "Pass the same --seeds and -S as with --slurm. If the params, code or data have "
                "changed since then, restore them or submit the study again."
            )


def _write_results(
    study: Study, plan: Plan, finished: Mapping[str, str], output_stem: Path
) -> None:
    results = []
    for experiment, run in plan:
        metrics = read_metrics(finished[experiment]) if experiment in finished else None
        results.append(RunResult(run, experiment, metrics))
    examples = {}
    if study.pictures:
        for label, (first_result, *_) in group_by_label(results).items():
            if first_result.metrics is not None:
                examples[label] = fetch_results(finished[first_result.experiment])
    write_study(study, results, examples, output_stem)
    print(f"Wrote {output_stem}.html, and the same results in the other formats.")
