import pytest
import torch
from safetensors.torch import load_file
from skimage.metrics import peak_signal_noise_ratio

from tests.support.data import MINIATURE, make_pairs
from tripmark.evaluation.sampling import BatchEditor
from tripmark.project.schema import SamplerConfig

pytestmark = pytest.mark.slow


def read_tensor_layout(directory):
    return {
        (str(file.relative_to(directory)), name): (weight.shape, weight.dtype)
        for file in directory.rglob("*.safetensors")
        for name, weight in load_file(file).items()
    }


def test_shipped_models_are_small_fp16_files():
    for name in ("editor", "clip", "klein"):
        assert sum(file.stat().st_size for file in (MINIATURE / name).rglob("*")) <= 12.5e6
        dtypes = {dtype for _, dtype in read_tensor_layout(MINIATURE / name).values()}
        assert dtypes - {torch.int64} == {torch.float16}


def test_tokenizer_matches_clip(editor):
    tokens = editor.pipeline.tokenizer("a photo of a cat", padding="max_length").input_ids
    assert tokens == [49406, 320, 1125, 539, 320, 2368] + [49407] * 71


def test_editor_follows_instructions(editor):
    pairs = make_pairs(16)
    batch_editor = BatchEditor(
        editor, SamplerConfig(steps=10, text_guidance=1, image_guidance=1), "fp32", 0
    )
    outputs = batch_editor.edit(pairs["original_image"], pairs["edit_prompt"], pairs["id"])
    unedited_psnr = peak_signal_noise_ratio(pairs["edited_image"], pairs["original_image"])
    assert peak_signal_noise_ratio(pairs["edited_image"], outputs) > unedited_psnr + 8
