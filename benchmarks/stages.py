"""Measuring each stage of a project through DVC."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
from ruamel.yaml import YAML


def measure_stages(project_directory: Path) -> pd.DataFrame:
    """Run the stages in order, and return a row for each. DVC's own work is included."""
    stage_names = list(YAML().load(project_directory / "dvc.yaml")["stages"])
    rows = [_measure_stage(project_directory, stage_name) for stage_name in stage_names]
    return pd.DataFrame(rows, index=stage_names)


def _measure_stage(project_directory: Path, stage_name: str) -> dict[str, float]:
    command = [sys.executable, "-m", "dvc", "repro", "--single-item", stage_name]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=project_directory, stdout=sys.stderr)
    _, exit_status, usage = os.wait4(process.pid, 0)
    if exit_status != 0:
        raise SystemExit(f"The stage {stage_name} failed.")
    return {
        "seconds": time.perf_counter() - start,
        "CPU seconds": usage.ru_utime + usage.ru_stime,
        "peak MiB": usage.ru_maxrss / 1024,  # Linux counts it in KiB.
    }
