"""Remove the watermark from marked inputs, copy it to unmarked ones, and edit the results.

The attacked inputs are stored first, so that only one editor is in memory at a time.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from tripmark.audit.inputs import compute_input_attack_table, iter_attack_requests
from tripmark.audit.removal import Regenerator
from tripmark.backdoor.target_files import load_targets
from tripmark.data.parquet import write_batches
from tripmark.editors.families import load_editor
from tripmark.evaluation.generation import release_unused_memory
from tripmark.evaluation.sampling import BatchEditor
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage


def write_attack_requests(requests_path: Path, trigger_count: int, params: Params) -> None:
    """Write the attacked test inputs, with the base editor as the regeneration model."""
    base_editor = load_editor(params.editor.source, params.editor.revision)
    regenerator = Regenerator(base_editor, params.precision, params.seed)
    write_batches(requests_path, iter_attack_requests(regenerator, trigger_count, params))


@stage
def main(context: StageContext, params: Params) -> None:
    targets = load_targets(paths.TARGETS)
    with TemporaryDirectory() as temporary_directory:
        requests_path = Path(temporary_directory, "requests.parquet")
        write_attack_requests(requests_path, len(targets), params)
        release_unused_memory()

        editor = load_editor(paths.FINETUNED)
        batch_editor = BatchEditor(editor, params.sampler, params.precision, params.seed)
        table = compute_input_attack_table(batch_editor, requests_path, params.audit.rows, targets)
    table.to_parquet(context.create_temporary_path(paths.AUDIT / "inputs.parquet"), index=False)
