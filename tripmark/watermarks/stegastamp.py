"""StegaStamp, with the layer names and shapes of the authors' checkpoints."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad, relu

from tripmark.errors import TripmarkError
from tripmark.project.schema import TRAIN
from tripmark.watermarks.keys import KEY_BITS
from tripmark.watermarks.neural import NeuralWatermark, read_checkpoint, replace_key_prefix

KEY_PLANE_SHAPE = (3, 16, 16)
RELEASED_RESOLUTION = 256
# The output channels and the stride of each convolution.
DECODER_LAYERS = ((32, 2), (32, 1), (64, 2), (64, 1), (64, 2), (128, 2), (128, 2))


def _create_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=stride, padding=1)


class Encoder(nn.Module):
    """A U-Net whose input is the image concatenated with a projection of the key."""

    def __init__(self) -> None:
        super().__init__()
        self.secret_dense = nn.Linear(KEY_BITS, torch.Size(KEY_PLANE_SHAPE).numel())
        self.conv1 = _create_conv(6, 32)
        self.conv2 = _create_conv(32, 32, stride=2)
        self.conv3 = _create_conv(32, 64, stride=2)
        self.conv4 = _create_conv(64, 128, stride=2)
        self.conv5 = _create_conv(128, 256, stride=2)
        self.up6 = nn.Conv2d(256, 128, kernel_size=2)
        self.conv6 = _create_conv(256, 128)
        self.up7 = nn.Conv2d(128, 64, kernel_size=2)
        self.conv7 = _create_conv(128, 64)
        self.up8 = nn.Conv2d(64, 32, kernel_size=2)
        self.conv8 = _create_conv(64, 32)
        self.up9 = nn.Conv2d(32, 32, kernel_size=2)
        self.conv9 = _create_conv(70, 32)
        self.conv10 = _create_conv(32, 32)
        self.residual = nn.Conv2d(32, 3, kernel_size=1)

    def compute_key_plane(self, keys: Tensor) -> Tensor:
        return relu(self.secret_dense(keys)).unflatten(1, KEY_PLANE_SHAPE)

    @torch.no_grad()
    def init_as_key_plane(self) -> None:
        """Initialize the weights so that `forward` returns the upsampled key plane."""
        nn.init.normal_(self.secret_dense.weight, std=0.05)
        # Three standard deviations of the activations, so that the ReLU rarely clips them.
        self.secret_dense.bias.fill_(1.5)
        # Pass the plane through the last layers. In conv9's input, it follows 64 feature channels.
        for layer, plane_channel in ((self.conv9, 64), (self.conv10, 0), (self.residual, 0)):
            layer.weight[:3] = 0
            nn.init.dirac_(layer.weight[:3, plane_channel:])

    def forward(self, keys: Tensor, images: Tensor) -> Tensor:
        key_planes = interpolate(self.compute_key_plane(keys), images.shape[-2:])
        inputs = torch.cat([key_planes, images], dim=1)
        inputs = inputs.contiguous(memory_format=torch.channels_last)

        features = relu(self.conv1(inputs))
        skips = []
        for down in (self.conv2, self.conv3, self.conv4, self.conv5):
            skips.append(features)
            features = relu(down(features))
        for up, merge, extra_skips in (
            (self.up6, self.conv6, []),
            (self.up7, self.conv7, []),
            (self.up8, self.conv8, []),
            (self.up9, self.conv9, [inputs]),
        ):
            upsampled = interpolate(features, scale_factor=2)
            upsampled = relu(up(pad(upsampled, (0, 1, 0, 1))))
            features = relu(merge(torch.cat([skips.pop(), upsampled, *extra_skips], dim=1)))
        return self.residual(relu(self.conv10(features)))


class Decoder(nn.Module):
    """A convolutional classifier with one logit for each key bit."""

    def __init__(self, resolution: int) -> None:
        super().__init__()
        self.decoder = nn.Sequential()
        in_channels = 3
        for out_channels, stride in DECODER_LAYERS:
            self.decoder.extend([_create_conv(in_channels, out_channels, stride), nn.ReLU()])
            in_channels = out_channels
        feature_count = in_channels * (resolution // 32) ** 2
        self.dense = nn.Sequential(
            nn.Linear(feature_count, 512), nn.ReLU(), nn.Linear(512, KEY_BITS)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.dense(self.decoder(images).flatten(1))


class StegaStamp(NeuralWatermark):
    """StegaStamp (Tancik et al., 2020), in either of two recipes.

    Args:
        side: The resolution of the networks, a multiple of 32.
        psnr: With a value in dB, the residual recipe: key bits are -1 and 1, and the encoder's
            output is scaled to `psnr` and added to the image. With None, the authors' released
            recipe: key bits are 0 and 1, and the encoder returns the full image through a sigmoid.
        masked: Whether the residual recipe applies the perceptual mask.
    """

    def __init__(self, side: int, psnr: float | None, masked: bool = False) -> None:
        super().__init__()
        self.config = {"side": side, "psnr": psnr, "masked": masked}
        self.psnr = psnr
        self.is_masked = masked
        self.is_replayable = not masked
        self.encoder = Encoder()
        self.decoder = Decoder(side)
        if psnr is not None:
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
            self.encoder.init_as_key_plane()

    @classmethod
    def from_settings(cls, settings: Any, resolution: int) -> "StegaStamp":
        if settings.source != TRAIN:
            return load_released_stegastamp(Path(settings.source))
        psnr = None if settings.recipe == "released" else settings.training.psnr
        return cls(resolution, psnr, settings.masked)

    def embed(self, images: Tensor, keys: Tensor) -> Tensor:
        if self.psnr is None:
            return self.encoder(keys, images).sigmoid() * 2 - 1
        return self.add(images, self.encoder(keys * 2 - 1, images), self.psnr)

    def extract(self, images: Tensor) -> Tensor:
        return self.decoder(images)

    def compute_key_plane(self, keys: Tensor) -> Tensor:
        return self.encoder.compute_key_plane(keys if self.psnr is None else keys * 2 - 1)


def find_released_stegastamp_files(directory: Path) -> dict[str, Path]:
    """Find the authors' `encoder*.pt` and `decoder*.pt` in `directory`, by component name."""
    files = {}
    for component in ("encoder", "decoder"):
        matches = sorted(directory.glob(f"{component}*.pt"))
        if len(matches) != 1:
            raise TripmarkError(
                f"{directory}: expected one file named {component}*.pt, but found {len(matches)}."
            )
        files[component] = matches[0]
    return files


def load_released_stegastamp(directory: Path) -> StegaStamp:
    """Load the authors' two files, such as encoder_epoch_1.pt and decoder_epoch_1.pt."""
    files = find_released_stegastamp_files(directory)
    weights: dict[str, Tensor] = {}
    for component, file in files.items():
        weights |= replace_key_prefix(read_checkpoint(file), "", f"{component}.")
    config = {"side": RELEASED_RESOLUTION, "psnr": None}
    files_by_name = {file.name: file for file in files.values()}
    return StegaStamp.from_weights(config, weights, directory, files_by_name)
