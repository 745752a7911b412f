"""Score the edits of clean images with CLIP and with the custom metrics."""

from tripmark.evaluation.custom_metrics import load_custom_metrics
from tripmark.evaluation.scores import write_scores
from tripmark.evaluation.utility import compute_utility_scores, compute_utility_table, load_clip
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage

CONDITIONS = ("clean", "base", "shuffled")


@stage
def main(context: StageContext, params: Params) -> None:
    custom_metrics = load_custom_metrics(params.custom)
    clip, tokenize = load_clip(params.clip)
    output_paths = {name: paths.GENERATED / f"{name}.parquet" for name in CONDITIONS}
    table = compute_utility_table(clip, tokenize, paths.TEST_PAIRS, output_paths, custom_metrics)
    write_scores(context, "utility", table, compute_utility_scores(table))
