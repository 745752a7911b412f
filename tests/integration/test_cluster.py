"""SIGTERM and launchers, with DVC running a small stage. All nodes are on loopback."""

import os
import shlex
import signal
import socket

import pytest
import torch
from ruamel.yaml import YAML

from tests.support.data import ROOT
from tests.support.finetune_stage import finetune_editor
from tests.support.polling import wait_for_file
from tests.support.projects import run_checked, run_process, start_process
from tests.support.toy_stage import build_loop
from tests.support.training import write_cache


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.
    run_checked(tmp_path, "dvc", "init", "--no-scm")
    stages = {
        name: {"cmd": f"python -m tests.support.{name}_stage"} for name in ("toy", "finetune")
    }
    YAML().dump({"stages": stages}, tmp_path / "dvc.yaml")
    return tmp_path


def set_two_node_launcher(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = ["bash", str(ROOT / "tests/support/two_nodes.sh"), str(port)]
    monkeypatch.setenv("TRIPMARK_LAUNCHER", shlex.join(command))


@pytest.mark.parametrize(
    ("layout", "expected_step"), [("one process", 4), ("two processes", 5), ("two nodes", 5)]
)
def test_sigterm_to_process_group_saves_checkpoint(project, monkeypatch, layout, expected_step):
    with monkeypatch.context() as environment:
        environment.setenv("PAUSE_AT_STEP", "3")
        if layout == "two processes":
            environment.setenv("TRIPMARK_PROCESSES", "2")
        if layout == "two nodes":
            set_two_node_launcher(environment)
        # The signal also terminates `cat`, so the stage's output is then a broken pipe.
        with start_process(project, "sh", "-c", "dvc repro toy 2>&1 | cat") as process:
            wait_for_file(project / "paused")
            os.killpg(process.pid, signal.SIGTERM)
    wait_for_file(project / "checkpoints/Toy.pt")

    resumed = build_loop()
    resumed_steps = [step for step, _ in resumed.run(project / "checkpoints")]
    assert resumed_steps[0] == expected_step + 1
    uninterrupted = build_loop()
    uninterrupted.finish()
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict())
    assert not (project / "weights.pt").exists()


def test_two_nodes_match_weights_of_one_process(project, editor, monkeypatch):
    initial = torch.cat([parameter.flatten() for parameter in editor.network.parameters()])
    (project / "cache").mkdir()
    write_cache(editor, project / "cache")
    expected = finetune_editor(project / "cache")

    set_two_node_launcher(monkeypatch)
    run_checked(project, "dvc", "repro", "finetune")
    first, second = (torch.load(project / f"weights-{rank}-of-2.pt") for rank in (0, 1))
    assert first.equal(second)
    assert (first - expected).norm() < 0.01 * (expected - initial).norm()


@pytest.mark.parametrize(
    ("launcher", "message"),
    [("no-such-launcher", "Could not run TRIPMARK_LAUNCHER"), ("python", "without LOCAL_RANK")],
)
def test_invalid_launcher_fails_stage(project, monkeypatch, launcher, message):
    monkeypatch.setenv("TRIPMARK_LAUNCHER", launcher)
    status, output = run_process(project, "dvc", "repro", "toy")
    assert status != 0
    assert message in output
