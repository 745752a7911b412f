"""Test photos as users treat them: marked at their own size, saved, and resized by a client."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

from tripmark.data.native_resolution import get_native_images
from tripmark.data.parquet import Batch, read_batches
from tripmark.evaluation.conditions import make_request
from tripmark.images.decode import DecodedImage
from tripmark.images.pixels import Pixels, Size, decode_image, encode_image, get_image_size
from tripmark.images.resize_modes import ResizePolicy, crop_to_aspect_ratio
from tripmark.project.seeds import create_rng
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import Keys, sample_keys
from tripmark.watermarks.residuals import add_residual, compute_residual

JPEG_QUALITY = 95  # The default of `mark`.
# A square photo is cropped to this aspect ratio, or most of its framings would be identical.
SQUARE_CROP_ASPECT_RATIO = 1.5
BATCH_ROW_COUNT = 32
BLACK = (0, 0, 0)
WHITE = (255, 255, 255)

Views = dict[str, Pixels]
"""One photo in each framing, by the framing's name."""


def iter_resized_requests(
    input_files: Sequence[Path],
    row_count: int,
    seed: int,
    keys: Keys,
    watermark: Watermark,
    resize_policy: ResizePolicy,
    guided: bool = False,
) -> Iterator[Batch]:
    """Yield the first `row_count` photos, clean and marked, in each framing.

    Each photo also appears with another key, in one framing. With `guided`, only the framing
    `guided` is yielded, since its requests go to another sampler.
    """

    def create_views(batch: Batch, row_keys: Sequence[Keys | None] | Keys) -> list[Views]:
        size = get_image_size(batch["original_image"])
        views = []
        for photo, key, row_id in zip(get_native_images(batch), row_keys, batch["id"], strict=True):
            round_trip = JpegRoundTrip(watermark, key, size)
            rng = create_rng(seed, "framing", row_id)
            views.append(_create_views(Image.fromarray(photo), round_trip, resize_policy, rng))
        return views

    for batch in read_batches(input_files, size=BATCH_ROW_COUNT, limit=row_count):
        no_keys = [None for _ in batch["id"]]
        for input_type, row_keys in (("clean", no_keys), ("marked", keys[batch["trigger"]])):
            views = create_views(batch, row_keys)
            framings = {"guided": "smallest"} if guided else {name: name for name in views[0]}
            for condition, framing in framings.items():
                images = [photo_views[framing] for photo_views in views]
                yield make_request(batch, input_type, images, condition=condition)

        if not guided:
            views = create_views(batch, sample_keys(seed, "other key framed", batch["id"]))
            images = [photo_views[name] for photo_views, name in zip(views, cycle(views[0]))]
            yield make_request(batch, "lookalike", images, condition="other_key_framed")


@dataclass(frozen=True)
class JpegRoundTrip:
    """Marks a photo with `key`, unless that is None, and then encodes and decodes it as a JPEG."""

    watermark: Watermark
    key: Keys | None
    size: Size
    """The size at which the residual is computed."""

    def __call__(self, photo: Image.Image) -> Image.Image:
        if self.key is not None:
            residual = compute_residual(self.watermark, photo, self.key, self.size)
            photo = add_residual(DecodedImage(photo), residual).image
        content = encode_image(np.asarray(photo), "JPEG", quality=JPEG_QUALITY)
        return Image.fromarray(decode_image(content))


def _create_views(
    photo: Image.Image, round_trip: JpegRoundTrip, policy: ResizePolicy, rng: np.random.Generator
) -> Views:
    random_aspect_ratio = policy.client.max_aspect_ratio ** rng.uniform(-1, 1)
    saved_crop = round_trip(crop_to_aspect_ratio(photo, random_aspect_ratio))
    if photo.width == photo.height:
        photo = crop_to_aspect_ratio(photo, SQUARE_CROP_ASPECT_RATIO ** rng.choice([-1, 1]))
    saved_photo = round_trip(photo)

    random_color = tuple(rng.integers(256, size=3).tolist())
    bar_color = (BLACK, WHITE, random_color)[rng.integers(3)]
    views = policy.apply_all_modes(saved_photo)
    views["any_shape"] = policy.resize_native(saved_crop, rng.random())
    views["letterbox"] = policy.letterbox(saved_photo, bar_color)
    return views
