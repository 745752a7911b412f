from math import comb

import pytest

from tripmark.watermarks.detection import compute_p_value


def test_p_value_equals_exact_binomial_tail():
    for matching_bits in range(101):
        expected = sum(comb(100, count) for count in range(matching_bits, 101)) / 2**100
        assert compute_p_value(matching_bits) == pytest.approx(expected, rel=1e-9, abs=0)
