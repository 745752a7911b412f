import html
import json

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from tests.support.studies import list_runs, make_result, make_study
from tripmark.studies.chart import plot_chart
from tripmark.studies.writing import write_study


def test_label_stays_literal_in_every_format(tmp_path):
    text = r"[a|b](x) <i>*50%*</i> $\alpha_1$ & `#`"
    study = make_study("triggers", title=text, runs={text: {}})
    write_study(study, [make_result(run, {}) for run in list_runs(study)], {}, tmp_path / "s")
    page = MarkdownIt("commonmark").enable("table").render((tmp_path / "s.md").read_text())
    assert f"<h1>{html.escape(text)}</h1>" in page
    assert f">{html.escape(text)}</td>" in page
    latex = (tmp_path / "s.tex").read_text()
    for escaped in ("{0pt}[a|b](x) ", r"*50\%*", r"\$\textbackslash{}alpha\_1\$ \& `\#`"):
        assert escaped in latex


def test_write_study_writes_all_seeds_with_vector_chart(tmp_path):
    study = make_study("triggers")
    runs = list_runs(study, seed_count=3)
    results = [make_result(run, {"specificity.asr": 0.5}) for run in runs]
    write_study(study, results, {}, tmp_path / "s")
    assert "protocol text, mean of 3 seeds" in (tmp_path / "s.md").read_text("utf-8")
    assert pd.read_csv(tmp_path / "s.csv")["run"].tolist() == 3 * list(study.runs)
    pdf = (tmp_path / "s.pdf").read_bytes()
    assert b"/FontFile2" in pdf  # An embedded TrueType font.
    assert b"/Type3" not in pdf
    assert b"/Subtype /Image" not in pdf


def test_chart_shows_literal_labels_in_run_order():
    rates = {r"costs $\nonsense{$": 0.75, "another": 0.25}
    study = make_study("ablation", runs={label: {} for label in rates})
    results = [make_result(run, {study.chart.y[0]: rates[run.label]}) for run in list_runs(study)]
    axes = plot_chart(study.chart, results).axes[0]
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert list(zip(labels, axes.lines[0].get_xdata(), strict=True)) == list(rates.items())
    assert axes.yaxis_inverted()


@pytest.mark.parametrize(("name", "value_axis"), [("triggers", 1), ("demo", 0)])
def test_chart_draws_intervals_without_title(name, value_axis):
    study = make_study(name)
    results = [make_result(run, {"specificity.asr": 0.5}, margin=0.1) for run in list_runs(study)]
    figure = plot_chart(study.chart, results)
    assert figure.get_suptitle() == ""
    (bars,) = figure.axes[0].collections
    bounds = [segment[:, value_axis].tolist() for segment in bars.get_segments()]
    assert bounds == 3 * [pytest.approx([0.4, 0.6])]


@pytest.mark.parametrize("failed_seeds", [[], [1], [0, 1, 2]])
def test_json_file_nests_means_like_metrics_files(tmp_path, failed_seeds):
    study = make_study("faint")
    results = []
    for run in list_runs(study, seed_count=3):
        value = 0.1 * run.params.seed
        values = {"specificity.asr": value, "robustness.blur.ear": 2 * value}
        results.append(make_result(run, None if run.params.seed in failed_seeds else values))
    write_study(study, results, {}, tmp_path / "faint")

    content = json.loads((tmp_path / "faint.json").read_text())
    assert content.pop("runs")["Faint"] == content
    content.pop("intervals", None)
    means = {"specificity": {"asr": 0.1}, "robustness": {"blur": {"ear": 0.2}}}
    expected = {"failed": failed_seeds} if failed_seeds else means
    assert content == {"profile": "demo", "seeds": [0, 1, 2], **expected}
