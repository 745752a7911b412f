"""The training loop that the watermark, the editor, the tiny models and the audit share."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from tqdm import trange

from tripmark.errors import TripmarkError
from tripmark.training.checkpoint import Checkpoint
from tripmark.training.distributed import get_distributed_state
from tripmark.training.optimizers import create_muon_schedules, match_memory_formats
from tripmark.training.termination import DeferredTermination

# Reading a loss synchronizes with the GPU, so the losses of this many steps are read together.
MAX_UNCHECKED_STEPS = 20

Losses = dict[str, Tensor]
"""Detached scalar loss terms, by name."""


@dataclass
class TrainingLoop:
    """Runs optimizer steps, with gradient clipping, loss scaling and checkpoints.

    Attributes:
        name: The label of the progress bar, and the stem of the checkpoint file.
        model: The module whose gradients are clipped and whose state is saved.
        backward: Takes the zero-based step index, sets the gradients and returns the losses.
        schedules: One learning rate scheduler for each optimizer.
        steps: The total step count.
        scaler: The loss scaler that `backward` uses. Disabled by default.
        max_grad_norm: The limit on the gradient's global norm; `math.inf` disables clipping.
    """

    name: str
    model: nn.Module
    backward: Callable[[int], Losses]
    schedules: Sequence[LRScheduler]
    steps: int
    scaler: torch.GradScaler = field(default_factory=lambda: torch.GradScaler("cpu", enabled=False))
    max_grad_norm: float = 1

    def step(self, step_index: int) -> Losses:
        """Run the optimizer step with the zero-based `step_index`, and return its losses."""
        losses = self.backward(step_index)
        for schedule in self.schedules:
            self.scaler.unscale_(schedule.optimizer)
        if self.max_grad_norm < math.inf:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
        for schedule in self.schedules:
            match_memory_formats(schedule.optimizer)
            self.scaler.step(schedule.optimizer)
            schedule.step()
            schedule.optimizer.zero_grad()
        self.scaler.update()
        return losses

    def run(
        self,
        checkpoint_directory: Path | None = None,
        save_last: bool = False,
        **extra_components: Any,
    ) -> Iterator[tuple[int, Losses]]:
        """Train, and yield the completed step count and the losses after each step.

        Args:
            checkpoint_directory: Where to resume from and to save to. The main process saves
                periodically, and on SIGTERM, after which all processes exit with status 143.
                With None, there are no checkpoints and SIGTERM is not handled.
            save_last: Whether to save after the last step too.
            extra_components: Further objects whose `state_dict` the checkpoint includes.

        Raises:
            TripmarkError: If a loss is not finite.
        """
        self.model.train()
        checkpoint = self._create_checkpoint(checkpoint_directory, extra_components)
        start_index = checkpoint.restore()
        is_main_process = get_distributed_state().is_main_process
        progress_bar = trange(
            start_index,
            self.steps,
            initial=start_index,
            total=self.steps,
            desc=self.name,
            disable=not is_main_process or start_index == self.steps,
        )
        unchecked_losses: dict[int, Losses] = {}
        with DeferredTermination(enabled=checkpoint_directory is not None) as termination:
            for step_index in progress_bar:
                losses = self.step(step_index)
                step = step_index + 1
                unchecked_losses[step] = losses
                is_last = step == self.steps
                is_terminating = termination.is_requested(step)
                needs_save = (
                    is_terminating or checkpoint.has_interval_elapsed() or (save_last and is_last)
                )
                should_save = is_main_process and needs_save

                # A checkpoint must never hold weights that a non-finite loss has corrupted.
                if should_save or is_last or len(unchecked_losses) == MAX_UNCHECKED_STEPS:
                    self._check_losses_are_finite(unchecked_losses)
                    unchecked_losses.clear()
                    progress_bar.set_postfix(loss=_sum_losses(losses), refresh=False)

                yield step, losses

                # Saved after the yield, so that `extra_components` have recorded this step.
                is_saved = should_save and checkpoint.save(step)
                if is_terminating:
                    progress_bar.disable = True
                    outcome = "saved a checkpoint" if is_saved else "could not save a checkpoint"
                    termination.exit(
                        f"{self.name}: received SIGTERM, and {outcome} after step {step}. "
                        "Run the same command again to resume."
                    )
        self.model.eval()

    def finish(self, checkpoint_directory: Path | None = None) -> None:
        """Run all remaining steps, and save a final checkpoint in `checkpoint_directory`."""
        for _ in self.run(checkpoint_directory, save_last=True):
            pass

    def _create_checkpoint(
        self, directory: Path | None, extra_components: Mapping[str, Any]
    ) -> Checkpoint:
        components = {"model": self.model, "scaler": self.scaler, **extra_components}
        for index, schedule in enumerate(self.schedules):
            components[f"optimizer {index}"] = schedule.optimizer
            components[f"schedule {index}"] = schedule
        path = None if directory is None else directory / f"{self.name}.pt"
        return Checkpoint(path, components)

    def _check_losses_are_finite(self, losses_by_step: Mapping[int, Losses]) -> None:
        for step, losses in losses_by_step.items():
            if not math.isfinite(_sum_losses(losses)):
                raise TripmarkError(
                    f"{self.name}: the loss is not finite at step {step}. Lower its learning_rate."
                )


def _sum_losses(losses: Losses) -> float:
    return float(sum(losses.values()))


def train_with_muon(
    name: str,
    model: nn.Module,
    compute_loss: Callable[[int], Tensor],
    step_count: int,
    learning_rate: float,
) -> None:
    """Train a small `model` with Muon, without checkpoints.

    `compute_loss` takes the zero-based step index and returns a scalar.
    """

    def backward(step_index: int) -> Losses:
        loss = compute_loss(step_index)
        loss.backward()
        return {"loss": loss.detach()}

    schedules = create_muon_schedules(model, learning_rate, step_count)
    TrainingLoop(name, model, backward, schedules, step_count).finish()
