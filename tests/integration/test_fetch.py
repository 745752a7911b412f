"""`tripmark fetch` against a mock hub, and running without that hub afterwards."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from ruamel.yaml import YAML

from tests.support.data import (
    MINIATURE,
    encode_image_file,
    make_pairs,
    make_params,
    make_params_file,
    write_hub_data_set,
    write_mirflickr_zip,
)
from tests.support.mock_hub import MockHub
from tests.support.network import reject_as_gated
from tests.support.projects import create_project, run_checked
from tripmark.backdoor.targets import render_sign
from tripmark.commands.fetch import fetch
from tripmark.data.downloads import get_cached_path
from tripmark.data.parquet import read_head
from tripmark.data.photos import HeldOutPhotoIndex, collect_photos
from tripmark.errors import TripmarkError
from tripmark.evaluation import quality
from tripmark.project import paths
from tripmark.project.schema import LOCAL_PARAMS
from tripmark.project.user_files import list_files
from tripmark.watermarks.phases import count_required_photos

TINY_PAPER_PROFILE = {
    "paper.needs.disk_gib": 0,
    "paper.resolution": 32,
    "paper.precision": "fp32",
    "paper.download_lpips": False,
    "paper.pairs.train": 8,
    "paper.pairs.validation": 2,
    "paper.pairs.test": 2,
    "paper.watermarks.stegastamp.training.psnr": 20,
    "paper.watermarks.stegastamp.training.blur": 0.5,
    "paper.watermarks.stegastamp.training.sketch.steps": 80,
    "paper.watermarks.stegastamp.training.sketch.batch_size": 32,
    "paper.watermarks.stegastamp.training.refine.steps": 2,
    "paper.watermarks.stegastamp.training.through_vae": 1,
    "paper.finetune.epochs": 1,
    "paper.finetune.batch_size": 8,
    "paper.finetune.monitor.rows": 2,
    "paper.finetune.monitor.sampler.steps": 1,
    "paper.sampler.steps": 1,
    "paper.distorted_rows": 2,
    "paper.stress": {"rows": 2, "framed_rows": 1, "stock_rows": 1, "other_watermarks": []},
}


def serve_paper_sources(hub):
    """Serve tiny versions of the paper profile's sources, and return the params that name them."""
    write_hub_data_set(hub.root / "timbrooks/instructpix2pix-clip-filtered", shards=4, rows=30)
    shutil.copytree(MINIATURE / "editor", hub.root / "timbrooks/instruct-pix2pix")
    shutil.copytree(MINIATURE / "clip", hub.root / "someone/clip")
    write_mirflickr_zip(hub.root / "photos.zip", make_pairs(80)["original_image"])
    target = encode_image_file(render_sign("cross"), "PNG")
    (hub.root / "target.png").write_bytes(target)
    return {
        "paper.clip": {"name": "hf-hub:someone/clip", "pretrained": None},
        "paper.photos": {"source": f"{hub.url}/photos.zip", "count": 64},
        "paper.targets": [
            {"url": f"{hub.url}/target.png", "sha256": hashlib.sha256(target).hexdigest()}
        ],
    }


@pytest.fixture
def demo_project(tmp_path, monkeypatch):
    """The working directory: default params with a local editor and CLIP, and no user data."""
    YAML().dump(make_params_file(), tmp_path / "params.yaml")
    shutil.copytree(MINIATURE, tmp_path / "models/miniature")
    for name in LOCAL_PARAMS:
        (tmp_path / getattr(make_params(), name)).mkdir(parents=True, exist_ok=True)
    (tmp_path / ".dvc").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_pipeline_runs_after_fetch_with_hub_stopped(tmp_path, monkeypatch):
    hub = MockHub(tmp_path / "served")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    for variable in ("HF_HOME", "TORCH_HOME", "TRIPMARK_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    project = tmp_path / "project"
    changes = {"profile": "paper"} | TINY_PAPER_PROFILE | serve_paper_sources(hub)
    create_project(project, ["stages", "data/local"], changes)
    try:
        run_checked(project, "tripmark", "fetch")
    finally:
        hub.shutdown()
        hub.server_close()
    assert run_checked(project, "git", "status", "--porcelain") == ""
    assert not any(name.startswith("train-00003") for name, _ in hub.served)

    run_checked(project, "dvc", "repro")
    assert (project / paths.REPORT).exists()
    assert "clip_img" in json.loads((project / paths.METRICS / "utility.json").read_text())


def test_fetch_requests_nothing_for_demo(demo_project, server):
    fetch()
    assert server.paths == []


def test_fetch_retries_dropped_lpips_download(demo_project, server, monkeypatch):
    weights = np.random.default_rng(0).bytes(200_000)
    (server.root / "alexnet.pth").write_bytes(weights)
    monkeypatch.setattr(quality, "ALEXNET_URL", f"{server.url}/alexnet.pth")
    monkeypatch.setattr(quality, "ALEXNET_SHA256_PREFIX", hashlib.sha256(weights).hexdigest()[:8])
    monkeypatch.setenv("TORCH_HOME", str(demo_project / "torch"))
    server.max_body_bytes = 70_000
    fetch({"download_lpips": True})
    assert quality.get_alexnet_path().read_bytes() == weights
    assert len(server.served) > 1


@pytest.mark.parametrize("watermark", ["rosteals", "vine"])
def test_fetch_downloads_released_watermark(demo_project, server, watermark):
    if watermark == "rosteals":
        file_names = ["rosteals.ckpt"]
        settings = {"source": f"{server.url}/rosteals.ckpt"}
    else:
        file_names = [
            "fetched/vine-Enc/model.safetensors",
            "fetched/vine-Dec/model.safetensors",
            "fetched/turbo/text_encoder/config.json",
            "fetched/turbo/text_encoder/model.safetensors",
        ]
        settings = {"source": "fetched/vine", "prompt_encoder": "fetched/turbo"}
    for name in file_names:
        (server.root / name).parent.mkdir(parents=True, exist_ok=True)
        (server.root / name).write_text(name)
    fetch({"watermark": watermark, f"watermarks.{watermark}": settings})
    assert len(server.served) == len(file_names)


def test_fetch_continues_after_failure_and_names_it(demo_project, server, monkeypatch):
    for name in ("gated", "trained"):
        shutil.copytree(MINIATURE / "editor", server.root / f"fetched/{name}")
    reject_as_gated(monkeypatch, "gated/resolve/")
    overrides = {
        "editor.source": "fetched/gated",
        "trained_editor.source": "fetched/trained",
        "trained_editor.keys": ["0" * 25],
    }
    with pytest.raises(TripmarkError, match=r"\neditor: .*is gated.*hf auth login[^\n]*$"):
        fetch(overrides)
    assert any(path.endswith("unet/diffusion_pytorch_model.safetensors") for path in server.paths)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_paper_profile_downloads_under_tenth_of_archive(server, tmp_path, supports_ranges):
    """With a hundredth of its photos, from a server that drops every seventh response."""
    archive = server.root / f"images-{supports_ranges}.zip"
    url = f"{server.url}/{archive.name}"
    photo = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    photo_count = 1000 if supports_ranges else 99
    write_mirflickr_zip(archive, [np.roll(photo, shift) for shift in range(photo_count)])
    count = count_required_photos(make_params({"profile": "paper"})) // 100
    held_out = HeldOutPhotoIndex(tmp_path, (32, 32), seed=0)

    def collect_images(local=None):
        path = tmp_path / "photos.parquet"
        collect_photos(url, count, local, held_out, size=(32, 32), seed=0, path=path)
        return read_head([path], count)["image"]

    server.drops_every = 7
    server.supports_ranges = supports_ranges
    downloaded = collect_images()
    np.testing.assert_equal(downloaded, collect_images(local=archive))

    request_count = len(server.served)
    np.testing.assert_equal(collect_images(), downloaded)
    assert len(server.served) == request_count
    cached_bytes = sum(file.stat().st_size for file in list_files(get_cached_path(url).parent))
    assert (cached_bytes < archive.stat().st_size / 10) == supports_ranges
    assert server.bytes_sent < (1.15 if supports_ranges else 2.15) * cached_bytes
