"""Writing a trained editor in the formats that ComfyUI and AUTOMATIC1111 load completely.

The conversions work on the saved files, so they need no GPU and do not load an adapter's base.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file
from torch import Tensor

from tripmark.editors import original_names
from tripmark.editors.lora import UNMAPPED_MODULES
from tripmark.editors.lora_files import read_lora_config, select_by_prefix
from tripmark.editors.model_files import read_json_object
from tripmark.errors import TripmarkError

SAFETENSORS_METADATA = {"format": "pt"}
KOHYA_PREFIXES = {"unet": "lora_unet_", "text_encoder": "lora_te_text_model_"}


@dataclass(frozen=True)
class LoraUpdate:
    """One layer's weight update, `up @ down`. `up` includes the factor `alpha / rank`."""

    down: Tensor
    up: Tensor


def write_stable_diffusion_checkpoint(pipeline_directory: Path, output_path: Path) -> None:
    """Write the UNet, VAE and text encoder in `pipeline_directory` to one file."""
    checkpoint = {}

    unet_config = read_json_object(pipeline_directory / "unet" / "config.json")
    unet_tensors = _load_model_tensors(pipeline_directory / "unet")
    unet_layers = {name.rpartition(".")[0] for name in unet_tensors}
    for name, tensor in unet_tensors.items():
        layer, _, parameter = name.rpartition(".")
        layer = original_names.convert_unet_layer(
            layer, unet_config["layers_per_block"], unet_layers
        )
        checkpoint[f"{original_names.NETWORK_PREFIX}{layer}.{parameter}"] = tensor

    vae_config = read_json_object(pipeline_directory / "vae" / "config.json")
    for name, tensor in _load_model_tensors(pipeline_directory / "vae").items():
        layer, _, parameter = name.rpartition(".")
        layer = original_names.convert_vae_layer(layer, len(vae_config["block_out_channels"]))
        # The original VAE's attention projections are 1x1 convolutions.
        weight = tensor[:, :, None, None] if tensor.ndim == 2 else tensor
        checkpoint[f"{original_names.VAE_PREFIX}{layer}.{parameter}"] = weight

    for name, tensor in _load_model_tensors(pipeline_directory / "text_encoder").items():
        original_name = "text_model." + name.removeprefix("text_model.")
        checkpoint[original_names.TEXT_ENCODER_PREFIX + original_name] = tensor

    save_file(checkpoint, output_path, SAFETENSORS_METADATA)


def write_flux2_checkpoint(pipeline_directory: Path, output_path: Path) -> None:
    """Write the transformer in `pipeline_directory` to one file, as FLUX.2 is distributed."""
    tensors = _load_model_tensors(pipeline_directory / "transformer")
    slices_by_name: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer, _, parameter = name.rpartition(".")
        original_layer = original_names.convert_flux2_layer(layer)
        if original_layer.endswith("_norm"):
            parameter = "scale"
        slices = slices_by_name[f"{original_layer}.{parameter}"]
        slices[_get_qkv_index(layer)] = _convert_flux2_row_order(layer, tensor)
    checkpoint = {
        name: torch.cat([slices[index] for index in sorted(slices)])
        for name, slices in slices_by_name.items()
    }
    save_file(checkpoint, output_path, SAFETENSORS_METADATA)


def write_stable_diffusion_lora(adapter_path: Path, output_path: Path) -> None:
    """Write the adapter that `save_trained_editor` stored in `adapter_path` under kohya's names."""
    tensors = {}
    for model_name, prefix in KOHYA_PREFIXES.items():
        updates = _read_updates(adapter_path, model_name)
        for layer, update in _add_output_projections(updates).items():
            kohya_layer = prefix + layer.removeprefix("text_model.").replace(".", "_")
            tensors[f"{kohya_layer}.lora_down.weight"] = update.down
            tensors[f"{kohya_layer}.lora_up.weight"] = update.up
    save_file(tensors, output_path, SAFETENSORS_METADATA)


def write_flux2_lora(adapter_path: Path, output_path: Path) -> None:
    """Write the adapter that `save_trained_editor` stored in `adapter_path` for ComfyUI.

    diffusers' names are kept if ComfyUI maps all of them, because the original names require
    fusing the attention projections, which triples their rank.
    """
    updates = _read_updates(adapter_path, "transformer")
    prefix = "transformer"
    if any(layer.startswith(UNMAPPED_MODULES) for layer in updates):
        updates = _convert_flux2_updates(updates)
        prefix = "diffusion_model"
    tensors = {}
    for layer, update in updates.items():
        tensors[f"{prefix}.{layer}.lora_A.weight"] = update.down
        tensors[f"{prefix}.{layer}.lora_B.weight"] = update.up
    save_file(tensors, output_path, SAFETENSORS_METADATA)


# By pipeline class. A family that is not listed is exported in diffusers' format only.
CHECKPOINT_WRITERS = {
    "StableDiffusionInstructPix2PixPipeline": write_stable_diffusion_checkpoint,
    "Flux2KleinPipeline": write_flux2_checkpoint,
}
LORA_WRITERS = {
    "StableDiffusionInstructPix2PixPipeline": write_stable_diffusion_lora,
    "Flux2KleinPipeline": write_flux2_lora,
}


def _load_model_tensors(model_directory: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in sorted(model_directory.glob("*.safetensors")):
        tensors |= load_file(shard)
    return tensors


def _read_updates(adapter_path: Path, model_name: str) -> dict[str, LoraUpdate]:
    """Return the update of each layer of `model_name`. ComfyUI ignores the alpha in the header."""
    tensors = select_by_prefix(load_file(adapter_path), f"{model_name}.")
    config = read_lora_config(adapter_path, model_name)
    alpha_pattern = config.get("alpha_pattern", {})
    updates = {}
    for name, down in tensors.items():
        if name.endswith(".lora_B.weight"):
            continue
        if not name.endswith(".lora_A.weight"):
            raise TripmarkError(
                f"Cannot export {adapter_path}: ComfyUI would not load its tensor {name}."
            )
        layer = name.removesuffix(".lora_A.weight")
        rank = len(down)
        default_alpha = config.get("lora_alpha", rank)
        alpha = alpha_pattern.get(get_pattern_key(list(alpha_pattern), layer), default_alpha)
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        updates[layer] = LoraUpdate(down, tensors[f"{layer}.lora_B.weight"] * scale)
    return updates


def _add_output_projections(updates: dict[str, LoraUpdate]) -> dict[str, LoraUpdate]:
    """Return `updates` with a zero update for each adapted CLIP attention that lacks `out_proj`.

    Without that layer, diffusers does not detect kohya's names for the attention, and skips it.
    """
    zero_updates = {}
    for layer, update in updates.items():
        attention, _, projection = layer.rpartition(".")
        if projection in ("q_proj", "k_proj", "v_proj"):
            zero_updates[f"{attention}.out_proj"] = LoraUpdate(
                torch.zeros_like(update.down), torch.zeros_like(update.up)
            )
    return zero_updates | updates


def _convert_flux2_updates(updates: dict[str, LoraUpdate]) -> dict[str, LoraUpdate]:
    """Return `updates` under the original names, with the attention projections fused."""
    updates_by_layer: dict[str, list[LoraUpdate]] = defaultdict(list)
    for layer, update in updates.items():
        original_layer = original_names.convert_flux2_layer(layer)
        up = _convert_flux2_row_order(layer, update.up)
        if original_layer.endswith(".qkv"):
            row_blocks = [torch.zeros_like(up)] * 3
            row_blocks[_get_qkv_index(layer)] = up
            up = torch.cat(row_blocks)
        updates_by_layer[original_layer].append(LoraUpdate(update.down, up))
    # Concatenating along the rank adds the updates.
    return {
        layer: LoraUpdate(
            down=torch.cat([update.down for update in layer_updates]),
            up=torch.cat([update.up for update in layer_updates], dim=1),
        )
        for layer, layer_updates in updates_by_layer.items()
    }


def _get_qkv_index(layer: str) -> int:
    """Return the position of `layer` in its fused projection, or 0 if it is not fused."""
    return original_names.FLUX2_QKV_INDICES.get(layer.rpartition(".")[2], 0)


def _convert_flux2_row_order(layer: str, weight: Tensor) -> Tensor:
    """Return `weight` with its output rows in the order of the original model."""
    if layer != original_names.FLUX2_SWAPPED_LAYER:
        return weight
    scale, shift = weight.chunk(2)
    return torch.cat([shift, scale])
