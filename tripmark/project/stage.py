"""What every stage shares: validated params, atomic outputs, checkpoints and error handling."""

import hashlib
import itertools
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tripmark.errors import TripmarkError, handle_user_errors
from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.digests import (
    compute_stage_digest,
    get_digest_path,
    get_param_values,
    load_stage_definitions,
)
from tripmark.project.dvc_files import StageDefinition
from tripmark.project.environment import restart_on_out_of_memory
from tripmark.project.hashing import HashCache
from tripmark.project.params import flatten_params, load_project_params, set_params
from tripmark.project.private_inputs import check_flag_files
from tripmark.project.schema import Params
from tripmark.project.user_files import list_files

METRIC_DECIMALS = 4
FINISHED_MARKER = "finished"


class StageContext(AtomicWriter):
    """A running stage: the params that it declares, and its outputs.

    Args:
        module: The stage's module, such as "stages.keys".
        params: Replaces the project's params, so that neither `dvc.yaml` nor a digest is needed.

    Raises:
        TripmarkError: If the stage's digest is out of date, because `plan` was skipped.
    """

    def __init__(self, module: str, params: Params | None = None) -> None:
        super().__init__()
        self.module = module
        self.name = module.rpartition(".")[2]
        if params is not None:
            self.params = params
            self._state = repr(params)
            self._input_paths: list[Path] = []
            return

        pipeline = paths.AUDIT_PIPELINE if ".audit." in module else paths.PIPELINE
        definition = load_stage_definitions(pipeline)[self.name]
        self.params = load_project_params()
        check_flag_files(self.params, definition.dependencies)
        digest = _read_current_digest(definition, self.params)
        self._state = _describe_state(definition, self.params, digest)
        self._input_paths = [path for path in definition.dependencies if path.parent != paths.PLAN]
        _remove_undeclared_params(definition, self.params)

    def write_metrics(self, name: str, metrics: Any) -> None:
        """Write `metrics`, a mapping whose keys may be dotted, as rounded and nested JSON."""
        rounded_metrics = {
            key: round(float(value), METRIC_DECIMALS)
            for key, value in flatten_params(dict(metrics)).items()
        }
        text = json.dumps(set_params({}, rounded_metrics), indent=2, allow_nan=False)
        self.create_temporary_path(paths.METRICS / f"{name}.json").write_text(text + "\n")

    def compute_cache_key(self) -> str:
        """Return a name that is equal for runs with equal code, params and input files."""
        input_files = [file for path in self._input_paths for file in list_files(path)]
        with HashCache() as cache:
            input_hash = cache.hash_files(input_files)
        state_hash = hashlib.sha256((self._state + input_hash).encode()).hexdigest()
        return f"{self.name}-{state_hash[:16]}"


def _read_current_digest(definition: StageDefinition, params: Params) -> dict[str, Any]:
    """Return the digest that `plan` wrote, after verifying that it still describes the stage."""
    file = get_digest_path(definition.name)
    planned = json.loads(file.read_text()) if file.exists() else {}
    current = json.loads(compute_stage_digest(definition, params, planned.get("editor")))
    if planned == current:
        return planned
    planned_entries = flatten_params(planned)
    changed_names = [
        name
        for name, value in flatten_params(current).items()
        if planned_entries.get(name) != value
    ]
    cause = f" ({changed_names[0]} has changed)" if planned and changed_names else ""
    raise TripmarkError(f"{file} is out of date{cause}. Run `dvc repro` without -s.")


def _describe_state(definition: StageDefinition, params: Params, digest: dict[str, Any]) -> str:
    """Return the code, files and param values that decide whether a checkpoint is valid."""
    values = {
        name: value
        for name, value in get_param_values(definition, params).items()
        if not name.startswith(tuple(definition.logging_params))
    }
    return json.dumps(digest | {"defaults": None, "params": values}, sort_keys=True)


def _remove_undeclared_params(definition: StageDefinition, params: Params) -> None:
    """Make it an error to read any other param, since its change would not rerun the stage."""
    declared_names = [*definition.param_names, *definition.untracked_params]
    visible_names = {name.partition(".")[0] for name in declared_names}
    for name in vars(params).keys() - visible_names:
        del vars(params)[name]


StageFunction = Callable[[StageContext, Params], None]


def stage(main: StageFunction) -> StageFunction:
    """Decorate a stage's `main`: run it if DVC started its module, and return it unchanged.

    It runs at once, so `main` must be the last statement of its module.
    To call an imported `main`, work in a project directory and pass a context:

        with StageContext("stages.keys", params) as context:
            main(context, context.params)
    """
    if main.__module__ == "__main__":
        if "DVC_STAGE" not in os.environ:
            sys.exit("Run stages through `dvc repro STAGE`.")
        module = main.__globals__["__spec__"].name
        with handle_user_errors(), restart_on_out_of_memory(), StageContext(module) as context:
            remove_finished_checkpoints(context.name)
            main(context, context.params)
    return main


@contextmanager
def lock_checkpoint_directory(name: str) -> Iterator[Path]:
    """Yield a directory for the checkpoints of the run `name`, which no other process is using.

    It lies in `.scratch`, because DVC deletes a stage's outputs before it reruns the stage.
    """
    for index in itertools.count():
        directory = paths.get_scratch_directory() / f"{name}-{index}"
        with suppress(Timeout):
            lock = FileLock(directory.with_suffix(".lock")).acquire(blocking=False)
            break
    with lock:
        directory.mkdir(exist_ok=True)
        (directory / FINISHED_MARKER).unlink(missing_ok=True)
        yield directory
        # DVC has not recorded the outputs yet, so the checkpoints must outlive this process.
        (directory / FINISHED_MARKER).touch()


def remove_finished_checkpoints(running_stage: str) -> None:
    """Delete the checkpoints of the finished stages that DVC has recorded, but `running_stage`."""
    recorded_time = paths.LOCK_FILE.stat().st_mtime_ns if paths.LOCK_FILE.exists() else 0
    for marker in paths.get_scratch_directory().glob(f"*/{FINISHED_MARKER}"):
        directory = marker.parent
        # Another experiment may be using or deleting the same directory.
        with suppress(Timeout, FileNotFoundError), FileLock(f"{directory}.lock", timeout=0):
            is_recorded = marker.stat().st_mtime_ns <= recorded_time
            if is_recorded and not directory.name.startswith(running_stage):
                shutil.rmtree(directory)
