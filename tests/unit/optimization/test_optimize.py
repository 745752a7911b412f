"""The self-check and the fallback, on toy computations."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import CPU
from tripmark.errors import TripmarkError
from tripmark.optimization import levels
from tripmark.optimization.levels import OptimizationLevel, Workload, list_levels
from tripmark.optimization.optimize import OptimizedFunction
from tripmark.optimization.self_check import compute_relative_error

EAGER, LAYERS, GRAPH, COMPILE = OptimizationLevel
CUDA = torch.device("cuda")
ONES = torch.ones(3)


def create_function(implementations, buffers=()):
    """Create an optimized function from one implementation for each level."""
    return OptimizedFunction(
        "toy",
        lambda level: (implementations[level], None),
        sorted(implementations, reverse=True),
        tolerance=1e-3,
        device=CPU,
        buffers=list(buffers),
    )


def raise_compiler_error(_):
    raise RuntimeError("no compiler\nwith a long explanation")


@pytest.mark.parametrize(
    "faulty",
    [
        raise_compiler_error,
        lambda values: 1.01 * values.exp(),
        lambda values: math.nan * values,
        lambda values: (values.exp(), values),
    ],
)
def test_faulty_level_falls_back_with_one_line(faulty, capsys):
    function = create_function({EAGER: torch.exp, LAYERS: lambda x: math.e**x, GRAPH: faulty})
    for values in (ONES, 2 * ONES):
        torch.testing.assert_close(function(values), values.exp())

    assert function.level == LAYERS
    (line,) = capsys.readouterr().err.splitlines()
    assert "failed at optimization level graph" in line
    assert line.endswith("Continuing at level layers.")


def test_error_at_later_call_falls_back():
    def fail_for_new_shape(values):
        return values.exp() if len(values) == 3 else raise_compiler_error(values)

    function = create_function({EAGER: torch.exp, GRAPH: fail_for_new_shape})
    function(ONES)
    assert function.level == GRAPH
    assert function(torch.zeros(2)).tolist() == [1, 1]
    assert function.level == EAGER


def test_error_of_eager_path_is_raised_and_keeps_level():
    function = create_function({EAGER: ONES.add, LAYERS: ONES.add})
    for _ in range(2):
        with pytest.raises(RuntimeError, match="must match"):
            function(torch.ones(2))
        function(ONES)
        assert function.level == LAYERS


def test_out_of_memory_lowers_level_only_at_smallest_micro_batch(monkeypatch):
    def run_out_of_memory(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    function = create_function({EAGER: torch.exp, GRAPH: run_out_of_memory})
    monkeypatch.setattr("tripmark.project.environment._selected_micro_batch_sizes", [2])
    with pytest.raises(torch.OutOfMemoryError):
        function(ONES)

    monkeypatch.setattr("tripmark.project.environment._selected_micro_batch_sizes", [1])
    assert function(ONES).equal(ONES.exp())
    assert function.level == EAGER


def test_self_check_changes_no_random_draw_or_buffer():
    call_count = torch.zeros(())

    def add_noise(values):
        call_count.add_(1)
        return values + torch.rand(3)

    implementations = {EAGER: add_noise, LAYERS: add_noise, GRAPH: lambda x: -add_noise(x)}
    function = create_function(implementations, [call_count])
    torch.manual_seed(0)
    expected = [ONES + torch.rand(3), ONES + torch.rand(3), torch.rand(3)]
    torch.manual_seed(0)
    torch.testing.assert_close([function(ONES), function(ONES), torch.rand(3)], expected)
    assert function.level == LAYERS
    assert call_count == 2


def test_overflow_postpones_self_check():
    function = create_function({EAGER: torch.exp, GRAPH: torch.neg})
    assert function(1000 * ONES).isinf().all()
    assert function.level == GRAPH
    assert function(ONES).equal(ONES.exp())
    assert function.level == EAGER


def test_wrong_gradient_of_small_layer_exceeds_bf16_tolerance():
    expected = [torch.ones(100_000), torch.ones(10)]
    actual = [torch.ones(100_000), torch.zeros(10)]
    assert compute_relative_error([actual], [expected]) > 0.2


@given(scale=st.floats(0.5, 2), magnitude=st.floats(1e-6, 1e6))
def test_relative_error_of_scaled_output_is_its_scale(scale, magnitude):
    expected = [magnitude * torch.arange(5.0), magnitude * torch.ones(2, 3)]
    actual = [scale * tensor for tensor in expected]
    error = compute_relative_error([[ONES], actual], [[ONES], expected])
    assert error == pytest.approx(abs(scale - 1), abs=1e-5)


@pytest.mark.parametrize(
    ("device", "variables", "has_compiler", "expected"),
    [
        (CPU, {}, True, [LAYERS, EAGER]),
        (CPU, {"TRIPMARK_COMPILE": "1"}, True, [COMPILE, LAYERS, EAGER]),
        (CUDA, {}, True, [COMPILE, GRAPH, LAYERS, EAGER]),
        (CUDA, {}, False, [GRAPH, LAYERS, EAGER]),
        (CUDA, {"TRIPMARK_COMPILE": "0"}, True, [GRAPH, LAYERS, EAGER]),
        (CUDA, {"TRIPMARK_OPTIMIZATION": "Layers"}, True, [LAYERS, EAGER]),
        (CUDA, {"TRIPMARK_OPTIMIZATION": "eager", "TRIPMARK_COMPILE": "1"}, True, [EAGER]),
    ],
)
def test_levels_follow_device_and_environment(
    monkeypatch, device, variables, has_compiler, expected
):
    monkeypatch.setattr(levels, "has_compiler", lambda: has_compiler)
    monkeypatch.setattr(levels, "is_pre_ampere_gpu", lambda _: False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert list_levels(device, Workload(use_cuda_graph=True)) == expected


@pytest.mark.parametrize("name", ["TRIPMARK_OPTIMIZATION", "TRIPMARK_COMPILE"])
def test_invalid_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "fast")
    with pytest.raises(TripmarkError, match=f"{name}=fast: expected"):
        list_levels(CPU, Workload())
