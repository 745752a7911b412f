import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tripmark.training.optimizers import Muon, orthogonalize


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 0.003), (torch.float16, 0.03), (torch.bfloat16, 0.2)]
)
@given(shape=st.sampled_from([(32, 288), (72, 16), (24, 24)]), decay_exponent=st.floats(0, 2))
def test_orthogonalize_applies_polynomial_to_singular_values(
    dtype, tolerance, shape, decay_exponent
):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    singular_values = torch.arange(1.0, min(shape) + 1) ** -decay_exponent
    actual = orthogonalize((1e-4 * left * singular_values @ right)[None], dtype)[0]
    singular_values /= singular_values.norm()
    for _ in range(5):
        singular_values = (
            3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
        )
    assert (actual - left * singular_values @ right).norm() < tolerance * singular_values.norm()


def test_muon_matches_torch_muon():
    torch.manual_seed(0)
    shapes = [(16, 40), (24, 8), (16, 40)]
    actual_weights = [torch.zeros(shape) for shape in shapes]
    expected_weights = [torch.zeros(shape) for shape in shapes]
    optimizers = (
        Muon(actual_weights, 0.01),
        torch.optim.Muon(
            expected_weights, lr=0.01, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"
        ),
    )
    for _ in range(3):
        for actual, expected in zip(actual_weights, expected_weights, strict=True):
            actual.grad = expected.grad = torch.randn(actual.shape)
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected in zip(actual_weights, expected_weights, strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()
