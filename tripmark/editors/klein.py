"""FLUX.2 klein: a transformer that takes the input as extra tokens, and predicts the velocity.

The forward process is z_t = (1 - t) z + t noise. docs/editors.md derives Eq. 2 to 7 for it.
Latents here are the VAE's, with each 2x2 patch packed into the channels, and normalized.
"""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from diffusers import Flux2KleinPipeline
from diffusers.models.transformers.transformer_flux2 import (
    Flux2SingleTransformerBlock,
    Flux2TransformerBlock,
)
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Generator, Tensor
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle
from torch.utils.checkpoint import checkpoint

from tripmark.editors.families import ALL_COMPONENTS
from tripmark.editors.interface import (
    Decoder,
    Denoiser,
    Editor,
    PromptEmbeds,
    sample_initial_noise,
)
from tripmark.editors.pipelines import load_klein_pipeline
from tripmark.images.pixels import Size
from tripmark.images.resize_modes import ClientResize
from tripmark.project.environment import GIB
from tripmark.project.schema import Precision, SamplerConfig
from tripmark.training.precision import create_autocast

PATCH_SIZE = 2
INPUT_FRAME_ID = 10  # The first position coordinate of the input's tokens. The noisy ones have 0.
TEXT_TOKEN_COUNT = 512
PROMPT_CACHE_SIZE = 32  # At full size, the embeddings of one instruction take 8 MB.
ACTIVATION_BYTES = 45  # Saved for the backward pass, for each token and channel of a block.
DISTILLED_SAMPLER = SamplerConfig(steps=4, text_guidance=1, image_guidance=1)
# No block samples a random number, and a CUDA graph could not read the generator's state.
CHECKPOINT = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Klein(Editor):
    network_name = "transformer"
    block_classes = (Flux2TransformerBlock, Flux2SingleTransformerBlock)
    stock_sampler = SamplerConfig(steps=50, text_guidance=4, image_guidance=1)
    # Its pipeline and ComfyUI scale to one megapixel, and ComfyUI offers shapes up to 21:9.
    client_resize = ClientResize(scales_to_area=True, max_aspect_ratio=21 / 9)
    timesteps = 1000
    time_shift = 7  # Close to the shift of the diffusers pipeline.
    least_side = 64
    latent_scale = 1.0

    def __init__(self, pipeline: Flux2KleinPipeline) -> None:
        self.pipeline = pipeline
        self.network = pipeline.transformer
        self.vae = pipeline.vae
        self.stock_sampler = self.resolve_sampler(self.stock_sampler)
        self._encode_prompt = lru_cache(PROMPT_CACHE_SIZE)(partial(_encode_prompt, pipeline))

        # A model that is published in bf16 is too large to train without checkpointing.
        if self.network is not None and self.network.dtype == torch.bfloat16:
            self.network.enable_gradient_checkpointing(CHECKPOINT)
        if self.vae is None:
            return

        self.size = (self.vae.config.sample_size, self.vae.config.sample_size)
        self.side_step = PATCH_SIZE * pipeline.vae_scale_factor
        variance = self.vae.bn.running_var + self.vae.config.batch_norm_eps
        self._latent_mean = self.vae.bn.running_mean.view(-1, 1, 1)
        self._latent_std = variance.sqrt().view(-1, 1, 1)

    @classmethod
    def open(
        cls,
        source: str | Path,
        device: torch.device,
        revision: str | None,
        components: Collection[str] = ALL_COMPONENTS,
    ) -> Editor:
        return cls(load_klein_pipeline(source, revision, components).to(device))

    def resolve_sampler(self, sampler: SamplerConfig) -> SamplerConfig:
        """Return 4 steps without guidance for a distilled model, as its authors prescribe."""
        return DISTILLED_SAMPLER if self.pipeline.config.is_distilled else sampler

    def row_gib(self, size: Size) -> float:
        config = self.network.config
        image_token_count = math.prod(size) / self.side_step**2
        token_count = TEXT_TOKEN_COUNT + 2 * image_token_count
        block_count = config.num_layers + config.num_single_layers
        return ACTIVATION_BYTES * token_count * block_count * self.network.inner_dim / GIB

    def encode_instruction(self, instructions: Sequence[str]) -> PromptEmbeds:
        return (torch.cat([self._encode_prompt(instruction) for instruction in instructions]),)

    def encode_edit(self, images: Tensor) -> Tensor:
        posterior = self.vae.encode(images).latent_dist
        mean = pixel_unshuffle(posterior.mean.float(), PATCH_SIZE)
        std = pixel_unshuffle(posterior.std.float(), PATCH_SIZE)
        return torch.stack([mean - self._latent_mean, std], dim=1) / self._latent_std

    def add_noise(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return latents + self._to_flow_time(timesteps) * (noise - latents)

    def label(self, noisy: Tensor, latents: Tensor, timesteps: Tensor) -> Tensor:
        return (noisy - latents) / self._to_flow_time(timesteps)

    def clean_latents(self, noisy: Tensor, prediction: Tensor, timesteps: Tensor) -> Tensor:
        return noisy - self._to_flow_time(timesteps) * prediction

    def error_gain(self, timesteps: Tensor) -> Tensor:
        return self._to_flow_time(timesteps).flatten().square()

    def denoiser(self, precision: Precision) -> Denoiser:
        dtype = self.network.x_embedder.weight.dtype
        # Finding the padding reads the embeddings, which would stall a GPU.
        has_text_positions = self.network.config.axes_dims_rope[3] > 0
        merges_padding = self.device.type == "cpu" and not has_text_positions

        @create_autocast(precision, self.device)
        def denoise(
            noisy: Tensor, timesteps: Tensor, input_latents: Tensor, prompt_embeds: PromptEmbeds
        ) -> Tensor:
            image_tokens = torch.cat([noisy.flatten(2), input_latents.flatten(2)], dim=2).mT
            text_tokens = prompt_embeds[0]
            attention_kwargs = None
            if merges_padding:
                text_tokens, bias = merge_padding_tokens(text_tokens, image_tokens.shape[1])
                attention_kwargs = {"attention_mask": bias}

            velocity = self.network(
                hidden_states=image_tokens.to(dtype),
                encoder_hidden_states=text_tokens.to(dtype),
                timestep=self._to_flow_time(timesteps).flatten().expand(len(noisy)),
                img_ids=_create_image_ids(noisy),
                txt_ids=_create_text_ids(text_tokens),
                joint_attention_kwargs=attention_kwargs,
            ).sample
            noisy_token_velocity, _ = velocity.chunk(2, dim=1)
            return noisy_token_velocity.mT.reshape(noisy.shape).float()

        return denoise

    def decoder(self, precision: Precision) -> Decoder:
        @create_autocast(precision, self.device)
        def decode(latents: Tensor) -> Tensor:
            packed = latents * self._latent_std + self._latent_mean
            return self.vae.decode(pixel_shuffle(packed, PATCH_SIZE)).sample.float()

        return decode

    def sample(
        self,
        denoise: Denoiser,
        inputs: Tensor,
        text: PromptEmbeds,
        sampler: SamplerConfig,
        rngs: list[Generator],
    ) -> Tensor:
        """Run Euler steps. As in diffusers, only a base model has guidance, and only by text."""
        scheduler = self.pipeline.scheduler
        shift = compute_empirical_mu(image_seq_len=inputs[0, 0].numel(), num_steps=sampler.steps)
        sigmas = np.linspace(1, 1 / sampler.steps, sampler.steps)
        scheduler.set_timesteps(sampler.steps, self.device, sigmas=sigmas, mu=shift)
        scheduler.set_begin_index(0)
        latents = sample_initial_noise(inputs, rngs)

        is_guided = sampler.text_guidance > 1 and not self.pipeline.config.is_distilled
        if is_guided:
            text = (torch.cat([text[0], self._encode_prompt("").expand_as(text[0])]),)
            inputs = inputs.repeat(2, 1, 1, 1)

        # The scheduler's timesteps run up to 1000, and the denoiser's up to 999.
        for timestep in scheduler.timesteps:
            if is_guided:
                velocities = denoise(latents.repeat(2, 1, 1, 1), timestep - 1, inputs, text)
                conditional, unconditional = velocities.chunk(2)
                velocity = unconditional + sampler.text_guidance * (conditional - unconditional)
            else:
                velocity = denoise(latents, timestep - 1, inputs, text)
            latents = scheduler.step(velocity, timestep, latents).prev_sample
        return latents

    def _to_flow_time(self, timesteps: Tensor) -> Tensor:
        """Convert timesteps to t in (0, 1], of shape (batch, 1, 1, 1)."""
        return (timesteps.view(-1, 1, 1, 1) + 1) / self.timesteps


def merge_padding_tokens(text_tokens: Tensor, image_token_count: int) -> tuple[Tensor, Tensor]:
    """Replace the identical tokens at the end of the text by one, weighted by their count.

    This is exact if the transformer gives text tokens no position.

    Args:
        text_tokens: Shape (batch, tokens, channels).
        image_token_count: How many image tokens follow the text in the attention layers.

    Returns:
        The shortened text, and an additive attention bias of shape (1, 1, 1, all tokens).
    """
    is_content = (text_tokens != text_tokens[:, -1:]).any(dim=2).any(dim=0)
    padding_index = max(is_content.nonzero().flatten().tolist(), default=-1) + 1
    token_counts = torch.ones(1, 1, 1, padding_index + 1 + image_token_count)
    token_counts[..., padding_index] = text_tokens.shape[1] - padding_index
    return text_tokens[:, : padding_index + 1], token_counts.log()


def _encode_prompt(pipeline: Flux2KleinPipeline, instruction: str) -> Tensor:
    prompt_embeds, _ = pipeline.encode_prompt(instruction, device=pipeline.text_encoder.device)
    return prompt_embeds


def _create_image_ids(latents: Tensor) -> Tensor:
    """Create (frame, row, column, 0) for the noisy tokens, and then for the input's tokens."""
    frames = INPUT_FRAME_ID * torch.arange(2, device=latents.device)
    rows = torch.arange(latents.shape[2], device=latents.device)
    columns = torch.arange(latents.shape[3], device=latents.device)
    return pad(torch.cartesian_prod(frames, rows, columns), (0, 1))


def _create_text_ids(text_tokens: Tensor) -> Tensor:
    """Create (0, 0, 0, index) for each text token."""
    indices = torch.arange(text_tokens.shape[1], device=text_tokens.device)
    return pad(indices[:, None], (3, 0))
