import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import DDIMScheduler
from hypothesis import given
from hypothesis import strategies as st

from tests.support.audit import IMAGES, PAIRS, make_color_residual
from tests.support.data import CPU
from tripmark.audit import scan
from tripmark.audit.inputs import iter_watermark_estimates
from tripmark.audit.removal import BlindEstimator, Regenerator, denoise_images, estimate_from_pairs
from tripmark.audit.retraining import retrain
from tripmark.data.parquet import write_batches
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.metrics import compute_psnr
from tripmark.images.pixels import round_to_pixels
from tripmark.images.tensors import create_generator, to_pixels, to_tensor
from tripmark.project.schema import Retraining
from tripmark.report.audit import AuditReport

pytestmark = pytest.mark.slow


def compute_correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


@given(st.integers(0, 2**32))
def test_estimators_recover_planted_residual(seed):
    residual = make_color_residual(seed)
    marked = round_to_pixels(IMAGES[:60] + residual)
    assert compute_correlation(estimate_from_pairs(marked[:5], IMAGES[:5]), residual) > 0.97
    blind = BlindEstimator(IMAGES[60:]).estimate(marked)
    unfiltered = marked.mean(0) - IMAGES[60:].mean(0)
    assert compute_correlation(blind, residual) > 0.75
    assert np.square(blind - residual).mean() < 0.5 * np.square(unfiltered - residual).mean()


def test_watermark_estimates_use_available_rows_of_each_trigger():
    gray = np.full((4, 2, 2, 3), 100, np.uint8)
    known_rows = {
        "trigger": [0, 1, 0, 1],
        "original_image": gray,
        "marked_image": gray + np.uint8([1, 10, 3, 30]).reshape(-1, 1, 1, 1),
    }
    estimates = iter_watermark_estimates({"trigger": [1, 0]}, known_rows, gray, [1, 10, 100])
    paired = {
        image_count: residuals[:, 0, 0, 0].tolist()
        for method, image_count, residuals in estimates
        if method == "paired"
    }
    assert paired == {1: [10, 1], 2: [20, 2]}


def test_denoising_removes_noise():
    noisy = round_to_pixels(IMAGES[:4] + np.random.default_rng(0).normal(0, 25, IMAGES[:4].shape))
    denoised_psnrs = compute_psnr(denoise_images(noisy, 0.1), IMAGES[:4])
    assert (denoised_psnrs > compute_psnr(noisy, IMAGES[:4]) + 2).all()


@torch.no_grad()
@pytest.mark.parametrize("timestep", [0, 200])
def test_regeneration_agrees_with_diffusers_ddim(editor, timestep):
    scale = editor.pipeline.vae.config.scaling_factor
    ddim = DDIMScheduler.from_config(
        editor.pipeline.scheduler.config, clip_sample=False, set_alpha_to_one=False
    )
    latents = editor.pipeline.vae.encode(to_tensor(IMAGES[:2], CPU)).latent_dist.mode() * scale
    if timestep:
        ddim.set_timesteps(25)  # Steps of 40.
        noise = torch.randn(latents.shape, generator=create_generator(0, "regeneration", timestep))
        noisy = ddim.add_noise(latents, noise, torch.tensor(timestep))
        tokens = editor.pipeline.tokenizer(
            ["", ""], padding="max_length", return_tensors="pt"
        ).input_ids
        for current_timestep in range(timestep, 0, -40):
            inputs = torch.cat([noisy, 0 * noisy], dim=1)
            predicted = editor.network(
                inputs, current_timestep, editor.pipeline.text_encoder(tokens)[0]
            ).sample
            noisy, latents = ddim.step(predicted, current_timestep, noisy, return_dict=False)
    expected = to_pixels(editor.pipeline.vae.decode(latents / scale).sample)
    actual = Regenerator(editor, "fp32", 0).regenerate_with_diffusion(IMAGES[:2], timestep)
    assert np.abs(actual - expected.astype(int)).max() <= 1


def test_retrain_yields_each_listed_step_with_updated_weights(editor, tmp_path):
    write_batches(tmp_path / "pairs.parquet", [PAIRS])
    settings = Retraining(pairs=3, steps=[5, 2], batch_size=2, learning_rate=0.001)
    batch_editor = BatchEditor(editor, scan.SAMPLER, "fp32", 0)
    initial_weight = editor.network.conv_in.weight.clone()
    max_changes = {
        step: (editor.network.conv_in.weight - initial_weight).abs().max().item()
        for step in retrain(batch_editor, tmp_path / "pairs.parquet", settings, tmp_path)
    }
    assert list(max_changes) == [0, 2, 5]
    # Adam changes a weight by at most about the learning rate in each step.
    assert max_changes == pytest.approx({0: 0, 2: 0.002, 5: 0.005}, rel=0.2)


def test_audit_metrics_match_manual_calculation():
    inputs = pd.DataFrame(
        {
            "input": ["marked"] * 4 + ["clean"] * 2,
            "method": ["blind"] * 6,
            "strength": [100, 100, 10, 10, 100, 100],
            "mse": [0, 1, 0, 0, 0, 0],
            "psnr": [30, 40, 20, 20, 20, 20],
        }
    )
    model = pd.DataFrame({"steps": [0, 9], "mse": [0, 1], "clip_dir": [0.5, 0.25]})
    model = model.assign(id=0, input="marked")
    report = AuditReport(inputs.assign(id=inputs.index), model, scan_score=0.7, threshold=0.1)
    assert report.select_metrics() == {
        "cleaned": {"blind": {"asr": 0.5, "psnr": 35}},
        "copied": {"blind": 1},
        "retrained": {"asr": 0, "clip_dir": 0.25},
        "scan": 0.7,
    }
