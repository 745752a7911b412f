"""`make gpu-check`: the GPU tests and the paper-size benchmarks, with the results as JSON.

Benchmarks that fit the GPU together compile concurrently, each in its own process. They are then
timed one at a time, while the others are idle.
"""

import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Annotated, Any

import torch
import typer

from benchmarks.config import BenchmarkConfig, create_params
from benchmarks.timing import Timer, Timing, compare_timings, describe_hardware, release_memory
from tripmark.errors import TripmarkError, handle_user_errors
from tripmark.project.environment import GIB, require_gpu, select_device
from tripmark.project.process_tuning import tune_process

MAX_COLD_COMPILE_SECONDS = 90


@dataclass(frozen=True)
class Case:
    module: str
    min_ratio: float
    """The goal for the baseline's time over tripmark's."""
    memory_gib: float
    """An upper bound on the GPU memory of the optimized side."""
    preset: str | None = None
    mse_weight: float = 1
    micro_batch_size: int | None = None
    """The size on an otherwise idle 80 GB GPU. Concurrent cases would lower the automatic one."""

    @property
    def baseline_key(self) -> tuple[str, bool]:
        """Cases with equal keys have the same baseline."""
        return self.module, self.preset == "klein"


CASES = {
    "train": Case("train", min_ratio=3.3, memory_gib=44, micro_batch_size=24),
    "sample": Case("sample", min_ratio=2.8, memory_gib=18, micro_batch_size=32),
    "precompute": Case("precompute", min_ratio=3, memory_gib=9),
    "watermark": Case("watermark", min_ratio=2.5, memory_gib=3),
    "train_without_image_loss": Case(
        "train", min_ratio=8, memory_gib=34, mse_weight=0, micro_batch_size=24
    ),
    "train_hardened": Case(
        "train", min_ratio=3, memory_gib=40, preset="hardened", micro_batch_size=24
    ),
    "train_klein": Case("train", min_ratio=2, memory_gib=74, preset="klein"),
}

_timers: list[Timer] = []  # In a worker process: its optimized side, once that is warmed up.


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help="Cases, or tests. Default: all.")
    ] = None,
    output: Annotated[Path, typer.Option(help="The JSON file.")] = Path("reports/gpu-check.json"),
) -> None:
    """Exit with 1 if a test or a benchmark fails. A missed speed goal is only reported."""
    names = names or [*CASES, "tests"]
    if unknown_names := set(names) - {*CASES, "tests"}:
        raise TripmarkError(
            f"Unknown case {min(unknown_names)}: expected {', '.join(CASES)}, tests."
        )
    require_gpu(0)
    device = select_device()
    start = time.perf_counter()
    report: dict[str, Any] = {
        "hardware": describe_hardware(device),
        "size": "the paper's, random weights",
        "benchmarks": {},
    }

    def save_report() -> None:
        report["total_seconds"] = round(time.perf_counter() - start)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(report, indent=2) + "\n")

    with TemporaryDirectory() as directory:
        os.environ["TRIPMARK_CACHE"] = directory  # So that the first compilations are cold.
        tests = _start_tests() if "tests" in names else None
        baselines: dict[tuple[str, bool], Timing] = {}
        capacity_gib = torch.cuda.get_device_properties(device).total_memory / GIB
        for group in group_by_memory([name for name in names if name in CASES], capacity_gib):
            report["benchmarks"] |= _run_group(group, baselines, tests)
            save_report()
        if tests is not None:
            report["tests_passed"] = tests.wait() == 0

    if "ours_warm_up_s" in report["benchmarks"].get("train", {}):
        seconds = report["benchmarks"]["train"]["ours_warm_up_s"]
        report["cold_compile"] = {"seconds": seconds, "goal": MAX_COLD_COMPILE_SECONDS}
    save_report()
    print(output.read_text())
    has_error = any("error" in result for result in report["benchmarks"].values())
    sys.exit(1 if has_error or not report.get("tests_passed", True) else 0)


def group_by_memory(names: list[str], capacity_gib: float) -> list[list[str]]:
    """Put each case into the first group that still fits `capacity_gib` with it."""
    groups: list[list[str]] = []
    for name in names:
        for group in groups:
            if sum(CASES[member].memory_gib for member in (*group, name)) <= capacity_gib:
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def _start_tests() -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-m", "pytest", "-q", "-n", "4", "tests/gpu"])


def _run_group(
    names: list[str],
    baselines: dict[tuple[str, bool], Timing],
    tests: subprocess.Popen[bytes] | None,
) -> dict[str, dict[str, Any]]:
    """Warm up the cases concurrently, and time them in turn. Adds new entries to `baselines`."""
    workers = {name: ProcessPoolExecutor(1, mp_context=get_context("spawn")) for name in names}
    warm_ups = {name: workers[name].submit(_warm_up, CASES[name]) for name in names}
    wait(warm_ups.values())
    if tests is not None:
        tests.wait()

    results: dict[str, dict[str, Any]] = {}

    @contextmanager
    def record_error(name: str) -> Iterator[None]:
        """Record the error of one case, and free its GPU memory for the other cases."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            results[name] = {"error": repr(error)}
            workers[name].shutdown()

    timings = {}
    for name in names:
        with record_error(name):
            warm_ups[name].result()
            timings[name] = workers[name].submit(_measure_optimized, CASES[name]).result()
            # A baseline can fail, or exceed the caller's time limit.
            print(f"{name}, optimized: {timings[name]}", flush=True)

    for name, timing in timings.items():
        case = CASES[name]
        with record_error(name):
            if case.baseline_key not in baselines:
                baseline = workers[name].submit(_measure_baseline, case).result()
                baselines[case.baseline_key] = baseline
            comparison = compare_timings(baselines[case.baseline_key], timing)
            results[name] = comparison | {"goal": case.min_ratio}
        print(f"{name}: {results[name]}", flush=True)
        workers[name].shutdown()
    return results


@cache
def _get_config(case: Case) -> BenchmarkConfig:
    device = select_device()
    params = create_params(device, case.preset, case.mse_weight)
    directory = Path(mkdtemp(dir=os.environ["TRIPMARK_CACHE"]))
    row_count = import_module(f"benchmarks.{case.module}").ROW_COUNT
    return BenchmarkConfig(params, device, directory, row_count)


def _warm_up(case: Case) -> None:
    tune_process()
    config = _get_config(case)
    if case.micro_batch_size is not None:
        os.environ["TRIPMARK_MICRO_BATCH"] = str(case.micro_batch_size)
    prepare = import_module(f"benchmarks.{case.module}").prepare_optimized
    _timers.append(Timer(partial(prepare, config), config.device))


def _measure_optimized(case: Case) -> Timing:
    """Time the side that `_warm_up` prepared, and free its memory for the baselines."""
    timing = _timers.pop().measure()
    torch.compiler.reset()
    release_memory(_get_config(case).device)
    return timing


def _measure_baseline(case: Case) -> Timing:
    config = _get_config(case)
    prepare = import_module(f"benchmarks.{case.module}").prepare_baseline
    return Timer(partial(prepare, config), config.device).measure()


if __name__ == "__main__":
    with handle_user_errors():
        typer.run(main)
