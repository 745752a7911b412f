"""The paths of a project's files, relative to its root. `dvc.yaml` lists the same outputs."""

import os
from pathlib import Path

PARAMS = Path("params.yaml")
PIPELINE = Path("dvc.yaml")
LOCK_FILE = Path("dvc.lock")
CUSTOM = Path("custom")
# DVC includes every dvc.yaml in its status and metrics, so `tripmark audit` creates this one.
AUDIT_TEMPLATE = Path("stages/audit/pipeline.yaml")
AUDIT_PIPELINE = Path("audit/dvc.yaml")

PLAN = Path("data/plan")
FIRST_KEY = Path("data/first_key.json")
PAIRS = Path("data/pairs")
PHOTOS = Path("data/photos.parquet")
MARKED = Path("data/marked")
TENSORS = Path("data/tensors")
GENERATED = Path("data/generated")
STRESSED = Path("data/stressed")

WATERMARK = Path("models/watermark")
KEYS = Path("models/keys.json")
THRESHOLD = Path("models/threshold.json")
TARGETS = Path("models/targets")
FINETUNED = Path("models/finetuned")
EDITOR = Path("models/editor")

REPORTS = Path("reports")
TRAINING_LOG = REPORTS / "training"
TABLES = REPORTS / "tables"
INTERVALS = REPORTS / "intervals"
METRIC_INTERVALS = REPORTS / "figures.parquet"
METRICS = REPORTS / "metrics"
PLOTS = REPORTS / "plots"
CHARTS = REPORTS / "charts"
GRID = REPORTS / "grid.png"
REPORT = REPORTS / "index.html"
AUDIT = REPORTS / "audit"
STUDIES = REPORTS / "studies"

PAIRS_SUMMARY = PAIRS / "summary.json"
TRAINING_PAIRS = PAIRS / "train.parquet"
TEST_PAIRS = PAIRS / "test.parquet"
TEST_INPUTS = (TEST_PAIRS, MARKED / "test.parquet")
VALIDATION_INPUTS = (PAIRS / "validation.parquet", MARKED / "validation.parquet")
EFFECTIVE_SAMPLER = GENERATED / "sampler.json"

# What DVC or a stage reads and writes by itself.
PIPELINE_FILES = (
    *(PARAMS, PIPELINE, LOCK_FILE, REPORTS),
    *(PLAN, FIRST_KEY, PAIRS, PHOTOS, MARKED, TENSORS, GENERATED, STRESSED),
    *(WATERMARK, KEYS, THRESHOLD, TARGETS, FINETUNED, EDITOR),
)


def find_project_root() -> Path:
    """Return the nearest ancestor directory with params or a watermark, as a relative path.

    Outside a project, return the current directory.
    """
    current_directory = Path.cwd()
    for directory in (current_directory, *current_directory.parents):
        if (directory / PARAMS).exists() or (directory / WATERMARK).exists():
            return Path(os.path.relpath(directory))
    return Path()


def get_workspace_root() -> Path:
    """Return the project root, also from a temporary experiment, which lacks Git-ignored files."""
    return Path(os.environ.get("DVC_ROOT") or find_project_root())


def get_scratch_directory() -> Path:
    """Return the Git-ignored directory for checkpoints, logs and cached hashes."""
    return get_workspace_root() / ".scratch"
