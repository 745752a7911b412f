"""The `study` command."""

from typing import Annotated

from typer import Argument, Option


def study(
    name: Annotated[
        str,
        Argument(
            help="A YAML file, or a built-in study: demo, hardened, faint, ablation, psnr, "
            "watermarks, losses, poison-rate, triggers, or paper for the last four."
        ),
    ],
    overrides: Annotated[
        list[str] | None,
        Option("--set", "-S", help="NAME=VALUE for every run, such as profile=paper."),
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Repeat each run with this many seeds.")] = 1,
    jobs: Annotated[int, Option(min=1, help="The number of concurrent runs on this machine.")] = 1,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only list the runs, their status and their disk space.")
    ] = False,
    slurm: Annotated[
        bool, Option("--slurm", help="Submit a Slurm job for each unfinished run, and return.")
    ] = False,
    slurm_options: Annotated[
        list[str] | None,
        Option(
            "--slurm-option",
            help="NAME=VALUE for sbatch, such as partition=gpu, or time=600 in minutes.",
        ),
    ] = None,
    collect: Annotated[
        bool, Option("--collect", help="Run nothing, and write the results of the submitted jobs.")
    ] = False,
) -> None:
    """Run a study's experiments, and write its tables and chart to reports/studies."""
    from tripmark.studies.definition import parse_overrides
    from tripmark.studies.running import run_study
    from tripmark.studies.slurm import parse_slurm_options

    run_study(
        name,
        seeds=seeds,
        jobs=jobs,
        dry_run=dry_run,
        changes=parse_overrides(overrides or []),
        slurm=slurm,
        slurm_options=parse_slurm_options(slurm_options or []),
        collect=collect,
    )
