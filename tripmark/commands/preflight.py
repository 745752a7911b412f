"""The checks that `plan` runs for stale stages alone: they may need torch, a GPU or the network."""

from collections.abc import Set
from pathlib import Path
from pkgutil import resolve_name

from tripmark.backdoor.targets import make_target, select_targets
from tripmark.commands.extension_checks import check_custom_watermark, check_extensions
from tripmark.data.pair_sources import open_pairs
from tripmark.editors.families import (
    check_base_editor,
    check_trained_editor,
    get_pipeline_class_name,
)
from tripmark.errors import TripmarkError
from tripmark.project.environment import GIB, require_disk, require_gpu
from tripmark.project.schema import TRAIN, ClipSettings, Params
from tripmark.project.user_files import list_user_files
from tripmark.studies.disk import estimate_run_bytes
from tripmark.watermarks.storage import find_source_watermark, read_method_name

# The stages that need the GPU and the disk space that `needs` states.
RESOURCE_INTENSIVE_STAGES = {"watermark", "precompute", "finetune", "generate", "stress"}
# A family's `least_side` where it exceeds the minimum of `resolution`. Importing a family is slow.
MIN_RESOLUTIONS = {"Flux2KleinPipeline": 64}


def run_preflight_checks(params: Params, stale_names: Set[str]) -> None:
    """Raise `TripmarkError` for a setting at which one of the stages `stale_names` would fail."""
    if "sample" in stale_names:
        open_pairs(
            params.pairs,
            params.local_pairs,
            params.columns,
            params.size,
            params.data_seed,
            params.table_encoding,
        )
    if "stress" in stale_names:
        for directory in params.stress.other_watermarks:
            read_method_name(Path(directory))
    if stale_names & RESOURCE_INTENSIVE_STAGES:
        _check_resolution(params)
        _check_resources(params)
        check_base_editor(params.editor)  # After the resources, since it may download the editor.
        if params.trained_editor.source:
            check_trained_editor(params)
    if "keys" in stale_names:
        for source in select_targets(params.targets, params.local_targets, params.target_count):
            make_target(source, params.size, params.threshold)
    if "watermark" in stale_names:
        _check_watermark(params)
    if "utility" in stale_names:
        _check_clip(params.clip)
    check_extensions(params, stale_names)


def _check_resolution(params: Params) -> None:
    family = get_pipeline_class_name(params.editor.source, params.editor.revision)
    min_resolution = MIN_RESOLUTIONS.get(family, 0)
    if params.resolution < min_resolution:
        raise TripmarkError(
            f"resolution is {params.resolution}, but the editor {params.editor.source} needs at "
            f"least {min_resolution}."
        )


def _check_resources(params: Params) -> None:
    disk_gib = params.needs.disk_gib
    if disk_gib is None:
        disk_gib = estimate_run_bytes(params) / GIB
    print(f"This run needs about {disk_gib:.1f} GiB of disk.")
    require_disk(disk_gib)
    if params.needs.gpu:
        require_gpu(0 if params.trained_editor.source else params.needs.gpu_gib)


def _check_watermark(params: Params) -> None:
    """Load local released weights or a custom watermark, as the `watermark` stage will."""
    source = params.method.source
    if source == TRAIN or params.watermark == "patch" or find_source_watermark(source):
        return
    if params.watermark == "custom":
        check_custom_watermark(params)
        return
    if params.watermark == "stegastamp":  # Its released weights cannot be downloaded.
        list_user_files(source, "watermarks.stegastamp.source")
    if Path(source).exists():
        from tripmark.watermarks.methods import METHODS  # Imports torch.

        resolve_name(METHODS[params.watermark]).from_settings(params.method, params.resolution)


def _check_clip(clip: ClipSettings) -> None:
    scheme, _, directory = clip.name.partition(":")
    if scheme == "local-dir" and not Path(directory, "open_clip_config.json").exists():
        raise TripmarkError(f"clip.name: {directory} holds no open_clip_config.json.")
    if scheme in ("local-dir", "hf-hub"):
        return

    import open_clip  # Slow to import.

    model_name = clip.name.replace("/", "-")
    if open_clip.get_model_config(model_name) is None:
        raise TripmarkError(f"clip.name: open_clip has no model {clip.name}.")
    pretrained = clip.pretrained or ""
    if not open_clip.get_pretrained_cfg(model_name, pretrained) and not Path(pretrained).is_file():
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(model_name))
        raise TripmarkError(f"clip.pretrained={pretrained}: expected a file, or one of: {tags}.")
