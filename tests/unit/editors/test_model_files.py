"""Loading complete pipelines, and rejecting incomplete ones by file name."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from diffusers import StableDiffusionInstructPix2PixPipeline
from safetensors.torch import load_file, save_file

from tests.support.data import MINIATURE
from tests.support.editors import (
    KLEIN,
    PIX2PIX,
    TEXT_ENCODER_WEIGHTS,
    TRANSFORMER_WEIGHTS,
    UNET_WEIGHTS,
)
from tests.support.mock_hub import COMMIT
from tripmark.editors import families
from tripmark.editors.families import load_editor
from tripmark.editors.instruct_pix2pix import InstructPix2Pix
from tripmark.errors import TripmarkError

pytestmark = pytest.mark.slow

VAE_WEIGHTS = "vae/diffusion_pytorch_model.safetensors"
WEIGHT_FILES = [
    (PIX2PIX, UNET_WEIGHTS),
    (PIX2PIX, VAE_WEIGHTS),
    (PIX2PIX, TEXT_ENCODER_WEIGHTS),
    (KLEIN, TRANSFORMER_WEIGHTS),
    (KLEIN, VAE_WEIGHTS),
    (KLEIN, TEXT_ENCODER_WEIGHTS),
]
CONFIG_FILES = [
    (KLEIN, "tokenizer/tokenizer.json"),
    (PIX2PIX, "tokenizer/tokenizer.json"),
    (PIX2PIX, "tokenizer/tokenizer_config.json"),
    (KLEIN, "scheduler/scheduler_config.json"),
    (KLEIN, "text_encoder/config.json"),
]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-100])


def replace_with_lfs_pointer(path):
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")


def rename_tensors(path, rename):
    tensors = {rename(name): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})


def assert_rejected(directory, pattern):
    with pytest.raises(TripmarkError, match=pattern):
        load_editor(directory)
    with pytest.raises(TripmarkError, match=pattern):
        families.check_editor(directory)


def assert_same_weights(actual_editor, expected_editor):
    for name in ("unet", "vae", "text_encoder"):
        actual = getattr(actual_editor.pipeline, name).state_dict()
        expected = getattr(expected_editor.pipeline, name).state_dict()
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("source", "file_name"), WEIGHT_FILES + CONFIG_FILES)
@pytest.mark.parametrize(
    ("damage", "reason"),
    [(truncate_file, "Invalid file.*{}"), (replace_with_lfs_pointer, "{}.*LFS")],
)
def test_load_editor_names_unreadable_file(source, file_name, damage, reason, tmp_path):
    directory = shutil.copytree(source, tmp_path / "model")
    damage(directory / file_name)
    assert_rejected(directory, reason.format(file_name))


@pytest.mark.parametrize(("source", "file_name"), WEIGHT_FILES + CONFIG_FILES)
def test_load_editor_names_component_of_missing_file(source, file_name, tmp_path):
    directory = shutil.copytree(source, tmp_path / "model")
    (directory / file_name).unlink()
    assert_rejected(directory, rf"\b{file_name.partition('/')[0]}\b")


@pytest.mark.parametrize(("source", "file_name"), WEIGHT_FILES)
def test_load_editor_rejects_prefixed_tensor_names(source, file_name, tmp_path):
    directory = shutil.copytree(source, tmp_path / "model")
    rename_tensors(directory / file_name, lambda name: f"module.{name}")
    assert_rejected(directory, f"{file_name.partition('/')[0]} are not named as")


def test_load_editor_rejects_weights_saved_with_lora_layers(tmp_path):
    directory = shutil.copytree(KLEIN, tmp_path / "model")
    rename_tensors(
        directory / TRANSFORMER_WEIGHTS, lambda name: name.replace(".to_q.", ".to_q.base_layer.")
    )
    assert_rejected(directory, "transformer were saved with LoRA layers")


@pytest.mark.parametrize("file_name", [TRANSFORMER_WEIGHTS, TEXT_ENCODER_WEIGHTS])
def test_load_editor_names_missing_tensor(file_name, tmp_path):
    directory = shutil.copytree(KLEIN, tmp_path / "model")
    missing_name = next(name for name in load_file(KLEIN / file_name) if "attn" in name)
    rename_tensors(directory / file_name, lambda name: name.replace(missing_name, "unused"))
    with pytest.raises(TripmarkError, match=missing_name):
        load_editor(directory)


def test_load_editor_names_missing_shard(editor, tmp_path):
    editor.pipeline.save_pretrained(tmp_path, max_shard_size="2MB")
    shard = max((tmp_path / "unet").glob("*.safetensors"))
    shard.unlink()
    assert_rejected(tmp_path, f"{shard.name} is missing")


@pytest.mark.parametrize("source", [PIX2PIX, KLEIN])
@pytest.mark.parametrize("component", ["vae", "text_encoder", "network"])
def test_load_editor_loads_only_requested_component(source, component):
    editor = load_editor(source, components=[component])
    models = {
        "vae": editor.vae,
        "text_encoder": editor.pipeline.text_encoder,
        "network": editor.network,
    }
    assert [name for name, model in models.items() if model is not None] == [component]


class ThreeParameterFamily(InstructPix2Pix):
    @classmethod
    def open(cls, source, device, revision):
        return cls(StableDiffusionInstructPix2PixPipeline.from_pretrained(source).to(device))


@pytest.mark.parametrize("components", [families.ALL_COMPONENTS, ["vae"]])
def test_load_editor_supports_family_without_components_parameter(components, monkeypatch):
    import_path = f"{__name__}:ThreeParameterFamily"
    monkeypatch.setitem(families.FAMILIES, "StableDiffusionInstructPix2PixPipeline", import_path)
    assert isinstance(load_editor(PIX2PIX, components=components), ThreeParameterFamily)


def test_check_editor_imports_no_model_library():
    program = (
        "import sys; from tripmark.editors.families import check_editor; "
        "check_editor(sys.argv[1]); print({'torch', 'diffusers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, KLEIN], text=True) == "set()\n"


def test_load_editor_downloads_only_required_files(editor, server, tmp_path):
    directory = shutil.copytree(PIX2PIX, server.root / "someone/editor")
    index = json.loads((directory / "model_index.json").read_text())
    index["safety_checker"] = ["stable_diffusion", "StableDiffusionSafetyChecker"]
    index["feature_extractor"] = ["transformers", "CLIPImageProcessor"]
    index["requires_safety_checker"] = True
    (directory / "model_index.json").write_text(json.dumps(index))
    unused_files = (
        "pix2pix-00.safetensors",
        "unet/diffusion_pytorch_model.fp16.safetensors",
        "vae/a.bin",
    )
    for name in unused_files:
        (directory / name).write_text("unused")

    downloaded = load_editor("someone/editor", COMMIT)
    assert downloaded.network.conv_in.weight.equal(editor.network.conv_in.weight)
    assert not [path for path in server.paths if path.endswith(unused_files)]

    downloaded.save(tmp_path)
    for config_file in tmp_path.rglob("*.json"):
        assert "snapshots/" not in config_file.read_text("utf-8")
    assert StableDiffusionInstructPix2PixPipeline.from_pretrained(tmp_path).dtype == torch.float32


def test_fetch_editor_leaves_nothing_to_download(server):
    shutil.copytree(KLEIN, server.root / "someone/prefetched")
    families.check_editor("someone/prefetched")
    assert not [name for name, _ in server.served if name.endswith(".safetensors")]
    families.fetch_editor("someone/prefetched")
    server.reset()
    load_editor("someone/prefetched")
    assert server.served == []


def test_load_editor_reads_bin_weights_and_shards(editor, server):
    directory = shutil.copytree(PIX2PIX, server.root / "someone/older")
    for name in ("unet", "vae"):
        shutil.rmtree(directory / name)
    editor.network.save_pretrained(directory / "unet", max_shard_size="3MB")
    editor.vae.save_config(directory / "vae")
    torch.save(editor.vae.state_dict(), directory / "vae/diffusion_pytorch_model.bin")
    assert_same_weights(load_editor("someone/older"), editor)

    truncate_file(directory / "vae/diffusion_pytorch_model.bin")
    assert_rejected(directory, r"diffusion_pytorch_model\.bin: it is truncated")


@pytest.mark.parametrize(("on_hub", "fp16_file_count"), [(False, 1), (True, 3)])
def test_load_editor_reads_fp16_variant(editor, server, on_hub, fp16_file_count):
    name = f"someone/fp16-{fp16_file_count}"
    directory = shutil.copytree(PIX2PIX, server.root / name)
    for file in sorted(directory.glob("*/*.safetensors"))[:fp16_file_count]:
        file.rename(file.with_suffix(".fp16.safetensors"))
    assert_same_weights(load_editor(name if on_hub else directory), editor)


def test_load_editor_names_url_of_unreachable_repository(server):
    with pytest.raises(TripmarkError, match=f"(?s){server.url}/no/such.*model_index.json"):
        load_editor("no/such")


def test_load_editor_rejects_directory_without_model_index():
    assert_rejected(MINIATURE / "clip", r"clip lacks model_index\.json")


def test_load_editor_rejects_unsupported_pipeline_class(tmp_path):
    class_name = "StableDiffusionXLInstructPix2PixPipeline"
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": class_name}))
    assert_rejected(tmp_path, f"is a {class_name}")


def test_load_editor_rejects_text_to_image_model(editor, tmp_path):
    editor.pipeline.unet = type(editor.network).from_config(editor.network.config, in_channels=4)
    editor.save(tmp_path)
    with pytest.raises(TripmarkError, match="takes no input image"):
        load_editor(tmp_path)
