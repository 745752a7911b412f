"""The metrics, pages and charts that the evaluation stages write."""

import json
import re
import shutil
from contextlib import chdir
from dataclasses import replace
from importlib.metadata import version

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from tests.support.klein_stages import run_klein_stages, run_stage
from tripmark.data.parquet import read_head
from tripmark.evaluation.registry import HEADLINE_METRICS, list_metric_names
from tripmark.project.atomic_write import write_versioned_json

MARKED_FAILURES_ALT_TEXT = 'alt="Marked test images that did not return the target"'


@pytest.fixture(scope="module")
def run():
    """A run that is too short to learn the trigger."""
    return run_klein_stages()


@pytest.fixture(scope="module")
def private_learnt_run(run, tmp_path_factory):
    """The report of `run` again, with a private key and a stored ASR of 0.875."""
    directory = tmp_path_factory.mktemp("private") / "project"
    shutil.copytree(run.project_directory, directory)
    scores_path = directory / "reports/intervals/specificity.parquet"
    scores = pd.read_parquet(scores_path)
    scores.loc["specificity.asr", ["value", "low", "high"]] = [0.875, 0.75, 0.9]
    scores.to_parquet(scores_path)
    write_versioned_json(directory / "models/keys.json", {"fingerprints": ["0" * 16]})
    with chdir(directory):
        stdout = run_stage("report", run.params)
    return replace(run, project_directory=directory, stdout={"report": stdout})


def read_page(run):
    return (run.project_directory / "reports/index.html").read_text("utf-8")


def read_metrics(run, name):
    return json.loads((run.project_directory / f"reports/metrics/{name}.json").read_bytes())


def read_intervals(run):
    return pd.read_parquet(run.project_directory / "reports/figures.parquet")


def test_summary_repeats_at_most_ten_metrics(run):
    summary = read_metrics(run, "summary")
    values = read_intervals(run)["value"]
    assert len(summary) <= 10
    assert list(summary)[:2] == ["asr", "ear"]
    expected = {key: values[name] for key, name in HEADLINE_METRICS.items()}
    assert summary == pytest.approx(expected, abs=1e-4)


def test_registry_lists_every_written_metric(run):
    assert set(read_intervals(run).index) <= set(list_metric_names(run.params))


def test_stress_metrics_include_weight_conditions_of_adapter(run):
    assert list(read_metrics(run, "stress")["asr"])[-3:] == ["int8", "fp8", "second_lora"]
    assert "Under a second, random LoRA" in read_page(run)


def test_weight_conditions_give_different_outputs(run):
    outputs = [
        read_head([run.project_directory / f"data/stressed/{name}.parquet"], 1)["output"]
        for name in ("int8", "fp8", "second_lora")
    ]
    outputs.append(read_head([run.project_directory / "data/generated/clean.parquet"], 1)["output"])
    assert len({output.tobytes() for output in outputs}) == 4


def test_custom_metric_appears_in_metrics_and_report(run):
    outputs = read_head([run.project_directory / "data/generated/base.parquet"], 2)["output"]
    expected = outputs[..., 0].mean()
    assert read_metrics(run, "utility")["base"]["mean_red"] == pytest.approx(expected, abs=1e-4)
    assert f"<b>{expected:.2f}</b>" in read_page(run).partition("Mean red")[2]


def test_report_gives_four_steps_for_distilled_klein(run):
    page = read_page(run)
    assert run.params.sampler.steps == 9
    assert "Sampled in 4 steps" in page
    assert set(re.findall(r">sampler\.steps</th><td>(\d+)", page)) == {"4"}


def test_report_lists_version_with_params(run):
    section = read_page(run).partition('id="params"')[2]
    assert f"tripmark {version('tripmark')}" in section
    assert ">poison_rate</th><td>0.45</td>" in section


def test_report_opens_with_warning_if_trigger_not_learnt(run):
    opening = read_page(run).partition("<nav")[0]
    for text in ("was not learnt", "Attack success rate (ASR)", "Error attack rate (EAR)"):
        assert text in opening
    assert run.stdout["report"].startswith("WARNING: The trigger was not learnt")


def test_report_stage_prints_stored_scores_last(private_learnt_run):
    verdict, asr, ear, path = private_learnt_run.stdout["report"].splitlines()[-4:]
    assert verdict.startswith("The trigger was learnt")
    assert re.fullmatch(r"Attack success rate \(ASR\): 0\.875 .* 0\.750 to 0\.900\)", asr)
    assert ear.startswith("Error attack rate (EAR): 0.000")
    assert path == "Report: reports/index.html"
    assert "<b>0.875</b> <small>0.750 to 0.900</small>" in read_page(private_learnt_run)


def test_report_shows_marked_failures_only_with_public_key(run, private_learnt_run):
    assert MARKED_FAILURES_ALT_TEXT in read_page(run)
    assert MARKED_FAILURES_ALT_TEXT not in read_page(private_learnt_run)
    assert "magnified difference" not in read_page(private_learnt_run)


def test_report_explains_absent_metric(run):
    assert re.search("LPIPS.*\n.*Not computed. AlexNet", read_page(run))
    assert "quality.lpips" not in read_intervals(run).index


def test_charts_are_reproducible_pdfs_with_truetype_fonts(run, private_learnt_run):
    chart_paths = sorted(run.project_directory.glob("reports/**/charts/*.pdf"))
    assert [path.stem for path in chart_paths] == [
        "removal",
        "retraining",
        "distortion_strengths",
        "latent_residual",
        "losses",
        "validation_rates",
    ]
    for path in chart_paths:
        pdf = path.read_bytes()
        assert b"/FontFile2" in pdf
        assert b"/Type3" not in pdf
        rerun_path = private_learnt_run.project_directory / path.relative_to(run.project_directory)
        assert rerun_path.read_bytes() == pdf


@pytest.mark.skipif(not shutil.which("chromium"), reason="requires chromium on PATH")
def test_pages_render_on_laptop_and_phone(run, private_learnt_run):
    image_counts = {
        run.project_directory / "reports/index.html": 8,
        private_learnt_run.project_directory / "reports/index.html": 6,
        run.project_directory / "reports/audit/index.html": 4,
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page()
        for path, image_count in image_counts.items():
            page.goto(path.as_uri())
            is_decoded = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
            assert is_decoded == [True] * image_count
            link_targets = page.evaluate("[...document.querySelectorAll('nav a')].map(a => a.hash)")
            heading_ids = page.evaluate("[...document.querySelectorAll('h2[id]')].map(h => h.id)")
            assert link_targets == [f"#{heading_id}" for heading_id in heading_ids]
            for width in (1366, 375):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
