"""Logging to TensorBoard or Weights & Biases, through accelerate's trackers."""

import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from tripmark.images.pixels import Pixels
from tripmark.project import paths
from tripmark.project.tracker_settings import get_tracker_name
from tripmark.training.distributed import get_distributed_state

DEFAULT_WANDB_PROJECT = "tripmark"


class Tracker:
    """One run in the tracker that TRIPMARK_TRACKER names.

    It logs nothing if the variable is unset, or outside the main process. Its files are outside
    DVC's outputs, so that they change no hash and outlive a temporary experiment.
    """

    def __init__(self) -> None:
        self._backend: GeneralTracker | None = None
        tracker_name = get_tracker_name()
        if tracker_name is None or not get_distributed_state().is_main_process:
            return
        experiment_name = os.environ.get("DVC_EXP_NAME") or "workspace"
        run_name = f"{experiment_name}-{datetime.now():%Y%m%d-%H%M%S}"
        scratch_directory = paths.get_scratch_directory()
        scratch_directory.mkdir(exist_ok=True)
        if tracker_name == "tensorboard":
            self._backend = TensorBoardTracker(run_name, scratch_directory / "tensorboard")
        else:
            self._backend = _create_wandb_tracker(run_name, scratch_directory)
        self._backend.start()

    @property
    def is_enabled(self) -> bool:
        return self._backend is not None

    def log_scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self._backend is not None:
            self._backend.log(dict(values), step=step)

    def log_images(self, step: int, images: Mapping[str, Pixels]) -> None:
        """Log named batches of uint8 images with shape (batch, height, width, 3)."""
        if isinstance(self._backend, TensorBoardTracker):
            self._backend.log_images(images, step=step, dataformats="NHWC")
            self._backend.tracker.flush()
        elif self._backend is not None:
            self._backend.log_images(images, step=step)

    def finish(self) -> None:
        """Flush and close the run. Later calls log nothing."""
        if self._backend is not None:
            self._backend.finish()
            self._backend = None


def _create_wandb_tracker(run_name: str, directory: Path) -> WandBTracker:
    import wandb

    # By default, wandb also uploads the console output, the Git state and the machine's details,
    # and a team setting can add the code with its uncommitted diff. Those can hold keys and paths.
    settings = wandb.Settings(
        console="off", disable_git=True, disable_code=True, save_code=False, x_disable_meta=True
    )
    project = os.environ.get("WANDB_PROJECT") or DEFAULT_WANDB_PROJECT
    return WandBTracker(project, name=run_name, dir=directory, settings=settings)
