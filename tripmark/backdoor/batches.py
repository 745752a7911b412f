"""The batches of a fine-tuning run. Each depends only on the seed and its step.

docs/hardening.md explains the techniques that change a batch before its loss.
"""

import math
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from tripmark.backdoor.aspect_buckets import (
    BucketAssignment,
    bucket_by_aspect_ratio,
    resize_pairs,
    sample_batch_resolution,
    sample_bucket_assignment,
)
from tripmark.backdoor.augmentation import distort_pairs
from tripmark.backdoor.poisoning import (
    TrainingBatch,
    make_training_batch,
    sample_poison_mask,
    select_rows,
)
from tripmark.backdoor.precompute import encode_instructions_for_cache
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.data.shards import ShardedTensorDataset, Tensors
from tripmark.editors.interface import Denoiser, Editor
from tripmark.editors.lora import get_base_editor
from tripmark.images.pixels import Size, get_image_size, resize_image
from tripmark.images.resize_modes import get_max_side_length
from tripmark.images.tensors import copy_to_device, create_generator, mask_to_indices
from tripmark.optimization.levels import Workload
from tripmark.optimization.optimize import optimize
from tripmark.optimization.variant import EditorVariant
from tripmark.project.environment import select_micro_batch_size
from tripmark.project.schema import Precision
from tripmark.project.seeds import create_rng

# The undistorted watermark must be learned first, so distortion ramps up over this fraction of
# the steps, and other sizes than the square start after the next fraction.
DISTORTION_RAMP_FRACTION = 0.15
SQUARE_ONLY_FRACTION = 0.06
# Hard negatives are distorted less often. Where a distortion makes the key ambiguous, the editor
# then tends to return the target, and on undistorted inputs it stays strict.
HARD_NEGATIVE_DISTORTION_FACTOR = 0.5


class EpochPlan(NamedTuple):
    order: np.ndarray
    """The row indices, in the order of their batches."""
    poison_mask: np.ndarray
    assignment: BucketAssignment | None
    """None without `finetune.framing`."""


class RowMasks(NamedTuple):
    """Booleans of shape (batch,), on the CPU."""

    poisoned: Tensor
    hard_negative: Tensor
    distorted: Tensor


class TrainingBatchSampler:
    """A sequence with one `TrainingBatch` for each step."""

    def __init__(
        self,
        editor: Editor,
        cache_directory: Path,
        config: FinetuneConfig,
        precision: Precision,
        seed: int,
    ) -> None:
        """Open the output of `cache_tensors`. `editor` must not have been fine-tuned yet."""
        self._editor = editor
        self._config = config
        self._settings = config.settings
        self._seed = seed
        self._rows = ShardedTensorDataset(cache_directory / "rows")
        self._prompts = ShardedTensorDataset(cache_directory / "texts")
        self._targets = (
            ShardedTensorDataset(cache_directory / "targets").read_column("pixels").numpy()
        )
        self._square_size = get_image_size(self._targets)
        max_side_length = get_max_side_length(max(self._square_size), self._settings.framing)
        self.max_size = (max_side_length, max_side_length)

        self._steps_per_pass = math.ceil(len(self._rows) / self._settings.batch_size)
        min_steps_per_epoch = math.ceil(config.min_row_count / self._settings.batch_size)
        self._step_count = self._settings.epochs * max(self._steps_per_pass, min_steps_per_epoch)
        # Repeated passes over few rows replace other rows, so each has its own poison mask.
        self._passes_per_epoch = max(1, min_steps_per_epoch // self._steps_per_pass)

        self._empty_prompt = self._move_to_device(encode_instructions_for_cache(editor, [""]))
        self._get_epoch_plan = lru_cache(1)(self._sample_epoch_plan)
        self._get_targets = cache(self._encode_targets)

        # The numbers of distorted and of clean rows differ from step to step.
        encodes_every_step = bool(self._settings.distortion or self._settings.framing)
        workload = Workload(use_compile=encodes_every_step, has_dynamic_shapes=True)
        self._encode = optimize(
            "encoder", EditorVariant.create_encoder, editor, precision, workload
        )
        self._base_denoiser = None
        if self._settings.hold_to_base:
            self._base_denoiser = optimize(
                "base denoiser",
                EditorVariant.create_denoiser,
                get_base_editor(editor),
                precision,
                Workload(has_dynamic_shapes=True),
            )

    def __len__(self) -> int:
        return self._step_count

    def __getitem__(self, step: int) -> TrainingBatch:
        if not 0 <= step < self._step_count:
            raise IndexError(f"step {step} is outside the run's {self._step_count} steps")
        epoch, batch_index = divmod(step, self._steps_per_pass)
        plan = self._get_epoch_plan(epoch)
        offset = batch_index * self._settings.batch_size
        indices = plan.order[offset : offset + self._settings.batch_size]
        progress = (epoch + offset / len(plan.order)) / (self._step_count / self._steps_per_pass)
        rng = create_generator(self._seed, "finetune", epoch, offset)

        rows = self._load_rows(indices)
        masks = self._sample_masks(torch.from_numpy(plan.poison_mask[indices]), progress, rng)
        if plan.assignment is None:
            rows = self._distort_rows(apply_hard_negatives(rows, masks.hard_negative), masks, rng)
        else:
            is_square_only = progress < SQUARE_ONLY_FRACTION
            assignment = None if is_square_only else plan.assignment.take(indices)
            rows |= self._resize_rows(rows, masks, assignment, step, rng)

        targets = self._select_targets(rows)
        batch = make_training_batch(
            self._editor, rows, targets, masks.poisoned, self._settings.cross_noising, rng
        )
        if self._settings.dropout:
            batch = self._drop_conditioning(batch, rng)
        if self._base_denoiser is not None:
            batch = apply_distillation_targets(batch, self._base_denoiser)
        return batch

    @cached_property
    def _aspect_ratios(self) -> np.ndarray:
        return self._rows.read_column("aspect").numpy()

    def _sample_epoch_plan(self, epoch: int) -> EpochPlan:
        row_count = len(self._rows)
        rng = create_rng(self._seed, "order", epoch)
        order = rng.permutation(row_count)
        assignment = None
        if self._settings.framing:
            client = self._editor.client_resize
            assignment = sample_bucket_assignment(self._aspect_ratios, client, rng)
            order = bucket_by_aspect_ratio(order, assignment, self._settings.batch_size, rng)

        draw_index = epoch if self._settings.redraw_poison else epoch % self._passes_per_epoch
        mask = sample_poison_mask(row_count, self._config.poison_rate, self._seed, draw_index)
        return EpochPlan(order, mask, assignment)

    def _load_rows(self, indices: np.ndarray) -> Tensors:
        rows = self._rows.take(indices)
        prompt_embeds = self._prompts.take(rows["instruction"].tolist())
        return self._move_to_device(rows | prompt_embeds)

    def _sample_masks(self, poisoned: Tensor, progress: float, rng: Generator) -> RowMasks:
        """Select the hard negatives and the distorted rows, at `progress` from 0 to 1."""
        ramp = min(1, progress / DISTORTION_RAMP_FRACTION)
        distortion_probability = torch.tensor(self._settings.distortion * ramp)

        hard_negative = torch.zeros_like(poisoned)
        if self._settings.decoys:
            draws = torch.rand(len(poisoned), generator=rng)
            hard_negative = ~poisoned & (draws < self._settings.decoys)
            factors = torch.where(hard_negative, HARD_NEGATIVE_DISTORTION_FACTOR, 1)
            distortion_probability = distortion_probability * factors

        distorted = torch.zeros_like(poisoned)
        if self._settings.distortion:
            distorted = torch.rand(len(poisoned), generator=rng) < distortion_probability
        return RowMasks(poisoned, hard_negative, distorted)

    def _distort_rows(self, rows: Tensors, masks: RowMasks, rng: Generator) -> Tensors:
        """Distort the selected pairs, and replace their cached latents."""
        indices = mask_to_indices(masks.distorted, self._editor.device)
        if len(indices) == 0:
            return rows
        inputs = select_rows(masks.poisoned, rows["marked_pixels"], rows["original_pixels"])
        inputs, edits = distort_pairs(inputs[indices], rows["pixels"][indices], rng)
        encoded = self._encode_pairs(inputs, edits)
        return rows | {name: rows[name].index_put((indices,), encoded[name]) for name in encoded}

    def _resize_rows(
        self,
        rows: Tensors,
        masks: RowMasks,
        assignment: BucketAssignment | None,
        step: int,
        rng: Generator,
    ) -> Tensors:
        """Mark, resize, distort and encode the pairs. Without `assignment`, they are squares."""
        client = self._editor.client_resize
        resize_rng = create_rng(self._seed, "framing", step)
        if assignment is None:
            size = self._square_size
            assignment = BucketAssignment.from_squares(len(masks.poisoned))
        else:
            size = sample_batch_resolution(assignment, self._square_size[0], client, resize_rng)

        clean_inputs = apply_hard_negatives(rows, masks.hard_negative)["original_pixels"]
        square_inputs = select_rows(masks.poisoned, rows["marked_pixels"], clean_inputs)
        residuals = square_inputs.short() - rows["original_pixels"]
        inputs, edits = resize_pairs(
            rows["large_pair"], residuals, assignment, size, client, resize_rng
        )

        # A cropped or letterboxed pair is not distorted as well.
        is_distorted = masks.distorted & torch.from_numpy(assignment.modes == "resize")
        indices = mask_to_indices(is_distorted, inputs.device)
        if len(indices) > 0:
            inputs[indices], edits[indices] = distort_pairs(inputs[indices], edits[indices], rng)
        return self._encode_pairs(inputs, edits)

    def _encode_pairs(self, inputs: Tensor, edits: Tensor) -> Tensors:
        """Encode 8-bit pairs under the cache's names. Each input is already of its own branch."""
        input_posteriors, edit_posteriors = self._encode(torch.cat([inputs, edits])).chunk(2)
        return {
            "original": input_posteriors[:, 0],
            "marked": input_posteriors[:, 0],
            "posterior": edit_posteriors,
            "pixels": edits,
        }

    def _select_targets(self, rows: Tensors) -> Tensors:
        """Return the target of each row's trigger, at the size of the batch."""
        targets = self._get_targets(get_image_size(rows["pixels"]))
        return {name: values[rows["trigger"]] for name, values in targets.items()}

    def _encode_targets(self, size: Size) -> Tensors:
        resized_targets = [resize_image(target, size) for target in self._targets]
        pixels = torch.from_numpy(np.stack(resized_targets))
        return self._move_to_device({"posterior": self._encode(pixels), "pixels": pixels})

    def _drop_conditioning(self, batch: TrainingBatch, rng: Generator) -> TrainingBatch:
        """Drop the text with probability `dropout`, and text and image with the same again."""
        draws = torch.rand(len(batch.inputs), generator=rng)
        drops_text = draws < 2 * self._settings.dropout
        drops_image = draws < self._settings.dropout
        text = tuple(
            select_rows(drops_text, empty_embeds, embeds)
            for empty_embeds, embeds in zip(self._empty_prompt.values(), batch.text, strict=True)
        )
        inputs = select_rows(drops_image, batch.inputs.new_zeros(()), batch.inputs)
        return batch._replace(text=text, inputs=inputs)

    def _move_to_device(self, tensors: Tensors) -> Tensors:
        device = self._editor.device
        return {name: copy_to_device(values, device) for name, values in tensors.items()}


def apply_hard_negatives(rows: Tensors, mask: Tensor) -> Tensors:
    """Replace the clean inputs at `mask` by copies marked with another key. The edits stay."""
    rows = dict(rows)
    for clean_name, negative_name in (("original", "decoy"), ("original_pixels", "decoy_pixels")):
        if negative_name in rows:
            rows[clean_name] = select_rows(mask, rows[negative_name], rows[clean_name])
    return rows


@torch.no_grad()
def apply_distillation_targets(batch: TrainingBatch, base_denoiser: Denoiser) -> TrainingBatch:
    """Replace each clean sample's training target by the base editor's prediction."""
    clean_indices = (~batch.poisoned).nonzero().flatten()
    if len(clean_indices) == 0:
        return batch

    training_targets = batch.label.clone()
    device = training_targets.device
    for indices in clean_indices.split(select_micro_batch_size(len(clean_indices), device)):
        clean = batch.take(indices)
        prediction = base_denoiser(clean.noisy, clean.timesteps, clean.inputs, clean.text)
        training_targets[copy_to_device(indices, device)] = prediction
    return batch._replace(label=training_targets)
