"""Naming DVC experiments, finding them in Git, and reading their results."""

import hashlib
import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from dvc.api import DVCFileSystem

from tripmark.errors import TripmarkError
from tripmark.evaluation.registry import HEADLINE_METRICS
from tripmark.project import paths
from tripmark.project.digests import compute_stage_digests, load_stage_definitions
from tripmark.project.params import flatten_params
from tripmark.project.schema import Params
from tripmark.report.results import Results

INTERVAL_COLUMNS = ["value", "low", "high"]


def compute_experiment_name(params: Params) -> str:
    """Hash the params, code and data into a name, so that studies share only up-to-date runs."""
    stages = load_stage_definitions(paths.PIPELINE).values()
    digests = compute_stage_digests(stages, params, editors={})
    # `plan` switches `push` off for a private key, which changes no result.
    pipeline = paths.PIPELINE.read_text().replace("push: false", "push: true")
    state = json.dumps([params.model_dump(), digests, pipeline])
    return f"study-{hashlib.sha256(state.encode()).hexdigest()[:10]}"


def list_finished_experiments(baseline_commit: str | None = None) -> dict[str, str]:
    """Return the commit of each finished experiment by name, oldest first.

    A failed experiment has no commit. With `baseline_commit`, a full hash, only the experiments
    that started from that commit are listed.
    """
    # DVC stores an experiment as refs/exps/XX/REST/NAME, where XXREST is the baseline's hash.
    pattern = "refs/exps/??/*/*"
    if baseline_commit:
        pattern = f"refs/exps/{baseline_commit[:2]}/{baseline_commit[2:]}/*"
    line_format = "--format=%(refname:lstrip=-1) %(objectname)"
    output = run_git("for-each-ref", "--sort=committerdate", line_format, pattern)
    return dict(line.split() for line in output.splitlines())


def read_tracked_file(path: Path, commit: str | None) -> str | None:
    """Read `path` at `commit`, or in the workspace if that is None. Return None if it is absent."""
    if commit is None:
        return path.read_text(encoding="utf-8") if path.is_file() else None
    if not run_git("ls-tree", commit, path.as_posix()):
        return None
    return run_git("show", f"{commit}:./{path.as_posix()}")


def read_metrics(commit: str | None) -> pd.DataFrame:
    """Read the metrics of `commit`, or of the workspace if that is None.

    Returns:
        INTERVAL_COLUMNS, indexed by dotted name, such as `specificity.asr`. The values are in Git.
        The bounds are in DVC's cache, and are NaN if it lacks them.
    """
    if commit is None:
        files = sorted(paths.METRICS.glob("*.json"))
    else:
        listing = run_git("ls-tree", "--name-only", commit, f"{paths.METRICS.as_posix()}/")
        files = [Path(line) for line in listing.splitlines() if line.endswith(".json")]
    contents = {file.stem: json.loads(read_tracked_file(file, commit) or "{}") for file in files}
    contents.pop("audit", None)  # A run includes no audit, so this one is of an earlier editor.
    summary = contents.pop("summary", {})
    values = flatten_params(contents)
    values |= {name: summary[key] for key, name in HEADLINE_METRICS.items() if key in summary}

    metrics = pd.DataFrame({"value": values}, columns=INTERVAL_COLUMNS, dtype=float)
    with suppress(FileNotFoundError), _open_outputs(commit) as fetch_output:
        metrics = metrics.combine_first(pd.read_parquet(fetch_output(paths.METRIC_INTERVALS)))
    return metrics


def fetch_results(commit: str) -> Results:
    """Load the per-image tables and example images of `commit` from DVC's cache."""
    with _open_outputs(commit) as fetch_output:
        return Results(fetch_output)


@contextmanager
def _open_outputs(commit: str | None) -> Iterator[Callable[[Path], Path]]:
    """Yield a function that returns a readable path for a DVC output of `commit`."""
    if commit is None:
        yield Path
        return
    with TemporaryDirectory() as temporary_directory:
        file_system = DVCFileSystem(rev=commit)

        def fetch_output(path: Path) -> Path:
            local_path = Path(temporary_directory, "-".join(path.parts))
            file_system.get(path.as_posix(), str(local_path), recursive=True)
            return local_path

        yield fetch_output


def run_git(*arguments: str) -> str:
    """Run Git in the working directory, and return its standard output."""
    result = subprocess.run(["git", *arguments], capture_output=True, encoding="utf-8")
    if result.returncode != 0:
        raise TripmarkError(f"`git {arguments[0]}` failed: {result.stderr.strip()}")
    return result.stdout
