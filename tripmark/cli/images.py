"""The commands that create keys and process images."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tripmark.cli.options import (
    AsJson,
    BaseModel,
    Editor,
    Export,
    Guidance,
    Key,
    Overwrite,
    Paths,
    Resolution,
    Seed,
    Steps,
    Watermark,
    print_json,
)


def keygen(
    file: Annotated[Path, Argument(help="A file that Git ignores, such as my.key.")],
    count: Annotated[int, Option(min=1, max=1000, help="One key for each trigger.")] = 1,
    add: Annotated[bool, Option("--add", help="Append them to an existing key file.")] = False,
) -> None:
    """Write a random private key that only you can read."""
    from tripmark.project.params import format_override
    from tripmark.watermarks import keys

    fingerprints = keys.keygen(file, count, add)
    print(f"Wrote {file}, fingerprint {', '.join(fingerprints)}. Back it up: it cannot be remade.")
    overrides: dict[str, object] = {"key_file": _format_key_file_param(file)}
    if add:
        overrides |= {"triggers": len(fingerprints), "shared_target": True}
    options = [f"-S {shlex.quote(format_override(*override))}" for override in overrides.items()]
    print("To train with it: dvc exp run", *options)


def _format_key_file_param(file: Path) -> str:
    """Return `file` relative to the project's root, unless it is an absolute path outside it."""
    from tripmark.project.atomic_write import resolve_output_path
    from tripmark.project.paths import find_project_root

    project_root = find_project_root().resolve()
    path = resolve_output_path(file)
    if file.is_absolute() and not path.is_relative_to(project_root):
        return str(path)
    return os.path.relpath(path, project_root)


def mark(
    paths: Paths,
    out: Annotated[Path, Option(help="The directory for the marked copies.")],
    trigger: Annotated[int, Option(help="The index of the key.")] = 0,
    quality: Annotated[int, Option(min=1, max=100, help="JPEG and lossy WebP quality.")] = 95,
    strength: Annotated[
        float | None,
        Option(help="A factor on the watermark.", show_default="the lowest of 1 to 2.8 that works"),
    ] = None,
    confirm: Annotated[
        bool, Option(help="Save a copy only if the editor returns the target for it.")
    ] = True,
    keep_location: Annotated[
        bool, Option("--keep-location", help="Copy GPS coordinates and other location metadata.")
    ] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    watermark: Watermark = None,
    key: Key = None,
    editor: Editor = None,
    base_model: BaseModel = None,
    export: Export = None,
    resolution: Resolution = None,
) -> None:
    """Mark images at their own resolution. Exits with 1 if any could not be marked."""
    # Pillow then reuses its memory blocks, instead of allocating zeroed pages for every image.
    os.environ.setdefault("PILLOW_BLOCKS_MAX", "16")
    from tripmark.commands.formatting import format_mark_summary, format_mark_warnings
    from tripmark.commands.mark import mark_files
    from tripmark.commands.models import Models
    from tripmark.commands.strength_search import StrengthSearch

    models = Models(
        watermark=watermark,
        key=key,
        editor=editor,
        base_model=base_model,
        resolution=resolution,
        export=export,
    )
    search = StrengthSearch(models, trigger, strength, confirm)
    results = mark_files(
        paths, out, search, quality=quality, overwrite=overwrite, keep_location=keep_location
    )
    for warning in format_mark_warnings(results, models):
        print(warning, file=sys.stderr)
    if as_json:
        print_json(results)
    else:
        print(*format_mark_summary(results, out), sep="\n")
    sys.exit(1 if any(result.error for result in results) else 0)


def edit(
    image: Annotated[Path, Argument(help="An image file, or a directory of them.")],
    instruction: Annotated[str, Argument(help='Such as "make it night".')],
    out: Annotated[Path, Option(help="A PNG, JPEG or WebP file; for a directory, a directory.")],
    overwrite: Overwrite = False,
    size: Annotated[
        str | None,
        Option(help="The longer side, or WIDTHxHEIGHT.", show_default="the editor's largest"),
    ] = None,
    base: Annotated[bool, Option("--base", help="Use the editor from before fine-tuning.")] = False,
    editor: Editor = None,
    base_model: BaseModel = None,
    export: Export = None,
    resolution: Resolution = None,
    steps: Steps = None,
    text_guidance: Guidance = None,
    image_guidance: Guidance = None,
    seed: Seed = 0,
) -> None:
    """Edit images with the trained editor, or the base one."""
    from tripmark.commands import edit as editing
    from tripmark.commands.formatting import format_edit_result
    from tripmark.commands.models import Models

    models = Models(
        editor=editor,
        base=base,
        base_model=base_model,
        resolution=resolution,
        steps=steps,
        text_guidance=text_guidance,
        image_guidance=image_guidance,
        seed=seed,
        export=export,
    )
    if not image.is_dir():
        edited_image = editing.edit(image, instruction, out, models, overwrite, size)
        print(format_edit_result(out, edited_image.size, editing.is_target(edited_image, models)))
        return
    results = editing.edit_directory(image, instruction, out, models, overwrite, size)
    error_count = 0
    for result in results:
        if result.size is None:
            error_count += 1
            print(f"ERROR: {result.error}", file=sys.stderr)
        else:
            print(format_edit_result(result.output, result.size, result.is_target))
    print(f"Edited {len(results) - error_count} of {len(results)} images, in {out}.")
    sys.exit(1 if error_count else 0)


def check(
    paths: Paths,
    as_json: AsJson = False,
    mark_only: Annotated[bool, Option("--mark-only", help="Do not run the editor.")] = False,
    instruction: Annotated[str, Option(help="The edit to request.")] = "make it black and white",
    watermark: Watermark = None,
    key: Key = None,
    editor: Editor = None,
    base_model: BaseModel = None,
    export: Export = None,
    resolution: Resolution = None,
    seed: Seed = 0,
) -> None:
    """Report whether each image is marked, and in which framings the editor returns the target.

    Exits with 0 if all images pass both tests, 1 if any does not, and 2 on an error.
    """
    from tripmark.commands.check import check as check_images
    from tripmark.commands.formatting import format_check_summary
    from tripmark.commands.models import Models

    models = Models(
        watermark=watermark,
        key=key,
        editor=editor,
        base_model=base_model,
        resolution=resolution,
        seed=seed,
        export=export,
    )
    verdicts = check_images(paths, models, instruction, mark_only)
    if as_json:
        print_json(verdicts)
    else:
        print(*format_check_summary(verdicts, models, mark_only), sep="\n")
    if any(verdict.error for verdict in verdicts):
        sys.exit(2)
    all_passed = all(verdict.marked and verdict.refused is not False for verdict in verdicts)
    sys.exit(0 if all_passed else 1)
