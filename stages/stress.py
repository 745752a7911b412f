"""Sample the stress tests: resize modes, unseen distortions, negative controls, altered weights."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tripmark.data.parquet import Batch
from tripmark.editors.families import load_editor
from tripmark.editors.interface import Editor
from tripmark.evaluation import stress_conditions
from tripmark.evaluation.conditions import iter_distorted_requests
from tripmark.evaluation.generation import OutputGenerator, release_unused_memory
from tripmark.evaluation.registry import WEIGHT_CONDITIONS
from tripmark.evaluation.resize_conditions import iter_resized_requests
from tripmark.evaluation.sampling import BatchEditor
from tripmark.evaluation.weight_conditions import apply_weight_condition
from tripmark.images.distortions import create_unseen_distortions, create_waves_distortions
from tripmark.images.resize_modes import MAX_SIZE_FACTOR
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage
from tripmark.training.checkpoint import open_checkpoint_directory
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import Keys, resolve_keys
from tripmark.watermarks.methods import load_watermark
from tripmark.watermarks.patch import Patch


def generate_square_outputs(
    generator: OutputGenerator, editor: Editor, watermark: Watermark, keys: Keys, params: Params
) -> None:
    """Edit the inputs that have the training size: unseen distortions and negative controls."""
    batch_editor = BatchEditor(editor, params.sampler, params.precision, params.seed)
    create_requests = partial(
        iter_distorted_requests,
        create_unseen_distortions(params.custom),
        paths.TEST_INPUTS,
        seed=params.seed,
        unseen=True,
    )
    generator.generate("unseen", batch_editor, create_requests, params.stress.rows)

    candidates = [Patch(), *(load_watermark(Path(path)) for path in params.stress.other_watermarks)]
    create_requests = partial(
        stress_conditions.iter_negative_control_requests,
        paths.TEST_INPUTS,
        seed=params.seed,
        keys=keys,
        watermark=watermark,
        other_watermarks=[other for other in candidates if type(other) is not type(watermark)],
        distortions=list(create_waves_distortions(params.distortions).values()),
    )
    generator.generate("lookalikes", batch_editor, create_requests, params.stress.rows)


def generate_resized_outputs(
    generator: OutputGenerator, editor: Editor, watermark: Watermark, keys: Keys, params: Params
) -> None:
    """Edit the inputs of other sizes, which are too few of each size to repay compilation."""
    create_batch_editor = partial(
        BatchEditor, editor, precision=params.precision, seed=params.seed, use_compile=False
    )
    policy = editor.create_resize_policy(params.resolution, MAX_SIZE_FACTOR * params.resolution)

    def create_resized_requests(row_count: int, guided: bool = False) -> Iterator[Batch]:
        return iter_resized_requests(
            paths.TEST_INPUTS, row_count, params.seed, keys, watermark, policy, guided
        )

    row_count = params.stress.framed_rows
    batch_editor = create_batch_editor(params.sampler)
    generator.generate("framed", batch_editor, create_resized_requests, row_count)

    guided_sampler = editor.stock_sampler.model_copy(update={"steps": params.sampler.steps})
    create_requests = partial(create_resized_requests, guided=True)
    generator.generate("guided", create_batch_editor(guided_sampler), create_requests, row_count)

    if params.stress.stock_rows:
        batch_editor = create_batch_editor(editor.stock_sampler)
        create_requests = partial(
            stress_conditions.iter_double_resolution_requests, paths.TEST_INPUTS
        )
        generator.generate("doubled", batch_editor, create_requests, params.stress.stock_rows)


def generate_altered_weight_outputs(
    generator: OutputGenerator, condition: str, params: Params
) -> None:
    """Load the editor afresh, alter its weights in place, and edit clean and marked inputs."""
    editor = load_editor(paths.FINETUNED)
    apply_weight_condition(editor.network, condition, params.seed)
    batch_editor = BatchEditor(editor, params.sampler, params.precision, params.seed)
    create_requests = partial(
        stress_conditions.iter_unaltered_requests, paths.TEST_INPUTS, condition=condition
    )
    generator.generate(condition, batch_editor, create_requests, params.stress.rows)


@stage
def main(context: StageContext, params: Params) -> None:
    watermark = load_watermark(paths.WATERMARK)
    keys = resolve_keys(paths.KEYS, params.key_file)
    with open_checkpoint_directory(context) as checkpoint_directory:
        generator = OutputGenerator(checkpoint_directory, paths.TEST_PAIRS, params.size)
        editor = load_editor(paths.FINETUNED)
        has_adapter = editor.base is not None
        generate_square_outputs(generator, editor, watermark, keys, params)
        generate_resized_outputs(generator, editor, watermark, keys, params)
        del editor

        for condition in WEIGHT_CONDITIONS:
            if has_adapter or condition != "second_lora":
                release_unused_memory()
                generate_altered_weight_outputs(generator, condition, params)
        generator.join_shards(context.create_temporary_path(paths.STRESSED))
