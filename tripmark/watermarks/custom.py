"""A user's own watermark, named by its import path."""

import hashlib
import inspect
from pathlib import Path
from typing import Any

import numpy as np

from tripmark.errors import TripmarkError
from tripmark.images.pixels import Pixels
from tripmark.project import paths
from tripmark.project.schema import CustomSettings
from tripmark.project.user_files import import_custom
from tripmark.watermarks.custom_files import CodeDirectory
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import KEY_BITS, Keys


class Custom(Watermark):
    """Wraps the user's class, and validates the shape and dtype of each result.

    Args:
        source: The class, as `module:name`.
        options: Keyword arguments of its constructor.
        code_sha256: If given, the expected hash of the class's file.
        code_directory: The project or bundle with its code and data. By default, this project.
    """

    def __init__(
        self,
        source: str,
        options: dict[str, Any],
        code_sha256: str = "",
        code_directory: Path | None = None,
    ) -> None:
        self._code = CodeDirectory(code_directory or paths.find_project_root(), source)
        with self._code.enter_directory():
            user_class = import_custom(source)
            if not (isinstance(user_class, type) and issubclass(user_class, Watermark)):
                raise TripmarkError(
                    f"{source} is not a subclass of {Watermark.__module__}.Watermark."
                )
            # Changed code could embed a residual that the editor was not trained on.
            code = Path(inspect.getfile(user_class)).read_bytes()
            actual_sha256 = hashlib.sha256(code).hexdigest()
            if code_sha256 not in ("", actual_sha256):
                raise TripmarkError(f"{source} has changed. Run `dvc repro`.")
            self._watermark = user_class(**self._code.resolve_options(options))
        self.config = {"source": source, "options": options, "code_sha256": actual_sha256}

    @classmethod
    def from_settings(cls, settings: CustomSettings, _: int) -> "Custom":
        return cls(settings.source, settings.options)

    def mark(self, images: Pixels, keys: Keys) -> Pixels:
        with self._code.enter_directory():
            marked_images = self._watermark.mark(images.copy(), keys)
        return self._validate_result("mark", marked_images, images.shape, np.uint8)

    def read(self, images: Pixels) -> Keys:
        with self._code.enter_directory():
            bits = self._watermark.read(images)
        return self._validate_result("read", bits, (len(images), KEY_BITS), np.bool_)

    def _validate_result(
        self, method_name: str, result: Any, shape: tuple[int, ...], dtype: type
    ) -> Any:
        result = np.asarray(result)
        if result.shape != shape or result.dtype != dtype:
            raise TripmarkError(
                f"{self.config['source']}.{method_name} returned {result.dtype} of shape "
                f"{result.shape}; it should return {np.dtype(dtype)} of shape {shape}."
            )
        return result
