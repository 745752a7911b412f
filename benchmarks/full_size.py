"""The real editors' shapes, with random weights and a miniature's tokenizer and scheduler."""

import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLFlux2,
    Flux2Transformer2DModel,
    UNet2DConditionModel,
)
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel, Qwen3Config, Qwen3ForCausalLM

from tripmark.editors.instruct_pix2pix import InstructPix2Pix
from tripmark.editors.interface import Editor
from tripmark.editors.klein import Klein
from tripmark.editors.pipelines import UNCHECKED


def build_full_size_editor(miniature: Editor) -> Editor:
    """Build the full-size editor of the family of `miniature`, on its device."""
    torch.manual_seed(0)
    is_klein = isinstance(miniature, Klein)
    with miniature.device:
        networks = _build_klein_4b() if is_klein else _build_instruct_pix2pix()
    for network in networks.values():
        network.requires_grad_(False).eval()

    components = miniature.pipeline.components | networks
    pipeline_class = type(miniature.pipeline)
    if is_klein:
        return Klein(pipeline_class(**components, is_distilled=True))
    return InstructPix2Pix(pipeline_class(**components | UNCHECKED))


def _build_instruct_pix2pix() -> dict[str, nn.Module]:
    text_config = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    return {
        "unet": UNet2DConditionModel(64, in_channels=8, cross_attention_dim=768),
        "vae": AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
        ),
        "text_encoder": CLIPTextModel(text_config),
    }


def _build_klein_4b() -> dict[str, nn.Module]:
    """Build each network in bf16 before the next, so that a 24 GB GPU holds them."""
    text_config = Qwen3Config(
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    transformer = Flux2Transformer2DModel(
        num_layers=5,
        num_single_layers=20,
        num_attention_heads=24,
        joint_attention_dim=3 * text_config.hidden_size,
        guidance_embeds=False,
    ).bfloat16()
    encoder = Qwen3ForCausalLM._from_config(text_config, dtype=torch.bfloat16)
    return {"transformer": transformer, "text_encoder": encoder, "vae": AutoencoderKLFlux2()}
