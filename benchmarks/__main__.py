"""`python -m benchmarks NAME`, from the project's directory."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from benchmarks.config import BenchmarkConfig, create_params
from benchmarks.timing import Timer, compare_timings, describe_hardware
from tripmark.errors import TripmarkError, handle_user_errors
from tripmark.project.environment import select_device
from tripmark.project.process_tuning import tune_process

Name = Literal["train", "sample", "precompute", "watermark", "edit"]
"""Each is a module with `UNIT`, `ROW_COUNT`, `prepare_baseline` and `prepare_optimized`."""


def main(
    name: Name,
    mse: Annotated[float, typer.Option(help="The image loss's weight, in `train`.")] = 1.0,
    preset: Annotated[str | None, typer.Option(help="In `train`: hardened or klein.")] = None,
    images: Annotated[int | None, typer.Option(min=1, help="The photo count, in `edit`.")] = None,
    command: Annotated[
        bool, typer.Option("--command", help="In `edit`: time new processes.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time tripmark and the authors' recipe: at full size on a GPU, the miniature on a CPU."""
    if (command or images) and name != "edit":
        raise TripmarkError(f"--command and --images apply to edit, not to {name}.")
    benchmark = import_module(f"benchmarks.{name}")
    device = select_device()
    params = create_params(device, preset, mse)

    with TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        row_count = images or benchmark.ROW_COUNT
        config = BenchmarkConfig(params, device, Path(directory), row_count, as_command=command)
        baseline = Timer(partial(benchmark.prepare_baseline, config), device).measure()
        if name != "edit":
            tune_process()  # As every stage does.
        optimized = Timer(partial(benchmark.prepare_optimized, config), device).measure()

    if name == "edit":
        size = "the project's models"
    else:
        size = "the paper's, random weights" if config.is_on_gpu else "the miniature"
    result = {
        "name": name,
        "unit": benchmark.UNIT,
        **compare_timings(baseline, optimized),
        "size": size,
        "hardware": describe_hardware(device),
    }
    if as_json:
        print(json.dumps(result))
    else:
        for key, value in result.items():
            print(f"{key:<20}{value}")


if __name__ == "__main__":
    with handle_user_errors():
        typer.run(main)
