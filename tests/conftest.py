import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests.support.mock_hub import MockHub
from tripmark.project.process_tuning import tune_process

# The hub's libraries read these when they are imported. All hub requests go to the mock.
TEMPORARY_DIRECTORY = Path(tempfile.mkdtemp(prefix="tripmark-tests-"))
SERVER = MockHub(TEMPORARY_DIRECTORY / "served")
os.environ.update(
    HF_ENDPOINT=SERVER.url,
    HF_HOME=str(TEMPORARY_DIRECTORY / "huggingface"),
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    TORCH_HOME=str(TEMPORARY_DIRECTORY / "torch"),
    TRIPMARK_CACHE=str(TEMPORARY_DIRECTORY / "cache"),
    TRIPMARK_DEVICE="cpu",
)

tune_process()
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_unconfigure():
    shutil.rmtree(TEMPORARY_DIRECTORY)


@pytest.fixture(autouse=True)
def isolated_custom_package(monkeypatch):
    """Keep the `custom` package of one test's project from shadowing that of the next."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] == "custom":
            del sys.modules[name]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda seconds: None))
    SERVER.root.mkdir(exist_ok=True)
    yield SERVER
    SERVER.reset()


@pytest.fixture
def editor():
    from tests.support.data import MINIATURE
    from tripmark.editors.families import load_editor

    return load_editor(MINIATURE / "editor")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that the compiler traces. It builds no kernels, which would take minutes."""
    import torch

    traced_graphs = []
    compile_function = torch.compile

    def record_graph(graph, _):
        traced_graphs.append(graph)
        return graph.forward

    def compile_without_kernels(function, dynamic, **_):
        return compile_function(function, dynamic=dynamic, backend=record_graph)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile_without_kernels)
    return traced_graphs
