"""Reading the TIFFs that Pillow would misread or reduce to 8 bits."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TiffFile, TiffPage

from tripmark.errors import UnreadableImageError

ANIMATION_ERROR = "it has several frames, and only stills can be marked"
RAW_ERROR = "a camera's RAW file. Export it as a JPEG or TIFF first"
SAMPLE_FORMAT_ERROR = "32-bit, signed or floating-point pixels, whose white level is unknown"
BIT_DEPTH_ERROR = "it is 16-bit and not RGB or grayscale, and would lose its depth. Convert it"
COLOR_CHANNEL_COUNTS = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}


class TiffReader:
    """The TIFF file `content`, whose first `page` is the image."""

    def __init__(self, content: bytes) -> None:
        self._pages = TiffFile(io.BytesIO(content)).pages
        self.page: TiffPage = self._pages.first
        is_canon_raw = content[8:10] == b"CR"
        if self.page.is_dng or is_canon_raw:
            raise UnreadableImageError(RAW_ERROR)
        self._bit_depth = int(np.max(self.page.bitspersample))

    def read_samples(self) -> NDArray[Any] | None:
        """Return (height, width, channels) in 8 or 16 bits: gray or RGB, then any straight alpha.

        Return None if Pillow reads the file correctly.
        """
        page = self.page
        if self._bit_depth > 16 or page.sampleformat not in (SAMPLEFORMAT.UINT, SAMPLEFORMAT.VOID):
            raise UnreadableImageError(SAMPLE_FORMAT_ERROR)
        is_simple = self._bit_depth < 8 or (self._bit_depth == 8 and not page.extrasamples)
        if is_simple or page.photometric not in COLOR_CHANNEL_COUNTS:
            return None

        samples = page.asarray()
        is_planar = page.axes[0] == "S"
        samples = np.moveaxis(samples, 0, -1) if is_planar else np.atleast_3d(samples)
        samples = expand_to_16_bits(samples, self._bit_depth)
        channel_count = COLOR_CHANNEL_COUNTS[PHOTOMETRIC(page.photometric)]
        colors = samples[..., :channel_count]
        white = np.iinfo(samples.dtype).max
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            colors = white - colors
        if not self._has_alpha():
            return colors
        alpha = samples[..., channel_count : channel_count + 1]
        if page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA:
            unpremultiplied = colors / np.float32(alpha.clip(1)) * white
            colors = np.rint(unpremultiplied).clip(0, white).astype(alpha.dtype)
        return np.dstack([colors, alpha])

    def list_extra_content(self) -> list[str]:
        """Describe what the file holds besides the image, which a copy omits."""
        descriptions = []
        alpha_count = 1 if self._has_alpha() else 0
        if len(self.page.extrasamples) > alpha_count:
            descriptions.append("its extra channels")
        if len(self._pages) > 1 or self.page.subifds:
            descriptions.append("its thumbnail")
        return descriptions

    def find_copy_error(self) -> str | None:
        """Return why no faithful copy can be written, or None if one can."""
        if not all(page.aspage().is_reduced for page in self._pages[1:]):
            return ANIMATION_ERROR
        if self._bit_depth > 8 and self.page.photometric not in COLOR_CHANNEL_COUNTS:
            return BIT_DEPTH_ERROR
        return None

    def _has_alpha(self) -> bool:
        return self.page.extrasamples[:1] not in ((), (EXTRASAMPLE.UNSPECIFIED,))


def expand_to_16_bits(samples: NDArray[Any], bit_depth: int) -> NDArray[Any]:
    """Scale samples of 9 to 15 bits to 16 by repeating their highest bits. 8 and 16 bits stay."""
    if bit_depth in (8, 16):
        return samples
    return (samples << (16 - bit_depth)) | (samples >> (2 * bit_depth - 16))
