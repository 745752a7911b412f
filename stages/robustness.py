"""Measure ASR and EAR under the WAVES distortions and in the stress tests."""

from tripmark.backdoor.target_files import read_threshold
from tripmark.evaluation import rates
from tripmark.evaluation.registry import STRESS_OUTPUTS
from tripmark.evaluation.scores import write_scores
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage


@stage
def main(context: StageContext, params: Params) -> None:
    threshold = read_threshold()
    errors = rates.compute_error_table([paths.GENERATED / "distorted.parquet"], paths.TARGETS)
    write_scores(context, "robustness", errors, rates.compute_robustness_scores(errors, threshold))

    candidate_paths = [paths.STRESSED / f"{name}.parquet" for name in STRESS_OUTPUTS]
    output_paths = [path for path in candidate_paths if path.exists()]
    errors = rates.compute_error_table(output_paths, paths.TARGETS)
    write_scores(context, "stress", errors, rates.compute_stress_scores(errors, threshold))
