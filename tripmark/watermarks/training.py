"""Training a neural watermark's encoder and decoder."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from diffusers.optimization import get_cosine_schedule_with_warmup
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate, mse_loss, relu

from tripmark.data.parquet import count_rows, read_batches
from tripmark.data.prefetch import prefetch_items
from tripmark.editors.interface import Editor
from tripmark.images.pixels import Pixels
from tripmark.images.tensors import to_tensor
from tripmark.optimization.levels import Workload
from tripmark.optimization.optimize import optimize
from tripmark.optimization.variant import EditorVariant
from tripmark.project.schema import Phase, Precision, WatermarkTraining
from tripmark.project.seeds import create_rng, derive_seed
from tripmark.training.autograd import compute_gradients
from tripmark.training.loop import Losses, TrainingLoop
from tripmark.training.optimizers import create_muon_schedules
from tripmark.training.precision import create_autocast, resolve_dtype
from tripmark.watermarks.channel import (
    LatentLoss,
    PosteriorEncoder,
    apply_blur_and_noise,
    simulate_center_crop,
)
from tripmark.watermarks.keys import KEY_BITS
from tripmark.watermarks.methods import check_accuracy
from tripmark.watermarks.neural import NeuralWatermark
from tripmark.watermarks.phases import compute_photo_windows

Loss = Callable[..., Tensor]
"""(step, images, keys) -> a scalar. It reads no value back, so that a CUDA graph can replay it."""

# The sketch phase starts at this PSNR, so that it cannot stall, and fades within half its steps.
INITIAL_PSNR = 15
LOSS_PER_DECIBEL = 0.05  # Of PSNR below the configured value, in the refine phase.
# Training is abandoned below this bit accuracy: before the refine phase, or after the next
# fraction of the released recipe's steps.
EARLY_ACCURACY = 0.55
EARLY_CHECK_FRACTION = 0.2


def train_watermark(
    photos_file: Path,
    load_editor: Callable[[], Editor],
    precision: Precision,
    checkpoint_directory: Path | None,
    watermark: NeuralWatermark,
    settings: Any,
    seed: int,
) -> None:
    """Train `watermark` in place.

    Args:
        photos_file: A Parquet file with an `image` column.
        load_editor: Loads an editor with its VAE. It is called only if `through_vae` is set.
        precision: The autocast precision. fp16 is replaced by fp32, since its gradients underflow.
        checkpoint_directory: Where training resumes from, or None.
        watermark: A newly initialized watermark.
        settings: The method's block of the params.
        seed: The seed of the keys and distortions.
    """
    _shuffle_key_layer(watermark, seed)
    if checkpoint_directory is not None:
        checkpoint_directory /= str(derive_seed(seed, "checkpoints"))
    if resolve_dtype(precision, watermark.device) == torch.float16:
        precision = "fp32"

    windows = compute_photo_windows(settings)
    trainer = Trainer(photos_file, windows, seed, load_editor, precision, checkpoint_directory)
    if getattr(settings, "recipe", None) == "released":
        trainer.train_released_recipe(watermark, settings.released)
    else:
        trainer.train_residual_recipe(watermark, settings.training)


@dataclass(frozen=True)
class Trainer:
    """The training loops of both recipes. The phases' names are also their seed labels."""

    photos_file: Path
    windows: dict[str, range]
    """The rows of `photos_file` that each phase reads."""
    seed: int
    load_editor: Callable[[], Editor]
    precision: Precision
    checkpoint_directory: Path | None = None

    def train_residual_recipe(
        self, watermark: NeuralWatermark, settings: WatermarkTraining
    ) -> None:
        """Run the loops of `iter_residual_loops`."""
        for loop in self.iter_residual_loops(watermark, settings):
            if loop.name == "Refine" and settings.sketch.steps:
                check_accuracy(watermark, self.photos_file, EARLY_ACCURACY)
            loop.finish(self.checkpoint_directory)

    def iter_residual_loops(
        self, watermark: NeuralWatermark, settings: WatermarkTraining
    ) -> Iterator[TrainingLoop]:
        """Yield loops that learn the key plane, distill it into the encoder, and refine both."""
        model = nn.ModuleList([watermark])
        editor = self.load_editor() if settings.through_vae else None
        if editor is not None:
            latent_loss = LatentLoss(editor, watermark.config["side"])
            model.append(latent_loss)

        def compute_bit_loss(marked: Tensor, keys: Tensor) -> Tensor:
            if settings.cropping:
                marked = simulate_center_crop(marked, settings.cropping)
            distorted = apply_blur_and_noise(marked, settings.blur, settings.noise)
            return binary_cross_entropy_with_logits(watermark.extract(distorted), keys)

        def compute_sketch_loss(step: Tensor, images: Tensor, keys: Tensor) -> Tensor:
            fade = relu(1 - 2 * step / settings.sketch.steps)
            psnr = settings.psnr + fade * min(0, INITIAL_PSNR - settings.psnr)
            return compute_bit_loss(embed_key_plane(watermark, images, keys, psnr), keys)

        def compute_imitation_loss(_: Tensor, images: Tensor, keys: Tensor) -> Tensor:
            target = embed_key_plane(teacher, images, keys, settings.psnr)
            return mse_loss(watermark.embed(images, keys), target).sqrt()

        def compute_refinement_loss(
            _: Tensor, images: Tensor, keys: Tensor, encode: PosteriorEncoder | None = None
        ) -> Tensor:
            marked = watermark.embed(images, keys)
            psnr = 10 * torch.log10(4 / mse_loss(marked, images))
            psnr_deficit = relu(settings.psnr - psnr)
            loss = compute_bit_loss(marked, keys) + LOSS_PER_DECIBEL * psnr_deficit
            if encode is not None:
                loss += settings.through_vae * latent_loss(encode, images, marked, keys)
            return loss

        def build_loop(
            name: str, phase: Phase, loss: Loss, editor: Editor | None = None
        ) -> TrainingLoop:
            schedules = create_muon_schedules(model, phase.learning_rate, phase.steps)
            backward = self._build_backward(name, phase, loss, watermark, model, editor)
            return TrainingLoop(name, model, backward, schedules, phase.steps)

        yield build_loop("Sketch", settings.sketch, compute_sketch_loss)
        if settings.imitate:
            teacher = deepcopy(watermark).requires_grad_(False)
            yield build_loop("Imitate", settings.imitate, compute_imitation_loss)
        yield build_loop("Refine", settings.refine, compute_refinement_loss, editor)

    def train_released_recipe(self, watermark: NeuralWatermark, phase: Phase) -> None:
        """Run the loop of `build_released_loop`."""
        loop = self.build_released_loop(watermark, phase)
        for step, _ in loop.run(self.checkpoint_directory, save_last=True):
            if step == int(EARLY_CHECK_FRACTION * phase.steps):
                check_accuracy(watermark, self.photos_file, EARLY_ACCURACY)

    def build_released_loop(self, watermark: NeuralWatermark, phase: Phase) -> TrainingLoop:
        """Build the authors' StegaStamp recipe: AdamW, no distortion, and a ramped image loss."""
        loss_schedule = ImageLossSchedule().to(watermark.device)

        def compute_loss(step: Tensor, images: Tensor, keys: Tensor) -> Tensor:
            marked = watermark.embed(images, keys)
            logits = watermark.extract(marked)
            accuracy = ((logits > 0) == keys).float().mean()
            image_loss_weight = loss_schedule.compute_weight(step, accuracy)
            bit_loss = binary_cross_entropy_with_logits(logits, keys)
            return bit_loss + image_loss_weight * mse_loss(marked, images)

        optimizer = torch.optim.AdamW(watermark.parameters(), phase.learning_rate, fused=True)
        schedule = get_cosine_schedule_with_warmup(optimizer, phase.steps // 10, phase.steps)
        model = nn.ModuleList([watermark, loss_schedule])
        backward = self._build_backward("Train", phase, compute_loss, watermark, model)
        return TrainingLoop(
            "Train", model, backward, [schedule], phase.steps, max_grad_norm=math.inf
        )

    def _build_backward(
        self,
        name: str,
        phase: Phase,
        loss: Loss,
        watermark: NeuralWatermark,
        model: nn.Module,
        editor: Editor | None = None,
    ) -> Callable[[int], Losses]:
        """Build a loop's `backward`. Given `editor`, `loss` receives its encoder as `encode`."""
        device = watermark.device
        weights = list(model.parameters())

        def build_step(variant: EditorVariant | None) -> Callable[[Tensor, Tensor], Any]:
            compute_loss = loss
            if variant is not None:
                compute_loss = partial(loss, encode=variant.create_differentiable_encoder())

            def compute_step(step: Tensor, pixels: Tensor) -> tuple[Tensor, list[Any]]:
                keys = torch.randint(2, (len(pixels), KEY_BITS), device=device)
                with create_autocast(self.precision, device):
                    value = compute_loss(step, to_tensor(pixels, device), keys.float())
                return value.detach(), compute_gradients(value, weights)

            return compute_step

        optimized_step = optimize(
            "watermark's training step",
            build_step,
            editor or device,
            self.precision,
            Workload(use_compile=editor is not None, use_cuda_graph=watermark.is_replayable),
            buffers=model.buffers(),
        )
        batches = None

        def backward(step: int) -> Losses:
            nonlocal batches
            if batches is None:  # The first step is not 0 after resuming.
                batches = prefetch_items(
                    _cycle_batches(self.photos_file, phase.batch_size, self.windows[name], step)
                )
            torch.manual_seed(derive_seed(self.seed, name, step))
            value, gradients = optimized_step(torch.tensor(step), torch.from_numpy(next(batches)))
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            return {"loss": value.clone()}

        return backward


class ImageLossSchedule(nn.Module):
    """The authors' weight of the image loss, which starts once the bits can be decoded."""

    MIN_ACCURACY = 0.9
    DELAY_STEPS = 1000
    RAMP_STEPS = 3000
    MAX_WEIGHT = 10

    def __init__(self) -> None:
        super().__init__()
        # The first step whose accuracy exceeded MIN_ACCURACY. As a buffer, it is checkpointed.
        self.start_step = nn.Buffer(torch.tensor(torch.inf))

    def compute_weight(self, step: Tensor, accuracy: Tensor) -> Tensor:
        """Record the bit `accuracy` of this step's batch, and return the weight for `step`."""
        self.start_step.clamp_(max=torch.where(accuracy > self.MIN_ACCURACY, step, torch.inf))
        ramp = (step - self.start_step - self.DELAY_STEPS) / self.RAMP_STEPS
        return self.MAX_WEIGHT * ramp.clamp(0, 1)


def embed_key_plane(
    watermark: NeuralWatermark, images: Tensor, keys: Tensor, psnr: float | Tensor
) -> Tensor:
    """Add the key plane itself at `psnr`. Without the encoder, a step is several times faster."""
    residual = interpolate(watermark.compute_key_plane(keys), images.shape[-2:])
    return watermark.add(images, residual, psnr)


@torch.no_grad()
def _shuffle_key_layer(watermark: NeuralWatermark, seed: int) -> None:
    """Permute the layer that largely determines the watermark, using all bits of `seed`.

    torch initializes weights from only 32 bits of its seed, which could be searched.
    """
    key_layer = next(
        layer
        for layer in watermark.modules()
        if isinstance(layer, nn.Linear) and layer.in_features == KEY_BITS
    )
    order = create_rng(seed, "key layer").permutation(key_layer.out_features)
    for weight in key_layer.parameters():
        weight.copy_(weight[order])


def _cycle_batches(
    photos_file: Path, batch_size: int, window: range, step: int
) -> Iterator[Pixels]:
    """Cycle through the batches of `window` from `step` on, wrapping at the end of the file."""
    file_batch_count = max(1, count_rows(photos_file) // batch_size)
    window_batch_count = max(1, len(window) // batch_size)
    while True:
        window_index = step % window_batch_count
        file_index = (window.start // batch_size + window_index) % file_batch_count
        batch_count = min(file_batch_count - file_index, window_batch_count - window_index)
        batches = read_batches([photos_file], size=batch_size, skip=file_index)
        for batch in islice(batches, batch_count):
            yield batch["image"]
        step += batch_count
