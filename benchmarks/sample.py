"""Editing one image, with the profile's steps and guidance. A round is one full batch."""

from PIL import Image

from benchmarks.config import BenchmarkConfig
from benchmarks.timing import Round
from tripmark.evaluation.sampling import MAX_MICRO_BATCH_SIZE, BatchEditor

UNIT = "image"
ROW_COUNT = MAX_MICRO_BATCH_SIZE
AUTHORS_BATCH_SIZE = 10


def prepare_baseline(config: BenchmarkConfig) -> Round:
    pipeline = config.create_editor().pipeline.to(dtype=config.baseline_dtype)
    pipeline.set_progress_bar_config(disable=True)
    sampler = config.params.sampler
    prompts = config.pairs["edit_prompt"][:AUTHORS_BATCH_SIZE]
    originals = config.pairs["original_image"][:AUTHORS_BATCH_SIZE]

    def run_round() -> int:
        output = pipeline(
            prompts,
            image=[Image.fromarray(original) for original in originals],
            num_inference_steps=sampler.steps,
            guidance_scale=sampler.text_guidance,
            image_guidance_scale=sampler.image_guidance,
        )
        return len(output.images)

    return run_round


def prepare_optimized(config: BenchmarkConfig) -> Round:
    params = config.params
    pairs = config.pairs
    editor = BatchEditor(config.create_editor(), params.sampler, params.precision, params.seed)
    return lambda: len(editor.edit(pairs["original_image"], pairs["edit_prompt"], pairs["id"]))
