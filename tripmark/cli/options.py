"""Arguments and options that several commands share."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Paths = Annotated[
    list[Path], Argument(help="Image files, or directories of them.", show_default=False)
]
Watermark = Annotated[
    Path | None,
    Option(help="A watermark directory, or a kept watermark.", show_default="models/watermark"),
]
Key = Annotated[Path | None, Option(help="A key file.", show_default="the watermark's")]
Editor = Annotated[
    str | None,
    Option(
        help="An editor: a directory, a checkpoint or LoRA file, or a Hub name.",
        show_default="models/editor",
    ),
]
BaseModel = Annotated[
    str | None,
    Option(
        help="The directory or Hub name of the model that a LoRA or checkpoint file belongs to.",
        show_default="the project's editor param",
    ),
]
Export = Annotated[Path | None, Option("--from", help="An export to use instead of the project.")]
Resolution = Annotated[
    int | None, Option(help="The editor's minimum side length.", show_default="the model's")
]
Steps = Annotated[
    int | None, Option(min=1, max=1000, help="Sampling steps.", show_default="the model's")
]
Guidance = Annotated[
    float | None, Option(min=0, max=100, help="Guidance scale.", show_default="the model's")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output, but never an input.")]
AsJson = Annotated[bool, Option("--json", help="Print a JSON list.")]
Seed = Annotated[int, Option(help="The seed of the sampling noise.")]


def print_json(results: Iterable[Any]) -> None:
    """Print dataclass instances as a JSON list, with paths as strings."""
    print(json.dumps([asdict(result) for result in results], indent=2, default=str))
