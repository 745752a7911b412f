"""Sample every test output that the scores need, with one editor in memory at a time."""

from functools import partial

from tripmark.editors.families import load_editor
from tripmark.evaluation import conditions
from tripmark.evaluation.generation import OutputGenerator, release_unused_memory
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.distortions import create_waves_distortions
from tripmark.project import paths
from tripmark.project.atomic_write import write_versioned_json
from tripmark.project.schema import Params, SamplerConfig
from tripmark.project.stage import StageContext, stage
from tripmark.training.checkpoint import open_checkpoint_directory
from tripmark.training.distributed import get_distributed_state


def generate_base_outputs(generator: OutputGenerator, params: Params) -> None:
    """Edit the clean inputs with the editor as it was before fine-tuning."""
    editor = load_editor(params.editor.source, params.editor.revision)
    batch_editor = BatchEditor(editor, params.sampler, params.precision, params.seed)
    create_requests = partial(conditions.iter_requests, paths.TEST_INPUTS, "clean")
    generator.generate("base", batch_editor, create_requests)


def generate_finetuned_outputs(generator: OutputGenerator, params: Params) -> SamplerConfig:
    """Edit all other inputs with the fine-tuned editor, and return the sampler in effect."""
    editor = load_editor(paths.FINETUNED)
    batch_editor = BatchEditor(editor, params.sampler, params.precision, params.seed)
    for input_type in conditions.INPUT_COLUMNS:
        create_requests = partial(conditions.iter_requests, paths.TEST_INPUTS, input_type)
        generator.generate(input_type, batch_editor, create_requests)

    create_requests = partial(conditions.iter_shuffled_requests, paths.TEST_INPUTS, params.seed)
    generator.generate("shuffled", batch_editor, create_requests)

    distortions = create_waves_distortions(params.distortions)
    create_requests = partial(
        conditions.iter_distorted_requests, distortions, paths.TEST_INPUTS, seed=params.seed
    )
    generator.generate("distorted", batch_editor, create_requests, params.distorted_rows)
    return batch_editor.sampler


@stage
def main(context: StageContext, params: Params) -> None:
    with open_checkpoint_directory(context, shared=True) as checkpoint_directory:
        generator = OutputGenerator(checkpoint_directory, paths.TEST_PAIRS, prefetch=True)
        generate_base_outputs(generator, params)
        release_unused_memory()
        sampler = generate_finetuned_outputs(generator, params)

        state = get_distributed_state()
        state.wait_for_everyone()
        if state.is_main_process:
            output_directory = context.create_temporary_path(paths.GENERATED)
            generator.join_shards(output_directory)
            sampler_path = output_directory / paths.EFFECTIVE_SAMPLER.name
            write_versioned_json(sampler_path, sampler.model_dump())
