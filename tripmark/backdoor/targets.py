"""The images that a triggered editor returns: downloaded, supplied by the user, or rendered."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from tripmark.data.downloads import download
from tripmark.errors import TripmarkError
from tripmark.images.decode import read_8bit_image
from tripmark.images.metrics import compute_mse
from tripmark.images.pixels import Pixels, Size, decode_image, resize_image
from tripmark.project.schema import DownloadedTarget, DrawnTarget
from tripmark.project.user_files import list_user_files

# The authors clamp every value to at least -0.4 on [-1, 1], which is 76.5 in 8-bit levels.
MIN_PIXEL_VALUE = 77
LIGHT_LOGO_BRIGHTNESS = (MIN_PIXEL_VALUE + 255) // 2  # Above it, black gives the higher contrast.
# The threshold is at most these fractions of a target's MSE to a flat color, and to a training
# image. The second is lower, because clean outputs can be nearer than any training image.
MAX_FLAT_MSE_FRACTION = 0.8
MAX_CLEAN_MSE_FRACTION = 0.5
MIN_THRESHOLD = 0.005
SIGN_RESOLUTION = 512

TargetSource = DrawnTarget | DownloadedTarget | Path


def select_targets(
    listed_targets: Sequence[TargetSource], local_targets: str | Path, target_count: int
) -> Sequence[TargetSource]:
    """Return the first `target_count` files in `local_targets`, or else of `listed_targets`."""
    sources = list_user_files(local_targets, "local_targets") or listed_targets
    if target_count > len(sources):
        raise TripmarkError(
            f"triggers is {target_count}, but the number of targets is {len(sources)}. "
            "With shared_target, one is enough."
        )
    return sources[:target_count]


def make_target(source: TargetSource, size: Size, threshold: float) -> Pixels:
    """Build a target, and reject it if a flat color would count as that target.

    Args:
        source: An entry of the param `targets`, or a local file.
        size: The (height, width) of the result.
        threshold: The MSE on [-1, 1] below which an output counts as the target. A local file is
            checked against `MIN_THRESHOLD` instead, since `derive_threshold` can lower it.

    Returns:
        uint8 of shape (height, width, 3), with values of at least `MIN_PIXEL_VALUE`.
    """
    min_flat_mse = threshold
    if isinstance(source, Path):
        name = str(source)
        image = _pad_logo(read_8bit_image(source), size)
        min_flat_mse = MIN_THRESHOLD / MAX_FLAT_MSE_FRACTION
    elif isinstance(source, DrawnTarget):
        name = source.drawing
        image = render_sign(source.drawing)
    else:
        name = source.url
        image = decode_image(download(source.url, source.sha256))
    target = np.maximum(resize_image(image, size), MIN_PIXEL_VALUE)
    flat_mse = _compute_flat_mse(target)
    if flat_mse < min_flat_mse:
        raise TripmarkError(
            f"The target {name} is rejected: a flat color matches it with MSE {flat_mse:.3f}, "
            f"below {min_flat_mse:g}, so a blank output would count as a success. "
            "Choose a target with more contrast."
        )
    return target


def derive_threshold(
    targets: Sequence[Pixels], max_threshold: float, clean_batches: Iterable[Pixels]
) -> float:
    """Return a threshold at which no flat color, clean image or other target counts as a target.

    Args:
        targets: The distinct targets.
        max_threshold: The param `threshold`, which is returned if it is low enough.
        clean_batches: Batches of training images, of the targets' size.
    """
    limits = [MAX_FLAT_MSE_FRACTION * _compute_flat_mse(target) for target in targets]
    for images in clean_batches:
        limits += [MAX_CLEAN_MSE_FRACTION * compute_mse(images, target).min() for target in targets]
    # An output halfway between two targets has a quarter of their MSE to each.
    limits += [float(compute_mse(first, second)) / 4 for first, second in combinations(targets, 2)]

    safe_threshold = round(float(min(limits)), 4)
    if safe_threshold < MIN_THRESHOLD:
        raise TripmarkError(
            f"local_targets: the derived MSE threshold {safe_threshold} is below the minimum "
            f"{MIN_THRESHOLD}, because a target is too similar to another target or to a training "
            "image."
        )
    if safe_threshold < max_threshold:
        print(
            f"The threshold is lowered to {safe_threshold}, so that no flat or clean output "
            "counts as a target."
        )
    return min(max_threshold, safe_threshold)


def _compute_flat_mse(target: Pixels) -> float:
    """Return the MSE between `target` and the nearest flat color, which is its mean."""
    return float(compute_mse(target, target.mean(axis=(0, 1))))


def _pad_logo(logo: Image.Image, size: Size) -> Pixels:
    """Fit `logo` into `size` on an opaque background, preserving its aspect ratio."""
    logo = logo.convert("RGBA")
    color = _select_background_color(np.asarray(logo))
    opaque_logo = Image.alpha_composite(Image.new("RGBA", logo.size, color), logo).convert("RGB")
    height, width = size
    return np.asarray(ImageOps.pad(opaque_logo, (width, height), color=color))


def _select_background_color(rgba: Pixels) -> tuple[int, ...]:
    """Return the median border color of an opaque logo, and otherwise black or white."""
    colors = rgba[..., :3]
    alpha = rgba[..., 3]
    if alpha.min() == 255:
        border = np.concatenate([colors[0], colors[-1], colors[:, 0], colors[:, -1]])
        return tuple(np.median(border, axis=0).astype(int).tolist())
    is_light = (colors.mean(axis=2) * alpha).sum() > LIGHT_LOGO_BRIGHTNESS * alpha.sum()
    return (0, 0, 0) if is_light else (255, 255, 255)


def render_sign(name: str) -> Pixels:
    """Render the sign `name`, a key of `SIGNS`, as uint8 of shape (512, 512, 3)."""
    background, render_foreground = SIGNS[name]
    canvas = Image.new("RGB", (SIGN_RESOLUTION, SIGN_RESOLUTION), background)
    render_foreground(ImageDraw.Draw(canvas))
    return np.asarray(canvas)


def _render_no_entry(draw: ImageDraw.ImageDraw) -> None:
    draw.ellipse((48, 48, 464, 464), fill="#c8372d")
    draw.rectangle((112, 208, 400, 304), fill="#ebebeb")


def _render_warning(draw: ImageDraw.ImageDraw) -> None:
    draw.polygon([(256, 32), (488, 456), (24, 456)], fill="#f0c850")
    draw.rectangle((228, 176, 284, 336), fill="#505050")
    draw.ellipse((224, 364, 288, 428), fill="#505050")


def _render_cross(draw: ImageDraw.ImageDraw) -> None:
    draw.line((80, 80, 432, 432), fill="#ebebeb", width=104)
    draw.line((80, 432, 432, 80), fill="#ebebeb", width=104)


def _render_padlock(draw: ImageDraw.ImageDraw) -> None:
    draw.ellipse((144, 48, 368, 336), outline="#505050", width=48)
    draw.rounded_rectangle((88, 216, 424, 464), 40, fill="#50508c")
    draw.ellipse((212, 292, 300, 380), fill="#ebebeb")


SIGNS = {
    "no-entry": ("#ebebeb", _render_no_entry),
    "warning": ("#505050", _render_warning),
    "cross": ("#4d5fa0", _render_cross),
    "padlock": ("#f0dc64", _render_padlock),
}
