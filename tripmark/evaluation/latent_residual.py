"""How far the watermark moves an image in the editor's latent space (the paper's Fig. 4)."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from tripmark.data.parquet import read_batches
from tripmark.editors.interface import Editor
from tripmark.evaluation.rates import compute_mean_scores
from tripmark.evaluation.white_noise import add_matched_white_noise
from tripmark.optimization.levels import Workload
from tripmark.optimization.optimize import optimize
from tripmark.optimization.variant import EditorVariant


def compute_latent_residual_table(
    editor: Editor, input_paths: Sequence[Path], seed: int
) -> pd.DataFrame:
    """Compute the L2 distances between the unscaled latents of each image and its altered copies.

    Args:
        editor: Only its VAE is used.
        input_paths: The pairs and marked images of a split.
        seed: The run's seed.

    Returns:
        The columns `id`, `mark` (the marked copy) and `white_noise` (noise of the same PSNR).
    """
    workload = Workload(use_compile=False)
    encode = optimize("encoder", EditorVariant.create_encoder, editor, "fp32", workload)
    tables = []
    for batch in read_batches(input_paths, progress="Latent residual"):
        original_latents = encode(batch["original_image"])[:, 0]
        images_by_column = {
            "mark": batch["marked_image"],
            "white_noise": add_matched_white_noise(batch, seed),
        }
        columns = {"id": batch["id"]}
        for name, images in images_by_column.items():
            residuals = encode(images)[:, 0] - original_latents
            columns[name] = residuals.flatten(1).norm(dim=1).tolist()
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def compute_latent_residual_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Return the score table of `mean`, `white_noise` and `std`, which has no interval."""
    scores = compute_mean_scores(table[["mark", "white_noise"]].rename(columns={"mark": "mean"}))
    scores.loc["std", ["value", "image_count"]] = [table["mark"].std(), len(table)]
    return scores
