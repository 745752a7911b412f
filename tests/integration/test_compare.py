"""`tripmark compare` on real DVC experiments of a pipeline with known results."""

import math
import shutil

import pytest
from ruamel.yaml import YAML

from tests.support.data import make_params_file
from tests.support.projects import commit_all, run_checked
from tests.support.studies import create_study_project
from tripmark.cli.compare import compare as print_comparison
from tripmark.commands.compare import compare
from tripmark.errors import TripmarkError

PIPELINE = """
stages:
  report:
    cmd: python report.py ${poison_rate}
    params: [poison_rate, demo.finetune]
    outs: [reports/figures.parquet]
    metrics: [reports/metrics/summary.json: {cache: false}]
"""
REPORT_SCRIPT = """
import json, pathlib, sys
import pandas as pd

asr = float(sys.argv[1])
pathlib.Path("reports/metrics").mkdir(parents=True, exist_ok=True)
pathlib.Path("reports/metrics/summary.json").write_text(json.dumps({"asr": asr}))
columns = {"value": asr, "low": asr - 0.05, "high": asr + 0.1}
pd.DataFrame(columns, index=["specificity.asr"]).to_parquet("reports/figures.parquet")
"""


@pytest.fixture(scope="module")
def completed_project(tmp_path_factory):
    project = create_study_project(tmp_path_factory.mktemp("compare"), "", PIPELINE)
    (project / "report.py").write_text(REPORT_SCRIPT)
    run_checked(project, "dvc", "repro")
    commit_all(project)
    overrides = ["-S", "poison_rate=0.3", "-S", "demo.finetune.epochs=77"]
    run_checked(project, "dvc", "exp", "run", "--temp", "-n", "p3", *overrides)
    return project


@pytest.fixture
def project(completed_project, tmp_path, monkeypatch):
    project = shutil.copytree(completed_project, tmp_path / "project")
    monkeypatch.chdir(project / "reports")
    return project


def test_compare_returns_differing_params_with_metrics(project):
    frame = compare()
    assert frame.index.tolist() == ["p3", "workspace"]
    assert frame.columns[:3].tolist() == ["finetune.epochs", "poison_rate", "asr"]
    assert frame.loc["p3"].iloc[:5].tolist() == pytest.approx([77, 0.3, 0.3, 0.25, 0.4])
    assert frame.loc["workspace", "asr"] == frame.loc["workspace", "poison_rate"]
    assert frame["ear"].isna().all()


@pytest.mark.parametrize(
    ("output_format", "expected"),
    [
        ("text", "  0.300 (0.250 to 0.400)"),
        ("markdown", "| 0.300 (0.250 to 0.400)"),
        ("latex", r"$0.300$\newline{\scriptsize $[0.250$, $0.400]$}"),
    ],
)
def test_compare_prints_interval(project, capsys, output_format, expected):
    print_comparison(["HEAD", "p3"], output_format)
    assert expected in capsys.readouterr().out


def test_compare_omits_interval_without_dvc_cache(project):
    shutil.rmtree(project / ".dvc/cache")
    row = compare("p3").loc["p3"]
    assert row["asr"] == 0.3
    assert math.isnan(row["asr_low"])


@pytest.mark.parametrize(("name", "value"), [("poison_rate", 0.05), ("profile", "paper")])
def test_compare_omits_metrics_after_param_change(project, capsys, name, value):
    YAML().dump(make_params_file({name: value}), project / "params.yaml")
    assert compare("HEAD", "workspace")["asr"].isna().tolist() == [False, True]
    print_comparison(["workspace"])
    assert f"workspace has no current metrics: {name} changed" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["p4", "--help", ""])
def test_compare_rejects_unknown_name(project, name):
    with pytest.raises(TripmarkError, match="not a finished experiment"):
        compare(name)
