"""Fine-tune the backdoor into the editor, or copy an editor that was trained elsewhere."""

from pathlib import Path

from tripmark.backdoor.finetuning import build_finetune_loop
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.editors.families import load_editor, load_trained_editor, pin_revision
from tripmark.editors.interface import Editor
from tripmark.editors.lora import add_adapter, save_trained_editor
from tripmark.evaluation.monitor import Monitor
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage
from tripmark.training.checkpoint import open_checkpoint_directory
from tripmark.training.distributed import get_distributed_state


def finetune_editor(params: Params, checkpoint_directory: Path) -> Editor:
    """Load the base editor and train it, resuming from `checkpoint_directory`."""
    editor = load_editor(params.editor.source, params.editor.revision)
    if params.finetune.lora_rank:
        add_adapter(editor, pin_revision(params.editor), params.finetune.lora_rank, params.seed)

    monitor = Monitor(editor, params)
    loop = build_finetune_loop(
        editor,
        paths.TENSORS,
        FinetuneConfig.from_params(params),
        params.precision,
        params.seed,
        on_level_change=monitor.record_optimization_level,
    )
    for step, losses in loop.run(checkpoint_directory, monitor=monitor):
        monitor.record_step(step, losses, is_last=step == loop.steps)
    return editor


@stage
def main(run: StageContext, params: Params) -> None:
    with open_checkpoint_directory(run, shared=True) as checkpoint_directory:
        if params.trained_editor.source:
            editor = load_trained_editor(params)
            Monitor(editor, params).record_step(0, {}, is_last=True)
        else:
            editor = finetune_editor(params, checkpoint_directory)
        if get_distributed_state().is_main_process:
            save_trained_editor(editor, run.create_temporary_path(paths.FINETUNED))
