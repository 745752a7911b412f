"""The base class of encoder-decoder watermarks, and the loading of released weights."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Self

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from tripmark.data.downloads import compute_sha256
from tripmark.errors import TripmarkError
from tripmark.images.pixels import Pixels
from tripmark.images.tensors import iter_chunks, to_pixels, to_tensor
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import Keys
from tripmark.watermarks.masking import add_masked, convert_psnr_to_rms

LARGE_BIAS = 6


class NeuralWatermark(nn.Module, Watermark):
    """A watermark with an encoder network and a decoder network.

    The networks take images in [-1, 1] with shape (batch, 3, side, side), where `side` is
    `config["side"]`, and keys as floats 0 and 1 with shape (batch, KEY_BITS).

    Saved watermarks fix a subclass's name, its constructor's parameter names, and the attribute
    names of its modules, parameters and buffers.
    """

    is_masked = False
    """Whether the residual is multiplied by the perceptual mask."""
    is_replayable = False
    """Whether a CUDA graph can capture its training step."""

    @abstractmethod
    def embed(self, images: Tensor, keys: Tensor) -> Tensor:
        """Return `images` with `keys` embedded, in the same shape."""

    @abstractmethod
    def extract(self, images: Tensor) -> Tensor:
        """Return the logit of each key bit, with shape (batch, KEY_BITS)."""

    @abstractmethod
    def compute_key_plane(self, keys: Tensor) -> Tensor:
        """Return the encoder's three-channel projection of `keys`, at any resolution."""

    @classmethod
    def from_weights(
        cls,
        config: dict[str, Any],
        weights: Mapping[str, Tensor],
        source: object,
        files: Mapping[str, Path] | None = None,
    ) -> Self:
        """Build the watermark and load `weights` strictly, in fp32 and in eval mode.

        Args:
            config: The constructor's arguments.
            weights: The complete state dict.
            source: Where the weights came from, for the error message.
            files: Released files by name, whose SHA-256 is recorded in the watermark's `config`.

        Raises:
            TripmarkError: If a tensor is missing, unexpected or of the wrong shape.
        """
        arguments = {name: value for name, value in config.items() if name != "sha256"}
        with init_empty_weights():
            watermark = cls(**arguments)
        if files:
            watermark.config["sha256"] = {
                name: compute_sha256(file) for name, file in files.items()
            }
        try:
            watermark.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise TripmarkError(
                f"{source} does not hold {cls.__name__}. {str(error)[:600]}"
            ) from None
        return watermark.float().eval()

    def add(self, images: Tensor, residual: Tensor, psnr: float | Tensor) -> Tensor:
        """Add the zero-mean part of each `residual` at `psnr` dB, masked if `is_masked`."""
        if self.is_masked:
            return add_masked(images, residual - residual.mean(dim=(2, 3), keepdim=True), psnr)
        return add_scaled_residual(images, residual, psnr)

    def to_device(self, device: torch.device) -> Self:
        """Move the networks to `device`, in the channels-last memory format."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @torch.no_grad()
    def mark(self, images: Pixels, keys: Keys) -> Pixels:
        key_bits = torch.tensor(keys, dtype=torch.float32)
        marked_chunks = []
        for image_chunk, key_chunk in iter_chunks(self.device, images, key_bits):
            originals = to_tensor(image_chunk, self.device)
            resized = resize(originals, self.config["side"])
            marked = self.embed(resized, key_chunk.to(self.device)).clamp(-1, 1)
            if resized.shape != originals.shape:
                # Resize the residual and not the marked image, which would blur the original.
                marked = originals + resize(marked - resized, *originals.shape[-2:])
            marked_chunks.append(to_pixels(marked))
        return np.concatenate(marked_chunks)

    @torch.no_grad()
    def read(self, images: Pixels) -> Keys:
        logits = [
            self.extract(resize(to_tensor(chunk, self.device), self.config["side"]))
            for (chunk,) in iter_chunks(self.device, images)
        ]
        return (torch.cat(logits) > 0).cpu().numpy()


def add_scaled_residual(images: Tensor, residual: Tensor, psnr: float | Tensor) -> Tensor:
    """Subtract each residual's channel means, scale it to `psnr` dB, and add it to its image.

    `images` are in [-1, 1]. They, `residual` and the result have shape (batch, 3, height, width).
    """
    residual = residual - residual.mean(dim=(2, 3), keepdim=True)
    power = residual.square().mean(dim=(1, 2, 3), keepdim=True)
    return (images + residual * convert_psnr_to_rms(psnr) * (power + 1e-12).rsqrt()).clamp(-1, 1)


@torch.no_grad()
def init_large_bias(*layers: nn.Conv2d) -> None:
    """Set one large bias in each of `layers`, which makes the next GroupNorms nearly linear.

    Otherwise they remove each image's brightness and contrast, which slows convergence.
    """
    for layer in layers:
        layer.get_parameter("bias")[0] = LARGE_BIAS


def resize(images: Tensor, height: int, width: int | None = None) -> Tensor:
    """Resize bilinearly with antialiasing. Without `width`, the result is square."""
    size = (height, width or height)
    if images.shape[-2:] == size:
        return images
    return interpolate(images, size, mode="bilinear", antialias=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a PyTorch checkpoint on the CPU, without executing code from it.

    Lightning 1.4 pickles the classes of its callbacks. Each is replaced by an empty class.
    """
    try:
        placeholders: list[Any] = [
            (type("Placeholder", (), {}), name)
            for name in get_unsafe_globals_in_checkpoint(path)
            if name.startswith("pytorch_lightning.")
        ]
        with safe_globals(placeholders):
            return torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise TripmarkError(f"{path} was rejected: it holds code as well as weights.") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise TripmarkError(f"{path} is not a readable PyTorch file: {error}") from None


def replace_key_prefix(
    weights: dict[str, Tensor], prefix: str, new_prefix: str
) -> dict[str, Tensor]:
    """Select the `weights` whose names start with `prefix`, and replace it by `new_prefix`."""
    return {
        new_prefix + name.removeprefix(prefix): weight
        for name, weight in weights.items()
        if name.startswith(prefix)
    }
