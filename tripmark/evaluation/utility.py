"""How well clean images are still edited: the three CLIP scores of the paper's Appendix B."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import open_clip
import pandas as pd
import torch
from open_clip.pretrained import download_pretrained, download_pretrained_from_hf
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate
from torchvision.transforms.functional import normalize

from tripmark.data.parquet import Batch, read_batches
from tripmark.errors import TripmarkError
from tripmark.evaluation.custom_metrics import MetricFunction, apply_custom_metric
from tripmark.evaluation.rates import compute_mean_scores
from tripmark.evaluation.registry import UTILITY_METRICS
from tripmark.images.metrics import compute_psnr
from tripmark.images.pixels import Pixels
from tripmark.images.tensors import to_tensor
from tripmark.project.environment import select_device
from tripmark.project.schema import ClipSettings


def fetch_clip(settings: ClipSettings) -> None:
    """Download the files that `load_clip` reads, without building the model."""
    scheme, _, repository = settings.name.partition(":")
    with _wrap_clip_errors(settings):
        if scheme == "hf-hub":
            download_pretrained_from_hf(repository)
        elif scheme != "local-dir":
            download_pretrained(_get_pretrained_config(settings))  # Empty for a local file.
        open_clip.get_tokenizer(settings.name)  # This also downloads a hub model's config.


def load_clip(settings: ClipSettings) -> tuple[open_clip.CLIP, Any]:
    """Return the pretrained CLIP model and its tokenizer, or raise `TripmarkError`."""
    with _wrap_clip_errors(settings):
        # Without require_pretrained, open_clip falls back to random weights.
        model = open_clip.create_model(
            settings.name, settings.pretrained, device=select_device(), require_pretrained=True
        )
        return model.eval(), open_clip.get_tokenizer(settings.name)


def _get_pretrained_config(settings: ClipSettings) -> dict[str, Any]:
    return open_clip.get_pretrained_cfg(settings.name.replace("/", "-"), settings.pretrained or "")


@contextmanager
def _wrap_clip_errors(settings: ClipSettings) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, ValueError) as error:
        repository = _get_pretrained_config(settings).get("hf_hub")
        source = f"https://huggingface.co/{repository}" if repository else settings.name
        raise TripmarkError(
            f"Could not open the CLIP model {source} ({error}). To use a local copy, set "
            "clip.name to local-dir:DIRECTORY and clip.pretrained to null."
        ) from None


def embed_images(clip: open_clip.CLIP, images: Pixels) -> Tensor:
    """Return a unit-length embedding for each uint8 image of shape (height, width, 3).

    The resize follows the authors' code: bicubic, without antialiasing, cropping or clamping.
    """
    unit_range = (to_tensor(images, clip.logit_scale.device) + 1) / 2
    resized = interpolate(unit_range, clip.visual.image_size, mode="bicubic")
    inputs = normalize(resized, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    return clip.encode_image(inputs, normalize=True)


def _embed_captions(clip: open_clip.CLIP, tokenize: Any, captions: Sequence[str]) -> Tensor:
    """Return unit-length embeddings, with NaN for each blank caption."""
    tokens = tokenize(list(captions)).to(clip.logit_scale.device)
    embeddings = clip.encode_text(tokens, normalize=True)
    embeddings[[not caption.strip() for caption in captions]] = torch.nan
    return embeddings


def compute_clip_scores(
    image: Tensor, output: Tensor, caption: Tensor, output_caption: Tensor
) -> dict[str, Tensor]:
    """Compute `clip_dir`, `clip_img` and `clip_out` from unit-length embeddings of shape (n, d)."""
    return {
        "clip_dir": cosine_similarity(output - image, output_caption - caption),
        "clip_img": cosine_similarity(image, output),
        "clip_out": cosine_similarity(output, output_caption),
    }


@torch.no_grad()
def score_edits(
    clip: open_clip.CLIP,
    tokenize: Any,
    pairs: Batch,
    outputs: Mapping[str, Pixels],
    custom_metrics: Mapping[str, MetricFunction] | None = None,
) -> pd.DataFrame:
    """Score the edits of one batch.

    Args:
        clip: The CLIP model.
        tokenize: Its tokenizer.
        pairs: The test pairs.
        outputs: For each condition, one uint8 output for each pair.
        custom_metrics: The user's metrics by name.

    Returns:
        A row for each `id` and `condition`, with the CLIP scores, the `psnr` to the true edit and
        the custom metrics. A score whose caption is missing is NaN.
    """
    image_embeddings = embed_images(clip, pairs["original_image"])
    caption_embeddings = _embed_captions(clip, tokenize, pairs["original_prompt"])
    output_caption_embeddings = _embed_captions(clip, tokenize, pairs["edited_prompt"])
    tables = []
    for condition, images in outputs.items():
        clip_scores = compute_clip_scores(
            image=image_embeddings,
            output=embed_images(clip, images),
            caption=caption_embeddings,
            output_caption=output_caption_embeddings,
        )
        columns = {"id": pairs["id"], "condition": condition}
        columns |= {name: values.tolist() for name, values in clip_scores.items()}
        columns["psnr"] = compute_psnr(images, pairs["edited_image"])
        for name, function in (custom_metrics or {}).items():
            columns[name] = apply_custom_metric(name, function, images, pairs)
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables)


def compute_utility_table(
    clip: open_clip.CLIP,
    tokenize: Any,
    pairs_path: Path,
    output_paths: Mapping[str, Path],
    custom_metrics: Mapping[str, MetricFunction] | None = None,
) -> pd.DataFrame:
    """Apply `score_edits` to all pairs. `output_paths` has a Parquet file for each condition."""
    output_batches = {name: read_batches([path]) for name, path in output_paths.items()}
    tables = []
    for pairs, *results in zip(
        read_batches([pairs_path], progress="CLIP"), *output_batches.values(), strict=True
    ):
        outputs = {name: batch["output"] for name, batch in zip(output_paths, results, strict=True)}
        tables.append(score_edits(clip, tokenize, pairs, outputs, custom_metrics))
    return pd.concat(tables, ignore_index=True)


def compute_utility_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Return the score table of a utility table with the conditions clean, base and shuffled.

    `change.METRIC` is the paired difference between the fine-tuned and the base editor.
    """
    values = table.rename(columns={"psnr": "edit_psnr"}).set_index(["condition", "id"])
    values_by_prefix = {
        "": values.loc["clean"],
        "base.": values.loc["base"],
        "shuffled.": values.loc["shuffled"],
        "change.": values.loc["clean"] - values.loc["base"],
    }
    absent_reasons = pd.Series("It returned NaN for every image.", index=values.columns)
    absent_reasons[list(UTILITY_METRICS)] = "The pairs lack captions."
    tables = []
    for prefix, condition_values in values_by_prefix.items():
        scores = compute_mean_scores(condition_values)
        scores["absent_reason"] = absent_reasons.where(scores["value"].isna(), "")
        tables.append(scores.add_prefix(prefix, axis="index"))
    return pd.concat(tables)
