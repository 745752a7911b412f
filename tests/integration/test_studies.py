"""`tripmark study`, run locally and on mock Slurm commands, with real DVC and submitit."""

import json
import signal
from contextlib import suppress

import pandas as pd
import psutil
import pytest

from tests.support.polling import wait_for_file
from tests.support.projects import run_checked, run_process, start_process
from tests.support.studies import (
    PARTLY_FAILING_STUDY,
    PASSING_STUDY,
    PIPELINE,
    create_study_project,
    install_mock_slurm,
)
from tripmark.errors import TripmarkError
from tripmark.studies.running import run_study
from tripmark.studies.slurm import parse_slurm_options

SLOW_CHECKPOINT_PIPELINE = """
stages:
  train:
    cmd: trap 'sleep 1; touch $DVC_ROOT/saved; exit 143' TERM; touch $DVC_ROOT/started; sleep 300
"""


@pytest.fixture
def queue(tmp_path, monkeypatch):
    return install_mock_slurm(tmp_path / "slurm", monkeypatch)


def list_statuses(capsys):
    capsys.readouterr()
    run_study("rates.yaml", dry_run=True)
    return [line[:7].strip() for line in capsys.readouterr().out.splitlines()[:-1]]


def start_job(project, script):
    return start_process(project, "env", f"SLURM_JOB_ID={script.name}", "bash", script)


def test_study_runs_unfinished_experiments(tmp_path, monkeypatch, capsys):
    project = create_study_project(tmp_path / "Études", PARTLY_FAILING_STUDY)
    (project / "reports/metrics").mkdir(parents=True)
    (project / "reports/metrics/audit.json").write_text('{"scan": 0.9}')  # Of an earlier editor.
    run_checked(project, "git", "add", "reports")
    run_checked(project, "git", "commit", "--message", "Audit")

    status, output = run_process(project, "tripmark", "study", "rates.yaml", "--jobs", "2")
    assert status == 1
    assert "These runs failed" in output
    assert run_checked(project, "git", "status", "--short").split() == ["??", "reports/studies/"]
    means = json.loads((project / "reports/studies/rates.json").read_text())["runs"]
    assert means["<b>low</b>"] == {"profile": "demo", "seeds": [0], "specificity": {"asr": 0.17}}

    table = pd.read_csv(project / "reports/studies/rates.csv")
    assert table["status"].tolist() == ["done", "failed"]
    assert table["specificity.asr"].fillna(-1).tolist() == [0.17, -1]
    assert table["paper.specificity.asr"][0] == 0.956
    assert "failed (seed 0)" in (project / "reports/studies/rates.md").read_text("utf-8")
    assert "&lt;b&gt;low" in (project / "reports/studies/rates.html").read_text("utf-8")

    monkeypatch.chdir(project)
    assert list_statuses(capsys) == ["done", "to run"]
    (project / "dvc.yaml").write_text(PIPELINE + "# Other code\n")
    assert list_statuses(capsys) == ["to run", "to run"]


def test_study_can_be_rerun_after_dvc_is_killed(tmp_path, monkeypatch):
    pipeline = PIPELINE.replace("cmd: ", "cmd: test -e $DVC_ROOT/fixed || kill -9 $PPID; ")
    monkeypatch.chdir(create_study_project(tmp_path, PASSING_STUDY, pipeline))
    with pytest.raises(TripmarkError, match="These runs failed"):
        run_study("rates.yaml")
    (tmp_path / "fixed").touch()
    run_study("rates.yaml")
    assert pd.read_csv("reports/studies/rates.csv")["status"].tolist() == ["done"]


def test_slurm_study_is_collected_after_jobs_end(tmp_path, queue, monkeypatch, capsys):
    project = create_study_project(tmp_path / "project", PARTLY_FAILING_STUDY)
    monkeypatch.chdir(project)
    with pytest.raises(TripmarkError, match="no job was submitted"):
        run_study("rates.yaml", collect=True)

    options = parse_slurm_options(["partition=gpu", "time=600", "exclusive"])
    run_study("rates.yaml", slurm=True, slurm_options=options)
    run_study("rates.yaml", slurm=True)  # Queued runs are not submitted again.
    first_script, second_script = sorted(queue.iterdir())
    for flag in ("--partition=gpu", "--time=600", "--exclusive"):
        assert f"#SBATCH {flag}\n" in first_script.read_text()
    assert "--dependency" not in first_script.read_text()
    assert "#SBATCH --dependency=afterany:1\n" in second_script.read_text()
    assert list_statuses(capsys) == ["queued", "queued"]
    for collect in (True, False):
        with pytest.raises(TripmarkError, match="still pending or running: 1, 2"):
            run_study("rates.yaml", collect=collect)

    for script, expected_status in ((first_script, 0), (second_script, 1)):
        with start_job(project, script) as job:
            output, _ = job.communicate()
        assert job.returncode == expected_status, output
        script.unlink()
    assert list_statuses(capsys) == ["done", "failed"]
    with pytest.raises(TripmarkError, match="These runs failed"):
        run_study("rates.yaml", collect=True)
    assert pd.read_csv("reports/studies/rates.csv")["specificity.asr"][0] == 0.17

    run_study("rates.yaml", slurm=True)  # Only the failed run is submitted again.
    assert [script.name for script in queue.iterdir()] == ["3"]


@pytest.mark.parametrize(
    ("signal_number", "includes_descendants"), [(signal.SIGTERM, False), (signal.SIGUSR2, True)]
)
def test_slurm_job_waits_for_checkpoint_after_signal(
    tmp_path, queue, monkeypatch, signal_number, includes_descendants
):
    """Slurm's process tracking plugin decides whether a task's descendants get the signal."""
    project = create_study_project(tmp_path / "project", PASSING_STUDY, SLOW_CHECKPOINT_PIPELINE)
    monkeypatch.chdir(project)
    run_study("rates.yaml", slurm=True)
    script = queue / "1"
    # Slurm signals the task, and not the batch shell.
    script.write_text(script.read_text().replace("\nsrun ", "\nexec srun "))
    with start_job(project, script) as job:
        wait_for_file(project / "started")
        descendants = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(signal_number)
        if includes_descendants:
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)
        job.communicate()
    assert (project / "saved").exists()
    was_requeued = (queue.parent / "scontrol-arguments").exists()
    assert was_requeued == (signal_number == signal.SIGUSR2)


def test_slurm_job_requests_gpu_for_paper_profile(tmp_path, queue, monkeypatch):
    monkeypatch.chdir(create_study_project(tmp_path / "project", PASSING_STUDY))
    monkeypatch.setenv("TRIPMARK_PROCESSES", "4")
    run_study("rates.yaml", slurm=True, changes={"profile": "paper"})
    assert "#SBATCH --gpus-per-node=4\n" in (queue / "1").read_text()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("time=12:00:00", "expected a number of minutes"),
        ("nodes=2", "not supported"),
        ("partition gpu", "expected NAME=VALUE"),
    ],
)
def test_invalid_slurm_option_submits_nothing(tmp_path, queue, monkeypatch, option, message):
    monkeypatch.chdir(create_study_project(tmp_path / "project", PASSING_STUDY))
    with pytest.raises(TripmarkError, match=message):
        run_study("rates.yaml", slurm=True, slurm_options=parse_slurm_options([option]))
    assert not list(queue.iterdir())
