"""Measuring the weights in memory while tiny models run, at the sizes of the full models."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from weakref import WeakSet

import open_clip
import pytest
import torch
from diffusers import AutoencoderKLFlux2, Flux2KleinPipeline, Flux2Transformer2DModel
from diffusers.models.autoencoders.vae import Encoder
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import Qwen3ForCausalLM

from benchmarks.full_size import build_full_size_editor
from tests.support.data import MINIATURE
from tripmark.editors.families import load_editor
from tripmark.editors.lora import add_adapter
from tripmark.project.environment import GIB
from tripmark.project.params import set_params, validate_params
from tripmark.project.presets import load_preset
from tripmark.watermarks.stegastamp import StegaStamp

COMPONENT_NAMES = {
    Flux2Transformer2DModel: "network",
    Qwen3ForCausalLM: "text_encoder",
    AutoencoderKLFlux2: "vae",
    open_clip.CLIP: "clip",
    StegaStamp: "watermark",
}
TINY_RESOLUTION = 64


def load_klein_params(profile, overrides=None):
    """Return the params of the klein preset in `profile`, with dotted `overrides`."""
    changes = load_preset("klein", profile) | (overrides or {})
    return validate_params(set_params({"profile": profile}, changes))


def iter_component_weights(models):
    """Yield (component name, weight) for `models`. LoRA matrices are the component "adapter"."""
    for model in models:
        for name, weight in model.named_parameters():
            yield "adapter" if "lora_" in name else COMPONENT_NAMES[type(model)], weight


def count_parameters(editor, clip_name, resolution):
    """Count the parameters of each component. The other models are built on the meta device."""
    params = load_klein_params("paper")
    add_adapter(editor, params.editor, params.finetune.lora_rank, seed=0)
    with torch.device("meta"):
        clip = open_clip.CLIP(**open_clip.get_model_config(clip_name))
        watermark = StegaStamp(resolution, psnr=30)
    models = [editor.network, editor.pipeline.text_encoder, editor.vae, clip, watermark]
    counts = Counter()
    for component, weight in iter_component_weights(models):
        counts[component] += weight.numel()
    return counts


@cache
def count_full_size_parameters():
    """Count the parameters that the klein preset has in the paper profile, by component."""
    miniature = load_editor(MINIATURE / "klein")
    miniature.pipeline.to("meta")
    params = load_klein_params("paper")
    editor = build_full_size_editor(miniature)
    assert editor.device.type == "meta"
    return count_parameters(editor, params.clip.name, params.resolution)


@cache
def count_tiny_parameters():
    editor = load_editor(MINIATURE / "klein")
    return count_parameters(editor, f"local-dir:{MINIATURE}/clip", TINY_RESOLUTION)


@contextmanager
def measure_peak_weights() -> Iterator[Counter]:
    """Yield the peak GiB of each component at full size, which is updated while the block runs.

    Every model that is constructed or copied is tracked until it is freed. Each distinct weight
    counts with its real dtype, times the ratio of the full component's parameters to the tiny
    one's. Automatic garbage collection is off, so a model in an uncollected cycle counts too.
    """
    full_counts = count_full_size_parameters()
    tiny_counts = count_tiny_parameters()
    live_models = WeakSet()
    peak_gib = Counter()

    def update_peak():
        models = [model for model in live_models if hasattr(model, "_parameters")]
        weights = {
            weight.data_ptr(): (component, weight.nbytes)
            for component, weight in iter_component_weights(models)
        }
        resident_gib = Counter()
        for component, byte_count in weights.values():
            scale = full_counts[component] / tiny_counts[component]
            resident_gib[component] += byte_count * scale / GIB
        for component, gib in resident_gib.items():
            peak_gib[component] = max(peak_gib[component], gib)

    def track_models(method):
        def wrapper(module, *args, **kwargs):
            method(module, *args, **kwargs)
            if type(module) in COMPONENT_NAMES:
                live_models.add(module)

        return wrapper

    def register_modules(pipeline, **modules):
        update_peak()  # A pipeline calls this as soon as its components are loaded.
        super(Flux2KleinPipeline, pipeline).register_modules(**modules)

    def on_forward(module, _):
        if type(module) in COMPONENT_NAMES or isinstance(module, Encoder):
            update_peak()

    gc.collect()
    gc.disable()
    try:
        with pytest.MonkeyPatch.context() as patch, register_module_forward_pre_hook(on_forward):
            patch.setattr(nn.Module, "__init__", track_models(nn.Module.__init__))
            patch.setattr(nn.Module, "__setstate__", track_models(nn.Module.__setstate__))
            patch.setattr(Flux2KleinPipeline, "register_modules", register_modules)
            yield peak_gib
            update_peak()
    finally:
        gc.enable()
