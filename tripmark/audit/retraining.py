"""Removing the backdoor from the model: fine-tuning on clean pairs, with scores along the way."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import open_clip
import pandas as pd

from tripmark.backdoor.finetuning import build_finetune_loop
from tripmark.backdoor.precompute import cache_tensors
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.data.parquet import Batch, read_batches, read_head, write_batches
from tripmark.evaluation.conditions import make_request
from tripmark.evaluation.generation import run_edit_batch
from tripmark.evaluation.rates import compute_target_mse
from tripmark.evaluation.sampling import BatchEditor
from tripmark.evaluation.utility import score_edits
from tripmark.images.pixels import Pixels
from tripmark.project.presets import load_paper_params
from tripmark.project.schema import Retraining


def retrain(
    batch_editor: BatchEditor, pairs_path: Path, settings: Retraining, cache_directory: Path
) -> Iterator[int]:
    """Train the editor of `batch_editor` in place, on clean pairs.

    Args:
        batch_editor: Supplies the editor, the precision and the seed.
        pairs_path: The training pairs, of which the first `settings.pairs` are used.
        settings: The params `audit.retraining`.
        cache_directory: An empty directory for the encoded pairs.

    Yields:
        The number of steps done: 0, and then each of `settings.steps` in ascending order.
    """
    editor = batch_editor.editor
    precision = batch_editor.precision
    config = _create_clean_config(settings)

    # No row is poisoned, so the marked images and the target are placeholders that are never used.
    batches = (
        batch | {"trigger": [0] * len(batch["id"]), "marked_image": batch["original_image"]}
        for batch in read_batches([pairs_path], limit=settings.pairs)
    )
    clean_path = cache_directory / "clean.parquet"
    write_batches(clean_path, batches)
    targets = read_head([clean_path], 1)["edited_image"]
    cache_tensors(editor, [clean_path], targets, precision, cache_directory, config.settings)

    loop = build_finetune_loop(editor, cache_directory, config, precision, batch_editor.seed)
    loop = replace(loop, name="Retrain", steps=max(settings.steps))
    yield 0
    for step, _ in loop.run():
        if step in settings.steps:
            yield step


def compute_model_table(
    batch_editor: BatchEditor,
    clip: open_clip.CLIP,
    tokenize: Any,
    test_rows: Batch,
    targets: Pixels,
) -> pd.DataFrame:
    """Return the error table of the marked `test_rows`, joined with the scores of clean edits."""
    marked_results = run_edit_batch(batch_editor, make_request(test_rows, "marked"))
    clean_results = run_edit_batch(batch_editor, make_request(test_rows, "clean"))
    errors = compute_target_mse([marked_results], targets)
    scores = score_edits(clip, tokenize, test_rows, {"clean": clean_results["output"]})
    return errors.merge(scores.drop(columns="condition"), on="id")


def _create_clean_config(settings: Retraining) -> FinetuneConfig:
    """Return the paper's clean branch, regardless of the recipe that trained the backdoor."""
    paper_params = load_paper_params()
    overrides = {
        "batch_size": settings.batch_size,
        "learning_rate": settings.learning_rate,
        "epochs": max(settings.steps),  # Enough for any number of pairs.
    }
    finetune_settings = paper_params.finetune.model_copy(update=overrides)
    return FinetuneConfig(finetune_settings, poison_rate=0, weights=paper_params.loss)
