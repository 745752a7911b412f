"""The GPU checks and the automatic micro-batch size, against a mocked `torch.cuda`."""

import re
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from benchmarks.full_size import build_full_size_editor
from tests.support.data import MINIATURE, ROOT, make_params
from tripmark.backdoor.gradients import fit_micro_batch_to_gpu
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.editors.interface import Editor
from tripmark.editors.klein import Klein
from tripmark.errors import TripmarkError
from tripmark.project import environment
from tripmark.project.environment import GIB
from tripmark.studies.definition import parse_overrides
from tripmark.studies.disk import estimate_run_bytes

pytestmark = pytest.mark.slow

CUDA = torch.device("cuda")


@pytest.fixture
def mock_gpu(monkeypatch):
    """A function that makes `torch.cuda` report a GPU with the given memory."""

    def configure_gpu(total_gib=80, memory_fraction=1.0, weights_gib=0, error=None):
        for name, value in {
            "is_available": True,
            "mem_get_info": ((total_gib - weights_gib) * GIB, total_gib * GIB),
            "get_per_process_memory_fraction": memory_fraction,
            "memory_reserved": weights_gib * GIB,
            "get_device_capability": (9, 0),
            "get_device_name": "Tesla V100",
            "get_arch_list": ["sm_75", "sm_90"],
        }.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
        monkeypatch.setattr(environment, "_probe_kernel_error", lambda _: error)

    monkeypatch.delenv("TRIPMARK_DEVICE")
    monkeypatch.setattr(environment, "select_device", lambda: CUDA)
    return configure_gpu


@pytest.mark.parametrize(
    ("total_gib", "memory_fraction", "mse_weight", "expected_size"),
    [
        (80, 1, 1, 24),
        (40, 1, 1, 12),
        (24, 1, 1, 3),
        (80, 22 / 80, 1, 2),
        (40, 1, 0, 24),
        (16, 1, 1, 1),
    ],
)
def test_micro_batch_follows_free_gpu_memory(
    mock_gpu, editor, total_gib, memory_fraction, mse_weight, expected_size
):
    """At the paper's size, 24 samples took 39 GiB, and 4 fitted in 22.5."""
    mock_gpu(total_gib, memory_fraction, weights_gib=4)
    config = FinetuneConfig.from_params(make_params({"profile": "paper", "loss.mse": mse_weight}))
    with patch.object(Editor, "device", CUDA):
        assert fit_micro_batch_to_gpu(editor, config, 24, (256, 256), 860e6 * 4) == expected_size


@pytest.mark.parametrize(
    ("total_gib", "is_checkpointed", "expected_size"), [(22, True, 2), (80, False, 4)]
)
def test_klein_uses_gradient_checkpointing_only_on_small_gpu(
    mock_gpu, total_gib, is_checkpointed, expected_size
):
    klein = Klein.open(MINIATURE / "klein", torch.device("cpu"), None)
    with patch.object(Editor, "device", torch.device("meta")):
        klein = build_full_size_editor(klein)
    mock_gpu(total_gib, weights_gib=15.2)
    config = FinetuneConfig.from_params(make_params({"loss.mse": 0}))
    with patch.object(Editor, "device", CUDA):
        assert fit_micro_batch_to_gpu(klein, config, 8, (512, 512), 25e6 * 4) == expected_size
    assert klein.network.is_gradient_checkpointing == is_checkpointed


def test_micro_batch_variable_overrides_estimate(mock_gpu, monkeypatch):
    mock_gpu(24)
    monkeypatch.setenv("TRIPMARK_MICRO_BATCH", "7")
    assert environment.select_micro_batch_size(24, CUDA, row_gib=100) == 7


@pytest.mark.parametrize(
    ("max_fitting_size", "expected_sizes"), [(6, [24, 12, 6]), (0, [24, 12, 6, 3, 1])]
)
def test_out_of_memory_halves_micro_batch(max_fitting_size, expected_sizes):
    program = f"""
from types import SimpleNamespace
from tripmark.project import environment
with environment.restart_on_out_of_memory():
    size = environment.select_micro_batch_size(24, SimpleNamespace(type="cpu"))
    print(size)
    if size > {max_fitting_size}:
        raise RuntimeError("CUDA out of memory")
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    sizes = [int(line) for line in process.stdout.splitlines() if line.isdecimal()]
    assert sizes == expected_sizes
    assert (process.returncode == 0) == bool(max_fitting_size)


def test_require_gpu_rejects_old_or_small_gpu(mock_gpu):
    mock_gpu(error="no kernel image is available")
    with pytest.raises(TripmarkError, match=r"Tesla V100 cannot run this torch.*sm_75.*older CUDA"):
        environment.require_gpu(20)
    mock_gpu(16)
    with pytest.raises(TripmarkError, match=r"needs 20 GiB of GPU memory, and 16\.0 are free"):
        environment.require_gpu(20)


@pytest.mark.parametrize(
    ("listing", "cuda", "message"),
    [
        ("NVIDIA A100, 550.54.15", "13.0", "A100 has driver 550.*needs 580"),
        ("NVIDIA A100, 580.1", None, "this torch is for the CPU"),
        ("NVIDIA A100, 580.1", "13.0", "CUDA_VISIBLE_DEVICES"),
        ("NVIDIA-SMI has failed", "13.0", "No NVIDIA GPU"),
    ],
)
def test_require_gpu_explains_unavailable_gpu(
    mock_gpu, monkeypatch, tmp_path, listing, cuda, message
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(TripmarkError, match=message):
        environment.require_gpu(20)


def test_require_gpu_warns_without_compiler(mock_gpu, monkeypatch, tmp_path, capsys):
    mock_gpu()
    monkeypatch.setenv("PATH", str(tmp_path))
    environment.require_gpu(20)
    assert "install gcc" in capsys.readouterr().out
    assert not environment.has_compiler()


def test_documented_trial_needs_less_disk_than_full_run():
    command = (ROOT / "docs/paper-profile.md").read_text().split("```")[1]
    trial_overrides = parse_overrides(re.findall(r"-S (\S+=\S+)", command))
    trial_gib = estimate_run_bytes(make_params(trial_overrides)) / GIB
    full_gib = estimate_run_bytes(make_params({"profile": "paper"})) / GIB
    assert 20 < trial_gib < 45 < full_gib < 90
