"""Measure how much of the watermark survives in the latents of the editor's VAE."""

from tripmark.editors.families import load_editor
from tripmark.evaluation.latent_residual import (
    compute_latent_residual_scores,
    compute_latent_residual_table,
)
from tripmark.evaluation.scores import write_scores
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage


@stage
def main(context: StageContext, params: Params) -> None:
    editor = load_editor(params.editor.source, params.editor.revision, components=("vae",))
    table = compute_latent_residual_table(editor, paths.TEST_INPUTS, params.seed)
    write_scores(context, "latent_residual", table, compute_latent_residual_scores(table))
