"""The interface of an editor family, as the backdoor, the evaluation and the audit use it.

Everything here is eager PyTorch. `tripmark.optimization` speeds it up from outside.

Images are float tensors of shape (batch, 3, height, width) in [-1, 1], unless they are called
8-bit. Latents have shape (batch, channels, height, width). Timesteps are integer tensors of shape
(batch,), from 0 to `Editor.timesteps` - 1, which is the noisiest.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor

from tripmark.images.pixels import Pixels, Size
from tripmark.images.resize_modes import ClientResize, ResizePolicy
from tripmark.images.tensors import iter_chunks, to_tensor
from tripmark.project.schema import Precision, SamplerConfig, Source
from tripmark.training.precision import create_autocast

# InstructPix2Pix's activation memory for one training sample of REFERENCE_PIXEL_COUNT, rounded up.
SAMPLE_MEMORY_GIB = 0.5
REFERENCE_PIXEL_COUNT = 256 * 256

PromptEmbeds = tuple[Tensor, ...]
"""Encoded instructions: as many tensors as the family needs, each with a batch dimension."""

Denoiser = Callable[[Tensor, Tensor, Tensor, PromptEmbeds], Tensor]
"""(noisy latents, timesteps, input latents, prompt embeddings) -> the prediction, in fp32."""

Encoder = Callable[[Pixels | Tensor], Tensor]
"""8-bit images of shape (count, height, width, 3) -> posteriors, on the editor's device."""

Decoder = Callable[[Tensor], Tensor]
"""Latents -> images in fp32, not clamped."""


class Editor(ABC):
    """A diffusers pipeline with frozen weights. A component that was not loaded is None."""

    pipeline: Any
    vae: Any
    network: Any
    """The denoising network, which is trained in full or through a LoRA."""
    network_name: str
    """The name of `network` among the pipeline's components."""
    block_classes: tuple[type, ...] = ()
    """The classes of the network's repeated blocks, which are compiled separately."""
    stock_sampler: SamplerConfig
    """The default sampling settings of the diffusers pipeline."""
    client_resize = ClientResize()
    """How the applications that run this family resize their input."""
    base: Source | None = None
    """The editor that the network's LoRA applies to, if it has one."""
    timesteps: int
    """The number of timesteps."""
    time_shift: float = 1
    """Above 1, sampling and training spend more of their steps at noisy timesteps."""
    size: Size
    """The (height, width) that the editor was pretrained for."""
    side_step: int
    """The pipeline accepts side lengths that are multiples of this."""
    least_side: int
    """The minimum side length that the pipeline accepts."""
    latent_scale: float
    """The factor that gives an encoded input a standard deviation of about 1."""

    @classmethod
    @abstractmethod
    def open(cls, source: str | Path, device: torch.device, revision: str | None) -> "Editor":
        """Load the editor from `source`, a directory or a hub name, onto `device`.

        A family that adds a `components` parameter is told which ones the caller needs.
        """

    @property
    def device(self) -> torch.device:
        module = self.network or self.vae or self.pipeline.text_encoder
        return next(module.parameters()).device

    def create_resize_policy(self, smallest: int, largest: int) -> ResizePolicy:
        """Create the policy for input sizes from `smallest` to `largest` pixels."""
        return ResizePolicy(smallest, largest, self.side_step, self.least_side, self.client_resize)

    def resolve_sampler(self, sampler: SamplerConfig) -> SamplerConfig:
        """Return the settings in effect, which differ from `sampler` if the model fixes them."""
        return sampler

    def row_gib(self, size: Size) -> float:
        """Estimate one training sample's activation memory in GiB, without checkpointing."""
        return SAMPLE_MEMORY_GIB * math.prod(size) / REFERENCE_PIXEL_COUNT

    @abstractmethod
    def encode_instruction(self, instructions: Sequence[str]) -> PromptEmbeds:
        """Encode the instructions with the text encoder."""

    @abstractmethod
    def encode_edit(self, images: Tensor) -> Tensor:
        """Encode images as posteriors of shape (batch, 2, ...): the mean and standard deviation."""

    def encode_input(self, images: Tensor) -> Tensor:
        """Encode input images as their posterior's mean. Zeros stand for no input image."""
        return self.encode_edit(images)[:, 0]

    def sample_latents(self, posteriors: Tensor, noise: Tensor | float) -> Tensor:
        """Sample the scaled latents that are diffused, given standard normal `noise`."""
        mean, std = posteriors.unbind(1)
        return (mean + std * noise) * self.latent_scale

    @abstractmethod
    def add_noise(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """Apply the forward process to `latents`, given standard normal `noise`."""

    @abstractmethod
    def label(self, noisy: Tensor, latents: Tensor, timesteps: Tensor) -> Tensor:
        """Return the training target: the prediction that leads from `noisy` to `latents`."""

    @abstractmethod
    def clean_latents(self, noisy: Tensor, prediction: Tensor, timesteps: Tensor) -> Tensor:
        """Return the clean latents that `prediction` implies (Eq. 3)."""

    @abstractmethod
    def error_gain(self, timesteps: Tensor) -> Tensor:
        """Return the factor by which Eq. 3 scales a prediction's squared error, shape (batch,)."""

    @abstractmethod
    def denoiser(self, precision: Precision) -> Denoiser:
        """Return a function that runs `network` once, under autocast at `precision`."""

    @abstractmethod
    def decoder(self, precision: Precision) -> Decoder:
        """Return a differentiable function that runs the decoder of `vae` at `precision`."""

    def encoder(self, precision: Precision = "fp32") -> Encoder:
        """Return a function that runs `encode_edit` on 8-bit images in chunks, without gradient."""
        # The 8 significant bits of bf16 would round a faint watermark away.
        autocast = create_autocast("fp32" if precision == "fp32" else "fp16", self.device)
        encode_chunk = autocast(self.encode_edit)

        @torch.no_grad()
        def encode_pixels(images: Pixels | Tensor) -> Tensor:
            chunks = iter_chunks(self.device, images)
            return torch.cat([encode_chunk(to_tensor(chunk, self.device)) for (chunk,) in chunks])

        return encode_pixels

    @abstractmethod
    def sample(
        self,
        denoise: Denoiser,
        inputs: Tensor,
        text: PromptEmbeds,
        sampler: SamplerConfig,
        rngs: list[Generator],
    ) -> Tensor:
        """Sample the latents of the edits, as the diffusers pipeline does.

        Args:
            denoise: The result of `denoiser`, or an optimized equivalent.
            inputs: The result of `encode_input`.
            text: The result of `encode_instruction`.
            sampler: The step count and the guidance scales.
            rngs: One CPU generator for each image.
        """

    def save(self, directory: Path) -> None:
        """Save the pipeline to `directory`, in the format of diffusers' `from_pretrained`."""
        for component in (self.pipeline, self.network, self.vae):
            component.register_to_config(_name_or_path="")  # It would hold a local path.
        self.pipeline.save_pretrained(directory)


def sample_initial_noise(inputs: Tensor, rngs: list[Generator]) -> Tensor:
    """Sample standard normal noise like `inputs`, with one CPU generator for each image."""
    noise = torch.stack([torch.randn(inputs.shape[1:], generator=rng) for rng in rngs])
    return noise.to(inputs.device)
