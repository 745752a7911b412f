import os
import resource
from pathlib import Path

import pytest
import torch

from tripmark.errors import TripmarkError, handle_user_errors
from tripmark.project.digests import compute_stage_digest, load_stage_definitions
from tripmark.project.params import load_project_params
from tripmark.project.stage import (
    StageContext,
    lock_checkpoint_directory,
    remove_finished_checkpoints,
)
from tripmark.training.checkpoint import Checkpoint

STAGE_INPUTS = ("data/rows", "stages/train.py", "params.yaml")


def test_failed_save_preserves_previous_checkpoint(tmp_path, capsys):
    layer = torch.nn.Linear(100, 100)
    path = tmp_path / "checkpoint.pt"
    checkpoint = Checkpoint(path, {"layer": layer})
    saved_weight = layer.weight.clone()
    assert checkpoint.save(1)
    torch.nn.init.zeros_(layer.weight)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # Simulates a full disk.
    try:
        assert not checkpoint.save(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "step 2 could not be saved" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [path]

    (tmp_path / ".checkpoint.partial.pt").write_bytes(path.read_bytes()[:999])
    assert checkpoint.restore() == 1
    assert layer.weight.equal(saved_weight)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    stage = "{cmd: stages.train, params: [seed], deps: [data/plan/train.json, data/rows]}"
    (tmp_path / "dvc.yaml").write_text(f"stages: {{train: {stage}}}")
    for directory in ("data/plan", "stages"):
        (tmp_path / directory).mkdir(parents=True)
    for name in STAGE_INPUTS:
        (tmp_path / name).write_text("seed: 0")  # Valid as YAML and as Python.
    return tmp_path


def create_stage_context():
    stage = load_stage_definitions(Path("dvc.yaml"))["train"]
    Path("data/plan/train.json").write_text(compute_stage_digest(stage, load_project_params()))
    return StageContext("stages.train")


def get_checkpoint_directory(name):
    with lock_checkpoint_directory(name) as directory:
        return directory


def test_checkpoint_directory_depends_on_params_inputs_code(workspace):
    directories = [get_checkpoint_directory(create_stage_context().compute_cache_key())]
    assert get_checkpoint_directory(create_stage_context().compute_cache_key()) == directories[0]
    for name in STAGE_INPUTS:
        (workspace / name).write_text("seed: 1")
        directories.append(get_checkpoint_directory(create_stage_context().compute_cache_key()))
    with lock_checkpoint_directory(create_stage_context().compute_cache_key()):
        # A concurrent run of the same experiment gets another directory.
        directories.append(get_checkpoint_directory(create_stage_context().compute_cache_key()))
    assert len(set(directories)) == 5


def test_stage_context_rejects_stale_digest(workspace):
    assert vars(create_stage_context().params) == {"seed": 0}
    (workspace / "stages/train.py").write_text("seed: 1")
    with pytest.raises(TripmarkError, match=r"train\.json is out of date"):
        StageContext("stages.train")


def test_checkpoint_is_deleted_only_after_dvc_records_stage(workspace):
    finished = get_checkpoint_directory("train-a")
    with pytest.raises(KeyError), lock_checkpoint_directory("train-b") as failed:
        raise KeyError
    remove_finished_checkpoints("score")
    assert finished.exists()

    (workspace / "dvc.lock").touch()
    os.utime(finished / "finished", (0, 0))
    remove_finished_checkpoints("train")  # It runs again, so only `plan` was recorded.
    assert finished.exists()
    remove_finished_checkpoints("score")
    assert not finished.exists()
    assert failed.exists()


def test_out_of_memory_error_names_micro_batch_variable(capsys):
    with pytest.raises(SystemExit), handle_user_errors():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert "Lower TRIPMARK_MICRO_BATCH" in capsys.readouterr().err
