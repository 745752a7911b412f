"""Checkpoints, from which an interrupted stage resumes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from tqdm import tqdm

from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.environment import get_checkpoint_interval_seconds
from tripmark.project.stage import StageContext, lock_checkpoint_directory
from tripmark.training.distributed import get_distributed_state
from tripmark.training.launcher import launch_processes


@contextmanager
def open_checkpoint_directory(context: StageContext, shared: bool = False) -> Iterator[Path]:
    """Lock and yield the checkpoint directory for the stage's params, code and inputs.

    Args:
        context: The running stage.
        shared: Whether the stage can run as several processes. If so, and if the environment
            requests them, the stage restarts under a launcher, and all get the same directory.
    """
    if shared:
        launch_processes(context.module)
    state = get_distributed_state()
    with ExitStack() as stack:
        directory = None
        if state.is_main_process:
            directory = stack.enter_context(lock_checkpoint_directory(context.compute_cache_key()))
        yield broadcast_object_list([directory])[0]
    state.destroy_process_group()


class Checkpoint:
    """Saves the state of several components in one file, and restores it.

    Args:
        path: The checkpoint file. With None, nothing is saved or restored.
        components: Objects with `state_dict` and `load_state_dict`, by name.
    """

    def __init__(self, path: Path | None, components: Mapping[str, Any]) -> None:
        self._path = path
        self._components = components
        self._restart_timer()

    def restore(self) -> int:
        """Load the components' states, and return the completed step count: 0 without a file."""
        if self._path is None or not self._path.exists():
            return 0
        state = torch.load(self._path, map_location="cpu", weights_only=True)
        for name, component in self._components.items():
            component.load_state_dict(state[name])
        if get_distributed_state().is_main_process:
            tqdm.write(f"Resuming after step {state['step']}.")
        return state["step"]

    def has_interval_elapsed(self) -> bool:
        """Return whether TRIPMARK_CHECKPOINT_SECONDS have passed since the last save."""
        return time.monotonic() >= self._next_save_time

    def save(self, step: int) -> bool:
        """Write the state after `step` steps atomically, and return whether it was written.

        If the write fails, as on a full disk, print a warning and keep the previous checkpoint.
        """
        if self._path is None:
            self._restart_timer()
            return False
        state = {name: component.state_dict() for name, component in self._components.items()}
        try:
            with (
                AtomicWriter() as writer,
                writer.create_temporary_path(self._path).open("wb") as file,
            ):
                torch.save(state | {"step": step}, file)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ or error  # torch wraps the OSError of a failed write.
            tqdm.write(f"WARNING: step {step} could not be saved to {self._path}: {cause}")
            return False
        finally:
            self._restart_timer()
        return True

    def _restart_timer(self) -> None:
        self._next_save_time = time.monotonic() + get_checkpoint_interval_seconds()
