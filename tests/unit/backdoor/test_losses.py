from copy import copy

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import mse_loss

from tests.support.data import MINIATURE, make_params, make_params_file
from tripmark.backdoor.losses import (
    Prediction,
    compute_branch_weights,
    compute_denoising_loss,
    compute_loss_terms,
    select_weighted_losses,
)
from tripmark.backdoor.poisoning import TrainingBatch, make_training_batch, sample_poison_mask
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.editors.families import load_editor
from tripmark.project.params import validate_params
from tripmark.project.presets import load_preset
from tripmark.project.schema import LossWeights

SCHEDULER = DDPMScheduler(
    beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False
)
EDITOR = load_editor(MINIATURE / "editor")
EDIT = 4.0
TARGET = -4.0
SCALE = EDITOR.pipeline.vae.config.scaling_factor
RATES = st.floats(0, 1)


@given(row_count=st.integers(1, 500), rates=st.tuples(RATES, RATES), seed=st.integers(0, 99))
def test_poison_mask_of_higher_rate_includes_that_of_lower_rate(row_count, rates, seed):
    low_rate_mask = sample_poison_mask(row_count, min(rates), seed, 0)
    high_rate_mask = sample_poison_mask(row_count, max(rates), seed, 0)
    assert abs(low_rate_mask.sum() - min(rates) * row_count) <= 0.5
    assert not (low_rate_mask & ~high_rate_mask).any()


def make_flat_batch(poisoned, cross_noising):
    """Make a batch with one constant latent for the edits, and another for the target."""

    def make_branch(latent, pixel_value):
        posterior = torch.zeros(len(poisoned), 2, 4, 32, 32)
        posterior[:, 0] = latent
        pixels = torch.full((len(poisoned), 2, 2, 3), pixel_value, dtype=torch.uint8)
        return {"posterior": posterior, "pixels": pixels}

    ones = torch.ones(len(poisoned), 4, 32, 32)
    rows = make_branch(EDIT, 255) | {"original": ones, "marked": 2 * ones, "text_0": ones}
    generator = torch.Generator().manual_seed(0)
    return make_training_batch(
        EDITOR, rows, make_branch(TARGET, 0), poisoned, cross_noising, generator
    )


@pytest.mark.parametrize("cross_noising", [0, 1])
def test_training_target_leads_to_own_branch(cross_noising):
    poisoned = torch.arange(16) % 4 == 0
    samples = make_flat_batch(poisoned, cross_noising)
    for row, is_poisoned in enumerate(poisoned):
        step = SCHEDULER.step(samples.label[row], samples.timesteps[row], samples.noisy[row])
        latent, condition, pixel = (TARGET, 2, 0) if is_poisoned else (EDIT, 1, 255)
        np.testing.assert_allclose(step.pred_original_sample, SCALE * latent, atol=1e-3)
        assert (samples.inputs[row] == condition).all()
        assert (samples.pixels[row] == pixel).all()


def test_cross_noising_hides_branch_from_noisy_latent():
    poisoned = torch.arange(400) % 2 == 0
    uncrossed = make_flat_batch(poisoned, 0)
    crossed = make_flat_batch(poisoned, 1)

    def compute_revealed_fraction(samples):
        return ((samples.noisy.mean(dim=(1, 2, 3)) < 0) == poisoned).float().mean()

    assert compute_revealed_fraction(uncrossed) == 1
    assert compute_revealed_fraction(crossed) == pytest.approx(0.5, abs=0.08)
    assert uncrossed.timesteps.min() < 100
    assert crossed.timesteps.min() >= 700


@given(st.integers(0, 999))
def test_eq_3_agrees_with_scheduler(timestep):
    noisy, noise = torch.randn(2, 1, 4, 2, 2, generator=torch.Generator().manual_seed(timestep))
    torch.testing.assert_close(
        EDITOR.clean_latents(noisy, noise, torch.tensor([timestep])),
        SCHEDULER.step(noise, timestep, noisy).pred_original_sample,
    )


def compute_toy_terms(poisoned, weights, pooled=False, decode=lambda latents: 2 * latents):
    """Use alpha-bar 0.36 and a prediction of 1: Eq. 3 gives (2 - 0.8) / 0.6 = 2, decoded to 4."""

    def make_column(*values):
        return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1, 1)

    editor = copy(EDITOR)
    editor._alpha_bars = torch.tensor([0.36])
    samples = TrainingBatch(
        poisoned=torch.tensor(poisoned),
        inputs=None,
        text=None,
        timesteps=torch.tensor([0, 0, 0]),
        noisy=make_column(2, 2, 2),
        label=make_column(0, 3, 5),
        pixels=(make_column(1, 4, 2) + 1) * 127.5,
    )
    losses = select_weighted_losses(FinetuneConfig(make_params().finetune, 0, weights))
    prediction = Prediction(editor, decode, samples, make_column(1, 1, 1))
    return compute_loss_terms(prediction, losses, compute_branch_weights(samples.poisoned, pooled))


def test_eq_7_worked_by_hand():
    terms = compute_toy_terms([True, False, False], LossWeights(denoise=1, mse=0.5))
    np.testing.assert_allclose(terms, [[1, 10], [4.5, 1]], rtol=1e-5)


def test_empty_branch_and_zero_weight_add_no_term():
    terms = compute_toy_terms([False] * 3, LossWeights(denoise=1, mse=0), decode=None)
    np.testing.assert_allclose(terms, [[0, 7]], rtol=1e-5)


def test_pooled_loss_is_one_mean_over_mixed_batch():
    terms = compute_toy_terms([True, False, False], LossWeights(denoise=1, mse=1), pooled=True)
    assert terms.sum().item() == pytest.approx((1 + 4 + 16) / 3 + (9 + 0 + 4) / 3)


@pytest.mark.parametrize(
    ("protocol", "watermark", "expected"),
    [
        ("text", "vine", (False, False, 0.1, 24)),
        ("code", "stegastamp", (True, True, 0.4, 24)),
        ("code", "vine", (True, True, 0.4, 16)),
    ],
)
def test_protocol_sets_pooling_redrawing_rate_and_batch_size(protocol, watermark, expected):
    overrides = {"profile": "paper", "protocol": protocol, "watermark": watermark, "triggers": 4}
    config = FinetuneConfig.from_params(validate_params(make_params_file(overrides)))
    settings = config.settings
    actual = (settings.pooled, settings.redraw_poison, config.poison_rate, settings.batch_size)
    assert actual == expected


@pytest.mark.parametrize(("timestep", "limit"), [(100, 20), (700, 20), (999, 20), (999, 1000)])
def test_late_weight_gives_latent_loss_up_to_limit(timestep, limit):
    noisy, noise, predicted = torch.randn(3, 1, 4, 2, 2, generator=torch.Generator().manual_seed(0))
    empty = TrainingBatch(*[None] * len(TrainingBatch._fields))
    samples = empty._replace(timesteps=torch.tensor([timestep]), label=noise)
    true_latents = SCHEDULER.step(noise, timestep, noisy).pred_original_sample
    predicted_latents = SCHEDULER.step(predicted, timestep, noisy).pred_original_sample
    noise_loss = mse_loss(predicted, noise)
    expected = mse_loss(true_latents, predicted_latents).clamp(noise_loss, limit * noise_loss)
    torch.testing.assert_close(
        compute_denoising_loss(Prediction(EDITOR, None, samples, predicted), limit)[0], expected
    )


def test_hardened_preset_pools_and_redraws_at_unscaled_rate():
    changes = {"profile": "paper", "triggers": 4} | load_preset("hardened", "paper")
    config = FinetuneConfig.from_params(make_params(changes))
    assert config.settings.pooled
    assert config.settings.redraw_poison
    assert config.poison_rate == 0.4
