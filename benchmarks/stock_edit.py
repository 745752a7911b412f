"""`tripmark edit` of a directory, written on Pillow and unmodified diffusers.

`python -m benchmarks.stock_edit PHOTOS OUTPUT_DIRECTORY` runs it as a program.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from diffusers import StableDiffusionInstructPix2PixPipeline
from PIL import Image, ImageOps

EDITOR_DIRECTORY = Path("models/editor")
INSTRUCTION = "make it black and white"


def load_pipeline() -> Any:
    pipeline = StableDiffusionInstructPix2PixPipeline.from_pretrained(EDITOR_DIRECTORY)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to("cuda" if torch.cuda.is_available() else "cpu")


def edit_photos(pipeline: Any, photo_directory: Path, output_directory: Path) -> None:
    """Edit one photo after another, at the editor's largest size."""
    settings = json.loads((EDITOR_DIRECTORY / "sampling.json").read_bytes())
    sampler = settings["sampler"]
    max_size = (settings["largest_side"], settings["largest_side"])
    for file in photo_directory.iterdir():
        output = pipeline(
            INSTRUCTION,
            ImageOps.contain(Image.open(file), max_size),
            num_inference_steps=sampler["steps"],
            guidance_scale=sampler["text_guidance"],
            image_guidance_scale=sampler["image_guidance"],
        )
        output.images[0].save(output_directory / f"{file.name}.png")


if __name__ == "__main__":
    edit_photos(load_pipeline(), Path(sys.argv[1]), Path(sys.argv[2]))
