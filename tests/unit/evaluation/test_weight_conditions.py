from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from tripmark.evaluation.registry import WEIGHT_CONDITIONS
from tripmark.evaluation.weight_conditions import (
    add_random_lora,
    apply_weight_condition,
    round_to_fp8,
    round_to_int8,
)

GENERATORS = st.integers(0, 2**32).map(lambda seed: torch.Generator().manual_seed(seed))


def list_e4m3_values():
    """List the finite numbers with 4 exponent bits (bias 7) and 3 mantissa bits."""
    subnormals = [mantissa / 8 * 2.0**-6 for mantissa in range(8)]
    normals = [(1 + m / 8) * 2.0 ** (exponent - 7) for exponent in range(1, 16) for m in range(8)]
    magnitudes = np.array(subnormals + normals[:-1])  # The last bit pattern is NaN.
    return np.concatenate([-magnitudes, magnitudes])


@given(GENERATORS)
def test_int8_rounding_matches_torch_fake_quantization(generator):
    channel_stds = torch.logspace(-3, 0, 4).view(4, 1, 1, 1)
    weight = torch.randn(4, 3, 2, 2, generator=generator) * channel_stds
    scales = weight.abs().amax(dim=(1, 2, 3)) / 127
    zero_points = torch.zeros(4, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(weight, scales, zero_points, 0, -127, 127)
    torch.testing.assert_close(round_to_int8(weight), expected)


def test_int8_rounding_preserves_zero_channel():
    assert round_to_int8(torch.zeros(2, 3)).eq(0).all()


@given(GENERATORS)
def test_fp8_rounding_selects_nearest_e4m3_value(generator):
    weight = torch.randn(100, generator=generator) * torch.logspace(-4, 4, 100)
    values = list_e4m3_values()
    expected = values[np.abs(weight.numpy()[:, None] - values).argmin(axis=1)]
    np.testing.assert_equal(round_to_fp8(weight).numpy(), expected)


@given(GENERATORS)
def test_random_lora_has_rank_16_at_five_percent_of_norm(generator):
    weight = torch.randn(40, 24, generator=generator)
    update = add_random_lora(weight, generator) - weight
    assert np.linalg.matrix_rank(update.numpy(), tol=1e-5) == 16
    assert (update.norm() / weight.norm()).item() == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize("condition", WEIGHT_CONDITIONS)
def test_weight_condition_changes_only_base_weights_in_place(condition):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32))
    inject_adapter_in_model(LoraConfig(target_modules=["0"], init_lora_weights=False), network)
    original = deepcopy(network)
    addresses = [weight.data_ptr() for weight in network.parameters()]

    apply_weight_condition(network, condition, seed=0)
    changed_names = [
        name
        for name, weight in network.named_parameters()
        if not weight.equal(original.get_parameter(name))
    ]
    assert changed_names == ["0.base_layer.weight", "2.weight"]
    assert [weight.data_ptr() for weight in network.parameters()] == addresses

    apply_weight_condition(original, condition, seed=0)
    torch.testing.assert_close(original.state_dict(), network.state_dict(), rtol=0, atol=0)
