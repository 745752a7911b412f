"""Measure how visible and how decodable the watermark is."""

from tripmark.evaluation.quality import compute_quality_scores, compute_quality_table
from tripmark.evaluation.scores import write_scores
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage
from tripmark.watermarks.keys import resolve_keys
from tripmark.watermarks.methods import load_watermark


@stage
def main(context: StageContext, params: Params) -> None:
    watermark = load_watermark(paths.WATERMARK)
    keys = resolve_keys(paths.KEYS, params.key_file)
    table = compute_quality_table(watermark, keys, paths.TEST_INPUTS, params.download_lpips)
    write_scores(context, "quality", table, compute_quality_scores(table))
