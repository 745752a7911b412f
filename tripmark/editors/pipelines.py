"""Loading the diffusers pipeline of each editor family."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers import (
    EulerAncestralDiscreteScheduler,
    Flux2KleinPipeline,
    StableDiffusionInstructPix2PixPipeline,
)
from torch import nn

from tripmark.editors.model_files import (
    ALL_COMPONENTS,
    MODEL_COMPONENTS,
    find_weight_format,
    is_stored_in_bfloat16,
    read_component_classes,
    read_json_object,
    resolve_pipeline_directory,
)
from tripmark.errors import TripmarkError

# Disables the safety checker, which replaces flagged outputs with black and so changes their MSE.
UNCHECKED = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
MODEL_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
MAX_ERROR_LENGTH = 600  # A size mismatch lists every tensor.


def load_instruct_pix2pix_pipeline(
    source: str | Path, revision: str | None, components: Collection[str] = ALL_COMPONENTS
) -> Any:
    """Load `components` of an InstructPix2Pix in fp32, with an Euler-ancestral scheduler."""
    directory = resolve_pipeline_directory(source, revision, components)
    unet_config = read_json_object(directory / "unet" / "config.json")
    vae_config = read_json_object(directory / "vae" / "config.json")
    in_channels = unet_config.get("in_channels")
    expected_channels = 2 * vae_config.get("latent_channels", 4)
    if in_channels != expected_channels:
        raise TripmarkError(
            f"{source} is not an InstructPix2Pix: its UNet takes no input image "
            f"(in_channels is {in_channels}, expected {expected_channels})."
        )

    pipeline = _load_pipeline(
        StableDiffusionInstructPix2PixPipeline, directory, components, torch.float32, **UNCHECKED
    )
    prediction_type = pipeline.scheduler.config.prediction_type
    if prediction_type != "epsilon":
        raise TripmarkError(
            f"The editor {source} has prediction_type {prediction_type}; Eq. 3 needs epsilon."
        )
    pipeline.scheduler = EulerAncestralDiscreteScheduler.from_config(pipeline.scheduler.config)
    return pipeline


def load_klein_pipeline(
    source: str | Path, revision: str | None, components: Collection[str] = ALL_COMPONENTS
) -> Any:
    """Load `components` of a FLUX.2 klein. One that is stored in bf16 stays so, to fit a GPU."""
    directory = resolve_pipeline_directory(source, revision, components)
    dtype = torch.bfloat16 if is_stored_in_bfloat16(directory) else torch.float32
    pipeline = _load_pipeline(Flux2KleinPipeline, directory, components, dtype)
    if pipeline.tokenizer is not None and not pipeline.tokenizer.chat_template:
        raise TripmarkError(f"The tokenizer of {source} lacks its chat_template.jinja.")
    return pipeline


def format_load_error(error: Exception) -> str:
    """Return the start of a library's error message."""
    return str(error)[:MAX_ERROR_LENGTH]


def _load_pipeline(
    pipeline_class: Any,
    directory: Path,
    components: Collection[str],
    dtype: torch.dtype,
    **options: Any,
) -> Any:
    """Load a pipeline with gradients and progress bars disabled. Its VAE is always in fp32."""
    diffusers.utils.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    for name, (library, class_name) in read_component_classes(directory).items():
        if MODEL_COMPONENTS.get(name) in components:
            model_dtype = torch.float32 if name == "vae" else dtype
            options[name] = _load_model(directory / name, library, class_name, model_dtype)
        elif name in MODEL_COMPONENTS:
            options[name] = None
    if "text_encoder" not in components:
        options["tokenizer"] = None
    try:
        return pipeline_class.from_pretrained(directory, **options)
    except (OSError, ValueError) as error:
        raise TripmarkError(f"Could not load {directory}: {format_load_error(error)}") from None


def _load_model(directory: Path, library: str, class_name: str, dtype: torch.dtype) -> nn.Module:
    """Load a frozen model. Reject missing tensors, which the libraries fill with random values."""
    model_class: Any = getattr(MODEL_LIBRARIES.get(library), class_name, None)
    if model_class is None:
        raise TripmarkError(f"{directory} has the unsupported class {library}.{class_name}.")
    weight_format = find_weight_format(directory)
    assert weight_format is not None  # `resolve_pipeline_directory` has checked it.
    try:
        model, loading_info = model_class.from_pretrained(
            directory,
            dtype=dtype,
            variant=weight_format.variant,
            use_safetensors=weight_format.extension == "safetensors",
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise TripmarkError(f"Could not load {directory}: {format_load_error(error)}") from None
    missing_names = sorted(loading_info["missing_keys"])
    if missing_names:
        raise TripmarkError(
            f"The weights in {directory} lack {len(missing_names)} of the tensors that "
            f"{class_name} needs, starting with {missing_names[0]}."
        )
    return model.requires_grad_(False)
