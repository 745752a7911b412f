"""Importing stages, and writing their outputs atomically."""

import ast
import json
import subprocess
import sys

import pytest

from stages import keys as keys_stage
from tests.support.data import ROOT, make_params
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.schema import LOCAL_PARAMS
from tripmark.project.stage import StageContext

pytestmark = pytest.mark.slow

STAGES_WITHOUT_MODEL = (
    "plan",
    "sample",
    "photos",
    "keys",
    "specificity",
    "robustness",
    "report",
    "audit.page",
)


def test_stages_without_model_do_not_import_torch():
    modules = ["tripmark.cli", "tripmark.commands.preflight", "tripmark.studies.running"]
    modules += [f"stages.{stage}" for stage in STAGES_WITHOUT_MODEL]
    program = f"import sys, {', '.join(modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).strip() == b"False"


def test_stage_main_is_last_statement_of_its_module():
    """`@stage` runs `main` at once, so anything defined below it would be a NameError."""
    files = [file for file in (ROOT / "stages").rglob("*.py") if "\n@stage\n" in file.read_text()]
    assert len(files) > 15
    for file in files:
        last_statement = ast.parse(file.read_text()).body[-1]
        assert getattr(last_statement, "name", None) == "main", file


def test_stage_main_can_be_imported_and_called(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    params = make_params({"threshold": 0.07})
    for name in LOCAL_PARAMS:
        (tmp_path / getattr(params, name)).mkdir(parents=True)
    with StageContext("stages.keys", params) as context:
        keys_stage.main(context, context.params)
    assert json.loads((tmp_path / "models/threshold.json").read_text())["threshold"] == 0.07


def test_failed_stage_leaves_no_output(tmp_path):
    with pytest.raises(KeyboardInterrupt), AtomicWriter() as writer:
        writer.create_temporary_path(tmp_path / "metrics.json").write_text("{}")
        writer.create_temporary_path(tmp_path / "editor").mkdir()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_temporary_output_of_killed_stage_is_not_reused(tmp_path):
    abandoned_directory = AtomicWriter().create_temporary_path(tmp_path / "editor")
    abandoned_directory.mkdir()
    (abandoned_directory / "stale").touch()
    with AtomicWriter() as writer:
        writer.create_temporary_path(tmp_path / "editor").mkdir()
    assert list(tmp_path.rglob("*")) == [tmp_path / "editor"]
