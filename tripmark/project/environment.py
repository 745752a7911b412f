"""Machine settings and resources. They come from the environment, which DVC does not track."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from platformdirs import user_cache_path

from tripmark.errors import TripmarkError, is_out_of_memory

if TYPE_CHECKING:
    import torch

GIB = 2**30
# How often `restart_on_out_of_memory` has halved the micro-batch size.
HALVING_COUNT_VARIABLE = "TRIPMARK_HALVINGS"
MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # By CUDA's major version.
AMPERE_CAPABILITY = (8, 0)

_selected_micro_batch_sizes: list[int] = []


def select_device() -> "torch.device":
    """Return the device that `TRIPMARK_DEVICE` names, or else a working GPU, or else the CPU."""
    import torch  # Slow to import, and some stages run no model.

    name = os.environ.get("TRIPMARK_DEVICE")
    if not name:
        # In a distributed run, a probe would make every process allocate memory on the first GPU.
        is_distributed = "LOCAL_RANK" in os.environ
        has_gpu = torch.cuda.is_available() and (is_distributed or not _probe_kernel_error("cuda"))
        name = "cuda" if has_gpu else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise TripmarkError(f"TRIPMARK_DEVICE={name} cannot be used: {error}") from None


def _probe_kernel_error(device: str) -> str | None:
    """Launch a kernel, and return any error: a GPU is "available" even if torch has no kernels."""
    import torch

    try:
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def is_pre_ampere_gpu(device: "torch.device") -> bool:
    """Return whether `device` is a GPU without bf16, which the compiler only partly supports."""
    import torch

    return device.type == "cuda" and torch.cuda.get_device_capability(device) < AMPERE_CAPABILITY


def has_compiler() -> bool:
    """Return whether Triton is installed, with the C compiler and Python headers that it needs."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    header = Path(sysconfig.get_path("include"), "Python.h")
    return any(map(shutil.which, compilers)) and header.exists() and bool(find_spec("triton"))


def select_micro_batch_size(
    max_size: int, device: "torch.device", row_gib: float = 0, other_gib: float = 0
) -> int:
    """Return how many rows the editor processes at once. `TRIPMARK_MICRO_BATCH` overrides it.

    Args:
        max_size: The upper limit.
        device: On a GPU, the size is also limited by free memory.
        row_gib: The GPU memory that one row needs. 0 sets no limit.
        other_gib: The GPU memory to leave free for anything else.
    """
    size = max_size
    if device.type == "cuda" and row_gib:
        size = min(size, int((get_free_gpu_gib(device) - other_gib) / row_gib))
    halving_count = _read_integer_variable(HALVING_COUNT_VARIABLE, default=0, minimum=0)
    size = max(1, size // 2**halving_count)
    _selected_micro_batch_sizes.append(size)
    return _read_integer_variable("TRIPMARK_MICRO_BATCH", default=size, minimum=1)


def get_free_gpu_gib(device: "torch.device") -> float:
    """Return the GiB that torch can still allocate on `device`, within its per-process limit."""
    import torch

    torch.cuda.empty_cache()  # What stays reserved, such as a CUDA graph's memory, is not free.
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    limit_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction(device)
    return min(free_bytes, limit_bytes - torch.cuda.memory_reserved(device)) / GIB


def can_halve_micro_batch() -> bool:
    """Return whether `restart_on_out_of_memory` could retry with a smaller micro-batch."""
    has_fixed_size = os.environ.get("TRIPMARK_MICRO_BATCH") or "LOCAL_RANK" in os.environ
    return not has_fixed_size and max(_selected_micro_batch_sizes, default=1) > 1


@contextmanager
def restart_on_out_of_memory() -> Iterator[None]:
    """Restart this program with half the micro-batch size if the GPU runs out of memory.

    Only a new process is certain to release a partly captured CUDA graph.
    """
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) and can_halve_micro_batch()):
            raise
        print("The GPU ran out of memory. Restarting with half the micro-batch size.", flush=True)
        halving_count = _read_integer_variable(HALVING_COUNT_VARIABLE, default=0, minimum=0)
        variables = os.environ | {HALVING_COUNT_VARIABLE: str(halving_count + 1)}
        os.execve(sys.executable, sys.orig_argv, variables)


def get_process_count() -> int:
    """Return the number of processes that a distributed stage starts on this machine."""
    return _read_integer_variable("TRIPMARK_PROCESSES", default=1, minimum=1)


def get_checkpoint_interval_seconds() -> int:
    """Return the time between two checkpoints."""
    return _read_integer_variable("TRIPMARK_CHECKPOINT_SECONDS", default=240, minimum=0)


def _read_integer_variable(name: str, default: int, minimum: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal() or int(text) < minimum:
        raise TripmarkError(f"{name}={text}: expected an integer of at least {minimum}.")
    return int(text)


def get_cache_directory() -> Path:
    """Return the directory for downloads and compiled kernels, which projects share."""
    return Path(os.environ.get("TRIPMARK_CACHE") or user_cache_path("tripmark")).expanduser()


def require_gpu(gib: float) -> None:
    """Raise `TripmarkError` unless a GPU runs kernels and has `gib` GiB of free memory.

    Nothing is required if `TRIPMARK_DEVICE` names another type of device.
    """
    import torch

    name = os.environ.get("TRIPMARK_DEVICE") or "cuda"
    if not name.startswith("cuda"):
        return
    if not torch.cuda.is_available():
        raise TripmarkError(f"This run needs a CUDA GPU. {_describe_missing_gpu()}")
    kernel_error = _probe_kernel_error(name)
    if kernel_error:
        raise TripmarkError(
            f"The {torch.cuda.get_device_name(name)} cannot run this torch, which is built for "
            f"{' '.join(torch.cuda.get_arch_list())} ({kernel_error}). Use a newer GPU, or "
            "install a torch and torchvision that are built for an older CUDA."
        )
    device = select_device()
    free_gib = get_free_gpu_gib(device)
    if free_gib < gib:
        raise TripmarkError(
            f"This run needs {gib:g} GiB of GPU memory, and {free_gib:.1f} are free."
        )
    if not has_compiler() and not is_pre_ampere_gpu(device):
        print(
            "The editor will run uncompiled, and slower. To compile, install gcc and python3-dev."
        )


def _describe_missing_gpu() -> str:
    import torch

    listing = ""
    if shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        listing = subprocess.run(command, capture_output=True, text=True).stdout
    match = re.match(r"(.+), (\d+)\.", listing)
    if not match:
        return "No NVIDIA GPU with a driver was found. TRIPMARK_DEVICE=cpu runs without, slowly."
    gpu_name, driver_version = match.groups()
    cuda_version = torch.version.cuda
    if cuda_version is None:
        return f"There is an {gpu_name}, but this torch is for the CPU. Install a CUDA build."
    min_driver_version = MIN_DRIVER_VERSIONS.get(cuda_version.partition(".")[0], 0)
    if int(driver_version) < min_driver_version:
        return (
            f"The {gpu_name} has driver {driver_version}, and this torch, for CUDA {cuda_version}, "
            f"needs {min_driver_version}. Install that driver, or a torch and torchvision that "
            "are built for an older CUDA."
        )
    return f"torch cannot see the {gpu_name}. Check CUDA_VISIBLE_DEVICES and the driver."


def require_disk(gib: float) -> None:
    """Raise `TripmarkError` unless `gib` GiB are free, or already used by outputs and caches."""
    directories = (get_cache_directory(), Path("data"), Path("models"), Path(".dvc/cache"))
    files = (path for directory in directories for path in directory.rglob("*") if path.is_file())
    used_bytes = sum(file.stat().st_size for file in files)
    available_gib = (shutil.disk_usage(".").free + used_bytes) / GIB
    if available_gib < gib:
        raise TripmarkError(
            f"This run needs about {gib:.0f} GiB of disk, and {available_gib:.0f} are available. "
            "needs.disk_gib overrides the estimate."
        )


def start_dvc(
    arguments: Iterable[str], variables: dict[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Start `dvc` with `arguments`, further environment `variables`, and `Popen`'s `options`."""
    # Stages run the first python on PATH, which must be this one.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-u", "-m", "dvc", *arguments]
    return subprocess.Popen(command, env=os.environ | variables | {"PATH": path}, **options)
