"""Copy the trained editor, and add its model card, targets and sampling settings."""

import shutil

from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage
from tripmark.report.model_card import write_model_card


@stage
def main(run: StageContext, params: Params) -> None:
    editor_directory = run.create_temporary_path(paths.EDITOR)
    shutil.copytree(paths.FINETUNED, editor_directory, copy_function=shutil.copyfile)
    write_model_card(editor_directory, params)
