"""Finding the lowest strength at which a watermark is decoded and activates the trigger."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from operator import call

import numpy as np
from PIL import Image, ImageChops, ImageStat

from tripmark.commands.arguments import require_integer
from tripmark.commands.models import Models
from tripmark.commands.trigger_test import (
    SQUARE_FRAMING,
    Views,
    create_resized_views,
    list_edited_framings,
    run_trigger_tests,
)
from tripmark.errors import TripmarkError
from tripmark.images.decode import DecodedImage
from tripmark.images.pixels import is_transparent, resize_image
from tripmark.watermarks.keys import KEY_BITS
from tripmark.watermarks.residuals import add_residual, compute_residual

DEFAULT_STRENGTHS = (1.0, 1.4, 2.0, 2.8)
MAX_STRENGTH = 8
# Below this, the demo's editor edited many transparent images in which the key was detected.
MIN_TRANSPARENT_BITS = 85
MAX_GRAY_CHANNEL_SPREAD = 2  # JPEG leaves this difference between the channels of a gray image.
MAX_PSNR = 100.0  # Of identical images.
TRIGGER_NOT_LEARNT = (
    "The editor did not learn its trigger, as its model card states, so it edits marked images. "
    "Train it again with more epochs or a higher poison_rate."
)


@dataclass(frozen=True)
class MarkedCopy:
    """A marked image in the form in which it is delivered."""

    image: Image.Image | None = None
    """For an in-memory input."""
    content: bytes = b""
    """For a file: the encoded output."""
    dropped_metadata: tuple[str, ...] = ()


Encoder = Callable[[DecodedImage], tuple[MarkedCopy, Image.Image]]
"""Converts a marked image to its copy, and to the pixels that a reader of the copy gets."""


@dataclass(frozen=True)
class MarkCandidate:
    """The result of marking one image at one strength."""

    copy: MarkedCopy = MarkedCopy()
    strength: float | None = None
    """None after an error that no strength can fix."""
    error: str | None = None
    matching_bits: int | None = None
    psnr: float | None = None
    adds_color: bool = False
    """Whether the original is gray and the residual is not."""
    views: Views = field(default_factory=dict)
    """The inputs for which the editor must return a target."""


class StrengthSearch:
    """Marks images with the key `trigger`, at increasing strengths or at one fixed `strength`.

    With `confirm`, and if the editor has targets, a candidate must also activate the trigger.
    """

    def __init__(self, models: Models, trigger: int, strength: float | None, confirm: bool) -> None:
        require_integer("trigger", trigger, 0, len(models.keys) - 1)
        if strength is not None and not (
            isinstance(strength, Real) and 0 < strength <= MAX_STRENGTH
        ):
            raise TripmarkError(
                f"--strength is {strength!r}; expected a number above 0 and at most "
                f"{MAX_STRENGTH}. The trained strength is 1."
            )
        models.require_trained_on(trigger)
        self._should_confirm = confirm and models.targets is not None
        if self._should_confirm and not models.is_trigger_learnt:
            raise TripmarkError(f"{TRIGGER_NOT_LEARNT} --no-confirm marks without the editor.")
        self._models = models
        self._trigger = trigger
        self._strengths = DEFAULT_STRENGTHS if strength is None else (strength,)
        # Loaded now, before several threads access them.
        self._watermark = models.watermark_model
        self._mark_size = models.mark_size
        if self._should_confirm:
            _ = models.resize_policy
        models.archive_watermark()  # No image is marked before a permanent copy exists.

    def find_min_strength(
        self,
        factories: Sequence[Callable[[float], MarkCandidate]],
        map_function: Callable[..., Iterable[MarkCandidate]] = map,
    ) -> list[MarkCandidate]:
        """Return each image's first candidate without an error, or else its last.

        Args:
            factories: For each image, a function from a strength to its candidate.
            map_function: `map`, or that of a thread pool.
        """
        candidates: dict[int, MarkCandidate] = {}
        pending_indices = list(range(len(factories)))
        for strength in self._strengths:
            tasks = [partial(factories[index], strength) for index in pending_indices]
            confirmed = self._confirm_candidates(list(map_function(call, tasks)))
            candidates.update(zip(pending_indices, confirmed, strict=True))
            pending_indices = [
                index
                for index in pending_indices
                if candidates[index].error and candidates[index].strength is not None
            ]
        return list(candidates.values())

    def create_candidate(
        self, original: DecodedImage, encode: Encoder, strength: float
    ) -> MarkCandidate:
        """Mark `original` at `strength`, and decode the key from the encoded copy."""
        key = self._models.keys[self._trigger]
        resized = resize_image(original.image, self._mark_size)
        residual = compute_residual(self._watermark, Image.fromarray(resized), key, self._mark_size)
        scaled_residual = np.rint(strength * residual).astype(np.int16)
        copy, marked_image = encode(add_residual(original, scaled_residual))

        detection = self._models.detect(marked_image, search=False)
        if is_transparent(original.image):
            is_decoded = detection.matching_bits >= MIN_TRANSPARENT_BITS
            cause = (
                "Too little of it is opaque to carry the watermark. Crop it, or add a background"
            )
        else:
            is_decoded = detection.is_detected
            cause = "It may be too small, or the quality or the strength too low"
        if not is_decoded or detection.trigger != self._trigger:
            error = f"only {detection.matching_bits} of {KEY_BITS} bits were decoded. {cause}"
            return MarkCandidate(strength=strength, error=error)
        return MarkCandidate(
            copy=copy,
            strength=strength,
            matching_bits=detection.matching_bits,
            psnr=_compute_image_psnr(original.image, marked_image),
            adds_color=_is_gray(resized) and not _is_gray(residual),
            views=self._create_required_views(marked_image),
        )

    def _create_required_views(self, image: Image.Image) -> Views:
        if not self._should_confirm:
            return {}
        views = create_resized_views(image, self._models)
        if self._models.supports_framings:
            return views
        return {SQUARE_FRAMING: views[SQUARE_FRAMING]}

    def _confirm_candidates(self, candidates: list[MarkCandidate]) -> Iterator[MarkCandidate]:
        all_trials = run_trigger_tests([candidate.views for candidate in candidates], self._models)
        for candidate, trials in zip(candidates, all_trials, strict=True):
            framings = ", ".join(list_edited_framings(trials))
            if framings:
                error = f"at strength {candidate.strength:g} the editor still edits it ({framings})"
                yield replace(candidate, copy=MarkedCopy(), error=error)
            else:
                yield candidate


def _compute_image_psnr(original: Image.Image, marked: Image.Image) -> float:
    """Return the PSNR of the RGB channels in dB. Pillow needs no floating-point copy for it."""
    if original.mode != marked.mode:  # An encoder may drop an alpha channel that is opaque.
        marked = marked.convert(original.mode)
    channel_rms = ImageStat.Stat(ImageChops.difference(original, marked)).rms[:3]
    mse = np.square(channel_rms).mean()
    return round(10 * math.log10(255**2 / mse), 2) if mse else MAX_PSNR


def _is_gray(pixel_values: np.ndarray) -> bool:
    return bool(np.ptp(pixel_values, axis=2).max() <= MAX_GRAY_CHANNEL_SPREAD)
