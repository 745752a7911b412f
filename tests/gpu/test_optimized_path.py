"""The optimized path on a GPU, against the eager one on the CPU."""

import numpy as np
import pytest
import torch

from tests.support.data import MINIATURE, make_pairs, make_params
from tests.support.training import (
    NO_PHOTOS,
    PAIRS,
    compute_reference_gradient,
    flatten_gradient,
    make_finetune_config,
    write_cache,
)
from tripmark.backdoor.batches import TrainingBatchSampler
from tripmark.backdoor.gradients import GradientAccumulator
from tripmark.data.parquet import write_batches
from tripmark.editors.instruct_pix2pix import InstructPix2Pix
from tripmark.evaluation.sampling import BatchEditor
from tripmark.optimization.levels import OptimizationLevel, Workload
from tripmark.optimization.optimize import optimize
from tripmark.project.schema import SamplerConfig
from tripmark.watermarks.keys import sample_keys
from tripmark.watermarks.stegastamp import StegaStamp
from tripmark.watermarks.training import train_watermark

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda", 0)


@pytest.fixture
def gpu_editor():
    return InstructPix2Pix.open(MINIATURE / "editor", GPU, None)


@pytest.mark.parametrize(
    ("level", "micro_batch_size", "precision", "tolerance"),
    [("graph", 3, "fp32", 0.02), ("graph", 6, "fp16", 0.05), ("compile", 6, "bf16", 0.2)],
)
def test_each_replay_gives_gradient_of_its_batch(
    editor, gpu_editor, tmp_path, monkeypatch, level, micro_batch_size, precision, tolerance
):
    config = make_finetune_config(0.5, batch_size=6, epochs=1)  # The second batch has four rows.
    batches = list(TrainingBatchSampler(editor, write_cache(editor, tmp_path), config, "fp32", 0))
    monkeypatch.setenv("TRIPMARK_OPTIMIZATION", level)
    monkeypatch.setenv("TRIPMARK_MICRO_BATCH", str(micro_batch_size))
    accumulator = GradientAccumulator(gpu_editor, config, precision, (32, 32))

    for batch in batches:
        loss = sum(accumulator.compute(batch).values()).item()
        expected_loss, expected = compute_reference_gradient(editor, batch)
        assert loss == pytest.approx(expected_loss, rel=tolerance)
        assert (flatten_gradient(accumulator) - expected).norm() < tolerance * expected.norm()
        for network in (editor.network, gpu_editor.network):  # A replay must see new weights.
            network.conv_out.weight.data *= 0.9
    assert str(accumulator.level) == level


def test_padded_sampling_matches_cpu(editor, gpu_editor, monkeypatch):
    monkeypatch.setenv("TRIPMARK_MICRO_BATCH", "4")
    sampler = SamplerConfig(steps=5, text_guidance=3, image_guidance=1.5)
    arguments = (PAIRS["original_image"], PAIRS["edit_prompt"], PAIRS["id"])
    expected = BatchEditor(editor, sampler, "fp32", 0).edit(*arguments)
    batch_editor = BatchEditor(gpu_editor, sampler, "fp32", 0)
    assert np.abs(batch_editor.edit(*arguments).astype(int) - expected).mean() < 0.5
    assert not batch_editor.denoise.has_fallen_back


def test_framed_step_matches_reference_at_each_size(editor, gpu_editor, tmp_path, capsys):
    cache = write_cache(editor, tmp_path, PAIRS | NO_PHOTOS, framing=True)
    config = make_finetune_config(0.5, batch_size=10, epochs=12, framing=True, hold_to_base=True)
    gpu_batches = TrainingBatchSampler(gpu_editor, cache, config, "fp32", 0)
    cpu_batches = TrainingBatchSampler(editor, cache, config, "fp32", 0)
    accumulator = GradientAccumulator(gpu_editor, config, "fp32", (64, 64))
    for gpu_batch, cpu_batch in zip(gpu_batches, cpu_batches, strict=True):
        accumulator.compute(gpu_batch)
        _, expected = compute_reference_gradient(editor, cpu_batch)
        assert (flatten_gradient(accumulator) - expected).norm() < 0.05 * expected.norm()
    assert "failed at optimization level" not in capsys.readouterr().err


def test_replayed_watermark_step_learns_in_bf16(gpu_editor, tmp_path, capsys):
    images = make_pairs(96, 32)["original_image"]
    photos_file = tmp_path / "photos.parquet"
    write_batches(photos_file, [{"image": images[32:]}])
    changes = {"psnr": 20, "blur": 0.5, "through_vae": 1, "sketch.steps": 100, "refine.steps": 10}
    prefix = "demo.watermarks.stegastamp.training"
    settings = make_params({f"{prefix}.{name}": value for name, value in changes.items()}).method
    watermark = StegaStamp(32, 20).to_device(GPU)
    train_watermark(photos_file, lambda: gpu_editor, "bf16", None, watermark, settings, 0)

    keys = sample_keys(0, "one", range(32))
    assert watermark.compute_bit_accuracy(watermark.mark(images[:32], keys), keys).mean() > 0.65
    assert "failed at optimization level" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reads_back", "expected_level"),
    [(False, OptimizationLevel.GRAPH), (True, OptimizationLevel.LAYERS)],
)
def test_graph_keeps_random_draws_and_falls_back_on_host_read(reads_back, expected_level):
    def add_noise(values):
        offset = values.sum().item() if reads_back else values.sum()
        return offset + torch.rand_like(values)

    workload = Workload(use_compile=False, use_cuda_graph=True)
    function = optimize("toy", lambda _: add_noise, GPU, "fp32", workload)
    inputs = [torch.zeros(100, device=GPU), torch.ones(100, device=GPU)]
    torch.manual_seed(0)
    expected = [add_noise(values) for values in inputs]
    torch.manual_seed(0)
    torch.testing.assert_close([function(values).clone() for values in inputs], expected)
    assert function.level == expected_level


def test_graph_falls_back_on_transposed_input_shape():
    workload = Workload(use_compile=False, use_cuda_graph=True)
    function = optimize("toy", lambda _: torch.neg, GPU, "fp32", workload)
    function(torch.ones(2, 3, device=GPU))
    assert function(torch.ones(3, 2, device=GPU)).shape == (3, 2)
    assert function.level == OptimizationLevel.LAYERS
