"""RoSteALS (Bui et al., 2023): the key becomes an offset in a VQ autoencoder's latent space."""

from pathlib import Path
from typing import Any

import torch
from diffusers import VQModel
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from timm.models.resnet import Bottleneck, ResNet
from torch import Tensor, nn

from tripmark.data.downloads import download
from tripmark.errors import TripmarkError
from tripmark.project.schema import TRAIN, TrainableMethod
from tripmark.watermarks.keys import KEY_BITS
from tripmark.watermarks.neural import (
    NeuralWatermark,
    init_large_bias,
    read_checkpoint,
    replace_key_prefix,
    resize,
)

LICENSE_NOTICE = "RoSteALS's weights are under CC BY-NC-SA 4.0: non-commercial use only."
RELEASED_CONFIG: dict[str, Any] = {
    "side": 256,
    "autoencoder": {
        "block_out_channels": [128, 256, 512],
        "layers_per_block": 2,
        "num_vq_embeddings": 8192,
    },
    "reader": {"layers": [3, 4, 6, 3]},
    "reader_side": 256,
}
CODES_PER_AXIS = 16
TINY_CONFIG: dict[str, Any] = {
    "autoencoder": {
        "block_out_channels": [8, 16],
        "num_vq_embeddings": CODES_PER_AXIS**3,
        "norm_num_groups": 1,
        "mid_block_add_attention": False,
    },
    "reader": {
        "layers": [1, 1, 1, 1],
        "channels": [16, 32, 64, 128],
        "zero_init_last": False,
        "replace_stem_pool": True,
    },
    # The decoder's last feature map is then 1 x 1, so its pooling discards no spatial information.
    "reader_side": 32,
}


class RoSteALS(NeuralWatermark):
    """RoSteALS at any model size.

    Args:
        side: The autoencoder's resolution.
        autoencoder: Arguments for diffusers' `VQModel`.
        reader: Arguments for timm's `ResNet`, which is the watermark decoder.
        reader_side: The watermark decoder's resolution.
    """

    def __init__(
        self, side: int, autoencoder: dict[str, Any], reader: dict[str, Any], reader_side: int
    ) -> None:
        super().__init__()
        self.config = dict(
            side=side, autoencoder=autoencoder, reader=reader, reader_side=reader_side
        )
        block_count = len(autoencoder["block_out_channels"])
        self.autoencoder = VQModel(
            down_block_types=["DownEncoderBlock2D"] * block_count,
            up_block_types=["UpDecoderBlock2D"] * block_count,
            latent_channels=3,
            **autoencoder,
        )
        plane_resolution = side // 2**block_count  # Half the resolution of the latents.
        self.offset = nn.Sequential(
            nn.Linear(KEY_BITS, 3 * plane_resolution**2),
            nn.SiLU(),
            nn.Unflatten(1, (3, plane_resolution, plane_resolution)),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(3, 3, 3, padding=1),
        )
        self.reader = ResNet(Bottleneck, num_classes=KEY_BITS, **reader)

    @classmethod
    def from_settings(cls, settings: TrainableMethod, resolution: int) -> "RoSteALS":
        if settings.source == TRAIN:
            return build_tiny_rosteals(resolution)
        return load_released_rosteals(settings.source)

    def embed(self, images: Tensor, keys: Tensor) -> Tensor:
        latents = self.autoencoder.encode(images).latents + self.offset(keys)
        if self.training:
            # Only the tiny model is trained. Uniform noise simulates rounding to its codebook.
            quantization_noise = (torch.rand_like(latents) - 0.5) * 2 / (CODES_PER_AXIS - 1)
            latents = latents.clamp(-1, 1) + quantization_noise
        return self.autoencoder.decode(latents, force_not_quantize=self.training).sample

    def extract(self, images: Tensor) -> Tensor:
        return self.reader(resize(images, self.config["reader_side"]))

    def compute_key_plane(self, keys: Tensor) -> Tensor:
        return self.offset(keys)


def build_tiny_rosteals(resolution: int) -> RoSteALS:
    """Build an untrained model. Its codebook is a fixed grid, so it needs no commitment loss."""
    watermark = RoSteALS(resolution, **TINY_CONFIG)
    axis = torch.linspace(-1, 1, CODES_PER_AXIS)
    weight, bias = watermark.offset[0].parameters()
    with torch.no_grad():
        codebook = torch.cartesian_prod(axis, axis, axis)
        watermark.autoencoder.quantize.embedding.weight.copy_(codebook)
        bias.copy_(-weight.sum(dim=1) / 2)  # The layer's mean output over all keys is then 0.
    for layer in watermark.reader.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.constant_(layer.bias, 2)  # A nearly linear decoder converges faster.
    init_large_bias(watermark.autoencoder.encoder.conv_in, watermark.autoencoder.decoder.conv_in)
    return watermark


def fetch_released_rosteals(source: str) -> Path:
    """Print the license, download the checkpoint if `source` is a URL, and return its path."""
    print(LICENSE_NOTICE, flush=True)
    if "://" not in source:
        return Path(source)
    return download(source, local_copy="set watermarks.rosteals.source to the path of a copy.")


def load_released_rosteals(source: str) -> RoSteALS:
    """Load the authors' Lightning checkpoint from the URL or path `source`."""
    path = fetch_released_rosteals(source)
    try:
        state_dict = read_checkpoint(path)["state_dict"]
        autoencoder = replace_key_prefix(state_dict, "ae.", "")
        # The converter uses only the lengths of these lists.
        blocks = RELEASED_CONFIG["autoencoder"]["block_out_channels"]
        layout = {"down_block_types": blocks, "up_block_types": blocks}
        converted = convert_ldm_vae_checkpoint(autoencoder, layout)
        converted["quantize.embedding.weight"] = autoencoder["quantize.embedding.weight"]
    except KeyError as error:
        raise TripmarkError(f"{path} does not hold RoSteALS: the key {error} is missing.") from None
    weights = (
        replace_key_prefix(converted, "", "autoencoder.")
        | replace_key_prefix(state_dict, "control.secret_scaler.", "offset.")
        | replace_key_prefix(state_dict, "decoder.decoder.", "reader.")
    )
    return RoSteALS.from_weights(RELEASED_CONFIG, weights, path, {path.name: path})
