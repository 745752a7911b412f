"""The Muon optimizer, and the optimizer groups and learning rate schedule that go with it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

WARMUP_STEPS = 20
DECAY_FRACTION = 0.6  # The final fraction of the steps, in which the learning rate decays to 0.
MIN_MUON_DIMENSION = 8  # Layers with fewer input or output channels use Adam.

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Of s, s**3 and s**5.
# How the steps are grouped by dtype. Each group iterates on one Gram matrix. Rounding gives that
# matrix negative eigenvalues, which a longer group would amplify until the iteration diverges.
GRAM_STEP_GROUPS = {torch.float32: (5,), torch.float16: (2, 3), torch.bfloat16: (2, 2, 1)}
# Below this ratio of columns to rows, iterating on the Gram matrix takes more operations.
MIN_GRAM_ASPECT_RATIO = 1.5


def create_muon_schedules(
    model: nn.Module, learning_rate: float, step_count: int
) -> list[LambdaLR]:
    """Create the optimizers for `model`, each with a warmup, a plateau and a linear decay."""

    def compute_multiplier(step_index: int) -> float:
        warmup = (step_index + 1) / WARMUP_STEPS
        decay = (1 - step_index / max(1, step_count)) / DECAY_FRACTION
        return min(warmup, 1, decay)

    optimizers = create_muon_optimizers(model, learning_rate)
    return [LambdaLR(optimizer, compute_multiplier) for optimizer in optimizers]


def create_muon_optimizers(model: nn.Module, learning_rate: float) -> list[torch.optim.Optimizer]:
    """Create Muon for the hidden weight matrices, and Adam for the other trainable parameters."""
    muon_parameters = dict.fromkeys(  # An ordered set: layers can share a weight.
        layer.weight
        for layer in model.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and layer.weight.requires_grad
        and min(layer.weight.shape[:2]) >= MIN_MUON_DIMENSION
    )
    adam_parameters = [
        parameter
        for parameter in model.parameters()
        if parameter.requires_grad and parameter not in muon_parameters
    ]
    optimizers: list[torch.optim.Optimizer] = []
    if muon_parameters:
        optimizers.append(Muon(muon_parameters, learning_rate))
    if adam_parameters:
        adam = torch.optim.Adam(adam_parameters, learning_rate, betas=(0.9, 0.99), fused=True)
        optimizers.append(adam)
    return optimizers


def match_memory_formats(optimizer: torch.optim.Optimizer) -> None:
    """Give each convolution weight's gradient and optimizer state the weight's memory format.

    The format depends on the optimization level, which can change after a resume or an fp16
    overflow. On a mismatch, fused Adam raises on a GPU, and updates the wrong elements on a CPU.
    """
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.ndim != 4:
                continue
            for tensor in (weight.grad, *optimizer.state.get(weight, {}).values()):
                if tensor is None or tensor.shape != weight.shape:
                    continue
                if tensor.is_contiguous() != weight.is_contiguous():
                    tensor.data = torch.empty_like(weight).copy_(tensor)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates, scaled so that Adam's learning rates apply.

    The implementations in torch and timm always iterate in bfloat16, which many CPUs only emulate.
    """

    def __init__(
        self, weights: Iterable[Tensor], learning_rate: float, momentum: float = 0.9
    ) -> None:
        super().__init__(list(weights), {"lr": learning_rate, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)
        for weights in weights_by_shape.values():
            self._update_weights(weights, group["lr"], group["momentum"])

    def _update_weights(self, weights: list[Tensor], learning_rate: float, momentum: float) -> None:
        """Update `weights`, which all have one shape, with batched matrix products."""
        gradients = torch.stack([_to_matrix(weight.grad) for weight in weights])
        state = self.state[weights[0]]
        if not state:
            state["averages"] = torch.zeros_like(gradients)
        state["averages"].lerp_(gradients, 1 - momentum)
        gradients.lerp_(state["averages"], momentum)
        updates = orthogonalize(gradients, select_matmul_dtype(gradients.device))
        scale = 0.2 * max(updates.shape[1:]) ** 0.5  # Gives an update the RMS of Adam's.
        for weight, update in zip(weights, updates, strict=True):
            channels_last = weight.movedim(1, -1)
            channels_last.sub_(update.reshape(channels_last.shape), alpha=learning_rate * scale)


def _to_matrix(weight: Any) -> Tensor:
    """Flatten to (output channels, rest), in the order that needs no copy if channels-last."""
    return weight.movedim(1, -1).flatten(1)


def select_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest dtype for matrix products on `device`."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move every singular value close to 1, by Newton-Schulz iteration in `dtype`.

    `matrices` and the result have shape (batch, rows, columns).
    """
    row_count, column_count = matrices.shape[1:]
    if row_count > column_count:
        return orthogonalize(matrices.mT, dtype).mT
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    matrices = (matrices / (norms + 1e-12)).to(dtype)
    if column_count >= MIN_GRAM_ASPECT_RATIO * row_count:
        step_groups = GRAM_STEP_GROUPS[dtype]
    else:
        step_groups = (1,) * NEWTON_SCHULZ_STEPS
    for step_count in step_groups:
        matrices = _compose_step_matrices(matrices @ matrices.mT, step_count) @ matrices
    return matrices


def _compose_step_matrices(gram: Tensor, step_count: int) -> Tensor:
    """Return the left factor that applies `step_count` steps to X, given `gram` = X @ X.T."""
    step_matrix = _compute_step_matrix(gram)
    product = step_matrix
    for _ in range(step_count - 1):
        gram = step_matrix @ gram @ step_matrix
        step_matrix = _compute_step_matrix(gram)
        product = step_matrix @ product
    return product


def _compute_step_matrix(gram: Tensor) -> Tensor:
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    step_matrix = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
    step_matrix.diagonal(dim1=1, dim2=2).add_(linear)
    return step_matrix
