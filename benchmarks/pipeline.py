"""`python -m benchmarks.pipeline`: each stage's time and memory at a twentieth of the rows.

On a GPU it runs the paper profile on random weights, and on a CPU the demo. Arguments of the form
`NAME=VALUE` change params.
"""

import json
import math
import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import open_clip
from ruamel.yaml import YAML
from safetensors.torch import save_file

from benchmarks.config import get_miniature_directory
from benchmarks.full_size import build_full_size_editor
from benchmarks.stages import measure_stages
from benchmarks.timing import describe_hardware
from tripmark.commands.init import init
from tripmark.data.pairs import SPLITS
from tripmark.data.parquet import iter_batches, to_batch, write_batches
from tripmark.data.synthetic import generate_pairs
from tripmark.editors.families import load_editor
from tripmark.errors import handle_user_errors
from tripmark.project.environment import select_device
from tripmark.project.params import ParamOverrides, add_profile_prefix, get_param, set_params
from tripmark.project.schema import GENERATED, Params
from tripmark.studies.definition import parse_overrides, plan_run

ROW_FRACTION = 1 / 20
ROW_COUNT_PARAMS = (
    "pairs.train",
    "pairs.validation",
    "pairs.test",
    "distorted_rows",
    "finetune.monitor.rows",
    "stress.rows",
    "stress.framed_rows",
    "stress.stock_rows",
)


def scale_row_counts(params: Params) -> ParamOverrides:
    """Return each row count times ROW_FRACTION, rounded up."""
    return {name: math.ceil(ROW_FRACTION * get_param(params, name)) for name in ROW_COUNT_PARAMS}


def write_random_inputs(project_directory: Path, params: Params) -> ParamOverrides:
    """Save full-size models with random weights and generated pairs, and return their params."""
    miniature = load_editor(project_directory / get_miniature_directory(params))
    build_full_size_editor(miniature).save(project_directory / "random/editor")

    clip_directory = project_directory / "random/clip"
    clip_directory.mkdir()
    clip = open_clip.create_model(params.clip.name)
    save_file(clip.state_dict(), clip_directory / "open_clip_model.safetensors")
    clip_config = {"model_cfg": open_clip.get_model_config(params.clip.name)}
    (clip_directory / "open_clip_config.json").write_text(json.dumps(clip_config))

    pairs = generate_pairs(params.size, 0)
    row_counts = scale_row_counts(params)
    for split in SPLITS:
        batches = map(to_batch, iter_batches(islice(pairs, row_counts[f"pairs.{split}"])))
        write_batches(project_directory / params.local_pairs / f"{split}.parquet", batches)
    return {
        "editor": {"source": "random/editor", "revision": None},
        "clip": {"name": "local-dir:random/clip", "pretrained": None},
        "photos": {"source": GENERATED, "count": 1000},  # Generating is slower than reading.
        "targets": [{"drawing": "no-entry"}],
        "download_lpips": False,
        "needs.disk_gib": 40,
    }


def main() -> None:
    device = select_device()
    profile_override = {"profile": "paper" if device.type == "cuda" else "demo"}
    run = plan_run("", profile_override, parse_overrides(sys.argv[1:]))
    params = run.params

    with TemporaryDirectory() as directory:
        project_directory = init(directory)
        layers = [profile_override, run.overrides, scale_row_counts(params)]
        if params.profile == "paper":
            layers.append(write_random_inputs(project_directory, params))
        params_file = project_directory / "params.yaml"
        content = set_params(YAML().load(params_file), add_profile_prefix(params.profile, *layers))
        YAML().dump(content, params_file)
        table = measure_stages(project_directory)

    print(table.round().to_markdown())
    minutes = table["seconds"].sum() / 60
    print(
        f"{minutes:.1f} minutes for the {params.profile} profile, on {describe_hardware(device)}."
    )


if __name__ == "__main__":
    with handle_user_errors():
        main()
