"""Write the audit's metrics, charts and page."""

from tripmark.backdoor.target_files import read_threshold
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage
from tripmark.report.audit import AuditReport
from tripmark.report.charts import write_chart_pdfs


@stage
def main(context: StageContext, params: Params) -> None:
    report = AuditReport.load(read_threshold())
    context.write_metrics("audit", report.select_metrics())
    charts = report.plot_charts()
    write_chart_pdfs(charts, context.create_temporary_path(paths.AUDIT / "charts"))
    page = report.render_page(params, charts)
    context.create_temporary_path(paths.AUDIT / "index.html").write_bytes(page)
