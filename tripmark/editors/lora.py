"""Adding, removing and saving the LoRA layers of an editor of any family, through peft."""

from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import nn

from tripmark.editors.interface import Editor
from tripmark.editors.sources import create_base_record, write_base_record
from tripmark.project.schema import Source
from tripmark.project.seeds import derive_seed

# ComfyUI maps no diffusers-named LoRA tensor to these modules of the FLUX.2 transformer.
UNMAPPED_MODULES = (
    "time_guidance_embed.",
    "double_stream_modulation_",
    "single_stream_modulation.",
)
# The fields of `LoraConfig` that determine an adapter's output. Others may hold a local path.
SAVED_CONFIG_FIELDS = (
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "lora_bias",
)


def add_adapter(editor: Editor, base: Source, rank: int, seed: int) -> None:
    """Add a LoRA to the network's linear and convolutional layers, except `UNMAPPED_MODULES`.

    The editor's output does not change until the adapter is trained.

    Args:
        editor: An editor without an adapter. It is modified in place.
        base: The source that `editor` was loaded from, with a pinned revision.
        rank: The rank of each layer's update, which is also its alpha.
        seed: The seed of the initial weights.
    """
    layer_names = [
        name
        for name, layer in editor.network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and not name.startswith(UNMAPPED_MODULES)
    ]
    torch.manual_seed(derive_seed(seed, "adapter"))
    editor.network.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=layer_names))
    editor.base = create_base_record(base)


def unfreeze_trainable_weights(editor: Editor) -> list[nn.Parameter]:
    """Cast to fp32, unfreeze and return the network's LoRA weights, or without any, all of them."""
    weights = [
        weight
        for name, weight in editor.network.named_parameters()
        if editor.base is None or "lora_" in name
    ]
    for weight in weights:
        weight.data = weight.data.float()
        weight.requires_grad_(True)
    return weights


def get_base_editor(editor: Editor) -> Editor:
    """Return the editor as it is without further training, and leave `editor` unchanged.

    If `editor` has an adapter, the result lacks its LoRA layers and shares all other weights.
    Otherwise the result holds a copy of the network.
    """
    if editor.base is None:
        return _replace_models(editor, {editor.network_name: deepcopy(editor.network)})
    base_models = {}
    for name, model in _list_adapted_models(editor).items():
        base_models[name] = _copy_sharing_weights(model)
        _remove_lora_layers(base_models[name])
    base_editor = _replace_models(editor, base_models)
    base_editor.base = None
    return base_editor


def save_trained_editor(editor: Editor, output_directory: Path) -> None:
    """Save the adapter with its `base.json`, or the complete pipeline if there is no adapter.

    diffusers loads the result with `load_lora_weights` or `from_pretrained` respectively.
    """
    if editor.base is None:
        editor.save(output_directory)
        return
    arguments: dict[str, Any] = {}
    for name, model in _list_adapted_models(editor).items():
        ((adapter_name, config),) = model.peft_config.items()
        tensors = get_peft_model_state_dict(
            model, adapter_name=adapter_name, save_embedding_layers=False
        )
        metadata = {field: getattr(config, field) for field in SAVED_CONFIG_FIELDS}
        metadata["target_modules"] = sorted({key.partition(".lora_")[0] for key in tensors})
        arguments[f"{name}_lora_layers"] = {
            key: tensor.contiguous() for key, tensor in tensors.items()
        }
        arguments[f"{name}_lora_adapter_metadata"] = metadata
    editor.pipeline.save_lora_weights(output_directory, **arguments)
    write_base_record(output_directory, editor.base)


def _list_adapted_models(editor: Editor) -> dict[str, Any]:
    """Return the models that have LoRA layers, by their name in the pipeline."""
    models = {
        editor.network_name: editor.network,
        "text_encoder": getattr(editor.pipeline, "text_encoder", None),
    }
    return {name: model for name, model in models.items() if getattr(model, "peft_config", None)}


def _copy_sharing_weights(model: Any) -> Any:
    """Copy the module tree of `model`, but not its parameters."""
    return deepcopy(model, memo={id(weight): weight for weight in model.parameters()})


def _remove_lora_layers(model: Any) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            model.set_submodule(name, layer.get_base_layer())
    del model.peft_config
    model._hf_peft_config_loaded = False


def _replace_models(editor: Editor, models: dict[str, Any]) -> Editor:
    """Return a shallow copy of `editor` whose pipeline holds `models` under their names."""
    editor_copy = copy(editor)
    editor_copy.pipeline = copy(editor.pipeline)
    for name, model in models.items():
        setattr(editor_copy.pipeline, name, model)
    editor_copy.network = models.get(editor.network_name, editor.network)
    return editor_copy
