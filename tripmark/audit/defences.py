"""The registry of the audit's defences, and calling one. This module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tripmark.errors import TripmarkError
from tripmark.images.pixels import Pixels

DefenceFunction = Callable[[Pixels, Any], Pixels]
"""(uint8 images of shape (n, height, width, 3), strength) -> images of the same type and shape."""


@dataclass(frozen=True)
class Defence:
    """A way to remove the trigger from a marked image.

    Attributes:
        label: Its name in the audit's report.
        strength_unit: What its strength counts. Empty if it has no strength.
    """

    label: str
    strength_unit: str


DEFENCES = {
    "none": Defence("No defence", ""),
    "vae": Defence("VAE round trip", "Passes"),
    "diffusion": Defence("Diffusion regeneration", "Timestep"),
    "denoising": Defence("Total-variation denoising", "Weight"),
    "blind": Defence("Estimate from marked images", "Images"),
    "paired": Defence("Estimate from marked images and originals", "Images"),
}
"""By the name in `audit.json`. `custom.defences` cannot use these names."""


def apply_defence(name: str, function: DefenceFunction, images: Pixels, strength: float) -> Pixels:
    """Call the defence `function` on a copy of `images`, and validate its result."""
    cleaned = np.asarray(function(images.copy(), strength))
    if cleaned.shape != images.shape or cleaned.dtype != images.dtype:
        raise TripmarkError(
            f"The defence {name} should return uint8 of shape {images.shape}, "
            f"but returned {cleaned.dtype} of shape {cleaned.shape}."
        )
    return cleaned
