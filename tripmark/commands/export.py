"""`tripmark export`: a self-contained copy of a run's models, which no later run can replace."""

import os
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
import numpy as np

from tripmark.commands.models import PRIVATE, PUBLIC, Models
from tripmark.editors.families import check_editor, get_pipeline_class_name
from tripmark.editors.model_files import (
    MODEL_CARD,
    MODEL_COMPONENTS,
    MODEL_INDEX,
    compute_model_sha256,
    list_model_files,
)
from tripmark.editors.sources import (
    ADAPTER_WEIGHTS,
    BASE_COPY,
    BASE_RECORD,
    BaseRecord,
    locate_editor,
    pin_revision,
    write_base_record,
)
from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter, resolve_output_path
from tripmark.project.schema import Source
from tripmark.report.card_usage import (
    CHECKPOINT_FILE,
    EXAMPLE_IMAGE,
    SAMPLING_FILE,
    make_model_card_standalone,
)
from tripmark.watermarks.archive import write_watermark_bundle
from tripmark.watermarks.custom import Custom
from tripmark.watermarks.keys import Keys
from tripmark.watermarks.methods import load_watermark

MODEL_CARD_PATTERNS = (MODEL_CARD, SAMPLING_FILE, EXAMPLE_IMAGE, "targets/[0-9]*.png")
LICENSE_PATTERNS = ("LICENSE*", "LICENCE*", "NOTICE*")
# Left in a repository by an earlier push, these would be loaded in place of the new editor.
STALE_HUB_PATTERNS = [
    MODEL_INDEX,
    BASE_RECORD,
    ADAPTER_WEIGHTS,
    CHECKPOINT_FILE,
    *(f"{name}/*" for name in (BASE_COPY, "targets", "scheduler", "tokenizer", *MODEL_COMPONENTS)),
]


def export(folder: str | Path, trigger: int | None = None, push: str | None = None) -> Path:
    """Write the editor to `folder/public`, and the watermark and keys to `folder/private`.

    Args:
        folder: A directory that does not exist yet. It appears complete or not at all.
        trigger: The index of the only key to include. By default, all keys are included.
        push: A Hugging Face repository to upload `public` to. A new one is created as private.

    Returns:
        The path of the export.
    """
    output_directory = resolve_output_path(folder)
    exists_error = TripmarkError(f"{folder} exists already, and an export is never overwritten.")
    if os.path.lexists(output_directory):
        raise exists_error
    if push is not None:
        _validate_repository_name(push)

    models = Models()
    editor_directory = paths.find_project_root() / paths.EDITOR
    keys = _select_keys(models, trigger)
    _require_learnt_trigger(models, editor_directory)
    try:
        with AtomicWriter(concurrent=True, overwrite=False) as writer:
            temporary_directory = writer.create_temporary_path(output_directory)
            _write_private(models, keys, temporary_directory / PRIVATE)
            _write_public(editor_directory, temporary_directory / PUBLIC)
    except FileExistsError:
        raise exists_error from None

    if push is not None:
        _upload_directory(output_directory / PUBLIC, push)
    return Path(folder) if Path(folder).exists() else output_directory


def _select_keys(models: Models, trigger: int | None) -> Keys:
    key_count = len(models.keys)
    if trigger is not None and not 0 <= trigger < key_count:
        raise TripmarkError(f"--trigger is {trigger}; expected 0 to {key_count - 1}.")
    indices = list(range(key_count)) if trigger is None else [trigger]
    for index in indices:
        models.require_trained_on(index)
    return models.keys[indices]


def _require_learnt_trigger(models: Models, editor_directory: Path) -> None:
    if not (editor_directory / SAMPLING_FILE).exists():
        raise TripmarkError(f"{editor_directory / SAMPLING_FILE} does not exist. Run `dvc repro`.")
    if not models.is_trigger_learnt:
        raise TripmarkError(
            f"The trigger was not learnt, so {editor_directory} protects nothing and is not "
            f"exported. Its {MODEL_CARD} has the rates. Raise finetune.epochs or poison_rate."
        )


def _write_private(models: Models, keys: Keys, output_directory: Path) -> None:
    """Write the watermark and `keys`, and check that the copy marks without the project's files."""
    watermark_directory = paths.find_project_root() / paths.WATERMARK
    write_watermark_bundle(
        output_directory,
        watermark_directory,
        keys,
        is_public=models.key_is_public,
        decryption_keys=models.keys,
    )
    try:
        watermark = load_watermark(output_directory / paths.WATERMARK.name)
        if isinstance(watermark, Custom):  # Its code may open a file only when it is called.
            gray_image = np.full((1, *models.mark_size, 3), 128, np.uint8)
            watermark.read(watermark.mark(gray_image, keys[:1]))
    except OSError as error:
        raise TripmarkError(
            f"The watermark reads a file that the export would lack ({error}). "
            f"Move that file into {paths.CUSTOM}/, or name it in the watermark's options."
        ) from None


def _write_public(editor_directory: Path, output_directory: Path) -> None:
    """Copy the editor's own files, add its form for ComfyUI, and check the result."""
    from tripmark.editors import portable_files  # It imports diffusers, which takes seconds.

    check_editor(editor_directory)
    location = locate_editor(editor_directory)
    class_name = get_pipeline_class_name(editor_directory)
    _copy_files(
        editor_directory, _find_files(editor_directory, MODEL_CARD_PATTERNS), output_directory
    )

    if location.adapter is None:
        _copy_files(editor_directory, list_model_files(editor_directory), output_directory)
        write_checkpoint = portable_files.CHECKPOINT_WRITERS.get(class_name)
        if write_checkpoint is not None:
            write_checkpoint(output_directory, output_directory / CHECKPOINT_FILE)
    else:
        # The export has one LoRA file, so that no program can load a partly mapped one.
        write_lora = portable_files.LORA_WRITERS.get(class_name, shutil.copyfile)
        write_lora(location.adapter, output_directory / ADAPTER_WEIGHTS)
        write_base_record(output_directory, _freeze_base(location.pipeline, output_directory))

    check_editor(output_directory)
    if (output_directory / MODEL_CARD).exists():
        make_model_card_standalone(output_directory)


def _freeze_base(base: Source, adapter_directory: Path) -> Source:
    """Copy a local `base` into `adapter_directory`, or pin a Hub one. Return its record."""
    base_directory = Path(base.source)
    if not base_directory.is_dir():
        return pin_revision(base)
    files = list_model_files(base_directory) + _find_files(base_directory, LICENSE_PATTERNS)
    _copy_files(base_directory, files, adapter_directory / BASE_COPY)
    return BaseRecord(source=BASE_COPY, revision=None, sha256=compute_model_sha256(base_directory))


def _find_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in directory.glob(pattern) if path.is_file()]


def _copy_files(source_directory: Path, files: Iterable[Path], output_directory: Path) -> None:
    """Copy the content of `files`, following links, to the same paths in `output_directory`."""
    for file in files:
        output_path = output_directory / file.relative_to(source_directory)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, output_path)


def _validate_repository_name(repository: str) -> None:
    try:
        huggingface_hub.utils.validate_repo_id(repository)
    except ValueError:
        raise TripmarkError(f"--push is {repository!r}; expected OWNER/NAME.") from None


def _upload_directory(directory: Path, repository: str) -> None:
    try:
        url = huggingface_hub.create_repo(repository, private=True, exist_ok=True)
        huggingface_hub.upload_folder(
            repo_id=url.repo_id,
            folder_path=directory,
            commit_message="Upload an image editor with a watermark trigger",
            delete_patterns=STALE_HUB_PATTERNS,
        )
    except Exception as error:  # The Hub client and its HTTP library share no base class.
        retry_command = shlex.join(["hf", "upload", "--private", repository, str(directory)])
        raise TripmarkError(
            f"The export is complete, but the upload to {repository} failed "
            f"({type(error).__name__}). Log in with `hf auth login`, and run `{retry_command}`."
        ) from None
