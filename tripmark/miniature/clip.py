"""The tiny CLIP model, trained on the demo's captions."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import cross_entropy

from tripmark.data.synthetic import EDITS, SUBJECTS, describe_collage, format_caption
from tripmark.evaluation.utility import embed_images
from tripmark.miniature.examples import Examples
from tripmark.project.seeds import create_rng
from tripmark.training.loop import train_with_muon

STEP_COUNT = 2000
BATCH_SIZE = 96
LEARNING_RATE = 3e-3
ORIGINALS_PER_BATCH = 24
ARCHITECTURE: dict[str, Any] = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "head_width": 32, "layers": 2},
    "text_cfg": {"context_length": 24, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 1},
}


def pretrain_clip(examples: Examples, seed: int, device: torch.device) -> open_clip.CLIP:
    """Train a new model to match original and edited images with their captions."""
    torch.manual_seed(seed)
    clip = open_clip.CLIP(**ARCHITECTURE).to(device)
    captions = [
        format_caption(describe_collage(subject), edit)
        for subject in SUBJECTS
        for edit in (None, *EDITS)
    ]
    tokens = open_clip.tokenize(captions, clip.context_length).to(device)

    def compute_loss(step_index: int) -> Tensor:
        row_indices = create_rng(seed, "clip", step_index).integers(len(examples), size=BATCH_SIZE)
        original_indices, edited_indices = np.split(row_indices, [ORIGINALS_PER_BATCH])
        images = np.concatenate(
            [examples.originals[original_indices], examples.edited[edited_indices]]
        )
        true_captions = [
            format_caption(describe_collage(examples.subjects[index])) for index in original_indices
        ]
        true_captions += [
            format_caption(describe_collage(examples.subjects[index]), examples.edits[index])
            for index in edited_indices
        ]
        labels = torch.tensor([captions.index(caption) for caption in true_captions], device=device)
        # Captions repeat within a batch, so each image is contrasted with all possible captions.
        similarities = embed_images(clip, images) @ clip.encode_text(tokens, normalize=True).T
        return cross_entropy(similarities * clip.logit_scale.exp(), labels)

    train_with_muon("CLIP", clip, compute_loss, STEP_COUNT, LEARNING_RATE)
    return clip


def save_clip(clip: open_clip.CLIP, directory: Path) -> None:
    """Write `directory`, which open_clip loads as `local-dir:<directory>`."""
    directory.mkdir(parents=True)
    save_file(clip.state_dict(), directory / "open_clip_model.safetensors")
    config = json.dumps({"model_cfg": ARCHITECTURE}, indent=2)
    (directory / "open_clip_config.json").write_text(config + "\n")
