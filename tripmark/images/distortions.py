"""The evaluation's distortions, as Pillow operations that preserve the image size.

The eight distortions of WAVES (An et al., 2024) take their strength bounds from the params. Of
the others, training uses only the horizontal flip.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from PIL.Image import Resampling
from skimage.transform import ProjectiveTransform

from tripmark.errors import TripmarkError
from tripmark.images.pixels import Pixels, decode_image, encode_image
from tripmark.project.schema import DistortionBounds, Extensions
from tripmark.project.user_files import import_custom

BLUR_REFERENCE_RESOLUTION = 256
SOCIAL_NETWORK_JPEG_QUALITY = 70


@dataclass(frozen=True)
class Distortion:
    """An image operation with a random strength.

    Attributes:
        apply: Maps (RGB image, strength, random generator) to an RGB image of the same size.
        label: Its name in reports. Empty for a custom distortion.
        unit: What its strength measures, for the axis of a chart.
        bounds: The minimum and maximum of the uniformly sampled strength.
        has_integer_strength: Whether strengths are integers, with both bounds included.
    """

    apply: Callable[[Image.Image, float, Generator], Image.Image]
    label: str = ""
    unit: str = "strength"
    bounds: Sequence[float] = (1, 1)
    has_integer_strength: bool = False

    def __call__(self, image: Pixels, rng: Generator) -> tuple[Pixels, float]:
        """Distort `image`, uint8 of shape (height, width, 3), and return it with its strength."""
        low, high = self.bounds
        if self.has_integer_strength:
            strength = float(rng.integers(int(low), int(high) + 1))
        else:
            strength = float(rng.uniform(low, high))
        distorted = np.asarray(self.apply(Image.fromarray(image), strength, rng))
        if distorted.shape != image.shape or distorted.dtype != image.dtype:
            raise TripmarkError(
                f"{self.apply.__name__} should return an RGB image of the same size, {image.shape},"
                f" but returned {distorted.dtype} of shape {distorted.shape}."
            )
        return distorted, strength


def create_waves_distortions(bounds: DistortionBounds) -> dict[str, Distortion]:
    """Return the eight WAVES distortions by name, with the strength `bounds` of the params."""
    return {name: replace(DISTORTIONS[name], bounds=limits) for name, limits in bounds}


def create_unseen_distortions(custom: Extensions) -> dict[str, Distortion]:
    """Return the built-in distortions outside WAVES, and then `custom.distortions`, by name."""
    distortions = {
        name: distortion
        for name, distortion in DISTORTIONS.items()
        if name not in DistortionBounds.model_fields
    }
    for name, extension in custom.distortions.items():
        distortions[name] = Distortion(import_custom(extension.source), bounds=extension.bounds)
    return distortions


def _rotate(image: Image.Image, degrees: float, _: Generator) -> Image.Image:
    return image.rotate(degrees)


def _crop_and_resize(image: Image.Image, area_fraction: float, rng: Generator) -> Image.Image:
    cropped = image.crop(_sample_box(image, area_fraction, rng))
    return cropped.resize(image.size, Resampling.BILINEAR)


def _fill_random_box(image: Image.Image, area_fraction: float, rng: Generator) -> Image.Image:
    erased = image.copy()
    erased.paste(0, _sample_box(image, area_fraction, rng))
    return erased


def _adjust_brightness(image: Image.Image, factor: float, _: Generator) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)


def _adjust_contrast(image: Image.Image, factor: float, _: Generator) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(factor)


def _compress_jpeg(image: Image.Image, quality: float, _: Generator) -> Image.Image:
    return _compress(image, "JPEG", int(quality))


def _compress_webp(image: Image.Image, quality: float, _: Generator) -> Image.Image:
    return _compress(image, "WEBP", quality)


def _blur(image: Image.Image, sigma: float, _: Generator) -> Image.Image:
    radius = sigma * min(image.size) / BLUR_REFERENCE_RESOLUTION
    return image.filter(ImageFilter.GaussianBlur(radius))


def _add_noise(image: Image.Image, std: float, rng: Generator) -> Image.Image:
    noisy = np.asarray(image) + rng.normal(0, 255 * std, (image.height, image.width, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))  # Truncated, as in WAVES.


def _rescale(image: Image.Image, factor: float, _: Generator) -> Image.Image:
    scaled = ImageOps.scale(image, factor, Resampling.LANCZOS)
    return scaled.resize(image.size, Resampling.BICUBIC)


def _flip_horizontally(image: Image.Image, _strength: float, _: Generator) -> Image.Image:
    return ImageOps.mirror(image)


def _flip_vertically(image: Image.Image, _strength: float, _: Generator) -> Image.Image:
    return ImageOps.flip(image)


def _convert_to_grayscale(image: Image.Image, _strength: float, _: Generator) -> Image.Image:
    return ImageOps.grayscale(image).convert("RGB")


def _transform_perspective(image: Image.Image, shift: float, rng: Generator) -> Image.Image:
    """Move each corner in a random direction by `shift` times the shorter side."""
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], dtype=float) * image.size
    angles = rng.uniform(0, 2 * np.pi, len(corners))
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    moved_corners = corners + shift * min(image.size) * directions
    matrix = ProjectiveTransform.from_estimate(moved_corners, corners).params
    coefficients = (matrix / matrix[2, 2]).flatten()[:8].tolist()
    return image.transform(
        image.size, Image.Transform.PERSPECTIVE, coefficients, Resampling.BILINEAR
    )


def _simulate_social_network(image: Image.Image, factor: float, _: Generator) -> Image.Image:
    scaled = ImageOps.scale(image, factor, Resampling.LANCZOS)
    sharpened = scaled.filter(ImageFilter.UnsharpMask(1))
    compressed = _compress(sharpened, "JPEG", SOCIAL_NETWORK_JPEG_QUALITY)
    return compressed.resize(image.size, Resampling.BICUBIC)


def _compress(image: Image.Image, image_format: str, quality: float) -> Image.Image:
    encoded = encode_image(np.asarray(image), image_format, quality=quality)
    return Image.fromarray(decode_image(encoded))


def _sample_box(
    image: Image.Image, area_fraction: float, rng: Generator
) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) of a random box with the aspect ratio of `image`."""
    width = max(1, round(image.width * area_fraction**0.5))
    height = max(1, round(image.height * area_fraction**0.5))
    left, top = rng.integers([image.width - width, image.height - height], endpoint=True).tolist()
    return left, top, left + width, top + height


DISTORTIONS = {
    "rotation": Distortion(_rotate, "Rotation", "degrees"),
    "resized_crop": Distortion(_crop_and_resize, "Resized crop", "area kept"),
    "erasing": Distortion(_fill_random_box, "Erasing", "area erased"),
    "brightness": Distortion(_adjust_brightness, "Brightness", "factor"),
    "contrast": Distortion(_adjust_contrast, "Contrast", "factor"),
    "jpeg": Distortion(_compress_jpeg, "JPEG", "quality", has_integer_strength=True),
    "blur": Distortion(_blur, "Blur", f"sigma at {BLUR_REFERENCE_RESOLUTION} px"),
    "noise": Distortion(_add_noise, "Noise", "std"),
    "webp": Distortion(_compress_webp, "WebP", "quality", bounds=(10, 90)),
    "downscaling": Distortion(_rescale, "Downscaling", "factor", bounds=(0.2, 0.8)),
    "upscaling": Distortion(_rescale, "Upscaling", "factor", bounds=(1.25, 4)),
    "horizontal_flip": Distortion(_flip_horizontally, "Horizontal flip"),
    "vertical_flip": Distortion(_flip_vertically, "Vertical flip"),
    "greyscale": Distortion(_convert_to_grayscale, "Grayscale"),
    "perspective": Distortion(_transform_perspective, "Perspective", "shift", bounds=(0.02, 0.2)),
    "social_network": Distortion(_simulate_social_network, "Social network", "scale", (0.5, 1)),
}
