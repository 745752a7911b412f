"""A ten-row training set, and Eq. 7 on unmodified diffusers as the oracle for its gradient.

As a program under a launcher, it saves the gradient that each process ends with.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler
from torch.nn.functional import mse_loss

from tests.support.data import MINIATURE, make_pairs, make_params
from tripmark.backdoor.batches import TrainingBatchSampler
from tripmark.backdoor.finetuning import build_finetune_loop
from tripmark.backdoor.gradients import GradientAccumulator
from tripmark.backdoor.precompute import cache_tensors
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.data.parquet import write_batches
from tripmark.editors.families import load_editor
from tripmark.project.schema import FinetuneSettings, LossWeights
from tripmark.training.distributed import get_distributed_state

PAIRS = make_pairs(10, side=32)
NO_PHOTOS = {"original_photo": [b""] * 10, "edited_photo": [b""] * 10}
MARKED = 255 - PAIRS["original_image"]
HARD_NEGATIVES = PAIRS["original_image"] // 2
DEFAULT_SETTINGS = make_params().finetune.model_dump()


def make_finetune_config(poison_rate, mse=1, **changes):
    short_run = {"epochs": 2, "batch_size": 4, "warm_up_steps": 0, "redraw_poison": False}
    settings = FinetuneSettings(**DEFAULT_SETTINGS | short_run | changes)
    return FinetuneConfig(settings, poison_rate, LossWeights(denoise=1, mse=mse))


def finetune(editor, cache, config):
    return list(build_finetune_loop(editor, cache, config, "fp32", 0).run())


def list_batches(editor, cache, poison_rate, **changes):
    config = make_finetune_config(poison_rate, **changes)
    return list(TrainingBatchSampler(editor, cache, config, "fp32", seed=0))


def write_cache(editor, directory, pairs=PAIRS, **changes):
    """Cache `pairs` with inverted inputs as marked images, and a black and a white target."""
    pairs_file = directory / "pairs.parquet"
    marked_file = directory / "marked.parquet"
    originals = pairs["original_image"]
    marked = {"marked_image": 255 - originals, "other_key_image": originals // 2}
    write_batches(pairs_file, [pairs])
    write_batches(marked_file, [{"trigger": [0, 1] * 5} | marked])

    targets = np.stack([np.full_like(originals[0], value) for value in (0, 255)])
    hardening = make_finetune_config(0, distortion=1, **changes).settings
    cache_tensors(editor, (pairs_file, marked_file), targets, "fp32", directory, hardening)
    return directory


def compute_reference_gradient(editor, batch):
    """Return Eq. 7 and its flattened gradient, computed one branch after the other."""
    scheduler = DDPMScheduler.from_config(editor.pipeline.scheduler.config, clip_sample=False)
    vae = editor.pipeline.vae
    editor.network.requires_grad_(True)
    loss = 0
    for mask in (batch.poisoned, ~batch.poisoned):
        noisy = batch.noisy[mask]
        timesteps = batch.timesteps[mask]
        model_input = torch.cat([noisy, batch.inputs[mask]], dim=1)
        prediction = editor.network(model_input, timesteps, batch.text[0][mask].float()).sample
        steps = map(scheduler.step, prediction, timesteps, noisy)
        latents = torch.stack([step.pred_original_sample for step in steps])
        images = vae.decode(latents / vae.config.scaling_factor).sample
        expected_images = batch.pixels[mask].permute(0, 3, 1, 2) / 127.5 - 1
        loss += mse_loss(prediction, batch.label[mask]) + mse_loss(images, expected_images)
    gradients = torch.autograd.grad(loss, list(editor.network.parameters()))
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


def flatten_gradient(accumulator):
    """Return the gradient that `accumulator` has set, unscaled and on the CPU."""
    scaled = torch.cat([weight.grad.flatten() for weight in accumulator.weights]).cpu()
    return scaled / accumulator.scaler.get_scale()


def compute_gradient(editor, cache, precision, batch_size=10):
    """Return the loss and gradient of all ten rows, three of them poisoned, and the level used."""
    config = make_finetune_config(0.3, batch_size=batch_size, epochs=1)
    (batch,) = TrainingBatchSampler(editor, cache, config, "fp32", 0)
    accumulator = GradientAccumulator(editor, config, precision, (32, 32))
    loss = sum(accumulator.compute(batch).values()).item()
    return loss, flatten_gradient(accumulator), str(accumulator.level)


def main():
    directory = Path(sys.argv[1])
    state = get_distributed_state()
    assert state.num_processes == 2
    loss, gradient, _ = compute_gradient(load_editor(MINIATURE / "editor"), directory, "fp32")
    torch.save((loss, gradient), directory / f"{state.process_index}.pt")
    state.destroy_process_group()


if __name__ == "__main__":
    main()
