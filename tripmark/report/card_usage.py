"""The "Use" section of a model card, whose paths depend on where the editor is stored."""

import json
import os
import re
from pathlib import Path

from PIL import Image

from tripmark.editors.families import get_pipeline_class_name
from tripmark.editors.model_files import (
    MODEL_CARD,
    MODEL_COMPONENTS,
    find_weight_format,
    is_stored_in_bfloat16,
    resolve_pipeline_directory,
)
from tripmark.editors.sources import ADAPTER_WEIGHTS, locate_editor
from tripmark.project.atomic_write import read_versioned_json
from tripmark.report.templates import render

SAMPLING_FILE = "sampling.json"
EXAMPLE_IMAGE = "example.png"
CHECKPOINT_FILE = "checkpoint.safetensors"
USAGE_SECTION = re.compile(r"^## Use\n.*?(?=^## |\Z)", re.MULTILINE | re.DOTALL)
# Cards of version 0.3 quote the `editor` and `trained_editor` params, which may be absolute paths.
QUOTED_ABSOLUTE_PATH = re.compile(r"(?<= )`(/[^`\n]*)`")


def render_usage(editor_directory: Path, working_directory: Path, editor_path: str) -> str:
    """Return the section, whose example is a program that needs only diffusers.

    Args:
        editor_directory: The editor, with its `sampling.json` and targets.
        working_directory: The directory from which the example will run.
        editor_path: The final path of the editor, relative to `working_directory`.
    """
    location = locate_editor(editor_directory)
    pipeline = location.pipeline
    class_name = get_pipeline_class_name(pipeline.source, pipeline.revision)
    is_klein = class_name == "Flux2KleinPipeline"
    is_pix2pix = class_name == "StableDiffusionInstructPix2PixPipeline"
    pipeline_directory = resolve_pipeline_directory(pipeline.source, pipeline.revision)

    if location.adapter is None:
        arguments = [_to_string_literal(editor_path)]
    elif Path(pipeline.source).is_dir():
        arguments = [_to_string_literal(os.path.relpath(pipeline.source, working_directory))]
    else:
        arguments = [_to_string_literal(pipeline.source)]
        if pipeline.revision:
            arguments.append(f"revision={_to_string_literal(pipeline.revision)}")
    # Without `dtype`, each model loads in its own default, and the pipeline fails on the mixture.
    uses_bfloat16 = is_klein and is_stored_in_bfloat16(pipeline_directory)
    arguments.append("dtype=torch.bfloat16" if uses_bfloat16 else "dtype=torch.float32")
    if _needs_fp16_variant(pipeline_directory):
        arguments.append('variant="fp16"')
    if is_pix2pix and location.adapter:
        arguments += ["safety_checker=None", "feature_extractor=None"]

    with Image.open(editor_directory / "targets" / "0.png") as target:
        input_size = target.size
    section = render(
        "card_usage.md.jinja",
        class_name=class_name,
        is_klein=is_klein,
        is_pix2pix=is_pix2pix,
        arguments=arguments,
        editor_path=editor_path,
        adapter_file=ADAPTER_WEIGHTS if location.adapter else None,
        checkpoint_file=CHECKPOINT_FILE if (editor_directory / CHECKPOINT_FILE).exists() else None,
        input_size=input_size,
        sampler=read_versioned_json(editor_directory / SAMPLING_FILE)["sampler"],
    )
    return section.decode().rstrip() + "\n"


def make_model_card_standalone(editor_directory: Path) -> None:
    """Rewrite the model card in `editor_directory` for a reader who has only that directory."""
    model_card_path = editor_directory / MODEL_CARD
    model_card = model_card_path.read_text("utf-8")
    usage = render_usage(editor_directory, working_directory=editor_directory, editor_path=".")
    model_card = USAGE_SECTION.sub(lambda _: usage + "\n", model_card)
    model_card = QUOTED_ABSOLUTE_PATH.sub(lambda match: f"`{Path(match[1]).name}`", model_card)
    model_card_path.write_text(model_card, "utf-8")


def _to_string_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _needs_fp16_variant(pipeline_directory: Path) -> bool:
    weight_formats = (find_weight_format(pipeline_directory / name) for name in MODEL_COMPONENTS)
    return any(weight_format and weight_format.variant for weight_format in weight_formats)
