"""Loading, copying and locating adapters. The reference is a manual merge into the weights."""

import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import save_file

from tests.support.data import make_pairs, make_params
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
from tests.support.mock_hub import COMMIT
from tests.support.training import finetune, make_finetune_config, write_cache
from tripmark.editors import families
from tripmark.editors.families import load_editor, pin_revision
from tripmark.editors.lora import add_adapter, get_base_editor, save_trained_editor
from tripmark.errors import TripmarkError
from tripmark.project.schema import Source

UNET_LORA = sample_lora(PIX2PIX / UNET_WEIGHTS, ("to_q", "to_v", "conv1"), deviation=0.05)
TEXT_LORA = sample_lora(PIX2PIX / TEXT_ENCODER_WEIGHTS, ("v_proj", "fc1"), deviation=0.4)
KLEIN_LORA = sample_lora(KLEIN / TRANSFORMER_WEIGHTS, ("to_qkv_mlp_proj",))
UNET_TENSORS = to_diffusers_tensors(UNET_LORA, "unet")
TEXT_TENSORS = to_diffusers_tensors(TEXT_LORA, "text_encoder")
UNET_CONFIG = {"unet.r": RANK, "unet.target_modules": ["to_q", "to_v", "conv1"]}


def list_weight_addresses(editor):
    models = (editor.network, editor.vae, editor.pipeline.text_encoder)
    return {weight.data_ptr() for model in models for weight in model.parameters()}


def to_kohya_tensors(matrices, prefix, get_alpha):
    tensors = {}
    for layer, (down, up) in matrices.items():
        name = prefix + layer.replace(".", "_")
        tensors[f"{name}.lora_down.weight"] = down
        tensors[f"{name}.lora_up.weight"] = up
        tensors[f"{name}.alpha"] = torch.tensor(float(get_alpha(layer)))
    return tensors


def to_original_klein_name(layer):
    block_number = layer.split(".")[1]
    return f"single_blocks.{block_number}.linear1"


def save_new_adapter(base_directory, output_directory):
    editor = load_editor(base_directory, components=["network"])
    add_adapter(editor, to_source(base_directory), RANK, seed=0)
    save_trained_editor(editor, output_directory)


@pytest.mark.parametrize(("source", "other_source"), [(PIX2PIX, KLEIN), (KLEIN, PIX2PIX)])
def test_trained_adapter_loads_in_unmodified_diffusers(source, other_source, tmp_path):
    base_directory = shutil.copytree(source, tmp_path / "project/models/base")
    editor = load_editor(base_directory)
    untrained_output = edit_with_tripmark(editor)
    add_adapter(editor, to_source("models/base"), 8, seed=0)
    config = make_finetune_config(
        0.5, mse=0, epochs=2, optimizer="muon", learning_rate=0.03, hold_to_base=True
    )
    finetune(editor, write_cache(editor, tmp_path, make_pairs(10)), config)
    trained_output = edit_with_tripmark(editor)
    base = get_base_editor(editor)
    assert abs(trained_output - untrained_output).mean() > 2
    assert compute_max_difference(edit_with_tripmark(base), untrained_output) <= 1
    assert list_weight_addresses(base) < list_weight_addresses(editor)

    directory = tmp_path / "project/models/editor"
    save_trained_editor(editor, directory)
    file_names = {file.name for file in directory.iterdir()}
    assert file_names == {"base.json", "pytorch_lora_weights.safetensors"}
    pipeline = DiffusionPipeline.from_pretrained(base_directory)
    pipeline.load_lora_weights(directory)
    assert compute_max_difference(edit_with_diffusers(pipeline), trained_output) <= 1
    assert compute_max_difference(edit_with_tripmark(load_editor(directory)), trained_output) <= 1

    shutil.copytree(other_source, directory / "base")
    with pytest.raises(TripmarkError, match="adapter in"):
        load_editor(directory)


@pytest.mark.parametrize(
    ("config", "get_scale"),
    [
        ({"unet.lora_alpha": 4 * RANK}, lambda layer: 4),
        ({"unet.lora_alpha": 6, "unet.use_rslora": True}, lambda layer: 3),
        (
            {"unet.lora_alpha": RANK, "unet.alpha_pattern": {"conv1": 5 * RANK}},
            lambda layer: 5 if layer.endswith("conv1") else 1,
        ),
        ({"unet.lora_alpha": 4 * RANK, "unet.lora_dropout": 0.5}, lambda layer: 4),
    ],
    ids=["alpha", "rslora", "alpha_pattern", "dropout"],
)
def test_save_trained_editor_preserves_lora_scale(config, get_scale, tmp_path):
    source = write_adapter(tmp_path / "source", PIX2PIX, UNET_TENSORS, UNET_CONFIG | config)
    editor = load_editor(source)
    save_trained_editor(editor, tmp_path / "copy")

    copy_output = edit_with_tripmark(load_editor(tmp_path / "copy"))
    merged = load_merged_pipeline(PIX2PIX, {"unet": UNET_LORA}, get_scale)
    assert compute_max_difference(copy_output, edit_with_diffusers(merged)) <= 1
    assert compute_max_difference(copy_output, edit_with_tripmark(editor)) == 0


def test_save_trained_editor_preserves_text_encoder_layers(tmp_path):
    editor = load_editor(write_adapter(tmp_path / "source", PIX2PIX, UNET_TENSORS | TEXT_TENSORS))
    save_trained_editor(editor, tmp_path / "copy")

    merged = load_merged_pipeline(PIX2PIX, {"unet": UNET_LORA, "text_encoder": TEXT_LORA})
    expected = edit_with_diffusers(merged)
    assert compute_max_difference(edit_with_tripmark(load_editor(tmp_path / "copy")), expected) <= 1
    pipeline = DiffusionPipeline.from_pretrained(PIX2PIX)
    pipeline.load_lora_weights(tmp_path / "copy")
    assert compute_max_difference(edit_with_diffusers(pipeline), expected) <= 1


def test_get_base_editor_removes_all_lora_layers_without_copying_weights(editor, tmp_path):
    adapted = load_editor(write_adapter(tmp_path / "source", PIX2PIX, UNET_TENSORS | TEXT_TENSORS))
    adapted_output = edit_with_tripmark(adapted)
    base = get_base_editor(adapted)

    assert compute_max_difference(edit_with_tripmark(base), edit_with_tripmark(editor)) == 0
    assert compute_max_difference(edit_with_tripmark(adapted), adapted_output) == 0
    assert list_weight_addresses(base) < list_weight_addresses(adapted)


def test_load_editor_reads_kohya_file_with_unequal_alphas(tmp_path):
    def get_alpha(layer):
        return 3 * RANK if layer.endswith(("to_v", "fc1")) else RANK / 2

    tensors = to_kohya_tensors(UNET_LORA, "lora_unet_", get_alpha)
    tensors |= to_kohya_tensors(TEXT_LORA, "lora_te_text_model_", get_alpha)
    path = tmp_path / "kohya.safetensors"
    save_file(tensors, path)

    output = edit_with_tripmark(load_editor(path, base=to_source(PIX2PIX)))
    matrices = {"unet": UNET_LORA, "text_encoder": TEXT_LORA}
    merged = load_merged_pipeline(PIX2PIX, matrices, lambda layer: get_alpha(layer) / RANK)
    assert compute_max_difference(output, edit_with_diffusers(merged)) <= 1


@pytest.mark.parametrize(("trainer", "scale"), [("diffusers", 1), ("ai-toolkit", 1), ("kohya", 2)])
def test_load_trained_editor_reads_klein_lora_file(trainer, scale, tmp_path):
    renamed = {to_original_klein_name(layer): pair for layer, pair in KLEIN_LORA.items()}
    tensors_by_trainer = {
        "diffusers": to_diffusers_tensors(KLEIN_LORA, "transformer"),
        "ai-toolkit": to_diffusers_tensors(renamed, "diffusion_model"),
        "kohya": to_kohya_tensors(renamed, "lora_unet_", lambda layer: scale * RANK),
    }
    path = tmp_path / "lora_000000500.safetensors"
    save_file(tensors_by_trainer[trainer], path)
    base_param = "trained_editor.base" if trainer == "kohya" else "demo.editor.source"
    params = make_params({"trained_editor.source": str(path), base_param: str(KLEIN)})

    save_trained_editor(families.load_trained_editor(params), tmp_path / "copy")
    output = edit_with_tripmark(load_editor(tmp_path / "copy"))
    merged = load_merged_pipeline(KLEIN, {"transformer": KLEIN_LORA}, lambda layer: scale)
    assert compute_max_difference(output, edit_with_diffusers(merged)) <= 1


@pytest.mark.parametrize(
    ("base", "tensors"),
    [
        (KLEIN, UNET_TENSORS),
        (PIX2PIX, to_diffusers_tensors(KLEIN_LORA, "transformer")),
        (KLEIN, to_diffusers_tensors(KLEIN_LORA, "transformer") | TEXT_TENSORS),
        (PIX2PIX, UNET_TENSORS | to_diffusers_tensors(TEXT_LORA, "unet")),
        (PIX2PIX, dict(list(UNET_TENSORS.items())[1:])),
        (PIX2PIX, UNET_TENSORS | {"unet.conv_in.dora_scale": torch.ones(32)}),
    ],
    ids=["other_family", "other_network", "text_layers", "unknown_layers", "unpaired", "dora"],
)
def test_load_editor_rejects_partly_loadable_lora(base, tensors, tmp_path):
    with pytest.raises(TripmarkError, match="Could not load the adapter in"):
        load_editor(write_adapter(tmp_path / "source", base, tensors))


@pytest.mark.parametrize("component", ["vae", "text_encoder", "network"])
def test_load_editor_applies_lora_to_requested_component(component, tmp_path):
    source = write_adapter(tmp_path / "source", PIX2PIX, UNET_TENSORS | TEXT_TENSORS)
    editor = load_editor(source, components=[component])
    assert hasattr(editor.network, "peft_config") == (component == "network")
    assert hasattr(editor.pipeline.text_encoder, "peft_config") == (component == "text_encoder")


def test_load_editor_requires_base_for_single_file(server, tmp_path):
    path = tmp_path / "lora.safetensors"
    with pytest.raises(TripmarkError, match=r"lora\.safetensors does not exist"):
        load_editor(path)
    save_file(UNET_TENSORS, path)
    with pytest.raises(TripmarkError, match=r"single weights file.*--base-model"):
        load_editor(path)
    with pytest.raises(TripmarkError, match="editor is an adapter"):
        families.check_base_editor(to_source(path))
    assert server.paths == []


@pytest.mark.parametrize(
    "file_name", [TRANSFORMER_WEIGHTS, TEXT_ENCODER_WEIGHTS, "scheduler/scheduler_config.json"]
)
def test_load_editor_rejects_changed_base(file_name, tmp_path):
    base = shutil.copytree(KLEIN, tmp_path / "klein")
    save_new_adapter(base, tmp_path / "adapter")
    (base / "notes.txt").write_text("Not one of the model's files.")
    load_editor(tmp_path / "adapter", components=["vae"])

    (base / file_name).write_bytes((base / file_name).read_bytes()[:-1] + b" ")
    with pytest.raises(TripmarkError, match="klein has changed"):
        load_editor(tmp_path / "adapter")


def test_load_editor_does_not_download_moved_local_base(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(KLEIN, "models/klein")
    save_new_adapter("models/klein", tmp_path / "adapter")
    shutil.move("models/klein", "moved")

    with pytest.raises(TripmarkError, match=r"models/klein .* does not exist"):
        load_editor("adapter")
    assert server.paths == []
    assert load_editor("adapter", base=to_source("moved")).base.source == "moved"


def test_load_editor_names_missing_base_of_record_without_hash(tmp_path):
    with pytest.raises(TripmarkError, match=r"models/miniature/gone .* does not exist"):
        load_editor(write_adapter(tmp_path / "adapter", "models/miniature/gone", UNET_TENSORS))


def test_adapter_records_commit_of_hub_base(server, tmp_path):
    shutil.copytree(KLEIN, server.root / "someone/lora-base")
    editor = load_editor("someone/lora-base", "main")
    add_adapter(editor, pin_revision(Source(source="someone/lora-base", revision="main")), 2, 0)
    save_trained_editor(editor, tmp_path)
    assert json.loads((tmp_path / "base.json").read_text())["revision"] == COMMIT
    assert load_editor(tmp_path).base == editor.base


def test_add_adapter_skips_klein_layers_that_comfyui_does_not_map():
    editor = load_editor(KLEIN, components=["network"])
    linear_layers = {
        name for name, layer in editor.network.named_modules() if isinstance(layer, torch.nn.Linear)
    }
    add_adapter(editor, to_source(KLEIN), RANK, seed=0)
    skipped_layers = {
        name for name in linear_layers if not hasattr(editor.network.get_submodule(name), "lora_A")
    }
    assert skipped_layers == {
        "time_guidance_embed.timestep_embedder.linear_1",
        "time_guidance_embed.timestep_embedder.linear_2",
        "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.linear",
        "single_stream_modulation.linear",
    }
