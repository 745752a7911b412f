"""Everything that frozen networks can compute before fine-tuning, for every row.

Fine-tuning selects the poisoned rows later, so a new `poison_rate` changes nothing here.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor

from tripmark.data.native_resolution import get_native_images
from tripmark.data.parquet import Batch, iter_batches, read_batches
from tripmark.data.prefetch import prefetch_items
from tripmark.data.shards import Tensors, write_shards
from tripmark.editors.interface import Editor, Encoder
from tripmark.errors import TripmarkError
from tripmark.images.pixels import Pixels, get_image_size, resize_image
from tripmark.images.resize_modes import MAX_SIZE_FACTOR
from tripmark.optimization.levels import Workload
from tripmark.optimization.optimize import optimize
from tripmark.optimization.variant import EditorVariant
from tripmark.project.environment import GIB
from tripmark.project.schema import HardeningConfig, Precision
from tripmark.project.seeds import create_rng
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import KEY_BITS, Keys, sample_keys

# The name of each input in the tensor cache, and its column in the Parquet files.
INPUT_COLUMNS = {"original": "original_image", "marked": "marked_image", "decoy": "other_key_image"}
# A random key differs from the trigger's in half of its bits. The few that activate the trigger
# differ in fewer, so hard negatives do too.
HARD_NEGATIVE_FLIP_RANGE = (0.3, 0.5)
INSTRUCTION_BATCH_SIZE = 64

KeySampler = Callable[[Sequence[int], Keys], Keys]
"""(row ids, the keys of those rows' triggers) -> another key for each row."""


def create_random_key_sampler(seed: int) -> KeySampler:
    """Create a sampler of uniformly random keys."""
    return lambda ids, _: sample_keys(seed, "other key", ids)


def create_hard_negative_key_sampler(seed: int) -> KeySampler:
    """Create a sampler of keys that differ from the trigger's in 30 to 50 % of their bits."""

    def sample_flip_mask(row_id: int) -> Keys:
        rng = create_rng(seed, "decoy", row_id)
        return rng.permutation(KEY_BITS) < KEY_BITS * rng.uniform(*HARD_NEGATIVE_FLIP_RANGE)

    def sample_hard_negatives(ids: Sequence[int], trigger_keys: Keys) -> Keys:
        return trigger_keys ^ np.stack([sample_flip_mask(row_id) for row_id in ids])

    return sample_hard_negatives


def mark_pairs(
    pairs_file: Path, watermark: Watermark, keys: Keys, sample_other_keys: KeySampler | None = None
) -> Iterator[Batch]:
    """Mark each input with its trigger's key and, given `sample_other_keys`, with another key."""
    description = f"Mark {pairs_file.stem}"
    batches = read_batches([pairs_file], ["id", "original_image"], progress=description)
    for batch in prefetch_items(batches):
        originals = batch["original_image"]
        triggers = [row_id % len(keys) for row_id in batch["id"]]
        marked = {
            "id": batch["id"],
            "trigger": triggers,
            "marked_image": watermark.mark(originals, keys[triggers]),
        }
        if sample_other_keys is not None:
            other_keys = sample_other_keys(batch["id"], keys[triggers])
            marked["other_key_image"] = watermark.mark(originals, other_keys)
        yield marked


class TensorCacheWriter:
    """Encodes the training rows, and writes the shards that `TrainingBatchSampler` reads."""

    def __init__(
        self,
        editor: Editor,
        precision: Precision,
        hardening: HardeningConfig,
        use_compile: bool = True,
    ) -> None:
        """Prepare the encoder.

        Args:
            editor: An editor with its VAE and text encoder.
            precision: The autocast precision.
            hardening: Distortion and framing encode at every step, so their pixels are stored.
            use_compile: Whether there are enough rows to repay compiling the VAE.
        """
        self._editor = editor
        self._hardening = hardening
        workload = Workload(use_compile=use_compile)
        self._encode = optimize(
            "encoder", EditorVariant.create_encoder, editor, precision, workload
        )

    def write(self, input_files: Sequence[Path], targets: Pixels, output_directory: Path) -> None:
        """Write the directories `rows`, `texts` and `targets` into `output_directory`.

        Args:
            input_files: The Parquet files of the training pairs and of their marked inputs.
            targets: 8-bit images of shape (triggers, resolution, resolution, 3).
            output_directory: It is created if it does not exist.
        """
        resolution = min(get_image_size(targets))
        if resolution < self._editor.least_side:
            raise TripmarkError(
                f"This editor needs a resolution of at least {self._editor.least_side}, "
                f"not {resolution}."
            )
        output_directory.mkdir(exist_ok=True)
        pairs_file = input_files[0]
        prompt_indices = _cache_instructions(self._editor, pairs_file, output_directory / "texts")
        write_shards(output_directory / "rows", self._iter_shards(input_files, prompt_indices))
        write_shards(output_directory / "targets", [{"pixels": torch.tensor(targets)}])

    def _iter_shards(
        self, input_files: Sequence[Path], prompt_indices: dict[str, int]
    ) -> Iterator[Tensors]:
        for batch in prefetch_items(read_batches(input_files, progress="Encode")):
            rows = _encode_rows(self._encode, batch, self._hardening)
            indices = [prompt_indices[instruction] for instruction in batch["edit_prompt"]]
            yield rows | {"instruction": torch.tensor(indices)}


def cache_tensors(
    editor: Editor,
    input_files: Sequence[Path],
    targets: Pixels,
    precision: Precision,
    output_directory: Path,
    hardening: HardeningConfig,
) -> None:
    """Write one cache. `TensorCacheWriter` documents the arguments."""
    TensorCacheWriter(editor, precision, hardening).write(input_files, targets, output_directory)


def encode_instructions_for_cache(editor: Editor, instructions: Sequence[str]) -> Tensors:
    """Encode `instructions` as 16-bit CPU tensors, named `text_0`, `text_1` and so on."""
    tensors = {}
    for index, embeds in enumerate(editor.encode_instruction(instructions)):
        # An encoder that computes in bf16 may exceed the range of fp16.
        dtype = torch.bfloat16 if embeds.dtype == torch.bfloat16 else torch.float16
        tensors[f"text_{index}"] = embeds.to(dtype).cpu()
    return tensors


def _cache_instructions(editor: Editor, pairs_file: Path, output_directory: Path) -> dict[str, int]:
    """Store each distinct instruction once, and return the index of each."""
    instructions = pq.read_table(pairs_file, columns=["edit_prompt"])[0].unique().to_pylist()
    example = encode_instructions_for_cache(editor, [""])
    instruction_bytes = sum(embeds.nbytes for embeds in example.values())
    required_gib = 2 * instruction_bytes * len(instructions) / GIB
    print(
        f"{len(instructions):,} distinct instructions need {required_gib:.2f} GiB, "
        "DVC's copy included."
    )
    free_gib = shutil.disk_usage(output_directory.parent).free / GIB
    if free_gib < required_gib:
        raise TripmarkError(f"Only {free_gib:.1f} GiB of disk are free. Lower pairs.train.")

    def iter_shards() -> Iterator[Tensors]:
        for batch in iter_batches(instructions, INSTRUCTION_BATCH_SIZE):
            shard = encode_instructions_for_cache(editor, batch)
            for embeds in shard.values():
                _require_finite(embeds, "text encoder", "embeddings for the instruction", batch)
            yield shard

    write_shards(output_directory, iter_shards())
    return {instruction: index for index, instruction in enumerate(instructions)}


def _encode_rows(encode: Encoder, batch: Batch, hardening: HardeningConfig) -> Tensors:
    rows = {"trigger": torch.tensor(batch["trigger"])}
    columns = {name: column for name, column in INPUT_COLUMNS.items() if column in batch}
    if hardening.distortion or hardening.framing:
        for name, column in columns.items():
            rows[f"{name}_pixels"] = torch.from_numpy(batch[column])
    if hardening.framing:
        return rows | _resize_to_max_size(batch)

    posteriors = {column: encode(batch[column]) for column in ("edited_image", *columns.values())}
    for column, values in posteriors.items():
        _require_finite(values, "VAE", f"latents for the {column} of row", batch["id"])
    rows["pixels"] = torch.from_numpy(batch["edited_image"])
    rows["posterior"] = posteriors["edited_image"]
    for name, column in columns.items():
        rows[name] = posteriors[column][:, 0]
    return rows


def _require_finite(values: Tensor, component: str, subject: str, labels: Sequence[object]) -> None:
    """Raise an error that names the first of `labels` whose row of `values` is not finite."""
    is_finite = values.flatten(1).isfinite().all(dim=1).tolist()
    if not all(is_finite):
        raise TripmarkError(
            f"The editor's {component} returned non-finite {subject} "
            f"{labels[is_finite.index(False)]!r}. Its weights are damaged, or it overflows in "
            "16 bits, which `precision: fp32` avoids for a VAE."
        )


def _resize_to_max_size(batch: Batch) -> Tensors:
    """Resize each pair to the largest square, with 6 channels, and record its aspect ratio."""
    side_length = MAX_SIZE_FACTOR * max(get_image_size(batch["original_image"]))
    size = (side_length, side_length)
    originals = get_native_images(batch)
    edits = get_native_images(batch, "edited_image")
    pairs = [
        np.dstack([resize_image(original, size), resize_image(edit, size)])
        for original, edit in zip(originals, edits, strict=True)
    ]
    aspect_ratios = [original.shape[1] / original.shape[0] for original in originals]
    return {"large_pair": torch.from_numpy(np.stack(pairs)), "aspect": torch.tensor(aspect_ratios)}
