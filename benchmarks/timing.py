"""Timing one side of a comparison."""

import gc
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from tripmark.project.environment import GIB

ROUND_COUNT = 3
# On a CPU, the warm-up is negligible in a round this long, so the first round is the only one.
LONG_ROUND_SECONDS = 15
PROCESS_DIRECTORY = Path("/proc/self")

Round = Callable[[], int]
"""Runs one round of work, and returns the number of units in it."""


@dataclass(frozen=True)
class Timing:
    ms: float
    """The median time for one unit."""
    warm_up_s: float
    """The first round's additional time: the self-check, compilation, autotuning and capture."""
    peak_gib: float | None
    """The peak memory of the GPU, including weights, or on a CPU that of the process."""


class Timer:
    """Builds one side's models with `prepare`, and runs its first round."""

    def __init__(self, prepare: Callable[[], Round], device: torch.device) -> None:
        self._device = device
        release_memory(device)
        self._run_round = prepare()
        self._first_round_seconds, self._unit_count = self._time_round()

    def measure(self) -> Timing:
        """Time the further rounds."""
        if self._device.type == "cpu" and self._first_round_seconds > LONG_ROUND_SECONDS:
            seconds = self._first_round_seconds
        else:
            seconds = statistics.median(self._time_round()[0] for _ in range(ROUND_COUNT))
        return Timing(
            ms=1000 * seconds / self._unit_count,
            warm_up_s=max(0, self._first_round_seconds - seconds),
            peak_gib=_get_peak_memory_gib(self._device),
        )

    def _time_round(self) -> tuple[float, int]:
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize()
        start = time.perf_counter()
        unit_count = self._run_round()
        synchronize()
        return time.perf_counter() - start, unit_count


def compare_timings(baseline: Timing, optimized: Timing) -> dict[str, float]:
    """Return both sides' fields, as `baseline_NAME` and `ours_NAME`, and their `ratio`."""
    result = {}
    for prefix, timing in (("baseline", baseline), ("ours", optimized)):
        for name, value in asdict(timing).items():
            if value is not None:
                result[f"{prefix}_{name}"] = round(value, 2)
    result["ratio"] = round(baseline.ms / optimized.ms, 2)
    return result


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{_get_processor_name()}, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}, diffusers {version('diffusers')}"


def release_memory(device: torch.device) -> None:
    """Free unreferenced tensors, and reset the peak memory."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif PROCESS_DIRECTORY.exists():
        (PROCESS_DIRECTORY / "clear_refs").write_text("5")  # Linux then resets VmHWM.


def _get_peak_memory_gib(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / GIB
    if not PROCESS_DIRECTORY.exists():
        return None
    match = re.search(r"VmHWM:\s*(\d+)", (PROCESS_DIRECTORY / "status").read_text())
    return int(match[1]) * 1024 / GIB if match else None


def _get_processor_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpu_info.read_text() if cpu_info.exists() else "")
    return match[1] if match else platform.machine()
