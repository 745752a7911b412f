"""The released checkpoints' layouts: the key names, shapes and counts of the authors' code."""

import hashlib
import json
import re
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel

from tests.support.data import make_pairs, make_params_file
from tripmark.data.parquet import write_batches
from tripmark.errors import TripmarkError
from tripmark.project.params import validate_params
from tripmark.watermarks import rosteals, vine
from tripmark.watermarks.keys import sample_keys
from tripmark.watermarks.methods import load_or_train_watermark, load_watermark, save_watermark
from tripmark.watermarks.neural import read_checkpoint
from tripmark.watermarks.stegastamp import StegaStamp, load_released_stegastamp

pytestmark = pytest.mark.slow

IMAGES = make_pairs(2)["original_image"]
KEYS = sample_keys(0, "key", range(2))


@pytest.mark.parametrize(
    ("method", "config", "components", "shapes"),
    [
        (
            StegaStamp,
            {"side": 256, "psnr": None},
            {"encoder": (32, 1_069_315), "decoder": (18, 4_570_052)},
            {
                "encoder.conv9.weight": (32, 70, 3, 3),
                "encoder.up6.weight": (128, 256, 2, 2),
                "decoder.decoder.12.weight": (128, 128, 3, 3),
                "decoder.dense.0.weight": (512, 8192),
            },
        ),
        (
            rosteals.RoSteALS,
            rosteals.RELEASED_CONFIG,
            {"autoencoder": (205, 55_322_782), "offset": (4, 310_356), "reader": (320, 23_712_932)},
            {
                "autoencoder.quantize.embedding.weight": (8192, 3),
                "offset.0.weight": (3072, 100),
                "offset.4.weight": (3, 3, 3, 3),
                "reader.fc.weight": (100, 2048),
            },
        ),
        (
            vine.Vine,
            vine.RELEASED_CONFIG,
            {"unet": (686, 865_910_724), "convnext": (346, 88_691_564)},
            {
                "sec_encoder.secret_dense2.linear.weight": (12288, 4096),
                "sec_encoder.conv1.conv.weight": (6, 6, 3, 3),
                "vae_a2b.decoder.skip_conv_1.weight": (512, 512, 3, 3),
                "vae_a2b.decoder.skip_conv_2.weight": (512, 256, 3, 3),
                "vae_a2b.decoder.skip_conv_3.weight": (512, 128, 3, 3),
                "vae_a2b.decoder.skip_conv_4.weight": (256, 128, 3, 3),
                "convnext.classifier.3.weight": (100, 1000),
            },
        ),
    ],
)
def test_released_config_matches_upstream_layout(method, config, components, shapes):
    with torch.device("meta"):
        watermark = method(**config)
    for name, expected in components.items():
        component = getattr(watermark, name)
        parameter_count = sum(parameter.numel() for parameter in component.parameters())
        assert (len(component.state_dict()), parameter_count) == expected
    assert {name: watermark.state_dict()[name].shape for name in shapes} == shapes


def assert_same_behavior(loaded, original):
    np.testing.assert_equal(loaded.mark(IMAGES, KEYS), original.eval().mark(IMAGES, KEYS))
    np.testing.assert_equal(loaded.read(IMAGES), original.read(IMAGES))


def test_stegastamp_files_load_strictly(tmp_path):
    original = StegaStamp(256, None)
    torch.save(original.encoder.state_dict(), tmp_path / "encoder_epoch_1.pt")
    with pytest.raises(TripmarkError, match=r"decoder\*\.pt, but found 0"):
        load_released_stegastamp(tmp_path)
    torch.save(original.decoder.dense.state_dict(), tmp_path / "decoder_epoch_1.pt")
    with pytest.raises(TripmarkError, match="does not hold StegaStamp"):
        load_released_stegastamp(tmp_path)
    torch.save(original.decoder.state_dict(), tmp_path / "decoder_epoch_1.pt")
    save_watermark(load_released_stegastamp(tmp_path), tmp_path / "saved")
    assert_same_behavior(load_watermark(tmp_path / "saved"), original)
    checksums = {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in tmp_path.glob("*.pt")
    }
    assert json.loads((tmp_path / "saved/config.json").read_text())["sha256"] == checksums


def test_accuracy_check_rejects_random_stegastamp_files(tmp_path):
    watermark = StegaStamp(256, None)
    torch.save(watermark.encoder.state_dict(), tmp_path / "encoder_epoch_1.pt")
    torch.save(watermark.decoder.state_dict(), tmp_path / "decoder_epoch_1.pt")
    write_batches(tmp_path / "photos", [{"image": make_pairs(8)["original_image"]}])
    params = validate_params(make_params_file({"demo.watermarks.stegastamp.source": str(tmp_path)}))
    with pytest.raises(
        TripmarkError, match=r"did not converge.*does not behave as stegastamp should"
    ):
        load_or_train_watermark("stegastamp", params.method, tmp_path / "photos", 0, None)


def to_released_rosteals_name(name):
    for pattern, replacement in {
        r"^offset": "control.secret_scaler",
        r"^reader": "decoder.decoder",
        r"^autoencoder": "ae",
        r"down_blocks\.(\d)\.resnets": r"down.\1.block",
        r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        r"up_blocks\.(\d)\.resnets": lambda match: f"up.{2 - int(match[1])}.block",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda match: f"up.{2 - int(match[1])}.upsample",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"to_out\.0": "proj_out",
        r"to_([qkv])": r"\1",
        "group_norm": "norm",
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
    }.items():
        name = re.sub(pattern, replacement, name)
    return name


def test_rosteals_checkpoint_loads_without_lightning(server, monkeypatch, capsys):
    autoencoder = {"block_out_channels": [8, 16, 24], "layers_per_block": 2, "norm_num_groups": 2}
    tiny_config = rosteals.TINY_CONFIG | {"side": 64, "autoencoder": autoencoder}
    monkeypatch.setattr(rosteals, "RELEASED_CONFIG", tiny_config)
    original = rosteals.RoSteALS(**tiny_config)
    torch.nn.init.normal_(original.autoencoder.quantize.embedding.weight)
    weights = {"fixed_input": torch.tensor(True), "loss_layer.logvar": torch.zeros(1)}
    for name, weight in original.state_dict().items():
        is_projection = "attentions" in name and weight.ndim == 2
        weights[to_released_rosteals_name(name)] = (
            weight[..., None, None] if is_projection else weight
        )

    with monkeypatch.context() as patch:
        module = ModuleType("pytorch_lightning.callbacks.model_checkpoint")
        module.ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": module.__name__})
        for name in ("pytorch_lightning", "pytorch_lightning.callbacks", module.__name__):
            patch.setitem(sys.modules, name, module)
        content = {"state_dict": weights, "callbacks": {module.ModelCheckpoint: {"best": 1.0}}}
        torch.save(content, server.root / "epoch=17.ckpt")

    assert_same_behavior(rosteals.load_released_rosteals(f"{server.url}/epoch=17.ckpt"), original)
    with pytest.raises(TripmarkError, match=r"gone\.ckpt.*watermarks\.rosteals\.source"):
        rosteals.load_released_rosteals(f"{server.url}/gone.ckpt")
    assert capsys.readouterr().out.count("CC BY-NC-SA") == 2


def test_read_checkpoint_rejects_code(tmp_path):
    torch.save({"state_dict": print}, tmp_path / "code.ckpt")
    with pytest.raises(TripmarkError, match="holds code"):
        read_checkpoint(tmp_path / "code.ckpt")


def test_vine_loads_from_three_hub_repositories(server, monkeypatch, capsys):
    tiny_config = vine.TINY_CONFIG | {"side": 64}
    monkeypatch.setattr(vine, "RELEASED_CONFIG", tiny_config)
    original = vine.Vine(**tiny_config)
    config = CLIPTextConfig(hidden_size=8, num_attention_heads=1, num_hidden_layers=1)
    text_encoder = CLIPTextModel(config).requires_grad_(False)
    text_encoder.save_pretrained(server.root / "someone/turbo/text_encoder")
    original.empty_prompt = text_encoder(torch.tensor([[49406, 49407] + [0] * 75]))[0]
    for suffix, prefixes in (("Enc", ("sec_encoder", "unet", "vae_a2b")), ("Dec", "convnext")):
        directory = server.root / f"someone/VINE-B-{suffix}"
        directory.mkdir()
        weights = {
            name: weight
            for name, weight in original.state_dict().items()
            if name.startswith(prefixes)
        }
        save_file(weights, directory / "model.safetensors")

    loaded = vine.load_released_vine("someone/VINE-B", "someone/turbo")
    assert_same_behavior(loaded, original)
    assert list(loaded.config["sha256"]) == ["Enc", "Dec", "prompt_encoder"]
    assert "non-commercial" in capsys.readouterr().out
