"""The registry of editor families, and loading or checking an editor of any family.

Only the `load_` functions import torch and diffusers.
"""

import inspect
from collections.abc import Collection
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tripmark.data.downloads import resolve_model_directory
from tripmark.editors.model_files import (
    ALL_COMPONENTS,
    LOCAL_COPY_HINT,
    MODEL_INDEX,
    read_json_object,
    read_tensor_names,
    resolve_pipeline_directory,
)
from tripmark.editors.sources import (
    EditorLocation,
    create_base_record,
    locate_editor,
    locate_trained_editor,
    pin_revision,
    verify_base,
)
from tripmark.errors import TripmarkError
from tripmark.project.environment import select_device
from tripmark.project.schema import Params, Source

if TYPE_CHECKING:
    from tripmark.editors.interface import Editor

__all__ = [
    "ALL_COMPONENTS",
    "FAMILIES",
    "check_base_editor",
    "check_editor",
    "check_trained_editor",
    "fetch_editor",
    "get_pipeline_class_name",
    "load_editor",
    "load_trained_editor",
    "pin_revision",
]

# Maps a diffusers pipeline class to the import path of its `Editor` subclass.
FAMILIES = {
    "StableDiffusionInstructPix2PixPipeline": "tripmark.editors.instruct_pix2pix:InstructPix2Pix",
    "Flux2KleinPipeline": "tripmark.editors.klein:Klein",
}


def load_editor(
    source: str | Path,
    revision: str | None = None,
    components: Collection[str] = ALL_COMPONENTS,
    base: Source | None = None,
    default_base: Source | None = None,
) -> "Editor":
    """Load a frozen editor on the selected device.

    Args:
        source: A pipeline or an adapter, as a directory or Hub repository, or a safetensors file.
        revision: The revision of a Hub repository.
        components: Which of "vae", "text_encoder" and "network" to load. The others are None.
        base: The base of an adapter or a single file. It overrides the location in `base.json`.
        default_base: The base to use if neither `base` nor a `base.json` names one.
    """
    return _load_location(locate_editor(source, revision, base, default_base), components)


def load_trained_editor(params: Params, components: Collection[str] = ALL_COMPONENTS) -> "Editor":
    """Load `components` of the editor that the `trained_editor` params describe."""
    return _load_location(locate_trained_editor(params), components)


def get_pipeline_class_name(source: str | Path, revision: str | None = None) -> str:
    """Return the key in `FAMILIES` of the pipeline at `source`, or of the adapter's base."""
    return _read_pipeline_class_name(locate_editor(source, revision).pipeline)


def check_editor(source: str | Path, revision: str | None = None) -> None:
    """Raise `TripmarkError` if a file of the editor at `source` is missing or unreadable.

    Of a Hub repository, only the config files are downloaded and checked.
    """
    _check_location(locate_editor(source, revision))


def check_base_editor(editor: Source) -> None:
    """Check the `editor` param, which must be a complete pipeline."""
    location = locate_editor(editor.source, editor.revision, base=editor)
    if location.adapter or location.checkpoint:
        description = "an adapter" if location.adapter else "a single-file checkpoint"
        raise TripmarkError(
            f"editor is {description}: {editor.source}. Name its base as editor.source, "
            "and score the file as trained_editor."
        )
    _check_location(location)


def check_trained_editor(params: Params) -> None:
    """Check the editor that the `trained_editor` params describe, as `check_editor` does."""
    _check_location(locate_trained_editor(params))


def fetch_editor(source: str | Path, revision: str | None = None) -> None:
    """Download the files that `load_editor` reads with the same arguments. Load no model."""
    pipeline = locate_editor(source, revision).pipeline
    _read_pipeline_class_name(pipeline)
    resolve_pipeline_directory(pipeline.source, pipeline.revision)


def _read_pipeline_class_name(pipeline: Source) -> str:
    directory = resolve_model_directory(
        pipeline.source, [MODEL_INDEX], LOCAL_COPY_HINT, pipeline.revision
    )
    class_name = read_json_object(directory / MODEL_INDEX).get("_class_name")
    if not isinstance(class_name, str):
        raise TripmarkError(f'The {MODEL_INDEX} of {pipeline.source} has no "_class_name".')
    if class_name not in FAMILIES:
        raise TripmarkError(
            f"{pipeline.source} is a {class_name}; expected one of {', '.join(FAMILIES)}."
        )
    return class_name


def _check_location(location: EditorLocation) -> None:
    pipeline = location.pipeline
    _read_pipeline_class_name(pipeline)
    needs_weights = Path(pipeline.source).is_dir() or location.base_sha256 is not None
    components = ALL_COMPONENTS if needs_weights else ()
    resolve_pipeline_directory(pipeline.source, pipeline.revision, components)
    verify_base(location)
    if location.adapter:
        read_tensor_names(location.adapter)


def _load_location(location: EditorLocation, components: Collection[str]) -> "Editor":
    unknown_components = set(components) - ALL_COMPONENTS
    if unknown_components:
        raise ValueError(f"Unknown components {unknown_components}; expected {ALL_COMPONENTS}.")
    pipeline = location.pipeline
    if location.adapter:
        _check_location(location)
    family = resolve_name(FAMILIES[_read_pipeline_class_name(pipeline)])
    # `components` is optional for a family. One that lacks it loads the complete pipeline.
    options = {}
    if "components" in inspect.signature(family.open).parameters:
        options["components"] = components
    editor = family.open(pipeline.source, select_device(), pipeline.revision, **options)

    # These two modules import diffusers, which takes seconds.
    if location.adapter:
        from tripmark.editors.lora_files import load_lora_file

        load_lora_file(editor, location.adapter)
        editor.base = create_base_record(pin_revision(pipeline))
    if location.checkpoint:
        from tripmark.editors.single_file import load_checkpoint_file

        load_checkpoint_file(editor, location.checkpoint)
    return editor
