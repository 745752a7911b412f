"""`tripmark mark`: marking images at their own resolution."""

import os
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import overload

import torch
from PIL import Image
from tqdm import tqdm

from tripmark.commands.arguments import MemoryImage, is_single_input, list_inputs, require_integer
from tripmark.commands.inputs import Paths, detect_file_format, find_images
from tripmark.commands.models import Models, resolve_models
from tripmark.commands.outputs import OutputWriter, get_file_identity, normalize_output_directory
from tripmark.commands.strength_search import (
    TRIGGER_NOT_LEARNT,
    Encoder,
    MarkCandidate,
    MarkedCopy,
    StrengthSearch,
)
from tripmark.data.parquet import iter_batches
from tripmark.errors import TripmarkError
from tripmark.images.decode import DecodedImage, read_image
from tripmark.images.encode import WRITERS, encode_with_metadata

MAX_WORKERS = min(4, os.cpu_count() or 1)
# A batch's encoded copies stay in memory until the editor has confirmed them.
MAX_BATCH_FILES = 32
MAX_BATCH_BYTES = 2**27
PUBLIC_KEY_WARNING = "The key is public: anyone can make this watermark. See `tripmark keygen`."
SQUARE_ONLY_WARNING = (
    "This editor was trained on one exact square, and client applications do not resize a photo "
    "to it. `tripmark preset hardened && dvc repro` trains one for other sizes and framings."
)


@dataclass(frozen=True)
class Marked:
    """The result of `mark` for one file."""

    source: Path
    output: Path | None = None
    matching_bits: int | None = None
    """Of 100, as decoded from the saved file."""
    error: str | None = None
    """Why there is no output."""
    dropped: tuple[str, ...] = ()
    """The metadata and extra content of the original that the copy lacks."""
    strength: float | None = None
    confirmed: tuple[str, ...] = ()
    """The framings in which the editor returned a target."""
    coloured: bool = False
    """Whether the original is gray and the copy is not."""
    psnr: float | None = None
    """Of the saved file against the original, in dB."""


@dataclass(frozen=True)
class _MarkJob:
    source: Path
    absolute_source: Path
    """For worker threads, because a custom watermark may change the working directory."""
    output: Path
    error: str | None


@overload
def mark(
    paths: MemoryImage,
    out: None = None,
    models: Models | None = None,
    trigger: int = 0,
    *,
    strength: float | None = None,
    confirm: bool = True,
) -> Image.Image: ...
@overload
def mark(
    paths: list[MemoryImage],
    out: None = None,
    models: Models | None = None,
    trigger: int = 0,
    *,
    strength: float | None = None,
    confirm: bool = True,
) -> list[Image.Image]: ...
@overload
def mark(
    paths: Paths,
    out: str | Path,
    models: Models | None = None,
    trigger: int = 0,
    quality: int = 95,
    overwrite: bool = False,
    *,
    strength: float | None = None,
    confirm: bool = True,
    keep_location: bool = False,
) -> list[Marked]: ...
def mark(
    paths: Paths | MemoryImage | list[MemoryImage],
    out: str | Path | None = None,
    models: Models | None = None,
    trigger: int = 0,
    quality: int = 95,
    overwrite: bool = False,
    *,
    strength: float | None = None,
    confirm: bool = True,
    keep_location: bool = False,
) -> list[Marked] | Image.Image | list[Image.Image]:
    """Mark files, or images in memory, and keep the watermark in `published-watermarks/`.

    Args:
        paths: Files and directories, or else Pillow images and uint8 arrays; one or a list.
        out: The output directory for files. None for images in memory.
        models: By default the project's.
        trigger: The index of the key.
        quality: Of JPEG and lossy WebP outputs, from 1 to 100.
        overwrite: Whether to replace existing outputs. An input is never replaced.
        strength: A factor on the residual, up to 8. By default the lowest of 1 to 2.8 that works.
        confirm: Whether the editor must return a target for each marked image.
        keep_location: Whether to copy GPS coordinates and other location metadata.

    Returns:
        For files, a result for each; an error in one does not stop the others. For images in
        memory, the marked Pillow image or a list of them; an error raises `TripmarkError`.
    """
    inputs = list_inputs("paths", paths)
    files = [item for item in inputs if isinstance(item, Path)]
    images = [item for item in inputs if not isinstance(item, Path)]
    if (files and out is None) or (images and out is not None):
        raise TripmarkError("Give paths and a directory as `out`, or images without `out`.")
    models = resolve_models(models)
    search = StrengthSearch(models, trigger, strength, confirm)
    for message in iter_model_warnings(models):
        warnings.warn(message, stacklevel=2)
    if out is not None:
        return mark_files(
            files, out, search, quality=quality, overwrite=overwrite, keep_location=keep_location
        )
    marked_images = _mark_images(images, search)
    return marked_images[0] if is_single_input(paths) else marked_images


def iter_model_warnings(models: Models) -> Iterator[str]:
    """Yield the warnings that apply to every image that `models` marks. Loads no editor."""
    if models.key_is_public:
        yield PUBLIC_KEY_WARNING
    if not models.is_trigger_learnt:
        yield TRIGGER_NOT_LEARNT
    if models.targets is not None and not models.supports_framings:
        yield SQUARE_ONLY_WARNING


def format_color_warning(name: object) -> str:
    return f"{name} is grey, and its marked copy has tints of colour."


def mark_files(
    paths: Paths,
    out: str | Path,
    search: StrengthSearch,
    *,
    quality: int,
    overwrite: bool,
    keep_location: bool,
) -> list[Marked]:
    """Mark each image file in `paths`. The arguments are those of `mark`."""
    require_integer("quality", quality, 1, 100)
    output_directory = normalize_output_directory(out)
    relative_paths = find_images(paths, output_directory)
    writer = OutputWriter(relative_paths, overwrite)
    jobs = _plan_jobs(relative_paths, output_directory, writer)
    encode = partial(_encode_file, quality=quality, keep_location=keep_location)
    results: list[Marked] = []
    progress = tqdm(desc="Mark", total=len(jobs), unit="image")
    with progress, _create_worker_pool(min(MAX_WORKERS, len(jobs))) as pool:
        for batch in _iter_job_batches(jobs):
            factories = [partial(_create_file_candidate, job, search, encode) for job in batch]
            candidates = search.find_min_strength(factories, pool.map)
            results += pool.map(partial(_save_candidate, writer=writer), batch, candidates)
            progress.update(len(batch))
    return results


def _mark_images(images: Sequence[Image.Image], search: StrengthSearch) -> list[Image.Image]:
    marked_images: list[Image.Image] = []
    for batch in iter_batches(images, MAX_BATCH_FILES):
        factories = [
            partial(search.create_candidate, read_image(image), _encode_in_memory)
            for image in batch
        ]
        for candidate in search.find_min_strength(factories):
            name = f"Image {len(marked_images)}" if len(images) > 1 else "The image"
            if candidate.copy.image is None:
                raise TripmarkError(f"{name} could not be marked: {candidate.error}.")
            if candidate.adds_color:
                warnings.warn(format_color_warning(name), stacklevel=3)
            marked_images.append(candidate.copy.image)
    return marked_images


def _encode_in_memory(marked: DecodedImage) -> tuple[MarkedCopy, Image.Image]:
    marked.image.info = {"icc_profile": marked.profile} if marked.profile else {}
    return MarkedCopy(image=marked.image), marked.image


def _encode_file(
    marked: DecodedImage, quality: int, keep_location: bool
) -> tuple[MarkedCopy, Image.Image]:
    content, dropped_metadata = encode_with_metadata(marked, quality, keep_location=keep_location)
    copy = MarkedCopy(content=content, dropped_metadata=tuple(dropped_metadata))
    return copy, read_image(content).image


def _plan_jobs(
    relative_paths: dict[Path, Path], output_directory: Path, writer: OutputWriter
) -> list[_MarkJob]:
    """Assign each image an output that is no original and no other image's output."""
    jobs = []
    sources_by_output: dict[str, Path] = {}
    for source, relative_path in relative_paths.items():
        output = output_directory / relative_path
        error_message = None
        try:
            image_format = detect_file_format(source)
            if image_format is None:
                read_image(source)  # Raises an error that states the cause.
            if image_format not in WRITERS:
                output = output.with_suffix(".png")
            # Many file systems ignore letter case and Unicode normalization.
            normalized_output = unicodedata.normalize("NFC", str(output)).casefold()
            first_source = sources_by_output.setdefault(normalized_output, source)
            if first_source != source:
                is_same_file = get_file_identity(first_source) == get_file_identity(source)
                if is_same_file and relative_paths[first_source] == relative_path:
                    continue
                raise TripmarkError(
                    f"{first_source} has the same output, {output}. Rename one of them"
                )
            writer.prepare(output)
        except TripmarkError as error:
            error_message = str(error)
        jobs.append(_MarkJob(source, source.absolute(), output, error_message))
    return jobs


def _iter_job_batches(jobs: Iterable[_MarkJob]) -> Iterator[list[_MarkJob]]:
    batch = []
    byte_count = 0
    for job in jobs:
        batch.append(job)
        with suppress(OSError):
            byte_count += job.source.stat().st_size
        exceeds_bytes = byte_count > MAX_BATCH_BYTES and len(batch) >= MAX_WORKERS
        if len(batch) == MAX_BATCH_FILES or exceeds_bytes:
            yield batch
            batch = []
            byte_count = 0
    yield batch


def _create_file_candidate(
    job: _MarkJob, search: StrengthSearch, encode: Encoder, strength: float
) -> MarkCandidate:
    if job.error:
        return MarkCandidate(error=job.error)
    try:
        original = read_image(job.absolute_source)
        if original.unmarkable:
            return MarkCandidate(error=original.unmarkable)
        return search.create_candidate(original, encode, strength)
    except Exception as error:  # No error in one file may stop the others.
        return MarkCandidate(error=str(error) or repr(error))


def _save_candidate(job: _MarkJob, candidate: MarkCandidate, writer: OutputWriter) -> Marked:
    if candidate.error:
        return Marked(job.source, error=candidate.error)
    try:
        writer.write(job.output, candidate.copy.content)
    except TripmarkError as error:
        return Marked(job.source, error=str(error))
    return Marked(
        job.source,
        output=job.output,
        matching_bits=candidate.matching_bits,
        dropped=candidate.copy.dropped_metadata,
        strength=candidate.strength,
        confirmed=tuple(candidate.views),
        coloured=candidate.adds_color,
        psnr=candidate.psnr,
    )


@contextmanager
def _create_worker_pool(worker_count: int) -> Iterator[ThreadPoolExecutor]:
    """Split torch's threads among the workers, so that they do not oversubscribe the cores."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(max(1, thread_count // worker_count))
    try:
        with ThreadPoolExecutor(worker_count) as pool:
            yield pool
    finally:
        torch.set_num_threads(thread_count)
