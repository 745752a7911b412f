"""A pipeline's first stage: it validates the project, and writes each later stage's digest."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tripmark.commands.init import check_version
from tripmark.editors.families import get_pipeline_class_name
from tripmark.editors.sources import locate_trained_editor
from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.digests import (
    EditorDependencies,
    compute_stage_digests,
    get_digest_path,
    hash_directory,
    load_stage_definitions,
)
from tripmark.project.dvc_files import StageDefinition, load_recorded_stages
from tripmark.project.hashing import HashCache
from tripmark.project.params import load_project_params
from tripmark.project.private_inputs import check_private_inputs, create_flag_files
from tripmark.project.schema import Params
from tripmark.project.stale_stages import find_stale_stages
from tripmark.project.tracker_settings import get_tracker_name
from tripmark.watermarks.keys import select_keys
from tripmark.watermarks.preflight import (
    check_source_watermark,
    disable_marked_image_push,
    format_reuse_advice,
    keep_legacy_watermark,
)


def plan_pipeline(pipeline: Path) -> set[str]:
    """Plan the stages of the file `pipeline`, and return the names of those that will run.

    Raises:
        TripmarkError: If a param, an input, an extension or the machine would make a stage fail.
    """
    legacy_bundle = keep_legacy_watermark(paths.get_workspace_root())
    check_version()
    params = load_project_params()
    get_tracker_name()
    recorded_stages = load_recorded_stages(paths.LOCK_FILE)
    check_private_inputs(params, recorded_stages)
    check_source_watermark(params)
    select_keys(params)
    _reject_output_as_editor(params)

    stages = load_stage_definitions(pipeline)
    digests = compute_stage_digests(stages.values(), params, inspect_editors(stages, params))
    plan_files = {get_digest_path(name): digest for name, digest in digests.items()}
    if pipeline == paths.PIPELINE:
        plan_files |= create_flag_files(params)
    else:
        recorded_stages = load_recorded_stages(pipeline.with_suffix(".lock"))

    stale_names = find_stale_stages(stages, params, plan_files, recorded_stages)
    if stale_names:
        from tripmark.commands.preflight import run_preflight_checks  # Slow to import.

        run_preflight_checks(params, stale_names)
    if "watermark" in stale_names:
        if legacy_bundle:
            print(f"The watermark that an earlier version trained is kept in {legacy_bundle}.")
        _print_notice(format_reuse_advice(params))
    _print_notice(disable_marked_image_push(pipeline, params))

    with AtomicWriter() as writer:
        for path, text in plan_files.items():
            writer.create_temporary_path(path).write_bytes(text.encode())
    return stale_names


def _print_notice(notice: str | None) -> None:
    if notice:
        print(notice)


def _reject_output_as_editor(params: Params) -> None:
    outputs = (paths.EDITOR.resolve(), paths.FINETUNED.resolve())
    sources = {
        "editor.source": params.editor.source,
        "trained_editor.source": params.trained_editor.source,
        "trained_editor.base": params.trained_editor.base,
    }
    for name, source in sources.items():
        if source and any(Path(source).resolve().is_relative_to(output) for output in outputs):
            raise TripmarkError(f"{name}: {source} is an output of the pipeline. Use a copy of it.")


def inspect_editors(
    stages: Mapping[str, StageDefinition], params: Params
) -> dict[str, EditorDependencies]:
    """Return, by stage name, the editor families that it loads and its adapter's base."""
    get_family = cache(get_pipeline_class_name)
    base_editor = params.editor
    # The pipeline that models/finetuned is a copy of, or an adapter for.
    if params.trained_editor.source:
        location = locate_trained_editor(params)
        trained_pipeline = location.pipeline
        needs_base = location.adapter is not None or location.checkpoint is not None
    else:
        trained_pipeline = base_editor
        needs_base = params.finetune.lora_rank > 0
    base_files = {}
    if needs_base:
        with HashCache() as hash_cache:
            base_files = hash_directory(Path(trained_pipeline.source), "base", hash_cache)

    editors = {}
    for name, stage in stages.items():
        sources = [base_editor] if "editor" in stage.param_names else []
        if stage.uses_trained_editor:
            sources.append(trained_pipeline)
        editors[name] = EditorDependencies(
            families=sorted({get_family(source.source, source.revision) for source in sources}),
            base_files=base_files if stage.uses_trained_editor else {},
        )
    return editors
