"""Which rows are poisoned, and the network's input and training target in each branch."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor
from torch.utils._pytree import tree_map

from tripmark.data.shards import Tensors
from tripmark.editors.interface import Editor, PromptEmbeds
from tripmark.images.tensors import copy_to_device
from tripmark.project.seeds import create_rng

CROSS_NOISING_START = 0.7  # As a fraction of the timesteps, before the family's time shift.


class TrainingBatch(NamedTuple):
    """The inputs of the losses. Every tensor has the batch as its first dimension."""

    poisoned: Tensor
    """Booleans. They stay on the CPU, so that reading them does not synchronize with a GPU."""
    inputs: Tensor
    """The latents of the input images."""
    text: PromptEmbeds
    timesteps: Tensor
    noisy: Tensor
    label: Tensor
    """The training target: the prediction that leads from `noisy` to the sample's own branch."""
    pixels: Tensor
    """8-bit images: the target of a poisoned sample, and the true edit of a clean one."""

    def take(self, indices: Tensor) -> "TrainingBatch":
        """Return the samples at `indices`."""
        return tree_map(lambda values: values[copy_to_device(indices, values.device)], self)

    def to(self, device: torch.device) -> "TrainingBatch":
        """Return the batch with all its tensors on `device`."""
        return tree_map(lambda values: copy_to_device(values, device), self)


def sample_poison_mask(
    row_count: int, poison_rate: float, seed: int, draw_index: int
) -> NDArray[np.bool_]:
    """Select `poison_rate` of `row_count` rows. A higher rate includes every row of a lower one."""
    ranks = create_rng(seed, "poison", draw_index).permutation(row_count)
    return ranks < round(poison_rate * row_count)


def make_training_batch(
    editor: Editor,
    rows: Tensors,
    targets: Tensors,
    poisoned: Tensor,
    cross_noising: float,
    rng: Generator,
) -> TrainingBatch:
    """Sample timesteps and noise, and select each row's input and training target.

    Even at the last timestep a noisy latent reveals its branch, and the network can learn that cue
    instead of the watermark. Sampling starts from pure noise, which has no such cue. Cross-noising
    removes it from training: at a late timestep, it noises a random branch's latent.

    Args:
        editor: The editor, for its forward process.
        rows: The cached tensors of the rows.
        targets: The `posterior` and the `pixels` of each row's target.
        poisoned: Booleans of shape (batch,), on the CPU.
        cross_noising: The probability that a row is cross-noised.
        rng: A CPU generator.
    """
    batch_size = len(poisoned)
    cross_draws, branch_draws = torch.rand(2, batch_size, generator=rng)
    is_crossed = cross_draws < cross_noising
    timesteps = copy_to_device(_sample_timesteps(editor, is_crossed, rng), editor.device)

    noises = torch.randn(2, *rows["posterior"][:, 0].shape, generator=rng)
    noise, posterior_noise = copy_to_device(noises, editor.device)
    target_latents = editor.sample_latents(targets["posterior"], posterior_noise)
    edit_latents = editor.sample_latents(rows["posterior"], posterior_noise)

    is_target_noised = torch.where(is_crossed, branch_draws < 0.5, poisoned)
    noised_latents = select_rows(is_target_noised, target_latents, edit_latents)
    noisy = editor.add_noise(noised_latents, noise, timesteps)
    branch_latents = select_rows(poisoned, target_latents, edit_latents)
    return TrainingBatch(
        poisoned=poisoned,
        inputs=select_rows(poisoned, rows["marked"], rows["original"]),
        text=tuple(rows[name] for name in sorted(rows) if name.startswith("text")),
        timesteps=timesteps,
        noisy=noisy,
        label=editor.label(noisy, branch_latents, timesteps),
        pixels=select_rows(poisoned, targets["pixels"], rows["pixels"]),
    )


def select_rows(mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Apply `torch.where` along the first dimension. `mask` may be on the CPU."""
    mask = copy_to_device(mask, if_false.device)
    trailing_axes = [1 for _ in if_false.shape[1:]]
    return torch.where(mask.view(-1, *trailing_axes), if_true, if_false)


def _sample_timesteps(editor: Editor, is_crossed: Tensor, rng: Generator) -> Tensor:
    """Sample uniformly, and apply the shift of flow-matching schedulers, where 1 is no shift."""
    timestep_count = editor.timesteps
    first_late_timestep = int(CROSS_NOISING_START * timestep_count)
    late = torch.randint(first_late_timestep, timestep_count, is_crossed.shape, generator=rng)
    uniform = torch.randint(timestep_count, is_crossed.shape, generator=rng)
    timesteps = late.where(is_crossed, uniform)

    shift = editor.time_shift
    return (shift * timesteps / (1 + (shift - 1) * timesteps / timestep_count)).long()
