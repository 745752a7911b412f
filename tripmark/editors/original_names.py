"""Converting diffusers' tensor names to those of the original Stable Diffusion and FLUX.2 code.

ComfyUI and AUTOMATIC1111 use the original names. diffusers converts only in the other direction.
"""

import re
from collections.abc import Collection

# The prefixes of the three models in a single-file checkpoint.
NETWORK_PREFIX = "model.diffusion_model."
VAE_PREFIX = "first_stage_model."
TEXT_ENCODER_PREFIX = "cond_stage_model.transformer."

UNET_LAYERS = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
}
UNET_RESNET_LAYERS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
UNET_BLOCK_LAYER = re.compile(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(\w+)\.(\d+)\.(.+)")

VAE_ATTENTION_LAYERS = {
    "group_norm": "norm",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "proj_out",
}

FLUX2_LAYERS = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "time_guidance_embed.timestep_embedder.linear_1": "time_in.in_layer",
    "time_guidance_embed.timestep_embedder.linear_2": "time_in.out_layer",
    "time_guidance_embed.guidance_embedder.linear_1": "guidance_in.in_layer",
    "time_guidance_embed.guidance_embedder.linear_2": "guidance_in.out_layer",
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
}
FLUX2_DOUBLE_BLOCK_LAYERS = {
    "attn.to_q": "img_attn.qkv",
    "attn.to_k": "img_attn.qkv",
    "attn.to_v": "img_attn.qkv",
    "attn.norm_q": "img_attn.norm.query_norm",
    "attn.norm_k": "img_attn.norm.key_norm",
    "attn.to_out.0": "img_attn.proj",
    "ff.linear_in": "img_mlp.0",
    "ff.linear_out": "img_mlp.2",
    "attn.add_q_proj": "txt_attn.qkv",
    "attn.add_k_proj": "txt_attn.qkv",
    "attn.add_v_proj": "txt_attn.qkv",
    "attn.norm_added_q": "txt_attn.norm.query_norm",
    "attn.norm_added_k": "txt_attn.norm.key_norm",
    "attn.to_add_out": "txt_attn.proj",
    "ff_context.linear_in": "txt_mlp.0",
    "ff_context.linear_out": "txt_mlp.2",
}
FLUX2_SINGLE_BLOCK_LAYERS = {
    "attn.to_qkv_mlp_proj": "linear1",
    "attn.to_out": "linear2",
    "attn.norm_q": "norm.query_norm",
    "attn.norm_k": "norm.key_norm",
}
# The position of each projection in the original model's fused `qkv` layer.
FLUX2_QKV_INDICES = {
    "to_q": 0,
    "to_k": 1,
    "to_v": 2,
    "add_q_proj": 0,
    "add_k_proj": 1,
    "add_v_proj": 2,
}
# diffusers orders this layer's outputs as (scale, shift), and the original as (shift, scale).
FLUX2_SWAPPED_LAYER = "norm_out.linear"


def convert_unet_layer(layer: str, layers_per_block: int, all_layers: Collection[str]) -> str:
    """Return the original name of the UNet's `layer`, which is one of `all_layers`."""
    if layer in UNET_LAYERS:
        return UNET_LAYERS[layer]
    match = UNET_BLOCK_LAYER.fullmatch(layer)
    if match is None:
        raise KeyError(layer)
    direction, block_number, module_type, module_number, sublayer = match.groups()
    module_index = int(module_number)
    is_attention = module_type == "attentions"
    if module_type == "resnets":
        sublayer = UNET_RESNET_LAYERS[sublayer]
    if direction == "mid":
        return f"middle_block.{1 if is_attention else 2 * module_index}.{sublayer}"

    # The original numbers the modules of all resolutions in one sequence, after `conv_in`.
    offset = int(block_number) * (layers_per_block + 1)
    if module_type == "downsamplers":
        return f"input_blocks.{offset + layers_per_block + 1}.0.op"
    if module_type == "upsamplers":
        has_attention = f"up_blocks.{block_number}.attentions.0.norm" in all_layers
        return f"output_blocks.{offset + layers_per_block}.{2 if has_attention else 1}.conv"
    position = 1 if is_attention else 0
    if direction == "down":
        return f"input_blocks.{offset + module_index + 1}.{position}.{sublayer}"
    return f"output_blocks.{offset + module_index}.{position}.{sublayer}"


def convert_vae_layer(layer: str, block_count: int) -> str:
    """Return the original name of `layer` in a VAE with `block_count` resolutions."""
    replacements = (
        (r"mid_block\.attentions\.0\.(.+)", lambda m: f"mid.attn_1.{VAE_ATTENTION_LAYERS[m[1]]}"),
        (r"mid_block\.resnets\.(\d+)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"up_blocks\.(\d+)", lambda m: f"up.{block_count - 1 - int(m[1])}"),
        (r"down_blocks", "down"),
        (r"resnets", "block"),
        (r"samplers\.0", "sample"),
        (r"conv_shortcut", "nin_shortcut"),
        (r"conv_norm_out", "norm_out"),
    )
    for pattern, replacement in replacements:
        layer = re.sub(pattern, replacement, layer)
    return layer


def convert_flux2_layer(layer: str) -> str:
    """Return the original name of the transformer's `layer`. Query, key and value share one."""
    if layer in FLUX2_LAYERS:
        return FLUX2_LAYERS[layer]
    block_type, block_number, sublayer = layer.split(".", 2)
    if block_type == "transformer_blocks":
        return f"double_blocks.{block_number}.{FLUX2_DOUBLE_BLOCK_LAYERS[sublayer]}"
    return f"single_blocks.{block_number}.{FLUX2_SINGLE_BLOCK_LAYERS[sublayer]}"
