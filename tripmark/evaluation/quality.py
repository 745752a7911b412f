"""How visible and how decodable the 8-bit watermark is (the paper's Table 3)."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from skimage.metrics import structural_similarity

from tripmark.data.downloads import download
from tripmark.data.native_resolution import get_native_images
from tripmark.data.parquet import Batch, read_batches
from tripmark.errors import TripmarkError
from tripmark.evaluation.rates import compute_mean_scores
from tripmark.images.decode import DecodedImage
from tripmark.images.metrics import compute_flat_psnr, compute_psnr
from tripmark.images.pixels import Pixels
from tripmark.images.tensors import to_tensor
from tripmark.project.environment import select_device
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import Keys
from tripmark.watermarks.residuals import add_residual

ALEXNET_FILE_NAME = "alexnet-owt-7be5be79.pth"
ALEXNET_URL = f"https://download.pytorch.org/models/{ALEXNET_FILE_NAME}"
ALEXNET_SHA256_PREFIX = "7be5be79"
ALEXNET_HINT = f"save {ALEXNET_URL} in $TORCH_HOME/hub/checkpoints (by default ~/.cache/torch)."

ImageDistance = Callable[[Pixels, Pixels], list[float]]
"""Two batches of uint8 images -> the distance of each pair."""


def get_alexnet_path() -> Path:
    """Return the path at which torchvision looks for the weights of AlexNet."""
    return Path(torch.hub.get_dir(), "checkpoints", ALEXNET_FILE_NAME)


def fetch_lpips() -> None:
    """Download the AlexNet weights of LPIPS unless they exist, or raise `TripmarkError`."""
    if not get_alexnet_path().exists():
        download(ALEXNET_URL, ALEXNET_SHA256_PREFIX, ALEXNET_HINT, destination=get_alexnet_path())


def load_lpips(may_download: bool) -> ImageDistance:
    """Load LPIPS with AlexNet, or raise `TripmarkError` if its weights are unavailable."""
    if may_download:
        fetch_lpips()
    elif not get_alexnet_path().exists():
        raise TripmarkError(
            f"AlexNet's weights are missing. Set download_lpips to true, or {ALEXNET_HINT}"
        )
    from torchmetrics.image import LearnedPerceptualImagePatchSimilarity  # Slow to import.

    device = select_device()
    metric = LearnedPerceptualImagePatchSimilarity("alex", reduction="none").to(device)

    @torch.no_grad()
    def compute_lpips(first: Pixels, second: Pixels) -> list[float]:
        return metric(to_tensor(first, device), to_tensor(second, device)).flatten().tolist()

    return compute_lpips


def compute_quality_table(
    watermark: Watermark, keys: Keys, input_paths: Sequence[Path], download_lpips: bool
) -> pd.DataFrame:
    """Compare each marked image with its original, and decode its key.

    Args:
        watermark: The watermark that marked the images.
        keys: The key of each trigger, bool of shape (triggers, 100).
        input_paths: The pairs and marked images of a split.
        download_lpips: Whether missing LPIPS weights may be downloaded.

    Returns:
        A row for each image, with `id` and a column for each metric. `attrs["absent"]` maps each
        metric that could not be computed to the reason.
    """
    absent_reasons = {}
    try:
        compute_lpips = load_lpips(download_lpips)
    except TripmarkError as error:
        compute_lpips = None
        absent_reasons["lpips"] = str(error)
        print(f"LPIPS is not computed. {error}")

    tables = []
    for batch in read_batches(input_paths, progress="Quality"):
        originals = batch["original_image"]
        marked = batch["marked_image"]
        columns = {
            "id": batch["id"],
            "psnr": compute_psnr(originals, marked),
            "flat_psnr": _compute_native_flat_psnrs(batch),
            "ssim": [
                structural_similarity(original, marked_image, channel_axis=-1, data_range=255)
                for original, marked_image in zip(originals, marked, strict=True)
            ],
        }
        if compute_lpips:
            columns["lpips"] = compute_lpips(originals, marked)
        columns["bit_accuracy"] = watermark.compute_bit_accuracy(marked, keys[batch["trigger"]])
        tables.append(pd.DataFrame(columns))
    table = pd.concat(tables, ignore_index=True)
    table.attrs["absent"] = absent_reasons
    return table


def compute_quality_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Return the score table of the result of `compute_quality_table`."""
    scores = compute_mean_scores(table.drop(columns="id"))
    for name, reason in table.attrs["absent"].items():
        scores.loc[name, "absent_reason"] = reason
    return scores


def _compute_native_flat_psnrs(batch: Batch) -> list[float]:
    """Measure at each photo's native resolution, at which people would see the watermark."""
    residuals = batch["marked_image"].astype(np.int16) - batch["original_image"]
    psnrs = []
    for photo, residual in zip(get_native_images(batch), residuals, strict=True):
        marked = add_residual(DecodedImage(Image.fromarray(photo)), residual)
        psnrs.append(compute_flat_psnr(photo, np.asarray(marked.image)))
    return psnrs
