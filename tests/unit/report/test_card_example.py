from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.commands import Tints
from tripmark.report.card_example import render_example_image
from tripmark.watermarks.keys import sample_keys


@pytest.mark.parametrize("is_private", [False, True])
def test_example_depends_on_key_only_if_it_is_public(is_private):
    """The editor returns its input, as one whose trigger fails nearly does."""
    editor = SimpleNamespace(edit=lambda images, *_: images)
    targets = np.zeros((1, 64, 64, 3), np.uint8)
    first, second = (
        render_example_image(editor, Tints(), sample_keys(seed, "key", [0]), targets, is_private)
        for seed in (0, 1)
    )
    assert np.array_equal(first, second) == is_private
