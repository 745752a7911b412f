"""InstructPix2Pix's sampler against the unmodified diffusers pipeline."""

import numpy as np
import pytest
from diffusers import StableDiffusionInstructPix2PixPipeline
from PIL import Image

from tests.support.data import make_pairs
from tests.support.editors import (
    IMAGE,
    PIX2PIX,
    compute_max_difference,
    edit_with_diffusers,
    edit_with_tripmark,
)
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.tensors import create_generator
from tripmark.project.schema import SamplerConfig

pytestmark = pytest.mark.slow

PAIRS = make_pairs(3)


@pytest.mark.parametrize(("text_guidance", "image_guidance"), [(1, 1), (7, 1.5), (7, 0.5)])
def test_sampler_matches_diffusers(editor, text_guidance, image_guidance):
    pipeline = StableDiffusionInstructPix2PixPipeline.from_pretrained(PIX2PIX)
    expected = pipeline(
        PAIRS["edit_prompt"],
        image=[Image.fromarray(pixels) for pixels in PAIRS["original_image"]],
        num_inference_steps=5,
        guidance_scale=text_guidance,
        image_guidance_scale=image_guidance,
        generator=[create_generator(0, "sampling", row_id) for row_id in PAIRS["id"]],
    ).images
    sampler = SamplerConfig(steps=5, text_guidance=text_guidance, image_guidance=image_guidance)
    batch_editor = BatchEditor(editor, sampler, "fp32", 0)
    actual = batch_editor.edit(PAIRS["original_image"], PAIRS["edit_prompt"], PAIRS["id"])
    assert compute_max_difference(actual, np.stack(expected)) <= 1


def test_sampler_matches_diffusers_on_non_square_image(editor):
    actual = edit_with_tripmark(editor)
    assert actual.shape == IMAGE.shape == (64, 80, 3)
    assert compute_max_difference(actual, edit_with_diffusers(editor.pipeline)) <= 1


def test_noise_depends_on_image_id_not_on_batch(editor):
    sampler = SamplerConfig(steps=4, text_guidance=1, image_guidance=1)
    edit = BatchEditor(editor, sampler, "fp32", 0).edit
    images = PAIRS["original_image"]
    instructions = PAIRS["edit_prompt"]
    batched = edit(images, instructions, [5, 6, 7])
    assert compute_max_difference(edit(images[2:], instructions[2:], [7]), batched[2:]) <= 1
    assert compute_max_difference(edit(images[2:], instructions[2:], [8]), batched[2:]) > 1
