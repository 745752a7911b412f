"""Mark the input of every pair, and encode the training rows."""

from pathlib import Path

from tripmark.backdoor.precompute import (
    KeySampler,
    cache_tensors,
    create_hard_negative_key_sampler,
    create_random_key_sampler,
    mark_pairs,
)
from tripmark.backdoor.target_files import load_targets
from tripmark.data.parquet import write_batches
from tripmark.editors.families import load_editor
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage
from tripmark.watermarks.keys import resolve_keys
from tripmark.watermarks.methods import load_watermark


@stage
def main(run: StageContext, params: Params) -> None:
    keys = resolve_keys(paths.KEYS, params.key_file)
    watermark = load_watermark(paths.WATERMARK)
    marked_directory = run.create_temporary_path(paths.MARKED)
    tensor_directory = run.create_temporary_path(paths.TENSORS)
    marked_directory.mkdir()
    tensor_directory.mkdir()

    def mark_split(split: str, sample_other_keys: KeySampler | None = None) -> Path:
        pairs_file = paths.PAIRS / f"{split}.parquet"
        marked_file = marked_directory / f"{split}.parquet"
        write_batches(marked_file, mark_pairs(pairs_file, watermark, keys, sample_other_keys))
        return marked_file

    mark_split("validation")
    mark_split("test", create_random_key_sampler(params.seed))
    if params.trained_editor.source:
        write_batches(marked_directory / "train.parquet", [{}])  # DVC requires every output.
        return

    sample_hard_negatives = None
    if params.finetune.decoys:
        sample_hard_negatives = create_hard_negative_key_sampler(params.seed)
    marked_file = mark_split("train", sample_hard_negatives)

    base = params.editor
    editor = load_editor(base.source, base.revision, components=("vae", "text_encoder"))
    cache_tensors(
        editor,
        input_files=(paths.TRAINING_PAIRS, marked_file),
        targets=load_targets(paths.TARGETS),
        precision=params.precision,
        output_directory=tensor_directory,
        hardening=params.finetune,
    )
