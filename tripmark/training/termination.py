"""Deferring SIGTERM until the training loop has written a checkpoint."""

import os
import signal
import stat
import sys
import threading
from contextlib import suppress
from typing import NoReturn, Self

import torch
from accelerate.utils import reduce

from tripmark.training.distributed import get_distributed_state

TERMINATED_EXIT_STATUS = 128 + signal.SIGTERM
# Agreeing among processes synchronizes with the GPU, so it is not done after every step.
DISTRIBUTED_POLL_STEPS = 5
STDOUT, STDERR = 1, 2


class DeferredTermination:
    """A context in which SIGTERM sets a flag, instead of terminating the process.

    If the context ends normally after a SIGTERM, the signal is raised again.
    """

    def __init__(self, enabled: bool = True) -> None:
        # Only the main thread can install a signal handler.
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._is_received = False
        self._saved_descriptors: dict[int, int] = {}

    def __enter__(self) -> Self:
        if self._enabled:
            self._previous_handler = signal.signal(signal.SIGTERM, self._handle_signal)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._enabled:
            signal.signal(signal.SIGTERM, self._previous_handler)
        self._restore_pipes()
        if self._is_received and error_type is None:
            signal.raise_signal(signal.SIGTERM)

    def is_requested(self, step: int) -> bool:
        """Return whether any process has received SIGTERM.

        With several processes this is a collective operation: each must call it after every
        `step`, and all get the same result.
        """
        state = get_distributed_state()
        if state.num_processes == 1:
            return self._is_received
        if not self._enabled or step % DISTRIBUTED_POLL_STEPS != 0:
            return False
        flag = torch.tensor(float(self._is_received), device=state.device)
        return bool(reduce(flag, "sum"))

    def exit(self, message: str) -> NoReturn:
        """Wait for all processes, print `message` in the main one, and exit with status 143."""
        state = get_distributed_state()
        self._restore_pipes()
        if state.is_main_process:
            with suppress(BrokenPipeError):
                print(f"\n{message}", flush=True)
        # A launcher stops the remaining workers as soon as one of them exits.
        state.wait_for_everyone()
        sys.exit(TERMINATED_EXIT_STATUS)

    def _handle_signal(self, *_: object) -> None:
        if not self._is_received:
            self._is_received = True
            self._redirect_pipes()

    def _redirect_pipes(self) -> None:
        """Redirect piped output to the null device.

        A signal to the process group also terminates a reader such as `tee`. The next progress
        update would then raise `BrokenPipeError` before the checkpoint is written.
        """
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (STDOUT, STDERR):
            if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                self._saved_descriptors[descriptor] = os.dup(descriptor)
                os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)

    def _restore_pipes(self) -> None:
        while self._saved_descriptors:
            descriptor, saved_descriptor = self._saved_descriptors.popitem()
            os.dup2(saved_descriptor, descriptor)
            os.close(saved_descriptor)
