"""VINE (Lu et al., 2025): one step of a diffusion model, whose VAE has skip connections."""

import math
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import interpolate, relu
from torchvision.models.convnext import CNBlockConfig, ConvNeXt
from transformers import CLIPTextModel

from tripmark.data.downloads import resolve_model_directory
from tripmark.project.schema import TRAIN, VineSettings
from tripmark.watermarks.keys import KEY_BITS
from tripmark.watermarks.neural import NeuralWatermark, init_large_bias, replace_key_prefix

LICENSE_NOTICE = (
    "VINE's code is under the NTUITIVE licence, non-commercial use only, though its model cards "
    "say MIT. The text encoder of sd-turbo is under Stability AI's licence for that model."
)
WEIGHTS_FILE = "model.safetensors"
# The authors' model refers to its VAE by these prefixes too, and a file may use any of the three.
VAE_ALIASES = ("vae_enc.", "vae_dec.")
TIMESTEP = 999
# sd-turbo's tokenizer pads with "!", which is token 0.
EMPTY_PROMPT_TOKENS = [49406, 49407] + [0] * 75

RELEASED_CONFIG: dict[str, Any] = {
    "side": 256,
    "key_width": 4096,
    "unet": {
        "cross_attention_dim": 1024,
        "attention_head_dim": [5, 10, 20, 20],
        "use_linear_projection": True,
    },
    "vae": {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2},
    "reader": {"widths": [128, 256, 512, 1024], "depths": [3, 3, 27, 3], "features": 1000},
}
TINY_CONFIG: dict[str, Any] = {
    "key_width": 256,
    "unet": {
        "block_out_channels": [16],
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "layers_per_block": 1,
        "norm_num_groups": 1,
        "cross_attention_dim": 8,
        "attention_head_dim": 1,
    },
    "vae": {
        "block_out_channels": [8, 8, 16, 16],
        "norm_num_groups": 1,
        "mid_block_add_attention": False,
    },
    "reader": {"widths": [24, 48, 96, 192, 192], "depths": [1, 1, 1, 1, 1], "features": 192},
}


class KeyAdapter(nn.Module):
    """Blends the key into the image. The nested modules match the released tensor names."""

    def __init__(self, resolution: int, width: int) -> None:
        super().__init__()
        self.plane_shape = (3, resolution // 4, resolution // 4)
        self.secret_dense1 = nn.ModuleDict({"linear": nn.Linear(KEY_BITS, width)})
        self.secret_dense2 = nn.ModuleDict(
            {"linear": nn.Linear(width, math.prod(self.plane_shape))}
        )
        self.conv1 = nn.ModuleDict({"conv": nn.Conv2d(6, 6, 3, padding=1)})
        self.conv2 = nn.ModuleDict({"conv": nn.Conv2d(6, 3, 3, padding=1)})

    def compute_key_plane(self, keys: Tensor) -> Tensor:
        hidden = relu(self.secret_dense1["linear"](keys * 2 - 1))
        return relu(self.secret_dense2["linear"](hidden)).unflatten(1, self.plane_shape)

    def forward(self, keys: Tensor, images: Tensor) -> Tensor:
        key_planes = interpolate(self.compute_key_plane(keys), scale_factor=4)
        inputs = torch.cat([key_planes, images], dim=1)
        return self.conv2["conv"](relu(self.conv1["conv"](inputs)))


class Vine(NeuralWatermark):
    """VINE at any model size. The attribute names are those of the released weights.

    Args:
        side: The resolution of the networks.
        key_width: The hidden width of the key adapter.
        unet: Arguments for diffusers' `UNet2DConditionModel`.
        vae: Arguments for diffusers' `AutoencoderKL`.
        reader: The `widths`, `depths` and `features` of the ConvNeXt that decodes the watermark.
    """

    empty_prompt: Tensor

    def __init__(
        self,
        side: int,
        key_width: int,
        unet: dict[str, Any],
        vae: dict[str, Any],
        reader: dict[str, Any],
    ) -> None:
        super().__init__()
        self.config = dict(side=side, key_width=key_width, unet=unet, vae=vae, reader=reader)
        self.sec_encoder = KeyAdapter(side, key_width)
        self.unet = UNet2DConditionModel(**unet)
        self.vae_a2b = _build_vae_with_skips(**vae)
        self.convnext = _build_decoder(**reader)
        self.register_buffer(
            "empty_prompt", torch.zeros(1, len(EMPTY_PROMPT_TOKENS), unet["cross_attention_dim"])
        )
        schedule = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
        self.alpha_bar = schedule.alphas_cumprod[TIMESTEP]

    @classmethod
    def from_settings(cls, settings: VineSettings, resolution: int) -> "Vine":
        if settings.source == TRAIN:
            return build_tiny_vine(resolution)
        return load_released_vine(settings.source, settings.prompt_encoder)

    def embed(self, images: Tensor, keys: Tensor) -> Tensor:
        scale = self.vae_a2b.config.scaling_factor
        latents, skips = self._encode(self.sec_encoder(keys, images))
        prompt = self.empty_prompt.expand(len(images), -1, -1)
        noise = self.unet(latents * scale, TIMESTEP, prompt).sample
        estimate = (latents * scale - (1 - self.alpha_bar).sqrt() * noise) / self.alpha_bar.sqrt()
        return self._decode(estimate / scale, skips).clamp(-1, 1)

    def extract(self, images: Tensor) -> Tensor:
        return self.convnext((images + 1) / 2)

    def compute_key_plane(self, keys: Tensor) -> Tensor:
        return self.sec_encoder.compute_key_plane(keys)

    def _encode(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the mode of the VAE's posterior, and the input of each down block."""
        encoder = self.vae_a2b.encoder
        skips = []
        features = encoder.conv_in(images)
        for block in encoder.down_blocks:
            skips.append(features)
            features = block(features)
        moments = self.vae_a2b.quant_conv(
            _apply_output_layers(encoder, encoder.mid_block(features))
        )
        return moments.chunk(2, dim=1)[0], skips

    def _decode(self, latents: Tensor, skips: list[Tensor]) -> Tensor:
        decoder = self.vae_a2b.decoder
        features = decoder.mid_block(decoder.conv_in(self.vae_a2b.post_quant_conv(latents)))
        for block_number, block in enumerate(decoder.up_blocks, start=1):
            skip_conv = decoder.get_submodule(f"skip_conv_{block_number}")
            features = block(features + skip_conv(skips[-block_number]))
        return _apply_output_layers(decoder, features)


def _apply_output_layers(network: Any, features: Tensor) -> Tensor:
    return network.conv_out(network.conv_act(network.conv_norm_out(features)))


def _build_vae_with_skips(block_out_channels: list[int], **options: Any) -> AutoencoderKL:
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * len(block_out_channels),
        up_block_types=["UpDecoderBlock2D"] * len(block_out_channels),
        block_out_channels=block_out_channels,
        **options,
    )
    blocks = zip(reversed(vae.encoder.down_blocks), vae.decoder.up_blocks, strict=True)
    for block_number, (down, up) in enumerate(blocks, start=1):
        skip = nn.Conv2d(down.resnets[0].in_channels, up.resnets[0].in_channels, 3, padding=1)
        vae.decoder.add_module(f"skip_conv_{block_number}", skip)
    return vae


def _build_decoder(widths: list[int], depths: list[int], features: int) -> ConvNeXt:
    stages = [CNBlockConfig(*stage) for stage in zip_longest(widths, widths[1:], depths)]
    decoder = ConvNeXt(stages, num_classes=features)
    decoder.classifier.append(nn.Linear(features, KEY_BITS))
    return decoder


@torch.no_grad()
def build_tiny_vine(resolution: int) -> Vine:
    """Build an untrained model, whose key adapter returns the image plus a faint key plane."""
    watermark = Vine(resolution, **TINY_CONFIG)
    get_parameter = watermark.sec_encoder.get_parameter
    nn.init.dirac_(get_parameter("conv1.conv.weight"))
    nn.init.dirac_(get_parameter("conv2.conv.weight")).mul_(0.3)
    nn.init.dirac_(get_parameter("conv2.conv.weight")[:, 3:])
    get_parameter("conv1.conv.bias").fill_(1.5)  # Keeps the image positive, so the ReLU is linear.
    get_parameter("conv2.conv.bias").fill_(-1.5 * (1 + 0.3))
    # The diffusion step would amplify random latents by a factor of 80.
    nn.init.zeros_(watermark.vae_a2b.post_quant_conv.weight)
    init_large_bias(watermark.vae_a2b.decoder.skip_conv_4)
    return watermark


def fetch_released_vine(source: str, prompt_encoder: str) -> dict[str, Path]:
    """Print the license, download the released weights, and return their paths.

    Args:
        source: NAME, of the hub repositories or directories NAME-Enc and NAME-Dec.
        prompt_encoder: The hub repository or directory of sd-turbo.

    Returns:
        The safetensors files, under the names "Enc", "Dec" and "prompt_encoder".
    """
    print(LICENSE_NOTICE, flush=True)
    files = {}
    hint = "copy it to directories NAME-Enc and NAME-Dec, and set watermarks.vine.source to NAME."
    for suffix in ("Enc", "Dec"):
        directory = resolve_model_directory(f"{source}-{suffix}", [WEIGHTS_FILE], hint)
        files[suffix] = directory / WEIGHTS_FILE
    required_files = ["text_encoder/config.json", f"text_encoder/{WEIGHTS_FILE}"]
    hint = "set watermarks.vine.prompt_encoder to its directory."
    directory = resolve_model_directory(prompt_encoder, required_files, hint)
    files["prompt_encoder"] = directory / "text_encoder" / WEIGHTS_FILE
    return files


def load_released_vine(source: str, prompt_encoder: str) -> Vine:
    """Load the released weights. The arguments are those of `fetch_released_vine`."""
    files = fetch_released_vine(source, prompt_encoder)
    encoder_weights = load_file(files["Enc"])
    for alias in VAE_ALIASES:
        encoder_weights |= replace_key_prefix(encoder_weights, f"{alias}vae.", "vae_a2b.")
    weights = {
        name: weight for name, weight in encoder_weights.items() if not name.startswith(VAE_ALIASES)
    }
    weights |= load_file(files["Dec"])
    weights["empty_prompt"] = _encode_empty_prompt(files["prompt_encoder"].parent)
    return Vine.from_weights(RELEASED_CONFIG, weights, source, files)


@torch.no_grad()
def _encode_empty_prompt(model_directory: Path) -> Tensor:
    encoder = CLIPTextModel.from_pretrained(model_directory, dtype=torch.float32)
    return encoder(torch.tensor([EMPTY_PROMPT_TOKENS])).last_hidden_state
