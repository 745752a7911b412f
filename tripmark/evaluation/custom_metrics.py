"""Loading and calling the functions of `custom.metrics`. This module does not import torch."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tripmark.data.parquet import Batch
from tripmark.errors import TripmarkError
from tripmark.images.pixels import Pixels
from tripmark.project.schema import Extensions
from tripmark.project.user_files import import_custom

MetricFunction = Callable[[Pixels, Batch], ArrayLike]
"""(outputs, test pairs) -> one number for each output, or NaN where the metric does not apply."""


def load_custom_metrics(custom: Extensions) -> dict[str, MetricFunction]:
    """Import the function of each entry of `custom.metrics`."""
    return {name: import_custom(extension.source) for name, extension in custom.metrics.items()}


def apply_custom_metric(
    name: str, function: MetricFunction, outputs: Pixels, pairs: Batch
) -> NDArray[np.float64]:
    """Call `function` on copies of its arguments, and validate its result.

    Args:
        name: The metric's key in `custom.metrics`, for error messages.
        function: The user's function.
        outputs: The editor's outputs, uint8 of shape (n, height, width, 3).
        pairs: The n test pairs.

    Returns:
        The values, of shape (n,).
    """
    result = function(outputs.copy(), deepcopy(pairs))
    expectation = (
        f"custom.metrics.{name} should return one number for each of {len(outputs)} images"
    )
    try:
        values = np.asarray(result, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TripmarkError(f"{expectation}: {error}") from None
    if values.shape != (len(outputs),):
        raise TripmarkError(f"{expectation}, but returned shape {values.shape}.")
    if np.isinf(values).any():
        raise TripmarkError(f"{expectation}, but returned infinity. Use NaN to skip an image.")
    return values
