import pytest
from diffusers import StableDiffusionInstructPix2PixPipeline

from tests.support.data import MINIATURE, ROOT
from tests.unit.miniature.test_pretraining import read_tensor_layout
from tripmark.miniature.__main__ import retrain
from tripmark.miniature.pretraining import PretrainingConfig


def test_retrain_writes_shipped_layout(tmp_path, monkeypatch):
    monkeypatch.setattr("tripmark.miniature.__main__.EXAMPLE_COUNT", 16)
    monkeypatch.setattr("tripmark.miniature.clip.STEP_COUNT", 2)
    config = PretrainingConfig(steps=2, batch_size=4, learning_rate=1e-3)
    for name in ("editor.VAE", "editor.PRETRAINING", "klein.PRETRAINING", "klein.PROBE"):
        monkeypatch.setattr(f"tripmark.miniature.{name}_CONFIG", config)
    retrain(tmp_path, seed=0)
    for name in ("editor", "clip", "klein"):
        assert read_tensor_layout(tmp_path / name) == read_tensor_layout(MINIATURE / name)


def test_proxy_editor_loads_in_diffusers_with_17m_parameters(tmp_path, monkeypatch):
    config = PretrainingConfig(steps=1, batch_size=4, learning_rate=1e-3)
    monkeypatch.setattr("tripmark.miniature.proxy_editor.PRETRAINING_CONFIG", config)
    monkeypatch.setattr("tripmark.miniature.proxy_editor.EXAMPLE_COUNTS", {16: 2, 32: 2})
    monkeypatch.chdir(ROOT)
    retrain(tmp_path, 0, ["stand-in"], str(MINIATURE / "editor/vae"))
    pipeline = StableDiffusionInstructPix2PixPipeline.from_pretrained(tmp_path / "stand-in")
    assert pipeline.unet.num_parameters() == pytest.approx(17e6, rel=0.05)
