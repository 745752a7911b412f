"""A proxy for InstructPix2Pix at 256 px: a UNet of 17 M parameters, on the real VAE."""

import torch
from diffusers import AutoencoderKL

from tripmark.data.downloads import resolve_model_directory
from tripmark.editors.instruct_pix2pix import InstructPix2Pix
from tripmark.editors.interface import Editor
from tripmark.editors.pipelines import UNCHECKED
from tripmark.miniature.examples import generate_examples
from tripmark.miniature.pretraining import PretrainingConfig, pretrain

DEFAULT_VAE = "stabilityai/sd-vae-ft-mse"
VAE_FILES = ["config.json", "diffusion_pytorch_model.safetensors"]
PRETRAINING_CONFIG = PretrainingConfig(steps=2500, batch_size=48, learning_rate=1.5e-3)
EXAMPLE_COUNTS = {256: 5000, 512: 600}  # By resolution.


def pretrain_proxy_editor(tiny_editor: Editor, seed: int, vae_source: str = DEFAULT_VAE) -> Editor:
    """Train a new UNet with the text encoder and scheduler of `tiny_editor`.

    `vae_source` is the hub name or the directory of the VAE.
    """
    vae_directory = resolve_model_directory(vae_source, VAE_FILES, "pass its directory as --vae.")
    vae = AutoencoderKL.from_pretrained(vae_directory).requires_grad_(False)
    torch.manual_seed(seed)
    unet = type(tiny_editor.network).from_config(
        tiny_editor.network.config,
        sample_size=min(EXAMPLE_COUNTS) // 2 ** (len(vae.config.block_out_channels) - 1),
        block_out_channels=(96, 160, 256),
        norm_num_groups=32,
        attention_head_dim=4,
    )
    components = tiny_editor.pipeline.components | {"vae": vae, "unet": unet} | UNCHECKED
    editor = InstructPix2Pix(type(tiny_editor.pipeline)(**components).to(tiny_editor.device))
    datasets = [
        generate_examples(count, seed, (resolution, resolution))
        for resolution, count in EXAMPLE_COUNTS.items()
    ]
    pretrain(editor, unet, datasets, PRETRAINING_CONFIG, seed)
    return editor
