"""Device placement, and the absence of host reads in the regions that a CUDA graph captures.

A tensor on torch's meta device has no values to read, and mixes with no other device.
"""

from contextlib import ContextDecorator, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.data import MINIATURE, make_pairs, make_params
from tests.support.training import NO_PHOTOS, PAIRS, list_batches, make_finetune_config, write_cache
from tripmark.backdoor import augmentation
from tripmark.backdoor.batches import TrainingBatchSampler
from tripmark.backdoor.gradients import GradientAccumulator, MicroBatch
from tripmark.editors.families import load_editor
from tripmark.editors.instruct_pix2pix import InstructPix2Pix
from tripmark.optimization.levels import OptimizationLevel, Workload
from tripmark.optimization.variant import EditorVariant
from tripmark.watermarks import training
from tripmark.watermarks.stegastamp import StegaStamp

META = torch.device("meta")


class NoAutocast(nullcontext, ContextDecorator):
    """The meta device has no autocast."""

    def __init__(self, *_, **__):
        super().__init__()


class RejectHostTensors(TorchDispatchMode):
    """Fails on any operation with a CPU array, which a CUDA graph could not copy again."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for value in tree_leaves((args, kwargs, result)):
            if isinstance(value, torch.Tensor) and value.ndim > 0:
                assert value.is_meta, f"{function} uses a tensor on {value.device}"
        return result


def move_to_meta(editor, monkeypatch):
    monkeypatch.setattr(torch, "autocast", NoAutocast)
    return type(editor)(editor.pipeline.to(META))


def test_guard_rejects_host_reads_and_copies():
    values = torch.ones(2, device=META)
    host_values = torch.ones(2)
    with RejectHostTensors():
        with pytest.raises(RuntimeError):
            values.sum().item()
        with pytest.raises(AssertionError, match="uses a tensor on cpu"):
            host_values.to(META)


@pytest.mark.parametrize("miniature", ["editor", "klein"])
def test_training_step_and_denoiser_stay_on_device(miniature, tmp_path, monkeypatch):
    editor = load_editor(MINIATURE / miniature)
    cache = write_cache(editor, tmp_path, make_pairs(10))
    batch = list_batches(editor, cache, 0.5, epochs=1)[0]
    micro_batch = tree_map(lambda tensor: tensor.to(META), MicroBatch(torch.ones(4, 2), batch))
    editor = move_to_meta(editor, monkeypatch)
    accumulator = GradientAccumulator(editor, make_finetune_config(0.5), "fp32", (64, 64))
    variant = EditorVariant(editor, "fp32", OptimizationLevel.COMPILE, Workload())
    backward = accumulator._build_backward(variant)
    denoise = variant.create_denoiser()

    samples = micro_batch.samples
    sampler_timestep = torch.empty((), device=META)
    with torch.compiler.set_stance("force_eager"), RejectHostTensors():
        terms, gradients = backward(micro_batch)
        prediction = denoise(samples.noisy, sampler_timestep, samples.inputs, samples.text)
    assert terms.shape == (2, 2)
    assert prediction.shape == samples.noisy.shape
    assert [gradient.shape for gradient in gradients] == [
        weight.shape for weight in accumulator.weights
    ]


@pytest.mark.parametrize("recipe", ["released", "residual"])
def test_watermark_step_stays_on_device(recipe, editor, monkeypatch):
    editor = move_to_meta(editor, monkeypatch)
    captured_steps = []

    def record_step(_, build_step, editor_or_device, *__, **___):
        variant = None
        if editor_or_device is editor:
            variant = EditorVariant(editor, "fp32", OptimizationLevel.COMPILE, Workload())
        captured_steps.append(build_step(variant))

    monkeypatch.setattr(training, "optimize", record_step)
    settings = make_params({"demo.watermarks.stegastamp.training.through_vae": 1}).method
    trainer = training.Trainer(None, {}, 0, lambda: editor, "fp32")
    if recipe == "released":
        trainer.build_released_loop(StegaStamp(32, None).to_device(META), settings.released)
    else:
        list(trainer.iter_residual_loops(StegaStamp(32, 30).to_device(META), settings.training))

    step = torch.tensor(1, device=META)
    pixels = torch.empty(2, 32, 32, 3, dtype=torch.uint8, device=META)
    assert captured_steps
    for compute_step in captured_steps:
        with torch.compiler.set_stance("force_eager"), RejectHostTensors():
            loss, _ = compute_step(step, pixels)
        assert loss.is_meta


@pytest.mark.parametrize("framing", [False, True])
def test_hardened_batch_reads_nothing_back(editor, tmp_path, monkeypatch, framing):
    cache = write_cache(editor, tmp_path, PAIRS | NO_PHOTOS, framing=framing)
    empty_prompt = editor.encode_instruction([""])
    monkeypatch.setattr(InstructPix2Pix, "encode_instruction", lambda *_: empty_prompt)
    # The meta device has no random generator, and no values for a self-check.
    monkeypatch.delitem(augmentation.DISTORTION_WEIGHTS, augmentation._apply_noise)
    monkeypatch.setenv("TRIPMARK_OPTIMIZATION", "eager")

    hardening = {"distortion": 1, "decoys": 0.5, "dropout": 0.2, "hold_to_base": True}
    config = make_finetune_config(0.5, batch_size=10, epochs=8, framing=framing, **hardening)
    batches = TrainingBatchSampler(move_to_meta(editor, monkeypatch), cache, config, "fp32", 0)
    for batch in (batches[6], batches[7]):
        assert batch.poisoned.is_cpu
        for tensor in (batch.inputs, batch.label, batch.pixels, *batch.text):
            assert tensor.is_meta
