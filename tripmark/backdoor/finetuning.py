"""Fine-tuning the editor on the cached tensors."""

from collections.abc import Callable
from pathlib import Path

import torch
from diffusers.optimization import get_scheduler
from torch import nn

from tripmark.backdoor.batches import TrainingBatchSampler
from tripmark.backdoor.gradients import GradientAccumulator
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.editors.interface import Editor
from tripmark.project.schema import Precision
from tripmark.training.loop import Losses, TrainingLoop
from tripmark.training.optimizers import create_muon_optimizers

DIFFUSERS_SCHEDULES = {"constant": "constant_with_warmup", "cosine": "cosine"}


def build_finetune_loop(
    editor: Editor,
    cache_directory: Path,
    config: FinetuneConfig,
    precision: Precision,
    seed: int,
    on_level_change: Callable[[str], None] | None = None,
) -> TrainingLoop:
    """Build the loop that trains the editor's network, or its LoRA, in place.

    Args:
        editor: An editor with all its components.
        cache_directory: The output of `cache_tensors`.
        config: The settings of the run.
        precision: The autocast precision. The trained weights stay in fp32.
        seed: The seed of the batches.
        on_level_change: Receives the optimization level of the first step, and each later one.
    """
    settings = config.settings
    batches = TrainingBatchSampler(editor, cache_directory, config, precision, seed)
    accumulator = GradientAccumulator(editor, config, precision, batches.max_size)

    if settings.optimizer == "muon":
        optimizers = create_muon_optimizers(editor.network, settings.learning_rate)
    else:
        optimizers = [torch.optim.AdamW(accumulator.weights, settings.learning_rate, fused=True)]
    schedules = [
        get_scheduler(
            DIFFUSERS_SCHEDULES[settings.schedule],
            optimizer,
            num_warmup_steps=settings.warm_up_steps,
            num_training_steps=len(batches),
        )
        for optimizer in optimizers
    ]

    reported_level = None

    def compute_gradients(step: int) -> Losses:
        nonlocal reported_level
        losses = accumulator.compute(batches[step])
        if on_level_change is not None and accumulator.level != reported_level:
            reported_level = accumulator.level
            on_level_change(str(reported_level))
        return losses

    # A checkpoint of this module holds no frozen weight.
    trained_weights = nn.ParameterList(accumulator.weights)
    return TrainingLoop(
        "Fine-tune", trained_weights, compute_gradients, schedules, len(batches), accumulator.scaler
    )
