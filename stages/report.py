"""Write the HTML report, its charts, the headline metrics and the data of `dvc plots`."""

from tripmark.evaluation.scores import INTERVAL_COLUMNS, METRIC_GROUPS, load_scores
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage
from tripmark.report import html
from tripmark.report.charts import write_chart_pdfs
from tripmark.report.figures import render_grid
from tripmark.report.results import Results
from tripmark.report.verdict import compute_verdict, format_verdict, select_headline_metrics


@stage
def main(context: StageContext, params: Params) -> None:
    params = html.resolve_effective_params(params)
    results = Results()
    scores = load_scores(*METRIC_GROUPS)

    context.write_metrics("summary", select_headline_metrics(scores))
    context.write_metrics("losses", html.read_final_losses())
    intervals = scores[INTERVAL_COLUMNS].dropna(subset="value")
    intervals.to_parquet(context.create_temporary_path(paths.METRIC_INTERVALS))
    html.write_plot_data(results, scores, context.create_temporary_path(paths.PLOTS))

    charts = html.plot_report_charts(results, scores, params)
    write_chart_pdfs(charts, context.create_temporary_path(paths.CHARTS))
    grid = render_grid(results)
    context.create_temporary_path(paths.GRID).write_bytes(grid)
    page = html.render_report(results, scores, params, charts, grid)
    context.create_temporary_path(paths.REPORT).write_bytes(page)

    print(format_verdict(compute_verdict(scores), scores))
    print(f"Report: {paths.REPORT}")
