"""`tripmark fetch`: download what the pipeline needs, so that it can then run offline."""

from collections.abc import Callable
from contextlib import chdir

from tripmark.backdoor.targets import select_targets
from tripmark.data.downloads import download
from tripmark.data.pair_sources import open_pairs
from tripmark.data.pairs import fetch_pairs
from tripmark.data.photos import HeldOutPhotoIndex, fetch_photos
from tripmark.editors.families import fetch_editor
from tripmark.editors.sources import locate_trained_editor
from tripmark.errors import TripmarkError
from tripmark.evaluation.quality import fetch_lpips
from tripmark.evaluation.utility import fetch_clip
from tripmark.project import paths
from tripmark.project.params import (
    ParamOverrides,
    add_profile_prefix,
    read_params_file,
    set_params,
    validate_params,
)
from tripmark.project.schema import GENERATED, TRAIN, DownloadedTarget, Params
from tripmark.project.user_files import list_user_files
from tripmark.watermarks.custom import Custom
from tripmark.watermarks.phases import count_required_photos
from tripmark.watermarks.rosteals import fetch_released_rosteals
from tripmark.watermarks.storage import find_source_watermark
from tripmark.watermarks.vine import fetch_released_vine


def fetch(overrides: ParamOverrides | None = None) -> None:
    """Download every model and data set that the project's params name. No GPU is needed.

    Files go to the caches in TRIPMARK_CACHE, HF_HOME and TORCH_HOME. Cached files are not
    downloaded again, and the project is not changed.

    Args:
        overrides: Values by dotted name that replace those in `params.yaml` for this call, such as
            `{"profile": "paper"}`.

    Raises:
        TripmarkError: After all sources were tried, with a line for each one that failed.
    """
    fetch_functions: dict[str, Callable[[Params], None]] = {
        "targets": _fetch_targets,
        "editor": _fetch_base_editor,
        "trained_editor": _fetch_trained_editor,
        "watermark": _fetch_watermark,
        "clip": _fetch_clip,
        "lpips": _fetch_lpips,
        "photos": _fetch_photos,
        "pairs": _fetch_pairs,
    }
    params = _load_params(overrides or {})
    errors = []
    with chdir(paths.find_project_root()):  # Relative sources are resolved as in a stage.
        for name, fetch_source in fetch_functions.items():
            try:
                fetch_source(params)
            except TripmarkError as error:
                errors.append(f"{name}: {error}")
    if errors:
        raise TripmarkError("\n".join(["Some downloads failed.", *errors]))


def _load_params(overrides: ParamOverrides) -> Params:
    content = read_params_file()
    profile = overrides.get("profile") or validate_params(content).profile
    return validate_params(set_params(content, add_profile_prefix(profile, overrides)))


def _fetch_targets(params: Params) -> None:
    for target in select_targets(params.targets, params.local_targets, params.target_count):
        if isinstance(target, DownloadedTarget):
            download(target.url, target.sha256)


def _fetch_base_editor(params: Params) -> None:
    fetch_editor(params.editor.source, params.editor.revision)


def _fetch_trained_editor(params: Params) -> None:
    if params.trained_editor.source:
        # Locating it downloads an adapter or a single file. Its base pipeline remains.
        pipeline = locate_trained_editor(params).pipeline
        fetch_editor(pipeline.source, pipeline.revision)


def _fetch_watermark(params: Params) -> None:
    source = params.method.source
    if source == TRAIN or find_source_watermark(source):
        return
    if params.watermark == "rosteals":
        fetch_released_rosteals(source)
    elif params.watermark == "vine":
        fetch_released_vine(source, params.watermarks.vine.prompt_encoder)
    elif params.watermark == "custom":
        # A user's class, such as TrustMark, downloads its own weights when it is constructed.
        Custom(source, params.watermarks.custom.options)


def _fetch_clip(params: Params) -> None:
    fetch_clip(params.clip)


def _fetch_lpips(params: Params) -> None:
    if params.download_lpips:
        fetch_lpips()


def _fetch_photos(params: Params) -> None:
    if params.method.source == TRAIN:
        fetch_photos(
            params.photos.source,
            count=count_required_photos(params),
            local=params.local_photos,
            seed=params.data_seed,
        )


def _fetch_pairs(params: Params) -> None:
    if params.pairs.source == GENERATED or list_user_files(params.local_pairs, "local_pairs"):
        return
    seed = params.data_seed
    sources = open_pairs(params.pairs, params.local_pairs, params.columns, params.size, seed)
    held_out = HeldOutPhotoIndex(params.test_photos, params.size, seed)
    fetch_pairs(sources, params.pairs, held_out, seed)
