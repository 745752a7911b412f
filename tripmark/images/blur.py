"""A Gaussian blur that does not synchronize the GPU with the host."""

import torch
from kornia.filters import filter2d_separable
from torch import Tensor


def apply_gaussian_blur(
    images: Tensor, sigmas: Tensor, radius: int, border: str = "reflect"
) -> Tensor:
    """Blur `images`. kornia's own function reads its sigmas on the host, which stalls a GPU.

    Args:
        images: Floats of shape (batch, channels, height, width).
        sigmas: Positive standard deviations in pixels: one for each image, or one for all.
        radius: The kernel spans `2 * radius + 1` pixels.
        border: kornia's padding mode.
    """
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas.view(-1, 1)).square()).softmax(dim=1)
    return filter2d_separable(images, kernels, kernels, border)
