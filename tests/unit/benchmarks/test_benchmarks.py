import json
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import gpu_check
from benchmarks.__main__ import main
from benchmarks.gpu_check import CASES, group_by_memory
from benchmarks.timing import Timing
from tests.support.data import ROOT

pytestmark = pytest.mark.slow


def test_benchmark_prints_only_json(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("benchmarks.precompute.ROW_COUNT", 2)
    main("precompute", as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert {"baseline_ms", "ours_ms", "ratio", "hardware"} <= result.keys()


@given(st.floats(8, 200))
def test_concurrent_cases_fit_gpu(capacity_gib):
    groups = group_by_memory(list(CASES), capacity_gib)
    assert sorted(name for group in groups for name in group) == sorted(CASES)
    for group in groups:
        assert len(group) == 1 or sum(CASES[name].memory_gib for name in group) <= capacity_gib


def test_crashed_worker_fails_only_its_case(monkeypatch):
    class MockExecutor(ThreadPoolExecutor):
        """The worker of `train` crashes in its warm-up, and then accepts no task."""

        def submit(self, function, case):
            if case.module == "train" and function is not gpu_check._warm_up:
                raise BrokenProcessPool
            return super().submit(self.run_case, case)

        def run_case(self, case):
            if case.module == "train":
                raise BrokenProcessPool
            return Timing(ms=1, warm_up_s=0, peak_gib=1)

    monkeypatch.setattr(gpu_check, "ProcessPoolExecutor", lambda *_, **__: MockExecutor())
    results = gpu_check._run_group(["train", "sample"], {}, None)
    assert results["train"] == {"error": "BrokenProcessPool()"}
    assert results["sample"]["ratio"] == 1
