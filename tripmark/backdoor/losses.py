"""Eq. 2 to 7. The losses are per sample, so one forward pass serves both branches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from tripmark.backdoor.poisoning import TrainingBatch
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.editors.interface import Decoder, Editor
from tripmark.errors import TripmarkError
from tripmark.images.tensors import to_tensor
from tripmark.project.user_files import import_custom

BRANCHES = {"backdoor": True, "clean": False}
"""The name of each branch, and whether its samples are poisoned."""


@dataclass
class Prediction:
    """The argument of a loss. Its latents and images are computed only if a loss reads them."""

    editor: Editor
    decode: Decoder
    samples: TrainingBatch
    output: Tensor
    """The network's prediction, with the shape of the latents."""

    @cached_property
    def latents(self) -> Tensor:
        """The clean latents that `output` implies (Eq. 3)."""
        return self.editor.clean_latents(self.samples.noisy, self.output, self.samples.timesteps)

    @cached_property
    def images(self) -> Tensor:
        """The decoded `latents`: shape (batch, 3, height, width), about [-1, 1], not clamped."""
        return self.decode(self.latents)

    @cached_property
    def wanted_images(self) -> Tensor:
        """The target of each poisoned sample and the true edit of each clean one, in [-1, 1]."""
        return to_tensor(self.samples.pixels, self.output.device)


Loss = Callable[[Prediction], Tensor]
"""Returns one value for each sample, of shape (batch,)."""

WeightedLosses = dict[str, tuple[float, Loss]]


def compute_denoising_loss(prediction: Prediction, late_weight: float = 1) -> Tensor:
    """Compute Eq. 2 for each poisoned sample, and Eq. 5 for each clean one.

    Sampling selects its branch at the noisiest timesteps, where a wrong latent hardly changes the
    training target. A weight from 1 to `late_weight` compensates for that.
    """
    weights = prediction.editor.error_gain(prediction.samples.timesteps).clamp(1, late_weight)
    return weights * (prediction.output - prediction.samples.label).square().mean(dim=(1, 2, 3))


def compute_image_loss(prediction: Prediction) -> Tensor:
    """Compute Eq. 4 for each poisoned sample, and Eq. 6 for each clean one."""
    return (prediction.images - prediction.wanted_images).square().mean(dim=(1, 2, 3))


def select_weighted_losses(config: FinetuneConfig) -> WeightedLosses:
    """Return the weight and the function of each loss whose weight is not 0, by name."""
    denoising_loss = partial(compute_denoising_loss, late_weight=config.settings.late_weight)
    losses: WeightedLosses = {
        "denoise": (config.weights.denoise, denoising_loss),
        "mse": (config.weights.mse, compute_image_loss),
    }
    for name, custom_loss in config.custom_losses.items():
        losses[name] = (custom_loss.weight, import_custom(custom_loss.source))
    return {name: (weight, loss) for name, (weight, loss) in losses.items() if weight}


def compute_branch_weights(poisoned: Tensor, pooled: bool) -> Tensor:
    """Compute each sample's weight in each branch's mean, of shape (batch, branches).

    If `pooled`, a branch's sum is divided by the batch size, and otherwise by its own sample count.
    """
    is_member = torch.stack([poisoned == is_poisoned for is_poisoned in BRANCHES.values()], dim=1)
    if pooled:
        return is_member / len(is_member)
    return is_member / is_member.sum(dim=0).clamp(min=1)


def compute_loss_terms(
    prediction: Prediction, losses: WeightedLosses, branch_weights: Tensor
) -> Tensor:
    """Compute the terms whose sum is Eq. 7, of shape (losses, branches).

    `branch_weights` are these samples' weights in the full batch, so micro-batches add up.
    """
    expected_shape = (len(branch_weights),)
    sample_losses = []
    for name, (weight, loss) in losses.items():
        values = weight * loss(prediction)
        if values.shape != expected_shape:
            raise TripmarkError(
                f"The loss {name} should return one value for each sample, of shape "
                f"{expected_shape}, and returned shape {tuple(values.shape)}."
            )
        sample_losses.append(values)
    return torch.stack(sample_losses) @ branch_weights
