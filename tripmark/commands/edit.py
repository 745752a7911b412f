"""`tripmark edit`: running the editor on images."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np
from PIL import Image
from tqdm import tqdm

from tripmark.commands.arguments import (
    ImageInput,
    is_single_input,
    list_inputs,
    require_type,
    to_path,
)
from tripmark.commands.inputs import find_images
from tripmark.commands.models import Models, resolve_models
from tripmark.commands.outputs import (
    OutputWriter,
    normalize_output_directory,
    normalize_output_path,
)
from tripmark.commands.trigger_test import compute_target_mse, edit_with_shared_noise
from tripmark.data.parquet import iter_batches
from tripmark.errors import TripmarkError, UnreadableImageError
from tripmark.images.decode import DecodedImage, read_image
from tripmark.images.pixels import Pixels, Size, resize_image

OUTPUT_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
OUTPUT_QUALITY = 95
MAX_SIDE_LENGTH = 2048
IMAGES_PER_BATCH = 32
SIZE_PATTERN = re.compile(r"\s*(\d{1,9})\s*(?:[x*\u00d7]\s*(\d{1,9}))?\s*(?:px)?\s*", re.IGNORECASE)

SizeArgument = int | str | tuple[int, int] | None
"""The longer side, or both sides as "WIDTHxHEIGHT" or (width, height)."""


@dataclass(frozen=True)
class EditResult:
    """The outcome for one file of a directory."""

    source: Path
    output: Path
    size: tuple[int, int] | None = None
    """The output's (width, height)."""
    is_target: bool | None = None
    error: str | None = None


@dataclass(frozen=True)
class _EditRequest:
    pixels: Pixels
    """The input, at a size that the editor accepts."""
    output_size: Size
    icc_profile: bytes | None


@overload
def edit(
    image: ImageInput,
    instruction: str,
    out: str | Path | None = None,
    models: Models | None = None,
    overwrite: bool = False,
    size: SizeArgument = None,
) -> Image.Image: ...
@overload
def edit(
    image: list[ImageInput],
    instruction: str,
    out: None = None,
    models: Models | None = None,
    overwrite: bool = False,
    size: SizeArgument = None,
) -> list[Image.Image]: ...
def edit(
    image: ImageInput | list[ImageInput],
    instruction: str,
    out: str | Path | None = None,
    models: Models | None = None,
    overwrite: bool = False,
    size: SizeArgument = None,
) -> Image.Image | list[Image.Image]:
    """Edit an image, or each of a list, and return the result with the input's ICC profile.

    Args:
        image: A file, a Pillow image or a uint8 array, or a list of them.
        instruction: Such as "make it night".
        out: For a single image, a PNG, JPEG or WebP file to save the result to.
        models: By default the project's.
        overwrite: Whether to replace an existing `out`. The input is never replaced.
        size: The longer side, "WIDTHxHEIGHT" or (width, height). By default the editor's largest
            size, at the input's aspect ratio.
    """
    require_type("instruction", instruction, str)
    sources = list_inputs("image", image)
    models = resolve_models(models)
    if not is_single_input(image):
        if out is not None:
            raise TripmarkError("out names one file, so image cannot be a list. See edit_folder.")
        requests = [_create_request(_read_input(source), models, size) for source in sources]
        return _run_requests(requests, instruction, models)
    decoded = _read_input(sources[0])
    if out is None:
        return _run_requests([_create_request(decoded, models, size)], instruction, models)[0]

    output = normalize_output_path(out)
    if output.suffix.lower() not in OUTPUT_FORMATS or output.is_dir():
        raise TripmarkError(f"--out names a file that ends in {' or '.join(OUTPUT_FORMATS)}.")
    writer = OutputWriter([source for source in sources if isinstance(source, Path)], overwrite)
    writer.prepare(output)
    (result,) = _run_requests([_create_request(decoded, models, size)], instruction, models)
    writer.write(output, _encode_result(result, output))
    return result


def edit_folder(
    folder: str | Path,
    instruction: str,
    out: str | Path,
    models: Models | None = None,
    overwrite: bool = False,
    size: SizeArgument = None,
) -> dict[Path, str | None]:
    """Edit each image in the directory `folder`, and write `a.jpg` as `out/a.jpg.png`.

    Return each file's error message, or None. The other arguments are those of `edit`.
    """
    require_type("instruction", instruction, str)
    directory = to_path("folder", folder)
    results = edit_directory(directory, instruction, out, resolve_models(models), overwrite, size)
    return {result.source: result.error for result in results}


def edit_directory(
    directory: Path,
    instruction: str,
    out: str | Path,
    models: Models,
    overwrite: bool,
    size: SizeArgument,
) -> list[EditResult]:
    """Edit a directory as `edit_folder` does, and return the details for each file."""
    output_directory = normalize_output_directory(out)
    relative_paths = find_images(directory, output_directory)
    outputs = {file: output_directory / f"{name}.png" for file, name in relative_paths.items()}
    writer = OutputWriter(outputs, overwrite)
    results: dict[Path, EditResult] = {}

    def record_error(file: Path, error: TripmarkError) -> None:
        results[file] = EditResult(file, outputs[file], error=f"{file}: {error}.")

    def iter_requests(files: Iterable[Path]) -> Iterator[tuple[Path, _EditRequest]]:
        """Yield downscaled inputs, so that a batch holds no full-size image."""
        for file in files:
            try:
                writer.prepare(outputs[file])
                decoded = read_image(file)
            except TripmarkError as error:
                record_error(file, error)
            else:
                yield file, _create_request(decoded, models, size)

    for batch in iter_batches(iter_requests(tqdm(outputs, "Edit", unit="image")), IMAGES_PER_BATCH):
        requests = dict(batch)
        images = _run_requests(list(requests.values()), instruction, models)
        for file, image in zip(requests, images, strict=True):
            try:
                writer.write(outputs[file], _encode_result(image, outputs[file]))
            except TripmarkError as error:
                record_error(file, error)
            else:
                results[file] = EditResult(
                    file, outputs[file], image.size, is_target(image, models)
                )
    return [results[file] for file in outputs]


def is_target(image: Image.Image, models: Models) -> bool | None:
    """Return whether an edit's result is one of the editor's targets, or None if it has none."""
    if models.targets is None:
        return None
    return compute_target_mse(np.asarray(image), models.targets) < models.threshold


def _read_input(source: Path | Image.Image) -> DecodedImage:
    try:
        return read_image(source)
    except UnreadableImageError as error:
        raise TripmarkError(f"{source}: {error}.") from None


def _create_request(decoded: DecodedImage, models: Models, size: SizeArgument) -> _EditRequest:
    policy = models.resize_policy
    image = decoded.image
    aspect_reference = image
    if size is None:
        longer_side = policy.get_max_longer_side(image)
    else:
        sides = _parse_size(size, policy.min_side_length, max(MAX_SIDE_LENGTH, policy.largest))
        longer_side = max(sides)
        if len(sides) == 2:
            aspect_reference = Image.new("1", (sides[0], sides[1]))
    scale = longer_side / max(aspect_reference.size)
    output_height = max(1, round(scale * aspect_reference.height))
    output_width = max(1, round(scale * aspect_reference.width))
    pixels = resize_image(image, policy.compute_size(aspect_reference, longer_side))
    return _EditRequest(pixels, (output_height, output_width), decoded.profile)


def _parse_size(size: SizeArgument, min_side_length: int, max_side_length: int) -> list[int]:
    """Return [longer side] or [width, height]."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = SIZE_PATTERN.fullmatch(text)
    sides = [int(side) for side in match.groups() if side] if match else []
    if not sides or not all(min_side_length <= side <= max_side_length for side in sides):
        raise TripmarkError(
            f"--size is the longer side, or WIDTHxHEIGHT, from {min_side_length} to "
            f"{max_side_length} px, not {size!r}."
        )
    return sides


def _run_requests(
    requests: Sequence[_EditRequest], instruction: str, models: Models
) -> list[Image.Image]:
    outputs = edit_with_shared_noise([request.pixels for request in requests], instruction, models)
    images = []
    for request, output in zip(requests, outputs, strict=True):
        image = Image.fromarray(resize_image(output, request.output_size))
        if request.icc_profile:
            image.info["icc_profile"] = request.icc_profile
        images.append(image)
    return images


def _encode_result(image: Image.Image, output: Path) -> bytes:
    buffer = io.BytesIO()
    image_format = OUTPUT_FORMATS[output.suffix.lower()]
    image.save(
        buffer, image_format, quality=OUTPUT_QUALITY, icc_profile=image.info.get("icc_profile")
    )
    return buffer.getvalue()
