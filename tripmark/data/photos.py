"""Photos from a generator, zips or directories, to train a watermark or to test an editor."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import IO, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from tripmark.data.invalid_rows import SkippedRowLog
from tripmark.data.native_resolution import TEST_PHOTO_SCALE
from tripmark.data.parquet import Row, iter_batches, to_image_cell, write_batches
from tripmark.data.remote_file import HttpRangeFile, open_remote
from tripmark.data.synthetic import create_edited_pair, generate_collages
from tripmark.errors import TripmarkError, UnreadableImageError
from tripmark.images.decode import SUFFIXES
from tripmark.images.pixels import (
    Pixels,
    Size,
    decode_on_white,
    downscale_image,
    encode_image,
    map_in_threads,
    resize_image,
)
from tripmark.project.environment import GIB
from tripmark.project.schema import GENERATED
from tripmark.project.seeds import create_rng
from tripmark.project.user_files import is_ignored_file, list_user_files

MAX_ARCHIVE_BYTES = 500 * GIB
MAX_MEMBER_BYTES = GIB
# Stored losslessly, the paper's 100,000 photos would take several times the disk space.
STORED_JPEG_QUALITY = 95
# Two images count as duplicates if their thumbnails differ by less than this RMS, in 8-bit levels.
THUMBNAIL_SIZE = (16, 16)
DUPLICATE_RMS = 2
LOCAL_COPY_HINT = "set local_photos to a copy of that zip, or to a directory of photos."

PhotoFile = Path | HttpRangeFile
"""One image, or a zip of images."""


class Photo(NamedTuple):
    """An image that has not been read yet. `prefetch` downloads it, if it is remote."""

    name: str
    open: Callable[[], IO[bytes]]
    prefetch: Callable[[], object] = lambda: None


class HeldOutPhotoIndex:
    """The user's `test_photos`. `image in index` also matches a resized or re-encoded copy.

    Args:
        path: The value of `test_photos`.
        size: The training resolution, as (height, width).
        seed: Determines the photos' order and their edits.
    """

    def __init__(self, path: str | Path, size: Size, seed: int) -> None:
        self.files = list_user_files(path, "test_photos")
        self._size = size
        self._seed = seed
        photos = self._read_photos(count=None) if self.files else ()
        self._thumbnails = np.array([_compute_thumbnail(photo) for photo in photos])

    def __contains__(self, image: Pixels) -> bool:
        if not self.files:
            return False
        squared_errors = np.square(self._thumbnails - _compute_thumbnail(image))
        return squared_errors.mean(axis=1).min() < DUPLICATE_RMS**2

    def iter_pairs(self, count: int) -> Iterator[Row]:
        """Yield up to `count` of the photos, each with one of the demo's color edits."""
        for index, photo in enumerate(self._read_photos(count)):
            rng = create_rng(self._seed, "test photo", index)
            original = downscale_image(photo, TEST_PHOTO_SCALE * max(self._size))
            yield create_edited_pair(original, "a photo", rng)

    def _read_photos(self, count: int | None) -> Iterator[Pixels]:
        return _decode_photos(_select_photos(self.files, count, self._seed, "test_photos"))


def collect_photos(
    source: str,
    count: int,
    local: str | Path | None,
    held_out: HeldOutPhotoIndex,
    size: Size,
    seed: int,
    path: Path,
) -> None:
    """Write a random sample of photos to the column `image` of a Parquet file.

    Args:
        source: "generated", or the URL of a zip.
        count: The maximum number of photos.
        local: The value of `local_photos`. If it holds files, they replace `source`.
        held_out: Photos to exclude.
        size: Each photo is resized to this (height, width), without keeping its aspect ratio.
        seed: Determines the sample.
        path: The file to write.
    """
    selected = _select_source_photos(source, count, local, seed)
    photos: Iterator[Pixels]
    if selected is None:
        photos = (collage for collage, _ in generate_collages(count, size, seed, "photo"))
    else:
        photos = _decode_photos(selected)

    def encode_cell(photo: Pixels) -> dict[str, bytes | None]:
        resized = resize_image(photo, size)
        return to_image_cell(encode_image(resized, "JPEG", quality=STORED_JPEG_QUALITY))

    progress = tqdm(photos, desc="Photos", total=count)
    cells = (encode_cell(photo) for photo in progress if photo not in held_out)
    write_batches(path, ({"image": batch} for batch in iter_batches(cells)))
    if not path.exists():
        raise TripmarkError("All of the watermark's photos are among test_photos.")


def fetch_photos(source: str, count: int, local: str | Path | None, seed: int) -> None:
    """Download the photos that `collect_photos` reads with the same arguments."""
    selected = _select_source_photos(source, count, local, seed) or []
    for batch in iter_batches(tqdm(selected, desc="Photos", disable=not selected)):
        _prefetch_photos(batch)


def _select_source_photos(
    source: str, count: int, local: str | Path | None, seed: int
) -> list[Photo] | None:
    """Select from `local` if it holds files, or else from `source`. None means generated."""
    local_files = list_user_files(local, "local_photos") if local else []
    if local_files:
        return _select_photos(local_files, count, seed, str(local))
    if source == GENERATED:
        return None
    return _select_photos([open_remote(source, LOCAL_COPY_HINT)], count, seed, source)


def _select_photos(
    files: Sequence[PhotoFile], count: int | None, seed: int, source_name: str
) -> list[Photo]:
    """Return `count` of the photos in `files` in random order, or all if `count` is None."""
    photos = [photo for file in files for photo in _list_photos(file, source_name)]
    if not photos:
        raise TripmarkError(f"{source_name} holds no photo.")
    if count and len(photos) < count:
        tqdm.write(
            f"{source_name} has {len(photos):,} of the {count:,} requested photos. All are used."
        )
    indices = create_rng(seed, "photos").permutation(len(photos))[:count]
    return [photos[index] for index in indices]


def _prefetch_photos(photos: Sequence[Photo]) -> None:
    map_in_threads(lambda photo: photo.prefetch(), photos)


def _decode_photos(photos: Sequence[Photo]) -> Iterator[Pixels]:
    skipped = SkippedRowLog(requested_count=len(photos))
    for batch in iter_batches(photos):
        _prefetch_photos(batch)
        for photo in batch:
            try:
                with photo.open() as file:
                    yield decode_on_white(file)
            except (UnreadableImageError, OSError, RuntimeError, BadZipFile) as cause:
                skipped.add_row(photo.name, cause)


def _list_photos(file: PhotoFile, source_name: str) -> list[Photo]:
    if not isinstance(file, Path):
        return _list_zip_photos(file, source_name)
    if file.suffix.lower() == ".zip":
        return _list_zip_photos(file, str(file))
    if file.suffix.lower() in SUFFIXES:
        return [Photo(str(file), lambda: file.open("rb"))]
    return []


def _list_zip_photos(file: PhotoFile, archive_name: str) -> list[Photo]:
    """List the images of a zip by name, without unpacking any."""
    try:
        archive = ZipFile(file)
    except BadZipFile:
        raise TripmarkError(
            f"{archive_name} is not a complete zip file. Replace or delete it."
        ) from None
    members = {
        member.filename: member for member in archive.infolist() if _is_photo_name(member.filename)
    }
    byte_counts = [member.file_size for member in members.values()]
    if sum(byte_counts) > MAX_ARCHIVE_BYTES or max(byte_counts, default=0) > MAX_MEMBER_BYTES:
        raise TripmarkError(
            f"{archive_name} unpacks to more than the limit of {MAX_ARCHIVE_BYTES // GIB} GiB, "
            f"or {MAX_MEMBER_BYTES // GIB} GiB for one photo."
        )
    if isinstance(file, HttpRangeFile):
        member_offsets = [member.header_offset for member in archive.infolist()]
        file.block_offsets = sorted([*member_offsets, archive.start_dir])

    photos = []
    for name in sorted(members):
        photo = Photo(f"{name} in {archive_name}", partial(archive.open, name))
        if isinstance(file, HttpRangeFile):
            offset = members[name].header_offset
            photo = photo._replace(prefetch=partial(file.cache_block, offset, offset))
        photos.append(photo)
    return photos


def _is_photo_name(member_name: str) -> bool:
    path = PurePath(member_name)
    return path.suffix.lower() in SUFFIXES and not is_ignored_file(path)


def _compute_thumbnail(image: Pixels) -> NDArray[np.float32]:
    return resize_image(image, THUMBNAIL_SIZE).astype(np.float32).ravel()
