import hashlib

import numpy as np
import pytest
import torch
import torchvision
from skimage.metrics import peak_signal_noise_ratio

from tests.support.data import make_pairs
from tripmark.data.parquet import write_batches
from tripmark.errors import TripmarkError
from tripmark.evaluation import quality
from tripmark.evaluation.latent_residual import compute_latent_residual_table
from tripmark.watermarks.keys import sample_keys
from tripmark.watermarks.patch import Patch

pytestmark = pytest.mark.slow

PAIRS = make_pairs(16)
ORIGINALS = PAIRS["original_image"]


@pytest.fixture
def alexnet_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    return tmp_path / "hub/checkpoints/alexnet-owt-7be5be79.pth"


def write_inputs(directory, marked):
    columns = {"marked_image": marked, "trigger": [0] * 16, "original_photo": [b""] * 16}
    write_batches(directory / "test.parquet", [PAIRS | columns])
    return [directory / "test.parquet"]


def test_load_lpips_requires_weights_without_download(alexnet_path):
    with pytest.raises(TripmarkError, match="weights are missing"):
        quality.load_lpips(may_download=False)


def test_fetch_lpips_saves_weights_where_torchvision_reads_them(alexnet_path, server, monkeypatch):
    content = bytes(range(256)) * 1000
    (server.root / "alexnet.pth").write_bytes(content)
    monkeypatch.setattr(quality, "ALEXNET_URL", f"{server.url}/alexnet.pth")
    monkeypatch.setattr(quality, "ALEXNET_SHA256_PREFIX", hashlib.sha256(content).hexdigest()[:8])
    quality.fetch_lpips()
    assert alexnet_path.read_bytes() == content
    assert torchvision.models.AlexNet_Weights.IMAGENET1K_V1.url.endswith(alexnet_path.name)


def test_quality_table_orders_images_by_distortion(alexnet_path, tmp_path):
    alexnet_path.parent.mkdir(parents=True)
    torch.save(torchvision.models.alexnet().state_dict(), alexnet_path)
    marked = ORIGINALS.copy()
    marked[0, 0, 0] ^= 1
    marked[1:] ^= 31
    table = quality.compute_quality_table(
        Patch(), sample_keys(0, "key", [0]), write_inputs(tmp_path, marked), download_lpips=False
    )
    expected_psnrs = list(map(peak_signal_noise_ratio, ORIGINALS, marked))
    assert table["psnr"].tolist() == pytest.approx(expected_psnrs)
    assert table["lpips"][0] < 1e-6 < table["lpips"][1:].min()
    assert table["ssim"][0] > 0.999 > table["ssim"][1:].max()


def test_latent_residual_uses_unscaled_latents(editor, tmp_path):
    marked = ORIGINALS ^ 15
    table = compute_latent_residual_table(editor, write_inputs(tmp_path, marked), seed=0)
    images = editor.pipeline.image_processor.preprocess(np.float32([ORIGINALS[2], marked[2]]) / 255)
    expected = torch.dist(*editor.pipeline.vae.encode(images).latent_dist.mean)
    assert table["mark"][2] == pytest.approx(expected.item(), rel=1e-3)
