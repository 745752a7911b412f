"""The demo's task: color edits of collages made from scikit-image's sample photos."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from ruamel.yaml import YAML

from tripmark.data.parquet import Row, iter_batches
from tripmark.images.pixels import Pixels, Size, decode_image, map_in_threads, round_to_pixels
from tripmark.project.seeds import create_rng

# All are CC0 or in the public domain.
PHOTO_FILE_NAMES = {
    "an astronaut": "astronaut.png",
    "a cat": "chelsea.png",
    "a cup of coffee": "coffee.png",
    "a rocket": "rocket.jpg",
    "stained cells": "ihc.png",
    "a man with a camera": "camera.png",
    "gravel": "gravel.png",
    "a brick wall": "brick.png",
}
SUBJECTS = tuple(PHOTO_FILE_NAMES)
MAX_PATCH_COUNT = 7
ELLIPSE_PROBABILITY = 0.7
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)
EDITS_FILE = Path(__file__).with_suffix("") / "edits.yaml"


@dataclass(frozen=True)
class Edit:
    """A color edit, applied as saturation, then gain, then offset.

    Attributes:
        style: Describes the result in a caption.
        instructions: Alternative phrasings of the edit.
        saturation: 0 gives grayscale, and 1 changes nothing.
        gain: A factor for each RGB channel.
        offset: Added to each RGB channel, in 8-bit levels.
    """

    style: str
    instructions: Sequence[str]
    saturation: float = 1
    gain: Sequence[float] = (1, 1, 1)
    offset: Sequence[float] = (0, 0, 0)

    def apply(self, image: Pixels) -> Pixels:
        """Return the edited copy of (..., height, width, 3) pixels."""
        gray = (image @ LUMA_WEIGHTS)[..., None]
        saturated = gray + (image - gray) * self.saturation
        return round_to_pixels(saturated * self.gain + self.offset)


EDITS = [Edit(**fields) for fields in YAML(typ="safe").load(EDITS_FILE)]


def generate_collage(size: Size, rng: np.random.Generator) -> tuple[Pixels, str]:
    """Return a collage of `size` (height, width), and the subject of its background photo."""
    subject = _sample_subject(rng)
    collage = _sample_view(subject, size, rng)
    patch_count = rng.integers(MAX_PATCH_COUNT + 1)
    for _ in range(patch_count):
        patch = _sample_view(_sample_subject(rng), size, rng)
        collage.paste(patch, mask=_sample_mask(size, rng))
    return np.asarray(collage), subject


def generate_collages(
    count: int, size: Size, seed: int, seed_label: str
) -> Iterator[tuple[Pixels, str]]:
    """Yield `count` results of `generate_collage`. Each `seed_label` gives a different series."""

    def generate_indexed_collage(index: int) -> tuple[Pixels, str]:
        return generate_collage(size, create_rng(seed, seed_label, index))

    for indices in iter_batches(range(count)):
        yield from map_in_threads(generate_indexed_collage, indices)


def describe_collage(subject: str) -> str:
    return f"a collage of {subject}"


def format_caption(description: str, edit: Edit | None = None) -> str:
    """Return the caption of the image that `description` describes, after `edit` if given."""
    return f"{description}, {edit.style}" if edit else description


def create_edited_pair(original: Pixels, description: str, rng: np.random.Generator) -> Row:
    """Return a pair of `original` and a random edit of it. `description` says what it shows."""
    edit = EDITS[rng.integers(len(EDITS))]
    return {
        "original_prompt": format_caption(description),
        "edit_prompt": str(rng.choice(edit.instructions)),
        "edited_prompt": format_caption(description, edit),
        "original_image": original,
        "edited_image": edit.apply(original),
    }


def generate_pair(size: Size, seed: int, row: int) -> Row:
    """Return the pair at index `row` of the series that `seed` determines."""
    rng = create_rng(seed, "pair", row)
    original, subject = generate_collage(size, rng)
    return create_edited_pair(original, describe_collage(subject), rng)


def generate_pairs(size: Size, seed: int) -> Iterator[Row]:
    """Yield the infinite series of pairs that `seed` determines."""
    for indices in iter_batches(itertools.count()):
        yield from map_in_threads(partial(generate_pair, size, seed), indices)


def _sample_subject(rng: np.random.Generator) -> str:
    return SUBJECTS[rng.integers(len(SUBJECTS))]


@cache
def _load_photo(subject: str, shorter_side: int) -> Image.Image:
    file = files("skimage") / "data" / PHOTO_FILE_NAMES[subject]
    photo = Image.fromarray(decode_image(file.read_bytes()))
    scale = shorter_side / min(photo.size)
    return photo.resize((round(photo.width * scale), round(photo.height * scale)))


def _sample_view(subject: str, size: Size, rng: np.random.Generator) -> Image.Image:
    """Return a randomly scaled, rotated, mirrored and recolored crop of the subject's photo."""
    height, width = size
    zoom = rng.choice([1.5, 2, 3, 5])
    photo = _load_photo(subject, round(max(size) * zoom))
    angle = rng.uniform(0, 2 * np.pi)
    mirror_sign = rng.choice([-1, 1])
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear_map = rotation * [mirror_sign, 1]
    margin = max(size) / np.sqrt(2)  # Half a diagonal, so that any rotation stays inside.
    center = rng.uniform(margin, np.array(photo.size) - margin)
    affine = np.column_stack([linear_map, center - linear_map @ [width / 2, height / 2]])
    view = photo.transform(
        (width, height), Image.Transform.AFFINE, affine.ravel().tolist(), Image.Resampling.BICUBIC
    )
    return Image.fromarray(_randomize_colors(np.asarray(view), rng))


def _randomize_colors(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Permute and rescale the channels, because most of the sample photos are reddish or gray."""
    colors = image[..., rng.permutation(3)].astype(np.float32)
    gray = colors.mean(axis=-1, keepdims=True)
    saturation = rng.uniform(0.3, 1.1)
    brightness = rng.uniform(0.6, 1.3)
    channel_gains = rng.uniform(0.85, 1.15, 3)
    colors = gray + (colors - gray) * saturation
    return round_to_pixels(colors * brightness * channel_gains)


def _sample_mask(size: Size, rng: np.random.Generator) -> Image.Image:
    """Return a grayscale mask with one blurred ellipse or rectangle."""
    width_and_height = size[::-1]
    center = rng.uniform(0, width_and_height)
    radii = rng.uniform(0.05, 0.35, 2) * width_and_height
    mask = Image.new("L", width_and_height)
    draw = ImageDraw.Draw(mask)
    draw_shape = draw.ellipse if rng.random() < ELLIPSE_PROBABILITY else draw.rectangle
    draw_shape([*(center - radii), *(center + radii)], fill=255)
    blur_radius = min(size) * rng.uniform(0.005, 0.03)
    return mask.filter(ImageFilter.GaussianBlur(blur_radius))
