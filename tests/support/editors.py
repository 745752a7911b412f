"""Editing one image with tripmark or with unmodified diffusers, and building LoRA files."""

import json

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.data import MINIATURE
from tripmark.data.synthetic import generate_pair
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.tensors import create_generator
from tripmark.project.schema import SamplerConfig, Source

IMAGE = generate_pair((64, 80), 0, 0)["original_image"]
INSTRUCTION = "add fog"
STEP_COUNT = 4
RANK = 4

PIX2PIX = MINIATURE / "editor"
KLEIN = MINIATURE / "klein"
UNET_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
TRANSFORMER_WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
TEXT_ENCODER_WEIGHTS = "text_encoder/model.safetensors"


def to_source(directory):
    return Source(source=str(directory), revision=None)


def compute_max_difference(first, second):
    return np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int)).max()


def edit_with_tripmark(editor, guidance=1):
    sampler = SamplerConfig(steps=STEP_COUNT, text_guidance=guidance, image_guidance=1)
    (output,) = BatchEditor(editor, sampler, "fp32", 0).edit(IMAGE[None], [INSTRUCTION], [0])
    return output.astype(int)


def edit_with_diffusers(pipeline, guidance=1):
    pipeline.set_progress_bar_config(disable=True)
    result = pipeline(
        prompt=INSTRUCTION,
        image=Image.fromarray(IMAGE),
        generator=create_generator(0, "sampling", 0),
        num_inference_steps=STEP_COUNT,
        guidance_scale=guidance,
    )
    return np.asarray(result.images[0], dtype=int)


def sample_lora(weights_path, layer_suffixes, deviation=0.1, rank=RANK):
    """Return random `(down, up)` matrices for the layers that end in one of `layer_suffixes`."""
    generator = torch.Generator().manual_seed(0)
    matrices = {}
    for name, weight in load_file(weights_path).items():
        layer = name.removesuffix(".weight")
        if layer.endswith(layer_suffixes) and weight.ndim > 1:
            down = torch.randn(rank, *weight.shape[1:], generator=generator)
            up = torch.randn(len(weight), rank, *[1] * (weight.ndim - 2), generator=generator)
            matrices[layer] = (deviation * down, deviation * up)
    return matrices


def to_diffusers_tensors(matrices, prefix):
    tensors = {}
    for layer, (down, up) in matrices.items():
        tensors[f"{prefix}.{layer}.lora_A.weight"] = down
        tensors[f"{prefix}.{layer}.lora_B.weight"] = up
    return tensors


def write_adapter(directory, base_directory, tensors, config=None):
    """Write an adapter directory whose `base.json` has no hash, as a user would by hand."""
    directory.mkdir(parents=True)
    base = {"format": 1, "source": str(base_directory), "revision": None}
    (directory / "base.json").write_text(json.dumps(base))
    metadata = {"lora_adapter_metadata": json.dumps(config)} if config else None
    save_file(tensors, directory / "pytorch_lora_weights.safetensors", metadata)
    return directory


def load_merged_pipeline(base_directory, matrices_by_model, get_scale=lambda layer: 1):
    """Return the base with `scale * up @ down` added to each layer, without peft's help."""
    pipeline = DiffusionPipeline.from_pretrained(base_directory)
    for model_name, matrices in matrices_by_model.items():
        for layer, (down, up) in matrices.items():
            weight = getattr(pipeline, model_name).get_submodule(layer).weight
            update = up.flatten(1) @ down.flatten(1)
            weight.data += get_scale(layer) * update.view_as(weight)
    return pipeline
