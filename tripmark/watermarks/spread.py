"""A spread-spectrum watermark: the key sets the amplitudes of low-frequency chroma cosines.

An editor recognizes the lowest frequencies at any image size, so those get most of the power. The
higher ones provide the capacity for 100 bits. The residual is masked, and is symmetric under a
horizontal flip. docs/watermarks.md explains these choices.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, normalize

from tripmark.watermarks.keys import KEY_BITS
from tripmark.watermarks.masking import compute_perceptual_mask
from tripmark.watermarks.neural import NeuralWatermark

# Frequencies are in cycles per image. The amplitude is constant up to the corner frequency, and
# proportional to frequency ** ROLLOFF_EXPONENT above it.
MIN_FREQUENCY = 2
CORNER_FREQUENCY = 4.2
MAX_FREQUENCY = 12
ROLLOFF_EXPONENT = -2.5
# Luminance, green-magenta (in which photos vary least) and red-blue, as RGB directions.
OPPONENT_COLORS = ((1.0, 1.0, 1.0), (1.0, -2.0, 1.0), (1.0, 0.0, -1.0))
CHROMA_AMPLITUDES = (1.0, 0.3)
DECODER_RESOLUTION = 32
DECODER_WIDTH = 32


class Spread(NeuralWatermark):
    """Embeds at a resolution of `side` pixels, with a PSNR of at least `psnr` dB.

    The attribute names are those of the stored weights. The constants are stored too, as buffers,
    so that changing one does not affect a saved watermark.

    Attributes:
        down: The vertical frequencies.
        across: The horizontal frequencies. They are integers, which makes the residual symmetric.
        spectrum: The amplitude of each cosine, with shape (2, len(down), len(across)).
        colours: OPPONENT_COLORS, as unit vectors.
        code: The learned map from key bits to the cosines' coefficients.
        gains: The decoder's learned weight for each cosine.
        reader: The decoder's network, which estimates the residual's two chroma planes.
        shortcut: A linear path parallel to `reader`.
    """

    is_masked = True

    def __init__(self, side: int, psnr: float) -> None:
        super().__init__()
        self.config = {"side": side, "psnr": psnr}
        self.down = nn.Buffer(torch.arange(0, MAX_FREQUENCY + 0.1, 0.5))
        self.across = nn.Buffer(torch.arange(MAX_FREQUENCY + 1.0))
        frequencies = self.down[:, None].hypot(self.across)
        is_in_band = (frequencies >= MIN_FREQUENCY) & (frequencies <= MAX_FREQUENCY)
        amplitudes = frequencies.clamp(min=CORNER_FREQUENCY) ** ROLLOFF_EXPONENT * is_in_band
        self.spectrum = nn.Buffer(torch.tensor(CHROMA_AMPLITUDES).view(-1, 1, 1) * amplitudes)
        self.colours = nn.Buffer(normalize(torch.tensor(OPPONENT_COLORS)))
        self.code = nn.Linear(KEY_BITS, self.spectrum.numel(), bias=False)
        self.gains = nn.Parameter((self.spectrum > 0).float())
        self.shortcut = nn.Conv2d(4, 2, kernel_size=5, padding=2)
        self.reader = nn.Sequential(
            nn.Conv2d(4, DECODER_WIDTH, kernel_size=3, padding=1),
            nn.GELU(),
            nn.Conv2d(DECODER_WIDTH, DECODER_WIDTH, kernel_size=3, padding=1),
            nn.GELU(),
            nn.Conv2d(DECODER_WIDTH, DECODER_WIDTH, kernel_size=3, padding=2, dilation=2),
            nn.GELU(),
            nn.Conv2d(DECODER_WIDTH, 2, kernel_size=3, padding=1),
        )

    @classmethod
    def from_settings(cls, settings: Any, resolution: int) -> "Spread":
        return cls(resolution, settings.training.psnr)

    def compute_key_plane(self, keys: Tensor) -> Tensor:
        # Each cosine's code has unit norm, so training cannot move power between frequencies.
        coefficients = (keys * 2 - 1) @ normalize(self.code.weight).T
        amplitudes = coefficients.unflatten(1, self.spectrum.shape) * self.spectrum
        vertical_basis = _create_cosine_basis(self.down, self.config["side"])
        horizontal_basis = _create_cosine_basis(self.across, self.config["side"])
        chroma_planes = vertical_basis.T @ amplitudes @ horizontal_basis
        return torch.einsum("bkyx,kc->bcyx", chroma_planes, self.colours[1:])

    def embed(self, images: Tensor, keys: Tensor) -> Tensor:
        return self.add(images, self.compute_key_plane(keys), self.config["psnr"])

    def extract(self, images: Tensor) -> Tensor:
        """Estimate the residual with a small network, and correlate it with the code."""
        mask = adaptive_avg_pool2d(compute_perceptual_mask(images), DECODER_RESOLUTION)
        downscaled = adaptive_avg_pool2d(images, DECODER_RESOLUTION)
        planes = torch.einsum("bcyx,kc->bkyx", downscaled, self.colours)
        detail = planes - avg_pool2d(planes, 5, stride=1, padding=2, count_include_pad=False)
        # Dividing undoes the mask. asinh compresses strong edges, which would dominate otherwise.
        features = torch.cat([(30 * detail / mask).asinh(), mask], dim=1)
        residual = self.reader(features) + self.shortcut(features)
        vertical_basis = _create_cosine_basis(self.down, DECODER_RESOLUTION)
        horizontal_basis = _create_cosine_basis(self.across, DECODER_RESOLUTION)
        amplitudes = vertical_basis @ residual @ horizontal_basis.T
        weighted_amplitudes = amplitudes * self.gains / DECODER_RESOLUTION
        return weighted_amplitudes.flatten(1) @ normalize(self.code.weight)


def _create_cosine_basis(frequencies: Tensor, resolution: int) -> Tensor:
    """Sample each cosine at the pixel centers. The shape is (len(frequencies), resolution)."""
    positions = (torch.arange(resolution, device=frequencies.device) + 0.5) / resolution
    return (2 * torch.pi * frequencies[:, None] * positions).cos()
