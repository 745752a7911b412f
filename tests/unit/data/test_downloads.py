import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from tests.support.network import reject_as_gated, reject_requests
from tripmark.data.downloads import MAX_ATTEMPTS, download, get_cached_path, resolve_model_directory
from tripmark.errors import TripmarkError

CONTENT = np.random.default_rng(0).bytes(300_000)


@pytest.fixture
def url(server, tmp_path):
    (server.root / f"{tmp_path.name}.bin").write_bytes(CONTENT)
    return f"{server.url}/{tmp_path.name}.bin"


@pytest.fixture
def repository(server, tmp_path):
    name = f"someone/{tmp_path.name.replace('_', '')}"
    (server.root / name).mkdir(parents=True)
    (server.root / name / "config.json").write_text("{}")
    return name


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_resumes_in_next_run(url, server, supports_ranges):
    get_cached_path(url).parent.mkdir(parents=True)
    Path(f"{get_cached_path(url)}.partial").write_bytes(CONTENT[:200_000])
    server.max_body_bytes = 0
    server.supports_ranges = supports_ranges
    with pytest.raises(TripmarkError, match=f"{url}.*resume"):
        download(url)
    assert not get_cached_path(url).exists()
    assert len(server.served) == MAX_ATTEMPTS

    server.max_body_bytes = None
    assert download(url).read_bytes() == CONTENT
    _, first_byte = server.served[-1]
    assert (first_byte > 100_000) == supports_ranges


def test_download_accepts_complete_partial_file(url):
    path = download(url)
    path.rename(f"{path}.partial")
    assert download(url).read_bytes() == CONTENT


def test_download_restarts_if_partial_file_exceeds_remote_size(url):
    get_cached_path(url).parent.mkdir(parents=True)
    Path(f"{get_cached_path(url)}.partial").write_bytes(bytes(len(CONTENT) + 1))
    assert download(url).read_bytes() == CONTENT


def test_download_verifies_cached_file_without_request(url, server):
    digest = hashlib.sha256(CONTENT).hexdigest()
    download(url, digest).write_bytes(b"tampered")
    with pytest.raises(TripmarkError, match=f"expected {digest}"):
        download(url, digest)
    assert len(server.served) == 1


def test_download_rejects_file_larger_than_free_space(url, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(TripmarkError, match="TRIPMARK_CACHE"):
        download(url)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_retries_dropped_connection(url, server, tmp_path, supports_ranges):
    server.served.append("A placeholder, so that the first attempt is the one dropped")
    server.drops_every = 2
    server.supports_ranges = supports_ranges
    destination = tmp_path / "checkpoints/weights.pth"
    download(url, destination=destination)
    assert destination.read_bytes() == CONTENT


def test_download_continues_while_it_progresses(url, server):
    (server.root / url.rpartition("/")[2]).write_bytes(4 * CONTENT)
    server.max_body_bytes = 70_000
    assert download(url).read_bytes() == 4 * CONTENT
    assert len(server.served) > 2 * MAX_ATTEMPTS


def test_download_does_not_retry_404(server):
    with pytest.raises(TripmarkError, match="HTTP 404"):
        download(f"{server.url}/gone.bin")
    assert len(server.paths) == 1


def test_concurrent_downloads_share_one_transfer(url, server):
    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(download, [url] * 4))
    assert {path.read_bytes() for path in paths} == {CONTENT}
    assert len(server.served) == 1


def test_gated_model_error_explains_login(repository, server, monkeypatch):
    reject_as_gated(monkeypatch, "/resolve/")
    expected = f"{server.url}/{repository} is gated.*hf auth login.*HF_TOKEN"
    with pytest.raises(TripmarkError, match=expected):
        resolve_model_directory(repository, ["config.json"], "copy it.")


def test_partly_cached_model_reports_failed_download(repository, server, monkeypatch):
    (server.root / repository / "weights.bin").write_bytes(CONTENT)
    resolve_model_directory(repository, ["config.json"], "copy it.")
    reject_requests(monkeypatch, 400, "weights.bin")
    with pytest.raises(TripmarkError, match="Run again to resume"):
        resolve_model_directory(repository, ["weights.bin"], "copy it.")


def test_cached_model_opens_behind_rejecting_proxy(repository, monkeypatch):
    from httpx2 import ProxyError  # The hub client's HTTP library

    def reject_request(*_, **__):
        raise ProxyError("403 Forbidden")

    expected = resolve_model_directory(repository, ["config.json"], "copy it.")
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", reject_request)
    assert resolve_model_directory(repository, ["config.json"], "copy it.") == expected
    with pytest.raises(TripmarkError, match=r"ProxyError.*tripmark fetch"):
        resolve_model_directory("someone/uncached", ["config.json"], "copy it.")
