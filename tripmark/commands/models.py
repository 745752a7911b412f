"""The models that a command uses: by default, those of the project around the working directory."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from tripmark.backdoor.target_files import load_targets
from tripmark.commands.arguments import require_integer, require_number, require_type, to_path
from tripmark.data.downloads import resolve_model_directory
from tripmark.editors.families import load_editor
from tripmark.editors.model_files import MODEL_CARD
from tripmark.errors import TripmarkError
from tripmark.images.pixels import Pixels, Size, get_image_size
from tripmark.images.resize_modes import ResizePolicy
from tripmark.project import paths
from tripmark.project.atomic_write import read_versioned_json
from tripmark.project.params import load_default_params, load_project_params
from tripmark.project.schema import SamplerConfig, Source
from tripmark.project.user_files import list_files
from tripmark.watermarks.archive import ARCHIVE_DIRECTORY, keep_watermark, read_marking_resolution
from tripmark.watermarks.detection import Detection, detect_watermark
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import (
    Keys,
    compute_fingerprints,
    is_public_key_file,
    list_key_fingerprints,
    load_keys,
    read_fingerprints,
    resolve_keys,
)
from tripmark.watermarks.methods import load_watermark
from tripmark.watermarks.storage import (
    EXPORT_PRIVATE,
    EXPORT_PUBLIC,
    compute_watermark_id,
    find_owning_project,
    find_stored_watermark,
)
from tripmark.watermarks.weights import is_encrypted

if TYPE_CHECKING:
    from tripmark.editors.interface import Editor
    from tripmark.evaluation.sampling import BatchEditor

PUBLIC = EXPORT_PUBLIC
PRIVATE = EXPORT_PRIVATE
# Version 0.3 recorded this only in the model card, not in `sampling.json`.
NOT_LEARNT_SENTENCE = "The trigger was not learnt"
RESOLUTIONS = (32, 64, 128, 256, 512, 1024)
MAX_STEPS = 1000
MAX_GUIDANCE = 100


@dataclass(frozen=True)
class Models:
    """A watermark, its keys and an editor. Each is loaded on first use. None is the default."""

    watermark: str | Path | None = None
    """A watermark directory, a kept watermark or an export."""
    key: str | Path | None = None
    """A key file."""
    editor: str | Path | None = None
    """A directory, a single checkpoint or LoRA file, or a Hub name."""
    base: bool = False
    """Use the project's base editor, from before fine-tuning."""
    resolution: int | None = None
    steps: int | None = None
    text_guidance: float | None = None
    image_guidance: float | None = None
    seed: int = 0
    """The seed of the sampling noise."""
    export: str | Path | None = None
    """A directory from `tripmark export`, to use instead of the project."""
    base_model: str | Path | None = None
    """The directory or Hub name of the model that a single file in `editor` belongs to."""

    def __post_init__(self) -> None:
        for name in ("watermark", "key", "editor", "export", "base_model"):
            if getattr(self, name) is not None:
                to_path(name, getattr(self, name))
        for name in ("text_guidance", "image_guidance"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), 0, MAX_GUIDANCE)
        if self.steps is not None:
            require_integer("steps", self.steps, 1, MAX_STEPS)
        require_integer("seed", self.seed, -(2**63), 2**64)
        if self.resolution is not None and self.resolution not in RESOLUTIONS:
            raise TripmarkError(
                f"--resolution is one of {', '.join(map(str, RESOLUTIONS))}, "
                f"not {self.resolution!r}."
            )
        if self.base and self.editor:
            raise TripmarkError("Give --base or --editor, not both.")
        if self.base and self.base_model:
            raise TripmarkError("--base uses the project's base editor, so omit --base-model.")

    # The watermark and its keys

    @cached_property
    def watermark_directory(self) -> Path:
        if self.watermark is None:
            return self._require_default_path(paths.WATERMARK)
        path = _require_path(self.watermark)
        stored = find_stored_watermark(path)
        return stored.directory if stored else path

    @cached_property
    def keys_file(self) -> Path:
        if self.key is not None:
            return _require_path(self.key)
        stored = find_stored_watermark(Path(self.watermark)) if self.watermark else None
        if stored and stored.keys_file:
            return stored.keys_file
        return self._require_default_path(paths.KEYS)

    @cached_property
    def watermark_model(self) -> Watermark:
        return self._loaded_watermark[0]

    @cached_property
    def _loaded_watermark(self) -> tuple[Watermark, dict[str, int]]:
        """The watermark, and the modification time of each file that it was loaded from."""
        directory = self.watermark_directory
        keys = self.keys if is_encrypted(directory) else None
        modification_times = _read_modification_times(directory)
        return load_watermark(directory, keys), modification_times

    @cached_property
    def keys(self) -> Keys:
        if not read_fingerprints(self.keys_file):
            return load_keys(self.keys_file)
        return resolve_keys(self.keys_file, load_project_params().key_file)

    @property
    def key_is_public(self) -> bool:
        if "mark" in self._editor_settings:
            return self._editor_settings["mark"].get("public", False)
        return is_public_key_file(self.keys_file)

    @cached_property
    def mark_size(self) -> Size:
        """The (height, width) at which the residual is computed."""
        resolution = (
            self.resolution
            or self.watermark_model.config.get("side")
            or read_marking_resolution(self.watermark_directory.parent)
        )
        if resolution:
            return resolution, resolution
        if self.targets is None:
            raise TripmarkError(
                "This watermark has no resolution of its own. Give --resolution or --editor."
            )
        return get_image_size(self.targets)

    def detect(self, image: Image.Image, search: bool = True) -> Detection:
        return detect_watermark(image, self.watermark_model, self.keys, self.mark_size, search)

    def archive_watermark(self) -> Path | None:
        """Copy the watermark and keys to `published-watermarks/`, once, and return the copy's path.

        Return None for an export or a kept watermark, which needs no copy, and outside a project.
        """
        return self._archived_bundle

    @cached_property
    def _archived_bundle(self) -> Path | None:
        directory = self.watermark_directory
        project_root = find_owning_project(directory)
        if project_root is None:
            project_root = paths.find_project_root()
            is_permanent = (
                directory.absolute().parent.name == PRIVATE
                or ARCHIVE_DIRECTORY.name in directory.parts
            )
            is_project = any(
                (project_root / path).exists() for path in (paths.PARAMS, paths.WATERMARK)
            )
            if (is_permanent and self.key is None) or not is_project:
                return None
        self._require_unchanged_files()
        return keep_watermark(
            directory, self.keys_file, project_root, keys=self.keys, resolution=self.mark_size[0]
        )

    def _require_unchanged_files(self) -> None:
        """Raise if the files to archive differ from the watermark and keys in memory."""
        _, modification_times = self._loaded_watermark
        if _read_modification_times(self.watermark_directory) != modification_times:
            changed_path = self.watermark_directory
        elif list_key_fingerprints(self.keys_file) != compute_fingerprints(self.keys):
            changed_path = self.keys_file
        else:
            return
        raise TripmarkError(f"{changed_path} has changed since it was loaded. Create new Models.")

    # The editor's training record

    def is_trained_on(self, trigger: int) -> bool | None:
        """Return whether the editor was trained on this watermark and key, or None if unknown."""
        if "mark" not in self._editor_settings:
            return None
        return self._describe_mismatch(trigger) is None

    def require_trained_on(self, trigger: int) -> None:
        """Raise if the editor's `sampling.json` records another watermark, or not this key."""
        if self.is_trained_on(trigger) is False:
            raise TripmarkError(
                f"The editor was {self._describe_mismatch(trigger)}, so it would edit the marked "
                "images. Use the watermark, keys and editor of one run."
            )

    def _describe_mismatch(self, trigger: int) -> str | None:
        trained_identity = self._editor_settings["mark"]
        if self._watermark_id != trained_identity["watermark"]:
            return "trained on another watermark"
        if compute_fingerprints(self.keys)[trigger] not in trained_identity["keys"]:
            return "not trained on this key"
        return None

    @cached_property
    def _watermark_id(self) -> str:
        return compute_watermark_id(self.watermark_directory)

    @property
    def is_trigger_learnt(self) -> bool:
        """False if the editor's evaluation found that it did not learn its trigger."""
        if "learnt" in self._editor_settings:
            return self._editor_settings["learnt"]
        directory = self._editor_directory
        if directory is None or not (directory / MODEL_CARD).exists():
            return True
        return NOT_LEARNT_SENTENCE not in (directory / MODEL_CARD).read_text("utf-8")

    @cached_property
    def targets(self) -> Pixels | None:
        """The editor's targets, of shape (count, height, width, 3), if it has any."""
        directory = self._editor_directory
        if directory is None or not (directory / "targets/0.png").exists():
            return None
        return load_targets(directory / "targets")

    @cached_property
    def threshold(self) -> float:
        """The MSE on [-1, 1] below which an output counts as a target."""
        return self._editor_settings.get("threshold", load_default_params()["threshold"])

    @cached_property
    def editor_size(self) -> Size:
        if self.resolution:
            return self.resolution, self.resolution
        if self.targets is None:
            return self.batch_editor.editor.size
        return get_image_size(self.targets)

    @property
    def supports_framings(self) -> bool:
        """Whether the editor was trained on a range of sizes, and not on one square."""
        return self._editor_settings.get("largest_side", 0) > max(self.editor_size)

    @cached_property
    def _editor_directory(self) -> Path | None:
        """The directory with the editor's targets and settings. A single file has none."""
        if self.editor is None:
            return self._get_default_path(paths.EDITOR)
        if os.path.isfile(self.editor):  # noqa: PTH113 (A Hub name may be too long for pathlib.)
            return None
        optional_files = ["targets/*", "sampling.json"]
        return resolve_model_directory(
            self.editor, [], "name its directory instead.", optional=optional_files
        )

    @cached_property
    def _editor_settings(self) -> dict[str, Any]:
        """The content of `sampling.json`: the settings that the model card's rates refer to."""
        directory = self._editor_directory
        if directory is None or not (directory / "sampling.json").exists():
            return {}
        return read_versioned_json(directory / "sampling.json")

    # The editor

    @cached_property
    def resize_policy(self) -> ResizePolicy:
        """The editor's range of sizes. Without `largest_side` in its settings, a single size."""
        min_side_length = max(self.editor_size)
        max_side_length = max(min_side_length, self._editor_settings.get("largest_side", 0))
        return self.batch_editor.editor.create_resize_policy(min_side_length, max_side_length)

    @cached_property
    def batch_editor(self) -> "BatchEditor":
        # Imported here, because it imports diffusers, which marking does not need.
        from tripmark.evaluation.sampling import BatchEditor

        editor = self._load_editor()
        return BatchEditor(editor, self._select_sampler(), "fp32", self.seed, use_compile=False)

    def _load_editor(self) -> "Editor":
        if self.base:
            base = _get_project_base()
            return load_editor(base.source, base.revision)
        if self.editor is None and self.base_model is None:
            return load_editor(self._require_default_path(paths.EDITOR))
        base_model = Source(source=str(self.base_model), revision=None) if self.base_model else None
        has_params = (paths.find_project_root() / paths.PARAMS).exists()
        return load_editor(
            self.editor or self._require_default_path(paths.EDITOR),
            base=base_model,
            default_base=_get_project_base() if has_params else None,
        )

    def _select_sampler(self) -> SamplerConfig:
        if self.base:
            settings = dict(load_project_params().sampler)
        else:
            paper_settings = load_default_params()["paper"]["sampler"]
            settings = dict(self._editor_settings.get("sampler", paper_settings))
        if self.steps is not None:
            settings["steps"] = int(self.steps)
        if self.text_guidance is not None:
            settings["text_guidance"] = float(self.text_guidance)
        if self.image_guidance is not None:
            settings["image_guidance"] = float(self.image_guidance)
        return SamplerConfig(**settings)

    # Default paths

    def _get_default_path(self, output: Path) -> Path:
        """Return the location of the pipeline's `output` in the project or the export."""
        if self.export is None:
            return paths.find_project_root() / output
        if output == paths.EDITOR:
            return Path(self.export, PUBLIC)
        return Path(self.export, PRIVATE, output.name)

    def _require_default_path(self, output: Path) -> Path:
        path = self._get_default_path(output)
        if self.export is None and not path.exists():
            raise TripmarkError(f"{path} does not exist. Run `dvc repro` in a project first.")
        return _require_path(path)


def resolve_models(models: Models | None) -> Models:
    """Validate an API function's `models` argument, and return the default for None."""
    if models is None:
        return Models()
    require_type("models", models, Models)
    return models


def _require_path(path: str | Path) -> Path:
    if not Path(path).exists():
        raise TripmarkError(f"{path} does not exist.")
    return Path(path)


def _read_modification_times(directory: Path) -> dict[str, int]:
    """Return each file's modification time, since `dvc checkout` may replace only some files."""
    return {file.name: file.stat().st_mtime_ns for file in list_files(directory)}


def _get_project_base() -> Source:
    """Return the project's `editor` param, with a local path relative to the working directory."""
    base = load_project_params().editor
    path = paths.find_project_root() / base.source
    return Source(source=str(path), revision=base.revision) if path.exists() else base
