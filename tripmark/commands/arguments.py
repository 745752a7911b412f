"""Validation of the arguments that the API's image functions share."""

import os
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tripmark.errors import TripmarkError
from tripmark.images.pixels import Pixels

MemoryImage = Image.Image | Pixels
"""A Pillow image, or a uint8 array of shape (height, width), or with 3 or 4 channels last."""
ImageInput = str | Path | MemoryImage


def is_single_input(value: object) -> bool:
    """Return whether `value` is one path or image. A 4-dimensional array is a list of images."""
    if isinstance(value, np.ndarray):
        return value.ndim != 4
    return isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable)


def list_inputs(name: str, value: Any) -> list[Path | Image.Image]:
    """Convert the argument `name`, one path or image or an iterable of them, to a list."""
    items = [value] if is_single_input(value) else value
    return [_convert_input(name, item) for item in items]


def _convert_input(name: str, value: object) -> Path | Image.Image:
    if isinstance(value, Image.Image):
        return value
    if not isinstance(value, np.ndarray):
        return to_path(name, value, expected="a path, a Pillow image, an array or a list of them")
    has_image_shape = value.ndim >= 2 and value.shape[2:] in ((), (3,), (4,)) and value.size > 0
    if value.dtype != np.uint8 or not has_image_shape:
        raise TripmarkError(
            f"{name} is a {value.dtype} array of shape {value.shape}; expected uint8 of shape "
            "(height, width), (height, width, 3) or (height, width, 4)."
        )
    return Image.fromarray(value)


def to_path(name: str, value: object, expected: str = "a path") -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TripmarkError(f"{name} is of type {type(value).__name__}; expected {expected}.")
    return Path(value)


def require_type(name: str, value: object, expected_type: type) -> None:
    if not isinstance(value, expected_type):
        raise TripmarkError(
            f"{name} is of type {type(value).__name__}; expected {expected_type.__name__}."
        )


def require_integer(name: str, value: Any, minimum: int, maximum: int) -> None:
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise TripmarkError(
            f"{name} is {value!r}; expected an integer from {minimum} to {maximum}."
        )


def require_number(name: str, value: Any, minimum: float, maximum: float) -> None:
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise TripmarkError(f"{name} is {value!r}; expected a number from {minimum} to {maximum}.")
