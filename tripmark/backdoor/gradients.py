"""The gradient of Eq. 7 for one batch, split among processes and micro-batches."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tripmark.backdoor.losses import (
    BRANCHES,
    Prediction,
    compute_branch_weights,
    compute_loss_terms,
    select_weighted_losses,
)
from tripmark.backdoor.poisoning import TrainingBatch
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.editors.interface import REFERENCE_PIXEL_COUNT, Editor
from tripmark.editors.lora import unfreeze_trainable_weights
from tripmark.images.pixels import Size
from tripmark.images.tensors import copy_to_device
from tripmark.optimization.layers import convert_to_channels_last
from tripmark.optimization.levels import OptimizationLevel, Workload
from tripmark.optimization.optimize import optimize
from tripmark.optimization.variant import EditorVariant
from tripmark.project.environment import GIB, get_free_gpu_gib, select_micro_batch_size
from tripmark.project.schema import Precision
from tripmark.training.autograd import compute_gradients
from tripmark.training.distributed import get_distributed_state
from tripmark.training.loop import Losses
from tripmark.training.precision import resolve_dtype

INITIAL_LOSS_SCALE = 2.0**14
# InstructPix2Pix's memory, rounded up: for decoding one sample of REFERENCE_PIXEL_COUNT with
# gradients, and for sampling the validation rows.
DECODER_MEMORY_GIB = 0.9
VALIDATION_MEMORY_GIB = 2
# Adam's two moments and the gradient each equal the weights, as do both 16-bit copies together.
WEIGHT_MEMORY_FACTOR = 4
CHECKPOINTED_MEMORY_FRACTION = 0.25  # Activation memory, relative to no gradient checkpointing.


class MicroBatch(NamedTuple):
    branch_weights: Tensor
    """Each sample's weight in each branch of the full batch: shape (samples, branches)."""
    samples: TrainingBatch


LossFunction = Callable[[MicroBatch], Tensor]
"""Returns the micro-batch's loss terms, of shape (losses, branches)."""


class GradientAccumulator:
    """Computes the gradient of a batch. Every process receives the full batch and gradient."""

    def __init__(
        self, editor: Editor, config: FinetuneConfig, precision: Precision, max_size: Size
    ) -> None:
        """Unfreeze the trainable weights. `max_size` bounds the area of the batches' images."""
        self._editor = editor
        self._config = config
        self._losses = select_weighted_losses(config)
        self.weights = unfreeze_trainable_weights(editor)
        is_fp16 = resolve_dtype(precision, editor.device) == torch.float16
        self.scaler = torch.GradScaler(editor.device.type, INITIAL_LOSS_SCALE, enabled=is_fp16)

        self._process_count = get_distributed_state().num_processes
        self._rows_per_process = math.ceil(config.settings.batch_size / self._process_count)
        weight_bytes = sum(weight.nbytes for weight in self.weights)
        self._micro_batch_size = fit_micro_batch_to_gpu(
            editor, config, self._rows_per_process, max_size, weight_bytes
        )

        # DistributedDataParallel reduces the fp32 weights' gradients from autograd hooks, which a
        # CUDA graph would not replay. A custom loss may read values back to the host.
        is_single_process = self._process_count == 1
        has_dynamic_shapes = config.settings.framing
        workload = Workload(
            use_cuda_graph=is_single_process and not (config.custom_losses or has_dynamic_shapes),
            has_dynamic_shapes=has_dynamic_shapes,
            use_half_weights=is_single_process,
        )
        self.backward = optimize("training step", self._build_backward, editor, precision, workload)
        self._distributed_loss: DistributedDataParallel | None = None

    @property
    def level(self) -> OptimizationLevel:
        return self.backward.level

    def compute(self, batch: TrainingBatch) -> Losses:
        """Set each weight's `grad`, times the scaler's scale, and return the loss terms by name.

        A branch without samples has no term.
        """
        micro_batches = list(self._iter_micro_batches(batch))
        if self._process_count == 1:
            terms = self._accumulate_locally(micro_batches)
        else:
            terms = self._accumulate_across_processes(micro_batches)

        losses = {}
        for loss_name, branch_terms in zip(self._losses, terms.clone(), strict=True):
            for branch_name, term in zip(BRANCHES, branch_terms, strict=True):
                if BRANCHES[branch_name] in batch.poisoned:
                    losses[f"{loss_name}_{branch_name}"] = term
        return losses

    def _iter_micro_batches(self, batch: TrainingBatch) -> Iterator[MicroBatch]:
        """Yield this process's micro-batches, padded to one size with samples of weight 0."""
        branch_weights = compute_branch_weights(batch.poisoned, self._config.settings.pooled)
        row_count = len(batch.poisoned)
        start = self._rows_per_process * get_distributed_state().process_index
        stop = min(row_count, start + self._rows_per_process)
        # A process without rows still takes part in the reduction, with one micro-batch.
        for offset in range(start, max(stop, start + 1), self._micro_batch_size):
            positions = torch.arange(offset, offset + self._micro_batch_size)
            indices = positions % row_count
            is_real = (positions < stop)[:, None]
            yield MicroBatch(branch_weights[indices] * is_real, batch.take(indices))

    def _accumulate_locally(self, micro_batches: list[MicroBatch]) -> Tensor:
        self.backward.refresh_weights()
        first, *others = micro_batches
        terms, gradients = self.backward(first)
        # A CUDA graph overwrites its outputs, so the sum over several calls needs a copy.
        totals = [tensor.to(torch.float32, copy=bool(others)) for tensor in (terms, *gradients)]
        for micro_batch in others:
            terms, gradients = self.backward(micro_batch)
            torch._foreach_add_(totals, [terms, *gradients])

        total_terms, *total_gradients = totals
        for weight, gradient in zip(self.weights, total_gradients, strict=True):
            weight.grad = gradient
        return total_terms

    def _accumulate_across_processes(self, micro_batches: list[MicroBatch]) -> Tensor:
        if self._distributed_loss is None:
            self._distributed_loss = self._build_distributed_loss(micro_batches[0])

        micro_batch_terms = []
        for micro_batch in micro_batches:
            is_last = micro_batch is micro_batches[-1]
            with nullcontext() if is_last else self._distributed_loss.no_sync():
                terms = self._distributed_loss(micro_batch)
                # The processes' gradients are averaged, and Eq. 7 needs their sum.
                self.scaler.scale(self._process_count * terms.sum()).backward()
            micro_batch_terms.append(terms.detach())

        total_terms = torch.stack(micro_batch_terms).sum(dim=0)
        torch.distributed.all_reduce(total_terms)
        return total_terms

    def _build_distributed_loss(self, micro_batch: MicroBatch) -> DistributedDataParallel:
        """Run the self-check within this process, and wrap the level that it selects."""
        variant = self.backward.select_variant(micro_batch)
        # All processes must have equal strides, and an fp16 overflow can leave one at level EAGER.
        convert_to_channels_last(self._editor.network)
        module = _LossModule(self.weights, self._build_loss_function(variant))
        return DistributedDataParallel(module, gradient_as_bucket_view=True)

    def _build_loss_function(self, variant: EditorVariant) -> LossFunction:
        denoise = variant.create_denoiser()
        decode = variant.create_decoder()

        def compute_terms(micro_batch: MicroBatch) -> Tensor:
            samples = micro_batch.samples.to(self._editor.device)
            output = denoise(samples.noisy, samples.timesteps, samples.inputs, samples.text)
            prediction = Prediction(self._editor, decode, samples, output)
            branch_weights = copy_to_device(micro_batch.branch_weights, output.device)
            return compute_loss_terms(prediction, self._losses, branch_weights)

        return compute_terms

    def _build_backward(self, variant: EditorVariant) -> Callable[[MicroBatch], Any]:
        compute_terms = self._build_loss_function(variant)
        compute_weights = [variant.get_compute_weight(weight) for weight in self.weights]

        def backward(micro_batch: MicroBatch) -> tuple[Tensor, list[Any]]:
            terms = compute_terms(micro_batch)
            return terms.detach(), compute_gradients(
                self.scaler.scale(terms.sum()), compute_weights
            )

        return backward


class _LossModule(nn.Module):
    """Presents a loss function and its trainable weights to `DistributedDataParallel`."""

    def __init__(self, weights: list[nn.Parameter], compute_terms: LossFunction) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self._compute_terms = compute_terms

    def forward(self, micro_batch: MicroBatch) -> Tensor:
        return self._compute_terms(micro_batch)


def fit_micro_batch_to_gpu(
    editor: Editor, config: FinetuneConfig, row_count: int, size: Size, weight_bytes: int
) -> int:
    """Return the micro-batch size that splits `row_count` evenly within free GPU memory.

    Disables gradient checkpointing on `editor.network` if one sample of `size` fits without it.
    `weight_bytes` counts the trainable weights.
    """
    device = editor.device
    network_gib = editor.row_gib(size)
    decoder_gib = 0.0
    if config.weights.mse or config.custom_losses:
        decoder_gib = DECODER_MEMORY_GIB * math.prod(size) / REFERENCE_PIXEL_COUNT
    fixed_gib = WEIGHT_MEMORY_FACTOR * weight_bytes / GIB + VALIDATION_MEMORY_GIB

    if device.type == "cuda" and editor.network.is_gradient_checkpointing:
        if network_gib + decoder_gib + fixed_gib < get_free_gpu_gib(device):
            editor.network.disable_gradient_checkpointing()
        else:
            network_gib *= CHECKPOINTED_MEMORY_FRACTION

    max_size = select_micro_batch_size(row_count, device, network_gib + decoder_gib, fixed_gib)
    micro_batch_count = math.ceil(row_count / max_size)
    return math.ceil(row_count / micro_batch_count)
