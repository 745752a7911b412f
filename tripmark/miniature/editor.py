"""The tiny InstructPix2Pix editor: a VAE, then a jointly trained UNet and text encoder."""

import numpy as np
import torch
from diffusers import (
    AutoencoderKL,
    EulerAncestralDiscreteScheduler,
    StableDiffusionInstructPix2PixPipeline,
    UNet2DConditionModel,
)
from open_clip.tokenizer import SimpleTokenizer
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from tripmark.editors.instruct_pix2pix import InstructPix2Pix
from tripmark.editors.interface import Editor
from tripmark.editors.pipelines import UNCHECKED
from tripmark.images.tensors import to_tensor
from tripmark.miniature.examples import RESOLUTION, Examples
from tripmark.miniature.pretraining import PretrainingConfig, pretrain
from tripmark.project.seeds import create_rng
from tripmark.training.loop import train_with_muon

PRETRAINING_CONFIG = PretrainingConfig(steps=3200, batch_size=32, learning_rate=3e-3)
TEXT_WIDTH = 32
VAE_CONFIG = PretrainingConfig(steps=2400, batch_size=12, learning_rate=6e-3)
KL_WEIGHT = 1e-4


def pretrain_editor(examples: Examples, seed: int, device: torch.device) -> Editor:
    """Train a new VAE, and then a new UNet and text encoder on its latents."""
    vae = pretrain_vae(examples, seed, device)
    torch.manual_seed(seed)
    editor = InstructPix2Pix(_build_pipeline(vae).to(device))
    trainable = nn.ModuleList([editor.network, editor.pipeline.text_encoder])
    pretrain(editor, trainable, [examples], PRETRAINING_CONFIG, seed)
    return editor


def _build_pipeline(vae: AutoencoderKL) -> StableDiffusionInstructPix2PixPipeline:
    unet = UNet2DConditionModel(
        sample_size=RESOLUTION // 4,
        in_channels=8,
        down_block_types=("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 64, 96),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,
    )
    scheduler = EulerAncestralDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
    )
    text_config = CLIPTextConfig(
        hidden_size=TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return StableDiffusionInstructPix2PixPipeline(
        vae=vae,
        text_encoder=CLIPTextModel(text_config),
        tokenizer=build_tokenizer(),
        unet=unet,
        scheduler=scheduler,
        **UNCHECKED,
    )


def build_tokenizer() -> CLIPTokenizer:
    """Rebuild InstructPix2Pix's tokenizer from the vocabulary inside open_clip."""
    source = SimpleTokenizer()
    vocabulary = dict(source.encoder)
    vocabulary["<|startoftext|>"] = vocabulary.pop("<start_of_text>")
    vocabulary["<|endoftext|>"] = vocabulary.pop("<end_of_text>")
    return CLIPTokenizer(
        vocab=vocabulary, merges=list(source.bpe_ranks), model_max_length=source.context_length
    )


def pretrain_vae(examples: Examples, seed: int, device: torch.device) -> AutoencoderKL:
    """Train a new VAE, set its scaling factor for unit-variance latents, and freeze it."""
    torch.manual_seed(seed)
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(8, 16, 32),
        norm_num_groups=2,
        mid_block_add_attention=False,
        sample_size=RESOLUTION,
    ).to(device)

    def compute_loss(step_index: int) -> Tensor:
        rng = create_rng(seed, "vae", step_index)
        row_indices = rng.integers(len(examples), size=VAE_CONFIG.batch_size)
        original_indices, edited_indices = np.array_split(row_indices, 2)
        pixels = np.concatenate(
            [examples.originals[original_indices], examples.edited[edited_indices]]
        )
        images = to_tensor(pixels, device)
        posterior = vae.encode(images).latent_dist
        kl_divergence = posterior.kl().mean() / posterior.mean[0].numel()
        return mse_loss(vae.decode(posterior.sample()).sample, images) + KL_WEIGHT * kl_divergence

    train_with_muon("VAE", vae, compute_loss, VAE_CONFIG.steps, VAE_CONFIG.learning_rate)
    with torch.no_grad():
        latents = vae.encode(to_tensor(examples.edited[:512], device)).latent_dist.sample()
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 5))
    return vae.requires_grad_(False)
