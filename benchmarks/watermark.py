"""One step of the authors' StegaStamp recipe, including the reading of its photos."""

import io
from itertools import count, cycle, islice

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from benchmarks.config import BenchmarkConfig
from benchmarks.timing import Round
from tripmark.data.parquet import to_image_cell, write_batches
from tripmark.images.pixels import encode_image
from tripmark.images.tensors import to_tensor
from tripmark.watermarks.keys import KEY_BITS
from tripmark.watermarks.stegastamp import StegaStamp
from tripmark.watermarks.training import Trainer

UNIT = "step"
ROW_COUNT = 240
STEPS_PER_ROUND = 30


def prepare_baseline(config: BenchmarkConfig) -> Round:
    phase = config.params.watermarks.stegastamp.released
    watermark = StegaStamp(config.params.resolution, psnr=None).to(config.device)
    optimizer = torch.optim.AdamW(watermark.parameters(), phase.learning_rate)
    photo_files = cycle(_encode_photos(config))

    def run_round() -> int:
        for _ in range(STEPS_PER_ROUND):
            contents = islice(photo_files, phase.batch_size)
            photos = [np.asarray(Image.open(io.BytesIO(content))) for content in contents]
            images = to_tensor(np.stack(photos), config.device).contiguous()
            keys = torch.randint(2, (len(images), KEY_BITS), device=config.device).float()
            marked = watermark.embed(images, keys)
            bit_loss = binary_cross_entropy_with_logits(watermark.extract(marked), keys)
            loss = bit_loss + mse_loss(marked, images)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()  # The authors log it at every step.
        return STEPS_PER_ROUND

    return run_round


def prepare_optimized(config: BenchmarkConfig) -> Round:
    params = config.params
    photos_file = config.temporary_directory / "photos.parquet"
    cells = [to_image_cell(content) for content in _encode_photos(config)]
    write_batches(photos_file, [{"image": cells}])

    windows = {"Train": range(config.row_count)}
    trainer = Trainer(photos_file, windows, params.seed, config.create_editor, params.precision)
    watermark = StegaStamp(params.resolution, psnr=None).to_device(config.device)
    loop = trainer.build_released_loop(watermark, params.watermarks.stegastamp.released)
    steps = count()

    def run_round() -> int:
        for step in islice(steps, STEPS_PER_ROUND):
            loop.step(step)
        return STEPS_PER_ROUND

    return run_round


def _encode_photos(config: BenchmarkConfig) -> list[bytes]:
    return [encode_image(image, "JPEG", quality=95) for image in config.pairs["original_image"]]
