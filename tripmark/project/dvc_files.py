"""Reading a stage's definition from `dvc.yaml`, and its recorded run from `dvc.lock`."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ruamel.yaml import YAML, YAMLError

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.schema import Params

PROFILE_PREFIX = "${profile}."
SELECTED_METHOD = "watermarks.${watermark}"


@dataclass(frozen=True)
class StageDefinition:
    """One of tripmark's stages. Paths are relative to the project root.

    Attributes:
        name: Its name in the pipeline.
        module: The module that it runs, such as "stages.keys".
        declared_params: Its `params`, with `${profile}` and `${watermark}` not yet interpolated.
        dependencies: Its `deps`.
        outputs: Its `outs`.
        untracked_params: Params that it may read although their change does not rerun it.
        logging_params: Declared params whose change keeps an interrupted run's checkpoint valid.
    """

    name: str
    module: str
    declared_params: list[str]
    dependencies: list[Path]
    outputs: list[Path]
    untracked_params: list[str]
    logging_params: list[str]

    @classmethod
    def from_yaml(cls, name: str, entry: Mapping[str, Any]) -> Self:
        """Build it from its `entry` under `stages`."""
        meta = entry.get("meta") or {}
        # An output with options, such as `push: false`, is a mapping with one key.
        outputs = [
            out if isinstance(out, str) else next(iter(out)) for out in entry.get("outs", [])
        ]
        return cls(
            name=name,
            module=entry["cmd"].split()[-1],
            declared_params=entry.get("params", []),
            dependencies=[Path(dependency) for dependency in entry["deps"]],
            outputs=[Path(output) for output in outputs],
            untracked_params=meta.get("untracked_params", []),
            logging_params=meta.get("logging_params", []),
        )

    @property
    def param_names(self) -> list[str]:
        """The declared params as dotted attributes of `Params`, such as "finetune.framing"."""
        names = (name.removeprefix(PROFILE_PREFIX) for name in self.declared_params)
        return [name.replace(SELECTED_METHOD, "method") for name in names]

    @property
    def uses_trained_editor(self) -> bool:
        """Whether it reads or writes `models/finetuned`."""
        return paths.FINETUNED in (*self.dependencies, *self.outputs)

    def resolve_param_keys(self, params: Params) -> dict[str, str]:
        """Map each of `param_names` to its key in `params.yaml`, such as "demo.finetune"."""
        keys = (
            name.replace("${profile}", params.profile).replace("${watermark}", params.watermark)
            for name in self.declared_params
        )
        return dict(zip(self.param_names, keys, strict=True))


@dataclass(frozen=True)
class RecordedStage:
    """A stage's last run, as `dvc.lock` records it.

    Attributes:
        dependency_hashes: The MD5 of each dependency.
        output_hashes: The MD5 of each output.
        param_values: The value of each param, by its key in `params.yaml`.
    """

    dependency_hashes: dict[Path, str]
    output_hashes: dict[Path, str]
    param_values: dict[str, Any]


def load_recorded_stages(lock_file: Path = paths.LOCK_FILE) -> dict[str, RecordedStage]:
    """Return the stages that `lock_file` records, by name. Without that file there are none."""
    if not lock_file.exists():
        return {}
    return {
        name: RecordedStage(
            dependency_hashes=_to_hashes(entry.get("deps", [])),
            output_hashes=_to_hashes(entry.get("outs", [])),
            param_values=entry.get("params", {}).get(str(paths.PARAMS), {}),
        )
        for name, entry in read_stage_entries(lock_file).items()
    }


def read_stage_entries(file: Path) -> dict[str, Any]:
    """Return the `stages` block of a `dvc.yaml` or `dvc.lock`."""
    try:
        content = YAML(typ="safe").load(file)
    except YAMLError as error:
        raise TripmarkError(f"{file} is not valid YAML: {error}") from None
    return (content or {}).get("stages", {})


def compute_dvc_hash(text: str) -> str:
    """Return the hash that `dvc.lock` records for a file that holds `text`."""
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def _to_hashes(entries: list[dict[str, Any]]) -> dict[Path, str]:
    return {Path(entry["path"]): entry.get("md5", "") for entry in entries}
