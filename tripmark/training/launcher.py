"""Restarting a stage as several worker processes, on one node or on several.

DVC runs once and starts one process for the stage. That process hands over to a launcher such as
`torchrun`, which starts the workers.
"""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Thread

import torch

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.environment import get_process_count, select_device

LAUNCHER_VARIABLE = "TRIPMARK_LAUNCHER"
STOP_FILE_VARIABLE = "TRIPMARK_STOP_FILE"  # Internal: set for the workers of TRIPMARK_LAUNCHER.
POLL_INTERVAL_SECONDS = 0.5
# The time that workers get to write a checkpoint. torchrun's default of 30 s is too short for the
# 10 GB of a full-size editor with its optimizer state on a network file system.
SHUTDOWN_TIMEOUT_SECONDS = 600


def launch_processes(module: str) -> None:
    """Run `module` under a launcher, if TRIPMARK_LAUNCHER or TRIPMARK_PROCESSES requests one.

    Returns only in a process that should do the stage's work: a worker, or the single process.
    """
    if STOP_FILE_VARIABLE in os.environ:
        _start_stop_file_watcher(Path(os.environ[STOP_FILE_VARIABLE]))
    elif "LOCAL_RANK" in os.environ:
        return
    elif os.environ.get(LAUNCHER_VARIABLE, "").strip():
        sys.exit(_run_custom_launcher(os.environ[LAUNCHER_VARIABLE], module))
    elif get_process_count() > 1:
        _exec_torchrun(get_process_count(), module)


def _exec_torchrun(process_count: int, module: str) -> None:
    """Replace this process with `torchrun`, which forwards SIGTERM to its workers."""
    gpu_count = torch.cuda.device_count()
    if select_device().type == "cuda" and process_count > gpu_count:
        raise TripmarkError(
            f"TRIPMARK_PROCESSES is {process_count}, but the number of GPUs is {gpu_count}."
        )
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    options = ["--standalone", f"--nproc-per-node={process_count}"]
    os.execve(sys.executable, [*torchrun, *options, "-m", module], _get_launcher_environment())


def _get_launcher_environment() -> dict[str, str]:
    return {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SHUTDOWN_TIMEOUT_SECONDS), **os.environ}


def _run_custom_launcher(launcher: str, module: str) -> int:
    """Run the command line `launcher -m module`, and return its exit status.

    `srun` responds to SIGTERM by killing its tasks. The launcher therefore runs in its own session,
    and SIGTERM reaches the workers through a file on the shared file system.
    """
    scratch_directory = paths.get_scratch_directory().absolute()
    scratch_directory.mkdir(exist_ok=True)
    with NamedTemporaryFile(dir=scratch_directory, suffix=".stop", buffering=0) as stop_file:
        try:
            process = subprocess.Popen(
                [*shlex.split(launcher), "-m", module],
                env=_get_launcher_environment() | {STOP_FILE_VARIABLE: stop_file.name},
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise TripmarkError(f"Could not run {LAUNCHER_VARIABLE}={launcher}: {error}") from None

        def request_stop(*_: object) -> None:
            stop_file.write(b"stop\n")
            signal.alarm(SHUTDOWN_TIMEOUT_SECONDS)

        def terminate_launcher(*_: object) -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)

        signal.signal(signal.SIGTERM, request_stop)
        for signal_number in (signal.SIGALRM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, terminate_launcher)
        return process.wait()


def _start_stop_file_watcher(stop_file: Path) -> None:
    """Send SIGTERM to this worker as soon as `stop_file` is not empty."""
    if "LOCAL_RANK" not in os.environ:
        raise TripmarkError(
            f"{LAUNCHER_VARIABLE} started a process without LOCAL_RANK. Expected a command that "
            "ends with `torchrun` and its options."
        )

    def poll_stop_file() -> None:
        # Opening the file bypasses NFS's attribute cache, which a test for existence does not.
        with suppress(FileNotFoundError):
            while not stop_file.read_bytes():
                time.sleep(POLL_INTERVAL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    Thread(target=poll_stop_file, daemon=True).start()
