import signal

import pytest
import torch

from tests.support.toy_stage import STEP_COUNT, build_loop
from tripmark.errors import TripmarkError
from tripmark.training.checkpoint import Checkpoint


def run_until_sigterm(loop, checkpoint_directory, signal_step):
    with pytest.raises(SystemExit) as raised:
        for step, _ in loop.run(checkpoint_directory):
            if step == signal_step:
                signal.raise_signal(signal.SIGTERM)
    return raised.value.code


@pytest.mark.parametrize("signal_step", [1, 5, STEP_COUNT - 1])
def test_run_resumes_exactly_after_sigterm(tmp_path, capsys, signal_step):
    handler = signal.getsignal(signal.SIGTERM)
    assert run_until_sigterm(build_loop(), tmp_path, signal_step) == 143
    assert f"saved a checkpoint after step {signal_step + 1}" in capsys.readouterr().out
    assert signal.getsignal(signal.SIGTERM) == handler

    resumed = build_loop()
    assert len(list(resumed.run(tmp_path))) == STEP_COUNT - signal_step - 1
    uninterrupted = build_loop()
    uninterrupted.finish()
    assert resumed.model.weight.equal(uninterrupted.model.weight)


def test_run_reports_failed_save_after_sigterm(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Checkpoint, "save", lambda *_: False)
    assert run_until_sigterm(build_loop(), tmp_path, 1) == 143
    assert "could not save a checkpoint" in capsys.readouterr().out


def test_run_reraises_sigterm_received_after_last_step(tmp_path):
    received = []
    original_handler = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        for step, _ in build_loop().run(tmp_path):
            if step == STEP_COUNT:
                signal.raise_signal(signal.SIGTERM)
                assert not received
    finally:
        signal.signal(signal.SIGTERM, original_handler)
    assert received == [signal.SIGTERM]


def test_run_saves_no_checkpoint_with_non_finite_loss(tmp_path):
    loop = build_loop()
    with pytest.raises(TripmarkError, match="not finite at step 2"):
        for _ in loop.run(tmp_path):
            torch.nn.init.constant_(loop.model.weight, float("nan"))
            signal.raise_signal(signal.SIGTERM)
    assert not list(tmp_path.iterdir())
