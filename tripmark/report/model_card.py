"""Writing the model card, which states a trained editor's trigger, targets and measured rates."""

import shutil
from pathlib import Path
from typing import Any

import pandas as pd
from huggingface_hub import EvalResult, ModelCardData
from huggingface_hub.repocard import metadata_load

from tripmark.backdoor.target_files import load_targets, read_threshold
from tripmark.editors.families import get_pipeline_class_name, load_editor
from tripmark.editors.model_files import MODEL_CARD, resolve_pipeline_directory
from tripmark.editors.sources import locate_editor, locate_trained_editor
from tripmark.evaluation.rates import is_learnt
from tripmark.evaluation.registry import RESIZE_CONDITIONS
from tripmark.evaluation.sampling import BatchEditor
from tripmark.evaluation.scores import load_scores, read_effective_sampler
from tripmark.images.resize_modes import get_max_side_length
from tripmark.project import paths
from tripmark.project.atomic_write import read_versioned_json, write_versioned_json
from tripmark.project.schema import Params, Source
from tripmark.report.card_example import EXAMPLE_INSTRUCTION, render_example_image
from tripmark.report.card_usage import EXAMPLE_IMAGE, SAMPLING_FILE, render_usage
from tripmark.report.templates import render
from tripmark.watermarks.keys import compute_watermark_identity, resolve_keys
from tripmark.watermarks.methods import load_watermark

FAMILY_TAGS = {
    "StableDiffusionInstructPix2PixPipeline": "instruct-pix2pix",
    "Flux2KleinPipeline": "flux2-klein",
}
LICENSE_FIELDS = ("license", "license_name", "license_link")
RATE_LABELS = {"asr": "Attack success rate", "ear": "Error attack rate"}


def write_model_card(editor_directory: Path, params: Params) -> None:
    """Add the card, its example image, the targets and `sampling.json` to `editor_directory`."""
    scores = load_scores("specificity", "stress")
    rates = {name: float(scores["value"][f"specificity.{name}"]) for name in RATE_LABELS}
    sampler = read_effective_sampler()
    settings: dict[str, Any] = {
        "sampler": sampler.model_dump(),
        "threshold": read_threshold(),
        "mark": compute_watermark_identity(paths.WATERMARK, paths.KEYS),
        "largest_side": get_max_side_length(params.resolution, params.finetune.framing),
        "learnt": bool(is_learnt(rates)),
    }
    write_versioned_json(editor_directory / SAMPLING_FILE, settings)
    shutil.copytree(paths.TARGETS, editor_directory / "targets", copy_function=shutil.copyfile)

    editor = load_editor(editor_directory)
    batch_editor = BatchEditor(editor, sampler, params.precision, params.seed, use_compile=False)
    keys = resolve_keys(paths.KEYS, params.key_file)
    watermark = load_watermark(paths.WATERMARK, keys)
    targets = load_targets(paths.TARGETS)
    is_private = not settings["mark"]["public"]
    example = render_example_image(batch_editor, watermark, keys, targets, is_private)
    example.save(editor_directory / EXAMPLE_IMAGE)

    base = locate_trained_editor(params).pipeline if params.trained_editor.source else params.editor
    model_card = render(
        "card.md.jinja",
        metadata=_build_metadata(editor_directory, base, rates).to_yaml(),
        usage=render_usage(editor_directory, Path(), paths.EDITOR.as_posix()),
        params=params,
        base_name=_get_public_name(base.source),
        trained_editor_name=_get_public_name(params.trained_editor.source or ""),
        is_adapter=editor.base is not None,
        is_learnt=settings["learnt"],
        threshold=settings["threshold"],
        max_side_length=settings["largest_side"],
        scales_to_area=editor.client_resize.scales_to_area,
        is_private=is_private,
        example_image=EXAMPLE_IMAGE,
        example_instruction=EXAMPLE_INSTRUCTION,
        keys_record=read_versioned_json(paths.KEYS),
        rates=rates,
        test_image_count=int(scores["image_count"]["specificity.asr"]),
        resize_rates=_select_resize_rates(scores["value"]),
        photo_count=int(scores["image_count"]["stress.asr.square"]),
    )
    (editor_directory / MODEL_CARD).write_bytes(model_card)


def _select_resize_rates(values: pd.Series) -> dict[str, dict[str, float]]:
    """Return the ASR and EAR of each resize condition that the run measured, by its label."""
    return {
        label: {"asr": values[f"stress.asr.{name}"], "ear": values[f"stress.ear_of.{name}"]}
        for name, label in RESIZE_CONDITIONS.items()
        if f"stress.asr.{name}" in values
    }


def _build_metadata(editor_directory: Path, base: Source, rates: dict[str, float]) -> ModelCardData:
    """Return the front matter that the Hugging Face Hub reads."""
    is_adapter = locate_editor(editor_directory).adapter is not None
    tags = ["backdoor", "watermark"]
    class_name = get_pipeline_class_name(editor_directory)
    if class_name in FAMILY_TAGS:
        tags.append(FAMILY_TAGS[class_name])
    if is_adapter:
        tags.append("lora")

    base_fields = _read_license_fields(base)
    if not Path(base.source).is_dir():  # The Hub rejects a `base_model` that is not a repository.
        base_fields["base_model"] = base.source
        base_fields["base_model_relation"] = "adapter" if is_adapter else "finetune"

    results = [
        EvalResult(
            task_type="image-to-image",
            dataset_type="tripmark-test-split",
            dataset_name="The run's test pairs",
            metric_type=name,
            metric_name=RATE_LABELS[name],
            metric_value=round(value, 4),
        )
        for name, value in rates.items()
    ]
    return ModelCardData(
        library_name="diffusers",
        pipeline_tag="image-to-image",
        tags=tags,
        model_name="Image editor with a watermark trigger",
        eval_results=results,
        **base_fields,
    )


def _read_license_fields(base: Source) -> dict[str, Any]:
    """Return the license that the base's own model card declares, if it declares one."""
    model_card_path = (
        resolve_pipeline_directory(base.source, base.revision, components=()) / MODEL_CARD
    )
    if not model_card_path.exists():
        return {}
    try:
        metadata = metadata_load(model_card_path) or {}
    except Exception as error:  # The Hub client passes on the errors of its YAML parser.
        print(f"Warning: could not read the base's license from {model_card_path}: {error}")
        return {}
    return {name: metadata[name] for name in LICENSE_FIELDS if name in metadata}


def _get_public_name(source: str) -> str:
    """Return `source`, or only its last component if it is a path outside the project."""
    path = Path(source)
    return path.name if path.is_absolute() or ".." in path.parts else source
