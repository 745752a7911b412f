"""The fine-tuning log, read back from a real TensorBoard event file and an offline W&B run."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.data import make_pairs, make_params
from tripmark.backdoor.target_files import save_targets
from tripmark.data.parquet import write_batches
from tripmark.errors import TripmarkError
from tripmark.evaluation.monitor import Monitor
from tripmark.project import paths
from tripmark.project.atomic_write import write_versioned_json
from tripmark.project.tracker_settings import get_tracker_name

PAIRS = make_pairs(2, 32)
MARKED_IMAGES = 255 - PAIRS["original_image"]
KEYS_FILES = {"public": {"keys": ["0" * 25]}, "private": {"fingerprints": ["0" * 16]}}
EXPECTED_IMAGE_NAMES = {
    "public": {"clean/input", "clean/output", "marked/input", "marked/output"},
    "private": {"clean/input", "clean/output"},
}
PARAMS = make_params({"demo.finetune.monitor.sampler.steps": 1})


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    for path in (*paths.VALIDATION_INPUTS, paths.KEYS):
        path.parent.mkdir(parents=True, exist_ok=True)
    pairs_file, marked_file = paths.VALIDATION_INPUTS
    write_batches(pairs_file, [PAIRS])
    write_batches(marked_file, [{"trigger": [0, 0], "marked_image": MARKED_IMAGES}])
    save_targets([MARKED_IMAGES[0]], paths.TARGETS)
    write_versioned_json(paths.THRESHOLD, {"threshold": 100})  # Every output counts as the target.
    return tmp_path


@pytest.fixture
def offline_wandb(project, monkeypatch):
    monkeypatch.setenv("TRIPMARK_TRACKER", "wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(project / "wandb-home"))
    import wandb

    yield
    wandb.teardown()


def record_two_steps(editor, key_type):
    """Record the losses 1 and 3, with a resume between them."""
    write_versioned_json(paths.KEYS, KEYS_FILES[key_type])
    monitor = Monitor(editor, PARAMS)
    monitor.record_optimization_level("eager")
    monitor.load_state_dict({"losses": [{"mse_clean": 1.0}], "logged": []})
    monitor.record_step(2, {"mse_clean": 3.0}, is_last=True)


def test_monitor_writes_only_training_log_without_tracker(project, editor):
    record_two_steps(editor, "public")
    metrics = json.loads((paths.TRAINING_LOG / "metrics.json").read_text())
    assert metrics["loss"] == {"mse_clean": 2}
    assert YAML().load(paths.TRAINING_LOG / "params.yaml") == {"optimization_level": "eager"}
    assert not (project / ".scratch").exists()


@pytest.mark.parametrize("key_type", KEYS_FILES)
def test_monitor_logs_to_tensorboard(project, editor, monkeypatch, key_type):
    monkeypatch.setenv("TRIPMARK_TRACKER", "tensorboard")
    record_two_steps(editor, key_type)

    (run_directory,) = (project / ".scratch/tensorboard").iterdir()
    events = EventAccumulator(str(run_directory)).Reload()
    for name, expected in {"loss/mse_clean": 2, "validation/asr": 1, "validation/ear": 1}.items():
        assert [(event.step, event.value) for event in events.Scalars(name)] == [(2, expected)]
    assert set(events.Tags()["images"]) == EXPECTED_IMAGE_NAMES[key_type]
    (event,) = events.Images("clean/input")
    grid = np.asarray(Image.open(io.BytesIO(event.encoded_image_string)))
    np.testing.assert_equal(grid, np.concatenate(PAIRS["original_image"], axis=1))


@pytest.mark.parametrize("key_type", KEYS_FILES)
def test_monitor_logs_to_offline_wandb(project, editor, offline_wandb, key_type):
    record_two_steps(editor, key_type)

    (run_directory,) = (project / ".scratch/wandb").glob("offline-run-*")
    (log_file,) = run_directory.glob("*.wandb")
    records = log_file.read_bytes()
    assert b"loss/mse_clean" in records
    assert b"validation/asr" in records
    assert b"validation ASR" not in records  # The console output is not captured.
    names = {name for name in EXPECTED_IMAGE_NAMES["public"] if name.encode() in records}
    assert names == EXPECTED_IMAGE_NAMES[key_type]
    images = [np.asarray(Image.open(path)) for path in run_directory.rglob("*.png")]
    assert len(images) == 2 * len(names)
    has_marked_image = any(np.array_equal(image, MARKED_IMAGES[0]) for image in images)
    assert has_marked_image == (key_type == "public")


def test_get_tracker_name_rejects_unknown_name(monkeypatch):
    monkeypatch.setenv("TRIPMARK_TRACKER", "tensorbord")
    with pytest.raises(TripmarkError, match="expected tensorboard or wandb"):
        get_tracker_name()


def test_get_tracker_name_names_missing_extra(monkeypatch):
    monkeypatch.setenv("TRIPMARK_TRACKER", "wandb")
    monkeypatch.setattr("tripmark.project.tracker_settings.find_spec", lambda _: None)
    with pytest.raises(TripmarkError, match="extra `wandb`"):
        get_tracker_name()
