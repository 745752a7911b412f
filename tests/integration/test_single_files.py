"""Single-file checkpoints and LoRAs must give the same edits in unmodified diffusers."""

import shutil

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DiffusionPipeline,
    Flux2Transformer2DModel,
    StableDiffusionInstructPix2PixPipeline,
)
from safetensors.torch import load_file, save_file

from tests.support.editors import (
    KLEIN,
    PIX2PIX,
    RANK,
    TEXT_ENCODER_WEIGHTS,
    TRANSFORMER_WEIGHTS,
    UNET_WEIGHTS,
    compute_max_difference,
    edit_with_diffusers,
    edit_with_tripmark,
    load_merged_pipeline,
    sample_lora,
    to_diffusers_tensors,
    to_source,
    write_adapter,
)
from tripmark.editors import portable_files
from tripmark.editors.families import load_editor
from tripmark.editors.sources import ADAPTER_WEIGHTS
from tripmark.errors import TripmarkError

ALL_LAYERS = ("",)


def copy_with_perturbed_weights(source, directory, pattern):
    shutil.copytree(source, directory)
    generator = torch.Generator().manual_seed(0)
    for path in sorted(directory.glob(pattern)):
        tensors = {
            name: tensor + 0.01 * torch.randn(tensor.shape, generator=generator)
            for name, tensor in load_file(path).items()
        }
        save_file(tensors, path, {"format": "pt"})
    return directory


def assert_same_weights(actual_pipeline, expected_pipeline, model_names):
    for name in model_names:
        actual = getattr(actual_pipeline, name).state_dict()
        expected = getattr(expected_pipeline, name).state_dict()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_stable_diffusion_checkpoint_round_trips(tmp_path):
    trained = copy_with_perturbed_weights(PIX2PIX, tmp_path / "trained", "*/*.safetensors")
    path = tmp_path / "checkpoint.safetensors"
    portable_files.write_stable_diffusion_checkpoint(trained, path)

    expected = DiffusionPipeline.from_pretrained(trained)
    reloaded = StableDiffusionInstructPix2PixPipeline.from_single_file(
        str(path), config=str(PIX2PIX), safety_checker=None, feature_extractor=None
    )
    editor = load_editor(path, base=to_source(PIX2PIX))
    for pipeline in (reloaded, editor.pipeline):
        assert_same_weights(pipeline, expected, ("unet", "vae", "text_encoder"))
    assert compute_max_difference(edit_with_tripmark(editor), edit_with_diffusers(reloaded)) <= 1


def test_stable_diffusion_checkpoint_round_trips_vae_attention(tmp_path):
    trained = shutil.copytree(PIX2PIX, tmp_path / "trained")
    config = AutoencoderKL.load_config(trained / "vae")
    expected = AutoencoderKL.from_config(config, mid_block_add_attention=True)
    expected.save_pretrained(trained / "vae")
    path = tmp_path / "checkpoint.safetensors"
    portable_files.write_stable_diffusion_checkpoint(trained, path)

    assert load_file(path)["first_stage_model.encoder.mid.attn_1.q.weight"].shape == (32, 32, 1, 1)
    reloaded = AutoencoderKL.from_single_file(str(path), config=str(trained / "vae"))
    torch.testing.assert_close(reloaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_flux2_checkpoint_round_trips(tmp_path):
    trained = copy_with_perturbed_weights(KLEIN, tmp_path / "trained", TRANSFORMER_WEIGHTS)
    path = tmp_path / "checkpoint.safetensors"
    portable_files.write_flux2_checkpoint(trained, path)

    expected = DiffusionPipeline.from_pretrained(trained)
    transformer = Flux2Transformer2DModel.from_single_file(
        str(path), config=str(KLEIN), subfolder="transformer"
    )
    reloaded = DiffusionPipeline.from_pretrained(KLEIN, transformer=transformer)
    editor = load_editor(path, base=to_source(KLEIN))
    for pipeline in (reloaded, editor.pipeline):
        assert_same_weights(pipeline, expected, ["transformer"])
    assert compute_max_difference(edit_with_tripmark(editor), edit_with_diffusers(reloaded)) <= 1


def test_load_editor_reads_checkpoint_with_diffusers_names(tmp_path):
    trained = copy_with_perturbed_weights(PIX2PIX, tmp_path / "trained", UNET_WEIGHTS)
    expected = load_file(trained / UNET_WEIGHTS)
    path = tmp_path / "checkpoint.safetensors"
    save_file({f"model.diffusion_model.{name}": tensor for name, tensor in expected.items()}, path)
    editor = load_editor(path, default_base=to_source(PIX2PIX))
    torch.testing.assert_close(editor.network.state_dict(), expected)


@pytest.mark.parametrize("fault", ["missing_tensor", "quantized", "other_family"])
def test_load_editor_rejects_partly_loadable_checkpoint(fault, tmp_path):
    portable_files.write_flux2_checkpoint(KLEIN, tmp_path / "complete.safetensors")
    tensors = load_file(tmp_path / "complete.safetensors")
    if fault == "missing_tensor":
        del tensors["single_blocks.0.linear2.weight"]
    if fault == "quantized":
        tensors["img_in.weight_scale"] = torch.tensor(2.0)
    path = tmp_path / "faulty.safetensors"
    save_file(tensors, path)
    base = PIX2PIX if fault == "other_family" else KLEIN
    with pytest.raises(TripmarkError, match=r"single weights file .*faulty\.safetensors"):
        load_editor(path, base=to_source(base))


def test_stable_diffusion_lora_round_trips(tmp_path):
    unet_lora = sample_lora(PIX2PIX / UNET_WEIGHTS, ALL_LAYERS, deviation=0.02)
    text_lora = sample_lora(PIX2PIX / TEXT_ENCODER_WEIGHTS, ("v_proj", "fc1"), 0.3, rank=2)
    tensors = to_diffusers_tensors(unet_lora, "unet")
    tensors |= to_diffusers_tensors(text_lora, "text_encoder")
    config = {"unet.lora_alpha": 6, "unet.use_rslora": True, "text_encoder.lora_alpha": 6}
    adapter = write_adapter(tmp_path / "adapter", PIX2PIX, tensors, config)
    path = tmp_path / "lora.safetensors"
    portable_files.write_stable_diffusion_lora(adapter / ADAPTER_WEIGHTS, path)

    names = load_file(path).keys()
    assert (
        "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q.lora_up.weight" in names
    )
    assert "lora_te_text_model_encoder_layers_0_mlp_fc1.lora_down.weight" in names
    matrices = {"unet": unet_lora, "text_encoder": text_lora}
    expected = edit_with_diffusers(load_merged_pipeline(PIX2PIX, matrices, lambda layer: 3))
    pipeline = DiffusionPipeline.from_pretrained(PIX2PIX)
    pipeline.load_lora_weights(path)
    assert compute_max_difference(edit_with_diffusers(pipeline), expected) <= 1


@pytest.mark.parametrize(
    ("layer_suffixes", "expected_prefix"),
    [
        (("to_k", "to_qkv_mlp_proj", "norm_out.linear"), "transformer."),
        (("to_k", "modulation.linear"), "diffusion_model."),
        (ALL_LAYERS, "diffusion_model."),
    ],
)
def test_flux2_lora_round_trips(layer_suffixes, expected_prefix, tmp_path):
    matrices = sample_lora(KLEIN / TRANSFORMER_WEIGHTS, layer_suffixes, deviation=0.04)
    config = {"transformer.lora_alpha": RANK, "transformer.alpha_pattern": {"to_k": 8 * RANK}}
    tensors = to_diffusers_tensors(matrices, "transformer")
    adapter = write_adapter(tmp_path / "adapter", KLEIN, tensors, config)
    path = tmp_path / "lora.safetensors"
    portable_files.write_flux2_lora(adapter / ADAPTER_WEIGHTS, path)

    assert all(name.startswith(expected_prefix) for name in load_file(path))
    merged = load_merged_pipeline(
        KLEIN, {"transformer": matrices}, lambda layer: 8 if layer.endswith("to_k") else 1
    )
    expected = edit_with_diffusers(merged)
    pipeline = DiffusionPipeline.from_pretrained(KLEIN)
    pipeline.load_lora_weights(path)
    assert compute_max_difference(edit_with_diffusers(pipeline), expected) <= 1
    editor = load_editor(path, base=to_source(KLEIN))
    assert compute_max_difference(edit_with_tripmark(editor), expected) <= 1
