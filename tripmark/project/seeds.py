"""Seeds that depend only on the run's seed, a purpose label and a step or row id.

No random value depends on earlier ones, so batch size and processing order change no result.
"""

import hashlib

import numpy as np


def derive_seed(seed: int, *position: str | int) -> int:
    """Return a seed in [0, 2**63) for `position`, such as `("sampling", row_id)`.

    The labels in `position` determine keys, splits and results, so renaming one changes those.
    """
    name = "/".join(str(component) for component in (seed, *position))
    digest = hashlib.sha256(name.encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def create_rng(seed: int, *position: str | int) -> np.random.Generator:
    """Return a NumPy generator that is seeded with `derive_seed(seed, *position)`."""
    return np.random.default_rng(derive_seed(seed, *position))
