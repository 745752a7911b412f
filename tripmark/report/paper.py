"""Comparing a run with arXiv 2506.04879: its published metrics, and its settings."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from ruamel.yaml import YAML

from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.project.params import flatten_params, get_param
from tripmark.project.presets import load_paper_params
from tripmark.project.schema import TRAIN, Params, StegaStampSettings
from tripmark.project.user_files import list_user_files
from tripmark.watermarks.storage import find_source_watermark

PUBLISHED_METRICS_PATH = Path(__file__).with_suffix("") / "published.yaml"

TRAINING_PARAM_PREFIXES = (
    "protocol",
    "poison_rate",
    "loss.",
    "custom.losses.",
    "pairs.train",
    "finetune.",
)
EVALUATION_PARAM_PREFIXES = (
    "triggers",
    "threshold",
    "distortions.",
    "resolution",
    "editor.source",
    "clip.name",
    "pairs.source",
    "pairs.test",
    "photos.count",
    "sampler.",
    "distorted_rows",
)
PAPER_DATA_SOURCES = {
    "local_pairs": "InstructPix2Pix's pairs",
    "local_photos": "MIRFLICKR",
    "test_photos": "InstructPix2Pix's pairs",
    "local_targets": "a cat",
}
"""What the paper used in place of the files that each param can name."""

Departure = tuple[str, object, object]
"""(setting, this run's value, the paper's value)"""


def get_published_metrics(params: Params) -> dict[str, float]:
    """Return the paper's metrics for this watermark, loss, poison rate and trigger count."""
    metrics: dict[str, float] = {}
    for entry in _load_published_entries():
        if all(get_param(params, name) == value for name, value in entry["when"].items()):
            groups = {name: group for name, group in entry.items() if name != "when"}
            metrics |= flatten_params(groups)
    return metrics


def list_departures(params: Params) -> list[Departure]:
    """List every setting in which a run with `params` differs from the paper."""
    paper_params = load_paper_params().model_copy(update={"watermark": params.watermark})
    return [
        *_iter_watermark_departures(params),
        *_iter_data_departures(params, paper_params),
        *_iter_param_departures(params, paper_params),
    ]


def is_miniature(params: Params) -> bool:
    """Return whether the editor is one of the tiny models that ship with the project."""
    return "miniature" in PurePath(params.editor.source).parts


@cache
def _load_published_entries() -> list[dict[str, Any]]:
    return YAML(typ="safe").load(PUBLISHED_METRICS_PATH)


def _iter_watermark_departures(params: Params) -> Iterator[Departure]:
    method = params.method
    if "quality.psnr" not in get_published_metrics(params):
        yield "watermark", params.watermark, "StegaStamp, RoSteALS or VINE"
    elif method.source != TRAIN:
        if find_source_watermark(method.source):
            yield "watermark", f"a {params.watermark} from an earlier run", "the released one"
    elif not isinstance(method, StegaStampSettings):
        yield "watermark", f"a small {params.watermark}, trained here", "the released one"
    elif method.recipe == "residual" and method.training:
        recipe = f"a residual fixed at {method.training.psnr:g} dB, trained through blur and noise"
        if method.training.through_vae:
            recipe += " and the editor's VAE"
        if method.masked:
            recipe += ", and masked"
        yield "StegaStamp recipe", recipe, "a full image, trained with an image loss"


def _iter_data_departures(params: Params, paper_params: Params) -> Iterator[Departure]:
    local_names = [
        name for name in PAPER_DATA_SOURCES if list_user_files(getattr(params, name), name)
    ]
    for name in local_names:
        yield name, "your own files", PAPER_DATA_SOURCES[name]
    if "local_targets" not in local_names and params.targets[0] != paper_params.targets[0]:
        target = params.targets[0].model_dump()
        yield "targets", target.get("drawing", target.get("url")), "a cat"


def _iter_param_departures(params: Params, paper_params: Params) -> Iterator[Departure]:
    prefixes: tuple[str, ...] = EVALUATION_PARAM_PREFIXES
    if not params.trained_editor.source:
        prefixes += TRAINING_PARAM_PREFIXES
    paper_values = _flatten_with_protocol(paper_params)
    for name, value in _flatten_with_protocol(params).items():
        if name.startswith(prefixes) and value != paper_values.get(name):
            yield name, value, paper_values.get(name, "none")


def _flatten_with_protocol(params: Params) -> dict[str, Any]:
    """Flatten `params`, with the `finetune` values that their protocol puts into effect."""
    finetune = FinetuneConfig.from_params(params).settings.model_dump(exclude={"monitor"})
    return flatten_params(params.model_dump() | {"finetune": finetune})
