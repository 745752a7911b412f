"""Detecting the current watermark, or any that the project has kept."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from PIL import Image

from tripmark.commands.models import Models
from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.watermarks.archive import compute_bundle_name, list_archived_bundles
from tripmark.watermarks.detection import Detection
from tripmark.watermarks.keys import compute_fingerprints, list_key_fingerprints


@dataclass(frozen=True)
class WatermarkMatch:
    detection: Detection
    bundle: Path | None = None
    """The kept watermark that was found, if it is not the current one."""
    is_trained: bool | None = None
    """Whether the editor was trained on the watermark and key that were found. None if unknown."""


class WatermarkDetector:
    """Tests `models`' watermark first, and loads the kept ones when an image does not match it.

    Kept watermarks are not searched if `models` names a watermark or an export.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self._bundles: list[Path] = []
        if models.watermark is None and models.export is None:
            self._bundles = list_archived_bundles(paths.find_project_root())
        if models.key is not None:
            fingerprints = set(compute_fingerprints(models.keys))
            self._bundles = [
                bundle
                for bundle in self._bundles
                if fingerprints.intersection(list_key_fingerprints(bundle / paths.KEYS.name))
            ]
        self._has_current = True
        try:
            _load_detection_models(models)
        except TripmarkError as error:
            self._has_current = False
            if not self._archived_models:
                raise
            print(f"WARNING: Only kept watermarks are searched. {error}", file=sys.stderr)

    def detect(self, image: Image.Image) -> WatermarkMatch:
        """Return the first watermark that is found, or else the first one's negative result."""
        misses = []
        for bundle, models in self._iter_candidates():
            detection = models.detect(image)
            if detection.is_detected:
                is_trained = models.is_trained_on(detection.trigger)
                if is_trained is None and bundle is not None and self._has_current:
                    is_trained = False  # An editor without a record belongs to the current run.
                return WatermarkMatch(detection, bundle, is_trained)
            misses.append(detection)
        return WatermarkMatch(misses[0])

    def _iter_candidates(self) -> Iterator[tuple[Path | None, Models]]:
        if self._has_current:
            yield None, self._models
        yield from self._archived_models.items()

    @cached_property
    def _archived_models(self) -> dict[Path, Models]:
        current_name = None
        if self._has_current and self._bundles:
            current = self._models
            current_name = compute_bundle_name(
                current.watermark_directory, current.keys_file, current.mark_size[0]
            )
        archived_models = {}
        for bundle in self._bundles:
            if bundle.name == current_name:
                continue
            models = replace(self._models, watermark=bundle)
            try:
                _load_detection_models(models)
            except Exception as error:  # A custom watermark's code may raise any type.
                print(f"WARNING: {bundle} is not searched: {error}", file=sys.stderr)
            else:
                archived_models[bundle] = models
        return archived_models


def _load_detection_models(models: Models) -> None:
    for name in ("keys", "watermark_model", "mark_size"):
        getattr(models, name)
