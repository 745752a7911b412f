"""The steps of `tripmark init --upgrade` that only a project from an earlier version needs.

Each step can be repeated, so a second upgrade completes an interrupted one. Keys, watermarks,
editors and exports need no migration, because their format has not changed.
"""

import shutil
from pathlib import Path

from ruamel.yaml import YAML

from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.git import run_git
from tripmark.project.template import FIRST_COMMIT_MESSAGE, list_file_names
from tripmark.watermarks.keys import read_fingerprints
from tripmark.watermarks.preflight import keep_legacy_watermark

LIBRARY_COPY = "tripmark"  # Version 0.1 copied the library into each project.
TEMPLATE_PREFIXES_0_1 = (
    f"{LIBRARY_COPY}/",
    "stages/",
    "docs/",
    "dvc.yaml",
    ".gitignore",
    "README.md",
)
# By lock file, the stages whose outputs hold the watermark's weights or marked images.
KEY_REVEALING_STAGES = {
    paths.LOCK_FILE: ("watermark", "precompute", "generate", "stress", "report"),
    paths.AUDIT_PIPELINE.with_name(paths.LOCK_FILE.name): ("inputs", "scan", "page"),
}


def migrate_stored_files(project_root: Path, template: dict[str, bytes]) -> None:
    """Run the migrations that precede the update of the project's template files."""
    # Before 0.4, nothing recorded whether a watermark had marked a photo.
    if keep_legacy_watermark(project_root):
        _remove_private_lock_entries(project_root)
    _restore_truncated_models(project_root, template)
    # Version 0.1 let Git track this image, which can show the user's photos.
    run_git(project_root, "rm", "--cached", "--quiet", "--ignore-unmatch", paths.GRID.as_posix())


def find_first_commit(project_root: Path) -> str | None:
    """Return the hash of the commit that `tripmark init` made, if the history has it."""
    pattern = f"--grep=^{FIRST_COMMIT_MESSAGE}$"
    result = run_git(project_root, "log", "--max-parents=0", "-n1", "--format=%H", pattern)
    return result.stdout.strip() or None


def recover_file_hashes(project_root: Path) -> dict[str, str]:
    """Return the blob hashes of the files that tripmark wrote, for a project without a record.

    Version 0.1 wrote no record, but the first commit holds the files as it wrote them. A file that
    the user added to the library copy gets an empty hash, so that it counts as edited.
    """
    hashes = dict.fromkeys(list_file_names(project_root, LIBRARY_COPY), "")
    first_commit = find_first_commit(project_root)
    if first_commit is not None:
        for line in run_git(project_root, "ls-tree", "-r", first_commit).stdout.splitlines():
            object_description, _, name = line.partition("\t")
            if name.startswith(TEMPLATE_PREFIXES_0_1):
                hashes[name] = object_description.split()[2]
    return hashes


def remove_library_copy(project_root: Path) -> None:
    """Delete what is left of the copy, which stages would import instead of the installed one."""
    if (project_root / LIBRARY_COPY).exists():
        shutil.rmtree(project_root / LIBRARY_COPY)


def _remove_private_lock_entries(project_root: Path) -> None:
    """Remove from each `dvc.lock` the outputs that would let `dvc push` leak a private key.

    The files stay in the workspace. The first run after the upgrade repeats these stages anyway.
    """
    if not read_fingerprints(project_root / paths.KEYS):
        return
    yaml = YAML()
    for relative_path, stage_names in KEY_REVEALING_STAGES.items():
        lock_file = project_root / relative_path
        if not lock_file.exists():
            continue
        lock = yaml.load(lock_file)
        for stage_name in stage_names:
            lock["stages"].pop(stage_name, None)
        with AtomicWriter() as writer:
            yaml.dump(lock, writer.create_temporary_path(lock_file))


def _restore_truncated_models(project_root: Path, template: dict[str, bytes]) -> None:
    """Restore the model files that an interrupted upgrade to 0.2 or 0.3 left truncated."""
    with AtomicWriter() as writer:
        for name, content in template.items():
            path = project_root / name
            if name.startswith("models/") and path.is_file():
                is_shorter = path.stat().st_size < len(content)
                if is_shorter and content.startswith(path.read_bytes()):
                    writer.create_temporary_path(path).write_bytes(content)
