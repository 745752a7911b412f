"""Measure how often marked images, clean images and images with another key return the target."""

from tripmark.backdoor.target_files import read_threshold
from tripmark.evaluation.rates import compute_error_table, compute_specificity_scores
from tripmark.evaluation.scores import write_scores
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage

INPUT_TYPES = ("marked", "clean", "other_key")


@stage
def main(context: StageContext, params: Params) -> None:
    output_paths = [paths.GENERATED / f"{input_type}.parquet" for input_type in INPUT_TYPES]
    errors = compute_error_table(output_paths, paths.TARGETS)
    write_scores(
        context, "specificity", errors, compute_specificity_scores(errors, read_threshold())
    )
