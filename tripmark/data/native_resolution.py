"""The pairs' images at their native aspect ratio, stored as JPEG files beside the square ones."""

from tripmark.data.parquet import Batch, Row
from tripmark.images.pixels import (
    Pixels,
    Size,
    decode_image,
    downscale_image,
    encode_image,
    get_image_size,
    map_in_threads,
)

PHOTO_COLUMNS = {"original_image": "original_photo", "edited_image": "edited_photo"}
"""Maps each column of resized images to the column of their native copies."""
TEST_PHOTO_SCALE = 8  # A test photo's longer side is at most this many times the resolution.


def encode_native_cells(row: Row, split: str, size: Size, max_side_length: int) -> Row:
    """Return the cells of `PHOTO_COLUMNS` for `row`, whose images have their native size.

    Test rows store their input. Training rows store both images if `max_side_length` exceeds
    `size`. Any other cell is empty, as is that of an image which already has that `size`.
    """
    side_limits = {}
    if split == "test":
        side_limits = {"original_image": TEST_PHOTO_SCALE * max(size)}
    elif split == "train" and max_side_length > max(size):
        side_limits = dict.fromkeys(PHOTO_COLUMNS, max_side_length)

    cells = dict.fromkeys(PHOTO_COLUMNS.values(), b"")
    for name, side_limit in side_limits.items():
        if get_image_size(row[name]) != size:
            image = downscale_image(row[name], side_limit)
            cells[PHOTO_COLUMNS[name]] = encode_image(image, "JPEG", quality=98, subsampling=0)
    return cells


def get_native_images(batch: Batch, name: str = "original_image") -> list[Pixels]:
    """Decode the native copies of the column `name`. A row without one gives its resized image."""

    def select_image(index: int) -> Pixels:
        native_file = batch[PHOTO_COLUMNS[name]][index]
        return decode_image(native_file) if native_file else batch[name][index]

    return map_in_threads(select_image, range(len(batch[name])))
