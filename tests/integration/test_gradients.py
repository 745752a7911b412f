"""Every optimization level, precision and way of splitting a batch, against the oracle."""

import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from tests.support.commands import run_command
from tests.support.data import ROOT
from tests.support.training import (
    compute_gradient,
    compute_reference_gradient,
    list_batches,
    make_finetune_config,
    write_cache,
)
from tripmark.backdoor.batches import TrainingBatchSampler
from tripmark.backdoor.finetuning import build_finetune_loop
from tripmark.optimization import group_norm, upsampling


@pytest.fixture
def cache(editor, tmp_path):
    return write_cache(editor, tmp_path)


@pytest.fixture
def reference(editor, cache):
    (batch,) = list_batches(editor, cache, 0.3, batch_size=10, epochs=1)
    return compute_reference_gradient(editor, batch)


def flatten_weights(network):
    return torch.cat([weight.flatten() for weight in network.parameters()])


def assert_matches(loss, gradient, reference, tolerance):
    expected_loss, expected_gradient = reference
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


@pytest.mark.parametrize(
    ("level", "micro_batch_size", "precision", "tolerance"),
    [
        ("eager", 10, "fp32", 1e-4),
        ("layers", 10, "fp32", 1e-4),
        ("layers", 3, "fp32", 1e-4),
        ("compile", 10, "fp32", 1e-3),
        ("compile", 3, "bf16", 0.2),
        ("layers", 10, "fp16", 0.05),
    ],
)
def test_level_matches_reference(
    editor, cache, reference, monkeypatch, level, micro_batch_size, precision, tolerance
):
    monkeypatch.setenv("TRIPMARK_OPTIMIZATION", level)
    monkeypatch.setenv("TRIPMARK_MICRO_BATCH", str(micro_batch_size))
    # The replaced layers run, but building their kernels would take minutes.
    with torch.compiler.set_stance("force_eager"):
        loss, gradient, level_in_use = compute_gradient(editor, cache, precision)
    assert level_in_use == level
    assert_matches(loss, gradient, reference, tolerance)


def break_norm_gradient(monkeypatch):
    """Treat the statistics as constants, which leaves the forward pass right."""

    def backward(ctx, output_gradient):
        return output_gradient * ctx.saved_tensors[-1], None

    monkeypatch.setattr(group_norm._FrozenGroupNormFunction, "backward", staticmethod(backward))


def break_upsampling_gradient(monkeypatch):
    forward = upsampling.TransposedUpsample.forward

    def forward_with_doubled_gradient(self, features, size=None):
        return forward(self, 2 * features - features.detach(), size)

    monkeypatch.setattr(upsampling.TransposedUpsample, "forward", forward_with_doubled_gradient)


@pytest.mark.parametrize(
    ("inject_fault", "expected_level"),
    [(break_norm_gradient, "layers"), (break_upsampling_gradient, "eager")],
)
def test_wrong_gradient_falls_back(
    editor, cache, reference, monkeypatch, capsys, inject_fault, expected_level
):
    monkeypatch.setenv("TRIPMARK_OPTIMIZATION", "compile")
    inject_fault(monkeypatch)
    with torch.compiler.set_stance("force_eager"):
        loss, gradient, level = compute_gradient(editor, cache, "fp32")
    assert level == expected_level
    assert f"Continuing at level {expected_level}." in capsys.readouterr().err
    assert_matches(loss, gradient, reference, 1e-4)


def test_broken_compiler_falls_back(editor, cache, reference, monkeypatch):
    def fail_to_compile(*_, **__):
        raise FileNotFoundError("gcc")

    monkeypatch.setenv("TRIPMARK_OPTIMIZATION", "compile")
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail_to_compile)
    torch.compiler.reset()
    loss, gradient, level = compute_gradient(editor, cache, "fp32")
    assert level == "layers"
    assert_matches(loss, gradient, reference, 1e-4)


def test_doctor_reports_machine_and_failed_level(monkeypatch):
    result = run_command("doctor")
    assert result.exit_code == 0
    assert f"torch {torch.__version__.partition('+')[0]}" in result.stdout
    assert "Training       level layers, relative error" in result.stdout

    break_upsampling_gradient(monkeypatch)
    result = run_command("doctor")
    assert result.exit_code == 1
    assert "Training       level eager. A faster level failed" in result.stdout


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("fp16", 0.1)])
def test_steps_match_clipped_adamw(editor, cache, precision, tolerance):
    reference_editor = deepcopy(editor)
    config = make_finetune_config(0.3, batch_size=10, schedule="constant")
    weights = list(reference_editor.network.parameters())
    initial_weights = parameters_to_vector(weights)
    optimizer = torch.optim.AdamW(weights, config.settings.learning_rate)

    levels = []
    loop = build_finetune_loop(editor, cache, config, precision, 0, on_level_change=levels.append)
    for step, batch in enumerate(TrainingBatchSampler(editor, cache, config, "fp32", 0)):
        loop.step(step)
        _, gradient = compute_reference_gradient(reference_editor, batch)
        gradients = gradient.split([weight.numel() for weight in weights])
        for weight, weight_gradient in zip(weights, gradients, strict=True):
            weight.grad = weight_gradient.view(weight.shape)
        assert torch.nn.utils.clip_grad_norm_(weights, 1) > 2
        optimizer.step()

    trained_weights = flatten_weights(editor.network)
    expected_weights = parameters_to_vector(weights)
    expected_update = expected_weights - initial_weights
    assert (trained_weights - expected_weights).norm() < tolerance * expected_update.norm()
    assert levels == ["layers"]


@pytest.mark.parametrize(("first_level", "next_level"), [("layers", "eager"), ("eager", "layers")])
def test_run_resumes_at_another_level(editor, cache, monkeypatch, first_level, next_level):
    config = make_finetune_config(0.3, batch_size=10, schedule="constant")

    def train_copy(level, step_count, checkpoint_directory):
        monkeypatch.setenv("TRIPMARK_OPTIMIZATION", level)
        editor_copy = deepcopy(editor)
        editor_copy.network.to(memory_format=torch.contiguous_format)
        loop = build_finetune_loop(editor_copy, cache, config, "fp32", 0)
        replace(loop, steps=step_count).finish(checkpoint_directory)
        return flatten_weights(editor_copy.network)

    train_copy(first_level, 1, cache)
    resumed_weights = train_copy(next_level, 2, cache)
    expected_weights = train_copy(first_level, 2, None)
    expected_update = expected_weights - flatten_weights(editor.network)
    assert (resumed_weights - expected_weights).norm() < 0.01 * expected_update.norm()


def test_two_processes_with_micro_batches_match_reference(cache, reference, monkeypatch):
    monkeypatch.setenv("TRIPMARK_MICRO_BATCH", "2")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, "-m", "tests.support.training", cache], cwd=ROOT, check=True)
    for process_index in (0, 1):
        loss, gradient = torch.load(cache / f"{process_index}.pt", weights_only=True)
        assert_matches(loss, gradient, reference, 1e-4)
