"""Writing a study's tables, chart and page under `reports/studies`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
from matplotlib import rc_context

from tripmark.project.atomic_write import AtomicWriter
from tripmark.report import paper
from tripmark.report.charts import plot_residual_density
from tripmark.report.figures import render_grid, render_watermark_examples, to_pdf, to_png
from tripmark.report.results import Results
from tripmark.report.templates import render
from tripmark.studies.chart import LITERAL_TEXT, plot_chart
from tripmark.studies.definition import Study
from tripmark.studies.summary import (
    RunResult,
    build_runs_table,
    build_summary_table,
    compute_mean_metrics,
    group_by_label,
)
from tripmark.studies.tables import (
    LATEX_VALUE_COLUMNS,
    escape_markdown,
    format_latex_tables,
    format_markdown_table,
)


@rc_context(LITERAL_TEXT)
def write_study(
    study: Study, results: Sequence[RunResult], examples: Mapping[str, Results], output_stem: Path
) -> None:
    """Write the study's files atomically.

    Args:
        study: The study's definition.
        results: One for each run and seed.
        examples: The outputs whose images the page shows, by run label.
        output_stem: The files' common path, to which each suffix is appended.
    """
    is_miniature = paper.is_miniature(results[0].run.params)
    source_label = "Miniature" if is_miniature else "Ours"
    caption = _build_caption(results, source_label)
    tables = {
        title: build_summary_table(results, metrics, source_label)
        for title, metrics in study.tables.items()
    }
    chart = plot_chart(study.chart, results)
    chart_png = to_png(chart)
    page = render(
        "study.html.jinja",
        title=study.title,
        is_miniature=is_miniature,
        caption=caption,
        tables=tables,
        images={study.title: chart_png} | _render_examples(examples),
    )
    all_metrics = list(dict.fromkeys(name for names in study.tables.values() for name in names))
    contents = {
        ".csv": build_runs_table(results, all_metrics).to_csv(index=False).encode(),
        ".md": _format_markdown(study.title, tables, caption).encode(),
        ".tex": _format_latex(tables, caption).encode(),
        ".json": _format_json(study, results).encode(),
        ".png": chart_png,
        ".pdf": to_pdf(chart),
        ".html": page,
    }
    with AtomicWriter() as writer:
        for suffix, content in contents.items():
            path = output_stem.with_name(output_stem.name + suffix)
            writer.create_temporary_path(path).write_bytes(content)


def _build_caption(results: Sequence[RunResult], source_label: str) -> str:
    profile = results[0].run.params.profile
    protocols = " and ".join(sorted({str(result.run.params.protocol) for result in results}))
    seed_count = len({result.run.params.seed for result in results})
    averaging = f"mean of {seed_count} seeds" if seed_count > 1 else "one seed"
    population = "seeds and images" if seed_count > 1 else "images"
    return (
        f"{source_label}: {profile} profile, protocol {protocols}, {averaging}. "
        f"In brackets, the 95 % interval over {population}."
    )


def _format_markdown(title: str, tables: Mapping[str, pd.DataFrame], caption: str) -> str:
    paragraphs = [f"# {escape_markdown(title)}"]
    for heading, table in tables.items():
        paragraphs += [f"## {escape_markdown(heading)}", format_markdown_table(table), caption]
    return "\n\n".join(paragraphs) + "\n"


def _format_latex(tables: Mapping[str, pd.DataFrame], caption: str) -> str:
    floats = []
    for heading, table in tables.items():
        is_published = table["From"] == "Paper"
        row_labels = table["Run"].mask(is_published, table["Run"] + " (paper)")
        values = table.drop(columns=["Run", "From"]).set_axis(row_labels.tolist())
        if len(values) <= LATEX_VALUE_COLUMNS < len(values.columns):
            values = values.T  # With the runs as columns, one float is enough.
        floats.append(format_latex_tables(values, f"{heading}. {caption}"))
    return "\n".join(floats)


def _format_json(study: Study, results: Sequence[RunResult]) -> str:
    runs = {label: compute_mean_metrics(group) for label, group in group_by_label(results).items()}
    main_run = {} if study.main is None else runs[study.main]
    return json.dumps(main_run | {"runs": runs}, indent=1) + "\n"


def _render_examples(examples: Mapping[str, Results]) -> dict[str, bytes]:
    """Return PNG files by heading."""
    if not examples:
        return {}
    residuals = {
        label: outputs.tables["latent_residual"]["mark"] for label, outputs in examples.items()
    }
    images = {"Latent residuals (Fig. 4)": to_png(plot_residual_density(residuals))}
    for label, outputs in examples.items():
        images[f"{label}: edits (Fig. 3)"] = render_grid(outputs)
        if not outputs.private:
            images[f"{label}: watermarks (Fig. S.2)"] = render_watermark_examples(outputs)
    return images
