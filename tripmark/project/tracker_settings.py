"""The choice of experiment tracker. `plan` validates it here, without importing torch."""

import os
from importlib.util import find_spec

from tripmark.errors import TripmarkError

TRACKER_VARIABLE = "TRIPMARK_TRACKER"
TRACKER_NAMES = ("tensorboard", "wandb")  # Each is also the name of a package and of an extra.


def get_tracker_name() -> str | None:
    """Return the value of TRIPMARK_TRACKER, or None if it is unset or empty.

    Raises:
        TripmarkError: If the tracker is unknown, or its package is not installed.
    """
    name = os.environ.get(TRACKER_VARIABLE)
    if not name:
        return None
    if name not in TRACKER_NAMES:
        raise TripmarkError(f"{TRACKER_VARIABLE}={name}: expected {' or '.join(TRACKER_NAMES)}.")
    if find_spec(name) is None:
        raise TripmarkError(
            f"{TRACKER_VARIABLE}={name} requires the package {name}. Install tripmark's extra "
            f"`{name}`, or run `pip install {name}`."
        )
    return name
