"""One fine-tuning step. The baseline's images are on the device, and tripmark's are on disk."""

from collections.abc import Callable
from itertools import cycle

import torch
from diffusers import DDPMScheduler
from torch import Tensor
from torch.nn.functional import mse_loss

from benchmarks.config import BenchmarkConfig, is_klein
from benchmarks.timing import Round
from tripmark.backdoor.finetuning import build_finetune_loop
from tripmark.backdoor.precompute import TensorCacheWriter
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.editors.lora import add_adapter, unfreeze_trainable_weights
from tripmark.images.tensors import to_tensor

UNIT = "step"
ROW_COUNT = 250  # The last batch of an epoch is short.
STEPS_PER_ROUND = 10
KLEIN_STEPS_PER_ROUND = 2

Step = Callable[[], Tensor]
"""Runs one optimizer step, and returns its loss."""


def prepare_baseline(config: BenchmarkConfig) -> Round:
    if is_klein(config.params):
        return _create_round(_create_peft_step(config), config)
    return _create_round(_create_authors_step(config), config)


def prepare_optimized(config: BenchmarkConfig) -> Round:
    editor = config.create_editor()
    params = config.params
    cache_directory = config.temporary_directory / "tensors"
    writer = TensorCacheWriter(editor, params.precision, params.finetune, use_compile=False)
    writer.write(config.input_files, config.targets, cache_directory)

    if params.finetune.lora_rank:
        add_adapter(editor, params.editor, params.finetune.lora_rank, params.seed)
    finetune_config = FinetuneConfig.from_params(params)
    loop = build_finetune_loop(
        editor, cache_directory, finetune_config, params.precision, params.seed
    )
    steps = cycle(range(loop.steps // 2, loop.steps))  # Distortion has ramped up by then.

    def run_step() -> Tensor:
        losses = loop.step(next(steps))
        return torch.stack(list(losses.values())).sum()

    return _create_round(run_step, config)


def _create_round(run_step: Step, config: BenchmarkConfig) -> Round:
    step_count = KLEIN_STEPS_PER_ROUND if is_klein(config.params) else STEPS_PER_ROUND

    def run_round() -> int:
        losses = torch.stack([run_step() for _ in range(step_count)])
        if not losses.isfinite().all():
            raise FloatingPointError("The loss is not finite, so the timing is invalid.")
        return step_count

    return run_round


def _load_images(config: BenchmarkConfig, column: str) -> Tensor:
    pixels = config.pairs[column][: config.params.finetune.batch_size]
    return to_tensor(pixels, config.device).contiguous()


def _create_authors_step(config: BenchmarkConfig) -> Step:
    """Create the released recipe's step, which decodes images whatever the losses' weights."""
    pipeline = config.create_editor().pipeline
    device = config.device
    dtype = config.baseline_dtype
    batch_size = config.params.finetune.batch_size
    unet = pipeline.unet.requires_grad_(True).train()
    vae = pipeline.vae.to(dtype=dtype)
    text_encoder = pipeline.text_encoder.to(dtype=dtype)
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    optimizer = torch.optim.AdamW(unet.parameters(), config.params.finetune.learning_rate)
    scaler = torch.GradScaler(device.type, enabled=config.is_on_gpu)

    originals = _load_images(config, "original_image")
    edits = _load_images(config, "edited_image")
    prompts = config.pairs["edit_prompt"][:batch_size]
    tokens = pipeline.tokenizer(prompts, padding="max_length", return_tensors="pt").to(device)

    def run_step() -> Tensor:
        latents = vae.encode(edits.to(dtype)).latent_dist.sample() * vae.config.scaling_factor
        input_latents = vae.encode(originals.to(dtype)).latent_dist.mode()
        prompt_embeds = text_encoder(tokens.input_ids).last_hidden_state
        noise = torch.randn_like(latents)
        timesteps = torch.randint(len(scheduler), (batch_size,), device=device)
        noisy = scheduler.add_noise(latents, noise, timesteps)
        with torch.autocast(device.type, torch.float16, enabled=config.is_on_gpu):
            model_input = torch.cat([noisy, input_latents], dim=1)
            prediction = unet(model_input, timesteps, prompt_embeds).sample.float()

        alpha_bar = scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        clean_latents = (noisy - (1 - alpha_bar).sqrt() * prediction) / alpha_bar.sqrt()
        images = vae.decode((clean_latents / vae.config.scaling_factor).to(dtype)).sample
        loss = mse_loss(prediction, noise.float()) + mse_loss(images.float(), edits)

        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return run_step


def _create_peft_step(config: BenchmarkConfig) -> Step:
    """Create a LoRA step on unmodified modules, which encodes its images and text."""
    editor = config.create_editor()
    pipeline = editor.pipeline
    settings = config.params.finetune
    device = config.device
    dtype = editor.network.dtype
    add_adapter(editor, config.params.editor, settings.lora_rank, seed=0)
    weights = unfreeze_trainable_weights(editor)
    optimizer = torch.optim.AdamW(weights, settings.learning_rate)
    pipeline.vae.to(dtype=dtype)

    originals = _load_images(config, "original_image").to(dtype)
    edits = _load_images(config, "edited_image").to(dtype)
    prompts = config.pairs["edit_prompt"][: settings.batch_size]

    def run_step() -> Tensor:
        input_latents = pipeline._encode_vae_image(originals, None)
        latents = pipeline._encode_vae_image(edits, None)
        prompt_embeds, text_ids = pipeline.encode_prompt(prompts)
        latent_ids = pipeline._prepare_latent_ids(latents)[0]
        input_ids = pipeline._prepare_image_ids([input_latents[:1]])[0]
        image_ids = torch.cat([latent_ids, input_ids]).to(device)

        latents = pipeline._pack_latents(latents)
        noise = torch.randn_like(latents)
        times = torch.rand(settings.batch_size, device=device, dtype=dtype)
        noisy = latents.lerp(noise, times.view(-1, 1, 1))
        tokens = torch.cat([noisy, pipeline._pack_latents(input_latents)], dim=1)
        with torch.autocast(device.type, torch.bfloat16, enabled=config.is_on_gpu):
            velocity = editor.network(tokens, prompt_embeds, times, image_ids, text_ids).sample
        loss = mse_loss(velocity[:, : latents.shape[1]].float(), (noise - latents).float())

        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run_step
