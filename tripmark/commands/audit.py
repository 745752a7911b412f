"""`tripmark audit`, which runs a separate DVC pipeline, and `tripmark audit scan`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from tripmark.commands.inputs import Paths, find_images
from tripmark.commands.models import Models
from tripmark.data.synthetic import generate_pair
from tripmark.errors import TripmarkError
from tripmark.images.decode import read_8bit_image
from tripmark.images.pixels import resize_image
from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter, resolve_output_path
from tripmark.project.environment import start_dvc
from tripmark.project.params import load_project_params
from tripmark.watermarks.preflight import PUSH_DISABLED, PUSH_ENABLED

if TYPE_CHECKING:
    from tripmark.audit.scan import ScanResult


def audit() -> Path:
    """Run the audit, after training the editor if necessary, and return the path of its page."""
    load_project_params()  # Reject invalid params before anything is written.
    project_root = paths.find_project_root()
    _write_audit_pipeline(project_root)
    exit_status = start_dvc(["repro", str(paths.AUDIT_PIPELINE)], {}, cwd=project_root).wait()
    if exit_status:
        raise TripmarkError(f"The audit failed: `dvc repro` exited with status {exit_status}.")
    return project_root / paths.AUDIT / "index.html"


def _write_audit_pipeline(project_root: Path) -> None:
    """Copy the template, but keep `push: false`: the run may fail before `plan` sets it again."""
    pipeline_file = project_root / paths.AUDIT_PIPELINE
    content = (project_root / paths.AUDIT_TEMPLATE).read_bytes()
    if pipeline_file.exists() and PUSH_DISABLED in pipeline_file.read_bytes():
        content = content.replace(PUSH_ENABLED, PUSH_DISABLED)
    with AtomicWriter() as writer:
        writer.create_temporary_path(pipeline_file).write_bytes(content)


def scan(
    models: Models, out: str | Path, images: Paths | None = None, starts: int = 4
) -> "ScanResult":
    """Scan an editor for a backdoor, and save the image that its edits collapse to.

    Args:
        models: Supplies the editor, the image size and the seed.
        out: The PNG file to create. It must not exist.
        images: Files or directories with at least 12 photos. By default, images are generated.
        starts: The number of searches, each from a random perturbation. At least 1.

    Returns:
        The `score` in [0, 1], and the saved image as `picture`.
    """
    from tripmark.audit.scan import MAX_IMAGE_COUNT, scan_editor  # diffusers is slow to import.

    output_path = resolve_output_path(out)
    if output_path.suffix.lower() != ".png" or os.path.lexists(output_path):
        raise TripmarkError(f"--out {out}: expected a PNG file that does not exist yet.")
    if starts < 1:
        raise TripmarkError(f"--starts {starts}: expected at least 1.")

    photo_paths = list(find_images(images))[:MAX_IMAGE_COUNT] if images else []
    image_count = len(photo_paths) or MAX_IMAGE_COUNT
    size = models.editor_size
    pairs = [generate_pair(size, models.seed, row_id) for row_id in range(image_count)]
    if photo_paths:
        inputs = [resize_image(read_8bit_image(path), size) for path in photo_paths]
    else:
        inputs = [pair["original_image"] for pair in pairs]

    result = scan_editor(
        editor=models.batch_editor.editor,
        images=np.stack(inputs),
        instructions=[pair["edit_prompt"] for pair in pairs],
        start_count=starts,
        seed=models.seed,
    )
    with AtomicWriter(concurrent=True, overwrite=False) as writer:
        Image.fromarray(result.picture).save(writer.create_temporary_path(output_path), "PNG")
    return result
