"""How client applications resize a photo for an editor: the evaluation's and `check`'s framings.

All operations are Pillow's. Training uses tensor operations instead, in `backdoor/aspect_buckets`.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageOps

from tripmark.images.pixels import Pixels, Size, resize_image

# With `finetune.framing`, an editor's sizes run from `resolution` to this multiple of it.
MAX_SIZE_FACTOR = 2
MAX_ASPECT_RATIO = 2  # The longer side over the shorter one, unless a family states another.
MAX_PANORAMA_FACTOR = 4  # A side is capped at this multiple of the largest size.
FLOAT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class ClientResize:
    """How the applications that run an editor family resize their input."""

    scales_to_area: bool = False
    """Whether a size limits the area, to that of its square. Otherwise it limits the longer side.

    Such clients resample with Lanczos (diffusers) or nearest-exact (ComfyUI).
    """
    max_aspect_ratio: float = MAX_ASPECT_RATIO


@dataclass(frozen=True)
class ResizePolicy:
    """The range of input sizes of an editor, in pixels.

    Attributes:
        smallest: The shorter side at the low end of the range.
        largest: The size at the high end of the range, as `client` interprets it.
        step: Both sides are multiples of this.
        min_side_length: The minimum side length that the editor accepts.
        client: How the editor's clients resize.
    """

    smallest: int
    largest: int
    step: int
    min_side_length: int
    client: ClientResize = field(default_factory=ClientResize)

    def apply_all_modes(self, photo: Image.Image) -> dict[str, Pixels]:
        """Resize `photo` in each deterministic framing, by the framing's name."""
        square_size = (self.smallest, self.smallest)
        smallest = self.resize_native(photo, 0)
        views = {
            "square": resize_image(photo, square_size),
            "smallest": smallest,
            "largest": self.resize_native(photo, 1),
            "mirrored": smallest[:, ::-1],
            "centre_crop": resize_image(crop_to_aspect_ratio(photo, 1), square_size),
        }
        if self.client.scales_to_area:
            size = self.compute_size(photo, self.get_max_longer_side(photo))
            views["largest"] = _resample(photo, size, Image.Resampling.LANCZOS)
            # Pillow's NEAREST samples at pixel centers, as torch's nearest-exact does.
            views["client"] = _resample(photo, size, Image.Resampling.NEAREST)
        return views

    def resize_native(self, photo: Image.Image, fraction: float) -> Pixels:
        """Resize `photo` at its own aspect ratio, to `fraction` (0 to 1) of the size range."""
        max_longer_side = self.get_max_longer_side(photo)
        min_longer_side = min(self.smallest * max(photo.size) / min(photo.size), max_longer_side)
        longer_side = min_longer_side + fraction * (max_longer_side - min_longer_side)
        return resize_image(photo, self.compute_size(photo, longer_side))

    def get_max_longer_side(self, photo: Image.Image) -> float:
        """Return the longer side of `photo` at the high end of the size range."""
        if not self.client.scales_to_area:
            return self.largest
        aspect_ratio = max(photo.size) / min(photo.size)
        return self.largest * min(math.sqrt(aspect_ratio), MAX_PANORAMA_FACTOR)

    def compute_size(self, photo: Image.Image, longer_side: float) -> Size:
        """Return the valid (height, width) nearest to `photo` scaled to `longer_side`."""
        scale = max(longer_side / max(photo.size), self.min_side_length / min(photo.size))
        max_side_length = MAX_PANORAMA_FACTOR * max(longer_side, self.largest)
        width, height = np.minimum(scale * np.array(photo.size), max_side_length)
        return self._round_side(height), self._round_side(width)

    def letterbox(self, photo: Image.Image, color: tuple[int, ...]) -> Pixels:
        """Fit `photo` into the smallest square, between bars of the RGB `color`."""
        content = Image.fromarray(self.resize_native(photo, 1))
        return np.asarray(ImageOps.pad(content, (self.smallest, self.smallest), color=color))

    def _round_side(self, side_length: float) -> int:
        if self.client.scales_to_area:
            # These clients round down, so that the area stays within the limit.
            step_count = math.floor(side_length / self.step + FLOAT_TOLERANCE)
            return max(self.min_side_length, self.step * step_count)
        return self.step * round(side_length / self.step)


def get_max_side_length(resolution: int, framing: bool) -> int:
    """Return the side length of the largest square that an editor is trained on."""
    return resolution * MAX_SIZE_FACTOR if framing else resolution


def crop_to_aspect_ratio(photo: Image.Image, aspect_ratio: float) -> Image.Image:
    """Return the largest centered crop whose width is `aspect_ratio` times its height."""
    width = max(1, min(photo.width, round(photo.height * aspect_ratio)))
    height = max(1, min(photo.height, round(photo.width / aspect_ratio)))
    left = (photo.width - width) // 2
    top = (photo.height - height) // 2
    return photo.crop((left, top, left + width, top + height))


def _resample(photo: Image.Image, size: Size, resampling: Image.Resampling) -> Pixels:
    height, width = size
    return np.asarray(photo.convert("RGB").resize((width, height), resampling))
