"""Converting between stored pixels and the (batch, 3, height, width) floats of networks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import affine_grid

from tripmark.images.pixels import Pixels
from tripmark.project.seeds import derive_seed

CPU_CHUNK_PIXELS = 2**17
GPU_CHUNK_PIXELS = 2**19


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`: to a GPU through pinned memory, so that the host does not wait."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_tensor(images: Pixels | Tensor, device: torch.device) -> Tensor:
    """Convert (batch, height, width, 3) uint8 to (batch, 3, height, width) floats in [-1, 1]."""
    pixels = images if isinstance(images, Tensor) else torch.tensor(images)
    return copy_to_device(pixels, device).permute(0, 3, 1, 2).float() / 127.5 - 1


def to_pixels(images: Tensor) -> Pixels:
    """Invert `to_tensor`, rounding to 8 bits and clamping values outside [-1, 1]."""
    pixel_values = ((images.detach().float() + 1) * 127.5).round().clamp(0, 255)
    return pixel_values.to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def create_generator(seed: int, *position: str | int) -> torch.Generator:
    """Return a CPU generator for `seed` and `position`, so that all devices sample alike."""
    return torch.Generator().manual_seed(derive_seed(seed, *position))


def iter_chunks(
    device: torch.device, images: Pixels | Tensor, *columns: Any
) -> Iterator[tuple[Any, ...]]:
    """Yield aligned slices of `images` and `columns`, small enough for one pass on `device`.

    `images` has shape (batch, height, width, 3), and each column has one entry for each image.
    """
    max_pixel_count = CPU_CHUNK_PIXELS if device.type == "cpu" else GPU_CHUNK_PIXELS
    height, width = images.shape[1:3]
    chunk_size = max(1, max_pixel_count // (height * width))
    for start in range(0, len(images), chunk_size):
        yield tuple(column[start : start + chunk_size] for column in (images, *columns))


def create_pixel_grid(images: Tensor) -> Tensor:
    """Return the identity grid of `grid_sample`: (1, height, width, 2), x and y in [-1, 1]."""
    identity = torch.eye(2, 3, device=images.device)[None]
    return affine_grid(identity, [1, *images.shape[1:]], align_corners=False)


def mask_to_indices(mask: Tensor, device: torch.device) -> Tensor:
    """Return the indices of a 1-D CPU `mask` on `device`. Indexing by a mask would stall a GPU."""
    return copy_to_device(mask.nonzero().flatten(), device)
