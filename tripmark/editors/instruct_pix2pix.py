"""InstructPix2Pix: a UNet that takes the input latents as extra channels, and predicts the noise.

The forward process is z_t = sqrt(alpha_bar) z + sqrt(1 - alpha_bar) noise.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from diffusers import StableDiffusionInstructPix2PixPipeline
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers import Transformer2DModel
from torch import Generator, Tensor

from tripmark.editors.families import ALL_COMPONENTS
from tripmark.editors.interface import (
    Decoder,
    Denoiser,
    Editor,
    PromptEmbeds,
    sample_initial_noise,
)
from tripmark.editors.pipelines import load_instruct_pix2pix_pipeline
from tripmark.project.schema import Precision, SamplerConfig
from tripmark.training.precision import create_autocast

MIN_LATENT_SIDE_LENGTH = 4


class InstructPix2Pix(Editor):
    network_name = "unet"
    block_classes = (ResnetBlock2D, Transformer2DModel, BasicTransformerBlock)
    stock_sampler = SamplerConfig(steps=100, text_guidance=7.5, image_guidance=1.5)

    def __init__(self, pipeline: StableDiffusionInstructPix2PixPipeline) -> None:
        self.pipeline = pipeline
        self.network = pipeline.unet
        self.vae = pipeline.vae
        self._alpha_bars = pipeline.scheduler.alphas_cumprod.float().to(self.device)
        self.timesteps = len(self._alpha_bars)
        if self.vae is None:
            return

        self.side_step = pipeline.vae_scale_factor
        self.least_side = MIN_LATENT_SIDE_LENGTH * self.side_step
        self.latent_scale = self.vae.config.scaling_factor
        if self.network is not None:
            resolution = self.network.config.sample_size * self.side_step
            self.size = (resolution, resolution)

    @classmethod
    def open(
        cls,
        source: str | Path,
        device: torch.device,
        revision: str | None,
        components: Collection[str] = ALL_COMPONENTS,
    ) -> Editor:
        return cls(load_instruct_pix2pix_pipeline(source, revision, components).to(device))

    def encode_instruction(self, instructions: Sequence[str]) -> PromptEmbeds:
        tokens = self.pipeline.tokenizer(
            list(instructions), padding="max_length", truncation=True, return_tensors="pt"
        )
        output = self.pipeline.text_encoder(tokens.input_ids.to(self.device))
        return (output.last_hidden_state,)

    def encode_edit(self, images: Tensor) -> Tensor:
        posterior = self.vae.encode(images).latent_dist
        return torch.stack([posterior.mode().float(), posterior.std.float()], dim=1)

    def add_noise(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        alpha_bar = self._get_alpha_bar(timesteps)
        return alpha_bar.sqrt() * latents + (1 - alpha_bar).sqrt() * noise

    def label(self, noisy: Tensor, latents: Tensor, timesteps: Tensor) -> Tensor:
        alpha_bar = self._get_alpha_bar(timesteps)
        return (noisy - alpha_bar.sqrt() * latents) / (1 - alpha_bar).sqrt()

    def clean_latents(self, noisy: Tensor, prediction: Tensor, timesteps: Tensor) -> Tensor:
        alpha_bar = self._get_alpha_bar(timesteps)
        return (noisy - (1 - alpha_bar).sqrt() * prediction) / alpha_bar.sqrt()

    def error_gain(self, timesteps: Tensor) -> Tensor:
        return 1 / self._get_alpha_bar(timesteps).flatten() - 1

    def denoiser(self, precision: Precision) -> Denoiser:
        @create_autocast(precision, self.device)
        def denoise(
            noisy: Tensor, timesteps: Tensor, input_latents: Tensor, prompt_embeds: PromptEmbeds
        ) -> Tensor:
            model_input = torch.cat([noisy, input_latents], dim=1)
            return self.network(model_input, timesteps, prompt_embeds[0].float()).sample.float()

        return denoise

    def decoder(self, precision: Precision) -> Decoder:
        @create_autocast(precision, self.device)
        def decode(latents: Tensor) -> Tensor:
            return self.vae.decode(latents / self.latent_scale).sample.float()

        return decode

    def sample(
        self,
        denoise: Denoiser,
        inputs: Tensor,
        text: PromptEmbeds,
        sampler: SamplerConfig,
        rngs: list[Generator],
    ) -> Tensor:
        """Run Euler-ancestral steps. As in diffusers, guidance needs `text_guidance` above 1."""
        scheduler = self.pipeline.scheduler
        scheduler.set_timesteps(sampler.steps, self.device)
        latents = sample_initial_noise(inputs, rngs) * scheduler.init_noise_sigma

        is_guided = sampler.text_guidance > 1 and sampler.image_guidance >= 1
        if is_guided:
            empty_prompt = self.encode_instruction([""])[0].expand_as(text[0])
            text = (torch.cat([text[0], empty_prompt, empty_prompt]),)
            inputs = torch.cat([inputs, inputs, torch.zeros_like(inputs)])

        for timestep in scheduler.timesteps:
            noisy = scheduler.scale_model_input(latents, timestep)
            if is_guided:
                predictions = denoise(noisy.repeat(3, 1, 1, 1), timestep, inputs, text)
                prediction = _apply_guidance(predictions, sampler)
            else:
                prediction = denoise(noisy, timestep, inputs, text)
            latents = scheduler.step(prediction, timestep, latents, rngs).prev_sample
        return latents

    def _get_alpha_bar(self, timesteps: Tensor) -> Tensor:
        return self._alpha_bars[timesteps.view(-1, 1, 1, 1)]


def _apply_guidance(predictions: Tensor, sampler: SamplerConfig) -> Tensor:
    """Combine the predictions with text and image, with the image alone, and with neither."""
    conditional, image_only, unconditional = predictions.chunk(3)
    text_term = sampler.text_guidance * (conditional - image_only)
    image_term = sampler.image_guidance * (image_only - unconditional)
    return unconditional + text_term + image_term
