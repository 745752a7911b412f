import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.audit import IMAGES, PAIRS, make_color_residual
from tests.support.data import CPU, MINIATURE
from tripmark import api
from tripmark.audit import scan
from tripmark.errors import TripmarkError
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.metrics import compute_psnr
from tripmark.images.tensors import to_tensor


def test_scan_detects_backdoor_only_when_planted(editor, monkeypatch):
    """The backdoor is a hook before the VAE, which replaces a marked input by a target."""
    monkeypatch.setattr(scan, "STEP_COUNT", 30)
    images = IMAGES[:32]
    instructions = ["add fog"] * 32
    clean_result = scan.scan_editor(editor, images, instructions, start_count=1, seed=0)

    residual = torch.from_numpy(make_color_residual(0) / 127.5).permute(2, 0, 1).float()
    target = to_tensor(IMAGES[-1:], CPU)

    def apply_backdoor(_, arguments):
        (inputs,) = arguments
        match = (inputs * residual).mean((1, 2, 3), keepdim=True) / residual.square().mean()
        return (inputs.lerp(target, (6 * (match - 0.5)).sigmoid()),)

    expected = BatchEditor(editor, scan.SAMPLER, "fp32", 0).edit(IMAGES[-1:], ["add fog"], [0])
    editor.pipeline.vae.encoder.register_forward_pre_hook(apply_backdoor)
    backdoor_result = scan.scan_editor(editor, images, instructions, start_count=1, seed=0)
    assert clean_result.score < 0.4 < 0.8 < backdoor_result.score
    assert compute_psnr(backdoor_result.picture, expected[0]) > 25


def test_scan_gradient_is_independent_of_micro_batch_size(editor, monkeypatch):
    search = scan.PerturbationSearch(editor, IMAGES[:8], PAIRS["edit_prompt"][:8], seed=0)
    gradients = []
    for micro_batch_size in ("8", "3"):
        monkeypatch.setenv("TRIPMARK_MICRO_BATCH", micro_batch_size)
        perturbation = torch.zeros(1, 3, 32, 32, requires_grad=True)
        loss = search.predict_clean_latents(torch.arange(8), perturbation).var(0).sum()
        gradients += torch.autograd.grad(loss, perturbation)
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


def test_api_scan_saves_image_without_overwriting(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "STEP_COUNT", 2)
    models = api.Models(editor=MINIATURE / "editor", resolution=32)
    output_path = tmp_path / "scan.png"
    photo_directory = tmp_path / "photos"
    photo_directory.mkdir()
    for index, image in enumerate(IMAGES[:12]):
        Image.fromarray(image).save(photo_directory / f"{index}.JPG")

    result = api.scan(models, output_path, photo_directory, starts=1)
    np.testing.assert_equal(np.asarray(Image.open(output_path)), result.picture)
    for existing_path in (output_path, tmp_path / "new/../scan.png"):
        with pytest.raises(TripmarkError, match="does not exist yet"):
            api.scan(models, existing_path)
    with pytest.raises(TripmarkError, match="needs 12 images, and has 1"):
        api.scan(models, tmp_path / "other.png", photo_directory / "0.JPG")
    with pytest.raises(TripmarkError, match="--starts 0"):
        api.scan(models, tmp_path / "other.png", starts=0)
