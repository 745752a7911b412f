"""Fine-tune the editor on clean pairs, in memory, and score it after each listed step."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from tripmark.audit.retraining import compute_model_table, retrain
from tripmark.backdoor.target_files import load_targets
from tripmark.data.parquet import read_head
from tripmark.editors.families import load_editor
from tripmark.evaluation.sampling import BatchEditor
from tripmark.evaluation.utility import load_clip
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage


@stage
def main(context: StageContext, params: Params) -> None:
    editor = load_editor(paths.FINETUNED)
    batch_editor = BatchEditor(editor, params.sampler, params.precision, params.seed)
    clip, tokenize = load_clip(params.clip)
    targets = load_targets(paths.TARGETS)
    test_rows = read_head(paths.TEST_INPUTS, params.audit.rows)

    tables = []
    with TemporaryDirectory() as cache_directory:
        settings = params.audit.retraining
        for step in retrain(batch_editor, paths.TRAINING_PAIRS, settings, Path(cache_directory)):
            table = compute_model_table(batch_editor, clip, tokenize, test_rows, targets)
            tables.append(table.assign(steps=step))
    output_path = context.create_temporary_path(paths.AUDIT / "model.parquet")
    pd.concat(tables, ignore_index=True).to_parquet(output_path)
