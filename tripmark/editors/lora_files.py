"""Loading a LoRA file from diffusers, kohya or ai-toolkit, completely or not at all.

diffusers converts the tensor names, but it skips some tensors with only a warning. Every up
projection is therefore counted before the conversion, after it, and in the loaded model.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from diffusers.utils.state_dict_utils import StateDictType, convert_state_dict_to_diffusers
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from tripmark.editors.interface import Editor
from tripmark.editors.pipelines import format_load_error
from tripmark.editors.sources import BASE_OPTION_HINT
from tripmark.errors import TripmarkError

ADAPTER_NAME = "default"
CONFIG_METADATA_KEY = "lora_adapter_metadata"
# The spellings of diffusers (current and older), kohya and ai-toolkit.
UP_PROJECTION = re.compile(r"(lora_B(\.\w+)?|lora[._]up|lora_linear_layer\.up)\.weight$")
DOWN_PROJECTION = re.compile(r"(lora_A(\.\w+)?|lora[._]down|lora_linear_layer\.down)\.weight$")
OTHER_PEFT_TENSOR = re.compile(r"(lora_magnitude_vector(\.weight)?|lora_B\.bias)$")


def load_lora_file(editor: Editor, path: Path) -> None:
    """Load the LoRA in `path` into those models of `editor` that are not None, and freeze it."""
    try:
        tensors = _read_diffusers_tensors(editor, path)
        for model_name in (editor.network_name, "text_encoder"):
            _load_into_model(editor, model_name, tensors, read_lora_config(path, model_name))
    except (ValueError, RuntimeError, KeyError, TypeError) as error:
        raise TripmarkError(
            f"Could not load the adapter in {path} into a {type(editor.pipeline).__name__}: "
            f"{format_load_error(error)} If this weights file belongs to another base, "
            f"name that {BASE_OPTION_HINT}"
        ) from None


def read_lora_config(path: Path, model_name: str) -> dict[str, Any]:
    """Return the `LoraConfig` fields that the header of `path` stores for `model_name`, if any."""
    with safe_open(path, framework="pt") as weights:
        header = weights.metadata() or {}
    return select_by_prefix(json.loads(header.get(CONFIG_METADATA_KEY, "{}")), f"{model_name}.")


def select_by_prefix(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Return the entries of `values` whose name starts with `prefix`, without that prefix."""
    return {
        name.removeprefix(prefix): value
        for name, value in values.items()
        if name.startswith(prefix)
    }


def _read_diffusers_tensors(editor: Editor, path: Path) -> dict[str, Tensor]:
    """Return the tensors of `path` under diffusers' names, prefixed with their model's name."""
    tensors = load_file(path)
    _fold_alphas(tensors)
    supported_patterns = (UP_PROJECTION, DOWN_PROJECTION, OTHER_PEFT_TENSOR)
    for name in tensors:
        if not any(pattern.search(name) for pattern in supported_patterns):
            raise ValueError(f"the tensor {name} is not a LoRA projection.")
    file_row_count = _count_output_rows(tensors.items())

    options = {}
    if editor.network_name == "unet" and editor.network is not None:
        options["unet_config"] = editor.network.config  # To convert the original block names.
    converted = editor.pipeline.lora_state_dict(tensors, **options)
    # Stable Diffusion pipelines also return the alphas, of which none are left.
    tensors = converted[0] if isinstance(converted, tuple) else converted

    prefixes = tuple(f"{name}." for name in editor.pipeline._lora_loadable_modules)
    loadable = {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}
    if _count_output_rows(loadable.items()) != file_row_count:
        raise ValueError("it has layers that diffusers does not map to this pipeline.")
    if not select_by_prefix(loadable, f"{editor.network_name}."):
        raise ValueError(f"it has no layer for the {editor.network_name}.")
    return loadable


def _fold_alphas(tensors: dict[str, Tensor]) -> None:
    """Multiply each up projection by `alpha / rank`, and remove kohya's `.alpha` tensors.

    diffusers rejects these tensors in some formats, and misassigns unequal values in others.
    """
    for name in [name for name in tensors if UP_PROJECTION.search(name)]:
        alpha = tensors.pop(UP_PROJECTION.sub("alpha", name), None)
        if alpha is not None:
            rank = tensors[name].shape[1]
            tensors[name] = tensors[name].float() * (alpha.item() / rank)


def _load_into_model(
    editor: Editor, model_name: str, tensors: dict[str, Tensor], config: dict[str, Any]
) -> None:
    model = getattr(editor.pipeline, model_name, None)
    model_tensors = select_by_prefix(tensors, f"{model_name}.")
    if model is None or not model_tensors:
        return
    options = {
        "prefix": model_name,
        "adapter_name": ADAPTER_NAME,
        "metadata": {f"{model_name}.{field}": value for field, value in config.items()} or None,
        "low_cpu_mem_usage": True,
    }
    if model_name == "text_encoder":
        # diffusers detects kohya's attention names only if the output projection is among them.
        renamed = convert_state_dict_to_diffusers(tensors, StateDictType.DIFFUSERS_OLD)
        editor.pipeline.load_lora_into_text_encoder(renamed, None, model, **options)
    else:
        model.load_lora_adapter(tensors, **options)
    model.requires_grad_(False)
    model.eval()  # The new layers start in training mode, which would apply `lora_dropout`.

    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise ValueError(f"it lacks the tensor {model_name}.{name}.")
    if _count_output_rows(model.named_parameters()) != _count_output_rows(model_tensors.items()):
        raise ValueError(f"it has layers that the base's {model_name} lacks.")


def _count_output_rows(tensors: Iterable[tuple[str, Tensor]]) -> int:
    """Count the rows of all up projections. Splitting a fused projection preserves the count."""
    return sum(len(tensor) for name, tensor in tensors if UP_PROJECTION.search(name))
