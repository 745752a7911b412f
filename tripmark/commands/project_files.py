"""Bring a project's files up to date with the template, without losing the user's edits."""

from itertools import count
from pathlib import Path
from typing import TypeVar

from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.git import compute_blob_hash, run_git
from tripmark.project.params_file import format_default_params_file
from tripmark.project.template import RECORD_FILE, list_file_names
from tripmark.watermarks.keys import read_fingerprints
from tripmark.watermarks.preflight import PUSH_DISABLED, PUSH_ENABLED

# Files with these prefixes are created if they are missing, and never replaced or deleted.
USER_PREFIXES = ("params.yaml", "custom/", "data/", "models/", ".dvc")
# A deleted file with one of these prefixes is one that an earlier template had.
OBSOLETE_PREFIXES = ("docs/", "stages/", "tripmark/")
BACKUP_PREFIX = "before-upgrade-"
UNREPORTED_MARKER = ".unreported"  # In a backup directory, until its upgrade has finished.
GITIGNORE = ".gitignore"
PIPELINE_NAMES = (paths.PIPELINE.as_posix(), paths.AUDIT_PIPELINE.as_posix())

T = TypeVar("T")


def update_project_files(
    project_root: Path, template: dict[str, bytes], recorded_hashes: dict[str, str]
) -> None:
    """Write the files that `template` changes, and delete those that it no longer has.

    Each file is replaced atomically, and an edited one is first copied to a backup directory.

    Args:
        project_root: The project's directory.
        template: The content of each file, by POSIX name.
        recorded_hashes: The blob hash of each file as tripmark last wrote it.
    """
    template = _add_audit_pipeline(project_root, template)
    recorded_hashes = _add_audit_pipeline(project_root, recorded_hashes)
    new_contents, edited_names = _plan_changes(project_root, template, recorded_hashes)
    if _needs_push_disabled(project_root):
        for name in new_contents.keys() & PIPELINE_NAMES:
            new_contents[name] = template[name].replace(PUSH_ENABLED, PUSH_DISABLED)
    if not (project_root / paths.PARAMS).exists():
        new_contents[paths.PARAMS.as_posix()] = format_default_params_file().encode()

    _copy_to_backup(project_root, edited_names)
    with AtomicWriter() as writer:
        for name, content in new_contents.items():
            if content is not None:
                writer.create_temporary_path(project_root / name).write_bytes(content)
    for name, content in new_contents.items():
        if content is None:
            (project_root / name).unlink()


def take_backup_files(project_root: Path) -> list[Path]:
    """Return the backups that this upgrade and any interrupted ones made, and only once."""
    files = []
    for directory in _list_unreported_backups(project_root):
        names = set(list_file_names(directory, ".")) - {UNREPORTED_MARKER}
        files += [directory / name for name in sorted(names)]
        (directory / UNREPORTED_MARKER).unlink()
    return files


def list_uncommitted_files(project_root: Path, template: dict[str, bytes]) -> list[str]:
    """Return the names of the files that an upgrade has changed and that Git has not staged.

    No other file of the user's is included, since it may be an original photo.
    """
    template = _add_audit_pipeline(project_root, template)
    merged_names = (GITIGNORE, paths.PARAMS.as_posix(), RECORD_FILE.as_posix())
    options = ("-z", "--modified", "--others", "--exclude-standard")
    names = []
    for name in run_git(project_root, "ls-files", *options).stdout.split("\0"):
        if name in template:
            is_upgraded = _read_project_file(project_root, name) == template[name]
        else:
            is_upgraded = name.startswith(OBSOLETE_PREFIXES) and not (project_root / name).exists()
        if is_upgraded or name in merged_names:
            names.append(name)
    return sorted(set(names))


def _plan_changes(
    project_root: Path, template: dict[str, bytes], recorded_hashes: dict[str, str]
) -> tuple[dict[str, bytes | None], list[str]]:
    """Return the new content of each file to change (None to delete it), and those to back up."""
    new_contents = {}
    edited_names = []
    for name in sorted(template.keys() | recorded_hashes.keys()):
        old_content = _read_project_file(project_root, name)
        new_content = template.get(name)
        if old_content == new_content:
            continue
        if new_content is not None and compute_blob_hash(new_content) == recorded_hashes.get(name):
            continue  # This version does not change the file, so the user's edit stays.
        if old_content is not None and name.startswith(USER_PREFIXES):
            continue
        if old_content is not None and compute_blob_hash(old_content) != recorded_hashes.get(name):
            if name == "README.md":
                continue
            if name == GITIGNORE:
                new_content = _append_missing_lines(old_content, template[name])
            else:
                edited_names.append(name)
        new_contents[name] = new_content
    return new_contents, edited_names


def _read_project_file(project_root: Path, name: str) -> bytes | None:
    """Return the file's content without the change that `plan` makes to it, or None."""
    if not (project_root / name).exists():
        return None
    content = (project_root / name).read_bytes()
    return content.replace(PUSH_DISABLED, PUSH_ENABLED) if name in PIPELINE_NAMES else content


def _needs_push_disabled(project_root: Path) -> bool:
    """Return whether the project's outputs may hold images that are marked with a private key."""
    pipeline_file = project_root / paths.PIPELINE
    if pipeline_file.exists() and PUSH_DISABLED in pipeline_file.read_bytes():
        return True
    keys_file = project_root / paths.KEYS
    return keys_file.exists() and bool(read_fingerprints(keys_file))


def _add_audit_pipeline(project_root: Path, files: dict[str, T]) -> dict[str, T]:
    """Add the copy of the audit's pipeline that `tripmark audit` makes, if the project has it."""
    template_name = paths.AUDIT_TEMPLATE.as_posix()
    if template_name in files and (project_root / paths.AUDIT_PIPELINE).exists():
        return files | {paths.AUDIT_PIPELINE.as_posix(): files[template_name]}
    return files


def _append_missing_lines(content: bytes, template_content: bytes) -> bytes:
    existing_lines = set(content.splitlines())
    missing_lines = [line for line in template_content.splitlines() if line not in existing_lines]
    return b"\n".join([content.rstrip(), *filter(None, missing_lines), b""])


def _copy_to_backup(project_root: Path, names: list[str]) -> None:
    """Copy the named files to a new backup directory, unless an interrupted upgrade has done so."""
    contents = {name: (project_root / name).read_bytes() for name in names}
    for directory in _list_unreported_backups(project_root):
        for name in list_file_names(directory, "."):
            if contents.get(name) == (directory / name).read_bytes():
                del contents[name]
    if not contents:
        return

    candidates = (project_root / f"{BACKUP_PREFIX}{index}" for index in count(1))
    backup_directory = next(path for path in candidates if not path.exists())
    contents[UNREPORTED_MARKER] = b""
    with AtomicWriter(overwrite=False) as writer:
        temporary_directory = writer.create_temporary_path(backup_directory)
        for name, content in contents.items():
            (temporary_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary_directory / name).write_bytes(content)


def _list_unreported_backups(project_root: Path) -> list[Path]:
    markers = project_root.glob(f"{BACKUP_PREFIX}*/{UNREPORTED_MARKER}")
    return sorted(marker.parent for marker in markers)
