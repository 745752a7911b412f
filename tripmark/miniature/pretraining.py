"""Pretraining a new editor of any family on the demo's edits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tripmark.data.synthetic import EDITS
from tripmark.editors.interface import Editor
from tripmark.miniature.examples import Examples
from tripmark.project.seeds import create_rng
from tripmark.training.loop import train_with_muon

PROMPTS = ["", *(instruction for edit in EDITS for instruction in edit.instructions)]
CONDITION_DROPOUT = 0.03
MAX_LOSS_WEIGHT = 30
EXTRA_SIZE_INTERVAL = 4  # In steps.


@dataclass(frozen=True)
class PretrainingConfig:
    steps: int
    batch_size: int
    """At the primary image size. Other sizes use batches with the same pixel count."""
    learning_rate: float
    timestep_exponent: float = 1
    """The exponent of the timesteps' power distribution. Above 1, it favors noisy timesteps."""


def pretrain(
    editor: Editor,
    trainable: nn.Module,
    datasets: Sequence[Examples],
    config: PretrainingConfig,
    seed: int,
    compute_auxiliary_loss: Callable[[], Tensor | float] = lambda: 0,
) -> None:
    """Train on the denoising loss, in place.

    Args:
        editor: The editor, with a trained VAE.
        trainable: The modules to optimize.
        datasets: One for each image size. The first is the primary size, and every
            EXTRA_SIZE_INTERVAL-th step uses one of the others.
        config: The hyperparameters.
        seed: Determines the batches. The noise comes from torch's global generator.
        compute_auxiliary_loss: Called after each forward pass; its result is added to the loss.
    """
    device = editor.device
    denoise = editor.denoiser("fp32")
    encode = editor.encoder("fp16" if device.type == "cuda" else "fp32")
    input_latents = [encode(dataset.originals)[:, 0] for dataset in datasets]
    edit_posteriors = [encode(dataset.edited) for dataset in datasets]
    latent_sizes = [latents[0].numel() for latents in input_latents]

    def compute_loss(step_index: int) -> Tensor:
        rng = create_rng(seed, "editor", step_index)
        dataset_index = 0
        if step_index % EXTRA_SIZE_INTERVAL == 0 and len(datasets) > 1:
            dataset_index = int(rng.integers(1, len(datasets)))
        dataset = datasets[dataset_index]
        batch_size = config.batch_size * latent_sizes[0] // latent_sizes[dataset_index]
        row_indices = rng.integers(len(dataset), size=batch_size)
        prompts = [str(rng.choice(dataset.edits[index].instructions)) for index in row_indices]
        prompt_indices = np.array([PROMPTS.index(prompt) for prompt in prompts])

        # Classifier-free guidance needs predictions without the text, and without text and image.
        dropout_samples = rng.random(batch_size)
        prompt_indices[dropout_samples < 2 * CONDITION_DROPOUT] = PROMPTS.index("")
        inputs = input_latents[dataset_index][row_indices]
        inputs[torch.from_numpy(dropout_samples < CONDITION_DROPOUT)] = 0
        prompt_embeds = tuple(
            embeds[prompt_indices] for embeds in editor.encode_instruction(PROMPTS)
        )

        noise_levels = rng.power(config.timestep_exponent, batch_size)
        timesteps = torch.tensor(noise_levels * editor.timesteps, device=device).long()
        noise, posterior_noise = torch.randn(2, *inputs.shape, device=device)
        latents = editor.sample_latents(
            edit_posteriors[dataset_index][row_indices], posterior_noise
        )
        noisy_latents = editor.add_noise(latents, noise, timesteps)
        prediction = denoise(noisy_latents, timesteps, inputs, prompt_embeds)
        errors = prediction - editor.label(noisy_latents, latents, timesteps)
        # Without weights, a small network underfits the noisiest timesteps, which decide the edit.
        loss_weights = (1 + editor.error_gain(timesteps)).clamp(max=MAX_LOSS_WEIGHT)
        denoising_loss = (errors.square().mean(dim=(1, 2, 3)) * loss_weights).mean()
        return denoising_loss + compute_auxiliary_loss()

    train_with_muon("Editor", trainable, compute_loss, config.steps, config.learning_rate)
