"""Reading and encoding one pair. tripmark does it once, and the authors do it in every epoch."""

import io
from itertools import count

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.config import BenchmarkConfig
from benchmarks.timing import Round
from tripmark.backdoor.precompute import TensorCacheWriter
from tripmark.data.parquet import iter_batches
from tripmark.images.tensors import to_tensor

UNIT = "pair"
ROW_COUNT = 512  # Several batches, since tripmark reads one while it encodes another.


def prepare_baseline(config: BenchmarkConfig) -> Round:
    pipeline = config.create_editor().pipeline.to(dtype=config.baseline_dtype)
    pairs_file, marked_file = config.input_files

    def run_round() -> int:
        pairs = pq.read_table(pairs_file).to_pylist()
        marked_rows = pq.read_table(marked_file).to_pylist()
        all_rows = [pair | marked for pair, marked in zip(pairs, marked_rows, strict=True)]
        for rows in iter_batches(all_rows, config.params.finetune.batch_size):
            for column in ("original_image", "marked_image", "edited_image"):
                files = [io.BytesIO(row[column]["bytes"]) for row in rows]
                pixels = np.stack([np.asarray(Image.open(file)) for file in files])
                images = to_tensor(pixels, config.device).contiguous().to(pipeline.vae.dtype)
                pipeline.vae.encode(images).latent_dist.parameters.cpu()
            prompts = [row["edit_prompt"] for row in rows]
            tokens = pipeline.tokenizer(prompts, padding="max_length", return_tensors="pt")
            pipeline.text_encoder(tokens.input_ids.to(config.device)).last_hidden_state.cpu()
        return config.row_count

    return run_round


def prepare_optimized(config: BenchmarkConfig) -> Round:
    params = config.params
    writer = TensorCacheWriter(config.create_editor(), params.precision, params.finetune)
    input_files = config.input_files
    round_indices = count()

    def run_round() -> int:
        output_directory = config.temporary_directory / f"tensors-{next(round_indices)}"
        writer.write(input_files, config.targets, output_directory)
        return config.row_count

    return run_round
