"""The registry of watermark methods, and creating, saving and loading a watermark."""

import os
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, load_file, save_file

from tripmark.data.parquet import read_head
from tripmark.errors import TripmarkError
from tripmark.images.pixels import get_image_size
from tripmark.project import paths
from tripmark.project.atomic_write import read_versioned_json, write_versioned_json
from tripmark.project.environment import select_device
from tripmark.project.schema import ACCURACY_CHECK_PHOTO_COUNT, TRAIN
from tripmark.project.seeds import derive_seed
from tripmark.watermarks.interface import Watermark, get_method_name
from tripmark.watermarks.keys import Keys, sample_keys
from tripmark.watermarks.neural import NeuralWatermark
from tripmark.watermarks.storage import (
    CONFIG_FILE,
    METADATA_FILE,
    WEIGHTS_FILE,
    find_code_directory,
    read_method_name,
)
from tripmark.watermarks.weights import (
    copy_decrypted_watermark,
    is_encrypted,
    iter_decrypted_weights,
)

# Import paths, because two of the modules take seconds to import. Each class has `from_settings`.
METHODS = {
    "stegastamp": "tripmark.watermarks.stegastamp:StegaStamp",
    "spread": "tripmark.watermarks.spread:Spread",
    "rosteals": "tripmark.watermarks.rosteals:RoSteALS",
    "vine": "tripmark.watermarks.vine:Vine",
    "patch": "tripmark.watermarks.patch:Patch",
    "custom": "tripmark.watermarks.custom:Custom",
}
MIN_BIT_ACCURACY = 0.6
MAX_TRAINING_ATTEMPTS = 3


class WatermarkConvergenceError(TripmarkError):
    """The decoder's bit accuracy is close to that of random guessing."""


def load_or_train_watermark(
    method: str, settings: Any, photos: Path, seed: int, train: Callable[[Any, Any, int], None]
) -> Watermark:
    """Load a released watermark, or train one, retrying with new seeds if it does not converge.

    Args:
        method: A key of `METHODS`.
        settings: That method's block of params.
        photos: The Parquet file of images for the accuracy check.
        seed: The seed of the first attempt.
        train: Called with the watermark, `settings` and the attempt's seed.
    """
    resolution = min(get_image_size(read_head([photos], 1)["image"]))
    needs_training = settings.source == TRAIN
    for attempt in range(MAX_TRAINING_ATTEMPTS if needs_training else 1):
        attempt_seed = derive_seed(seed, "attempt", attempt) if attempt else seed
        torch.manual_seed(derive_seed(attempt_seed, "watermark"))
        watermark = resolve_name(METHODS[method]).from_settings(settings, resolution)
        if isinstance(watermark, NeuralWatermark):
            watermark.to_device(select_device())
        try:
            if needs_training:
                train(watermark, settings, attempt_seed)
            check_accuracy(watermark, photos, MIN_BIT_ACCURACY)
            return watermark
        except WatermarkConvergenceError as error:
            last_error = error
            print(f"Attempt {attempt + 1}: {error}")
    if needs_training:
        raise TripmarkError(
            f"{last_error} That was the last of {MAX_TRAINING_ATTEMPTS} seeds. "
            "Give it more steps, or lower its psnr."
        )
    raise TripmarkError(f"{last_error} {settings.source} does not behave as {method} should.")


def copy_stored_watermark(
    directory: Path, output_directory: Path, keys: Keys | None, photos: Path
) -> None:
    """Check a kept or exported watermark's accuracy on `photos`, and copy it unencrypted."""
    check_accuracy(load_watermark(directory, keys), photos, MIN_BIT_ACCURACY)
    copy_decrypted_watermark(directory, output_directory, keys)
    if read_method_name(directory) == "custom":
        workspace_root = paths.get_workspace_root().resolve()
        code_directory = os.path.relpath(find_code_directory(directory), workspace_root)
        write_versioned_json(output_directory / METADATA_FILE, {"code_directory": code_directory})


def check_accuracy(watermark: Watermark, photos: Path, min_accuracy: float) -> None:
    """Embed and decode random keys, and raise if the bit accuracy is below `min_accuracy`."""
    images = read_head([photos], ACCURACY_CHECK_PHOTO_COUNT)["image"]
    keys = sample_keys(0, "watermark check", range(len(images)))
    marked_images = watermark.mark(images, keys)
    accuracy = watermark.compute_bit_accuracy(marked_images, keys).mean()
    if accuracy < min_accuracy:
        raise WatermarkConvergenceError(
            f"The watermark did not converge: its bit accuracy is {accuracy:.2f}, and random "
            "guessing gives 0.50."
        )


def save_watermark(watermark: Watermark, directory: Path) -> None:
    """Write the config and any weights, unencrypted, to the new directory `directory`."""
    directory.mkdir(parents=True)
    config = {"method": get_method_name(watermark)} | watermark.config
    write_versioned_json(directory / CONFIG_FILE, config)
    write_versioned_json(directory / METADATA_FILE, {})
    if isinstance(watermark, NeuralWatermark):
        weights = {name: weight.contiguous() for name, weight in watermark.state_dict().items()}
        save_file(weights, directory / WEIGHTS_FILE)


def load_watermark(directory: Path, keys: Keys | None = None) -> Watermark:
    """Load the watermark in `directory` onto the selected device.

    Encrypted weights are decrypted with one of `keys`, or else with the project's `key_file`.
    """
    config = read_versioned_json(directory / CONFIG_FILE)
    method = str(config.pop("method", None))
    if method not in METHODS:
        raise TripmarkError(
            f"{directory} holds the method {method}; expected one of {', '.join(METHODS)}."
        )
    watermark_class = resolve_name(METHODS[method])
    if method == "custom":
        return watermark_class(**config, code_directory=find_code_directory(directory))
    if not issubclass(watermark_class, NeuralWatermark):
        return watermark_class(**config)
    try:
        if is_encrypted(directory):
            weights = load(b"".join(iter_decrypted_weights(directory, keys)))
        else:
            weights = load_file(directory / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise TripmarkError(f"Could not read the weights in {directory}: {error}") from None
    return watermark_class.from_weights(config, weights, directory).to_device(select_device())
