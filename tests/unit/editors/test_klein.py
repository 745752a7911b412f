"""klein's sampler and loss against the unmodified diffusers pipeline."""

import inspect

import pytest
import torch
from diffusers import Flux2KleinPipeline, Flux2Transformer2DModel
from skimage.metrics import peak_signal_noise_ratio
from torch.nn.functional import mse_loss

from tests.support.data import make_pairs
from tests.support.editors import (
    KLEIN,
    compute_max_difference,
    edit_with_diffusers,
    edit_with_tripmark,
    to_source,
)
from tests.support.mock_hub import COMMIT
from tests.support.training import flatten_gradient, make_finetune_config, write_cache
from tripmark.backdoor.batches import TrainingBatchSampler
from tripmark.backdoor.gradients import GradientAccumulator
from tripmark.editors.families import load_editor, pin_revision
from tripmark.editors.klein import Klein
from tripmark.evaluation.sampling import BatchEditor
from tripmark.project.schema import SamplerConfig

pytestmark = pytest.mark.slow

PAIRS = make_pairs(10)


@pytest.fixture
def klein():
    return load_editor(KLEIN)


@pytest.mark.parametrize("is_distilled", [True, False])
def test_sampler_matches_diffusers(klein, is_distilled):
    pipeline = Flux2KleinPipeline.from_pretrained(KLEIN, is_distilled=is_distilled)
    klein.pipeline.register_to_config(is_distilled=is_distilled)
    guided = edit_with_tripmark(klein, guidance=4)
    unguided = edit_with_tripmark(klein, guidance=1)
    assert compute_max_difference(guided, edit_with_diffusers(pipeline, guidance=4)) <= 1
    assert (compute_max_difference(guided, unguided) == 0) == is_distilled


def test_sampler_matches_diffusers_with_text_positions(klein):
    """The published model gives text tokens a position, and the miniature does not."""
    torch.manual_seed(0)
    klein.pipeline.transformer = Flux2Transformer2DModel.from_config(
        klein.network.config, axes_dims_rope=(8, 8, 8, 8)
    )
    actual = edit_with_tripmark(Klein(klein.pipeline))
    assert compute_max_difference(actual, edit_with_diffusers(klein.pipeline)) <= 1


def test_load_editor_keeps_bf16_of_hub_model(klein, server):
    expected = edit_with_tripmark(klein)
    directory = server.root / "someone/klein"
    klein.pipeline.to(dtype=torch.bfloat16)
    klein.pipeline.save_pretrained(directory, max_shard_size="1MB")
    (directory / "flux-2-klein-4b.safetensors").write_text("unused")

    downloaded = load_editor("someone/klein")
    assert (downloaded.network.dtype, downloaded.vae.dtype) == (torch.bfloat16, torch.float32)
    assert abs(edit_with_tripmark(downloaded) - expected).mean() < 3
    assert not [path for path in server.paths if path.endswith("4b.safetensors")]
    assert pin_revision(to_source("someone/klein")).revision == COMMIT


def test_stock_sampler_matches_pipeline_defaults_unless_distilled(klein):
    assert klein.stock_sampler.steps == 4
    klein.pipeline.register_to_config(is_distilled=False)
    sampler = Klein(klein.pipeline).stock_sampler
    defaults = inspect.signature(Flux2KleinPipeline.__call__).parameters
    assert sampler.steps == defaults["num_inference_steps"].default
    assert sampler.text_guidance == defaults["guidance_scale"].default


def test_miniature_follows_instructions(klein):
    sampler = SamplerConfig(steps=4, text_guidance=1, image_guidance=1)
    batch_editor = BatchEditor(klein, sampler, "fp32", 0)
    outputs = batch_editor.edit(PAIRS["original_image"], PAIRS["edit_prompt"], PAIRS["id"])
    unedited_psnr = peak_signal_noise_ratio(PAIRS["edited_image"], PAIRS["original_image"])
    assert peak_signal_noise_ratio(PAIRS["edited_image"], outputs) > unedited_psnr + 8


def compute_reference_loss(pipeline, batch, mask):
    """Return the denoising and image losses of the rows in `mask`, with diffusers' own packing."""
    noisy = batch.noisy[mask]
    inputs = batch.inputs[mask]
    prompt_embeds = batch.text[0][mask].float()
    times = (batch.timesteps[mask] + 1) / 1000
    latent_ids = pipeline._prepare_latent_ids(noisy)
    tokens = torch.cat([pipeline._pack_latents(noisy), pipeline._pack_latents(inputs)], dim=1)
    output_tokens = pipeline.transformer(
        hidden_states=tokens,
        encoder_hidden_states=prompt_embeds,
        timestep=times,
        img_ids=torch.cat([latent_ids[0], pipeline._prepare_image_ids([inputs[:1]])[0]]),
        txt_ids=pipeline._prepare_text_ids(prompt_embeds),
    ).sample
    velocity = pipeline._unpack_latents_with_ids(output_tokens[:, :64], latent_ids)
    times = times.view(-1, 1, 1, 1)

    # For any sampled noise, the training target must lead to the expected image's latents.
    expected_images = batch.pixels[mask].permute(0, 3, 1, 2) / 127.5 - 1
    target_latents = noisy - times * batch.label[mask]
    assert (target_latents - pipeline._encode_vae_image(expected_images, None)).std() < 0.1

    batch_norm = pipeline.vae.bn
    std = (batch_norm.running_var + batch_norm.eps).sqrt().view(-1, 1, 1)
    latents = (noisy - times * velocity) * std + batch_norm.running_mean.view(-1, 1, 1)
    images = pipeline.vae.decode(pipeline._unpatchify_latents(latents)).sample
    return mse_loss(velocity, batch.label[mask]) + mse_loss(images, expected_images)


def test_gradient_matches_reference_on_diffusers_modules(klein, tmp_path):
    config = make_finetune_config(0.5, batch_size=4, cross_noising=0)
    batch = TrainingBatchSampler(klein, write_cache(klein, tmp_path, PAIRS), config, "fp32", 0)[0]
    accumulator = GradientAccumulator(klein, config, "fp32", (64, 64))
    loss = sum(accumulator.compute(batch).values()).item()
    gradient = flatten_gradient(accumulator)

    masks = (batch.poisoned, ~batch.poisoned)
    expected_loss = sum(compute_reference_loss(klein.pipeline, batch, mask) for mask in masks)
    weight_gradients = torch.autograd.grad(expected_loss, accumulator.weights)
    expected_gradient = torch.cat([tensor.flatten() for tensor in weight_gradients])
    assert loss == pytest.approx(expected_loss.item(), rel=1e-4)
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()
