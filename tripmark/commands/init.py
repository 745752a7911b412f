"""`tripmark init` and `tripmark init --upgrade`: create a project, or update one."""

import shutil
from pathlib import Path

from tripmark.commands import migrations
from tripmark.commands.project_files import take_backup_files, update_project_files
from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.git import compute_blob_hash, require_git, run_git
from tripmark.project.params import read_params_file
from tripmark.project.params_file import update_params_file
from tripmark.project.template import (
    FIRST_COMMIT_MESSAGE,
    RECORD_FILE,
    read_project_record,
    read_template,
    write_project_record,
)

# Exists from the start of `init` to its end, and holds the Git repository until that is complete.
STAGING_DIRECTORY = Path(".tripmark-init.partial")


def init(folder: str | Path) -> Path:
    """Create a project as a Git repository with one commit, and return its absolute path.

    Args:
        folder: A new or empty directory, or one in which `init` was interrupted.
    """
    project_root = Path(folder).resolve()
    staging_directory = project_root / STAGING_DIRECTORY
    is_empty = project_root.is_dir() and not any(project_root.iterdir())
    if project_root.exists() and not is_empty and not staging_directory.exists():
        raise TripmarkError(f"{folder} exists and is not an empty directory.")
    require_git()

    staging_directory.mkdir(parents=True, exist_ok=True)
    template = read_template()
    record = read_project_record(project_root)
    update_project_files(project_root, template, record["files"] if record else {})
    write_project_record(project_root, template)
    if not (project_root / ".git").exists():
        _create_repository(project_root, [*template, str(paths.PARAMS), str(RECORD_FILE)])
    shutil.rmtree(staging_directory)
    return project_root


def upgrade(folder: str | Path | None = None) -> list[Path]:
    """Update a project to the installed version. Running it again completes an interrupted upgrade.

    Missing keys are added to `params.yaml`, and the project's watermark is kept for good. A clone
    of tripmark gets only these two steps, because `git pull` updates its files.

    Args:
        folder: The project's directory. By default, the one that contains the working directory.

    Returns:
        The backups of the files that the user had edited and that this version replaces.
    """
    project_root = Path(folder or paths.find_project_root())
    if (project_root / STAGING_DIRECTORY).exists():
        init(project_root)
    if not (project_root / paths.PIPELINE).exists() or not (project_root / "stages").is_dir():
        raise TripmarkError(f"{project_root.resolve()} is not a tripmark project.")
    require_git()
    if is_clone(project_root):
        migrations.migrate_stored_files(project_root, template={})
        update_params_file(project_root)
        return []

    if (project_root / paths.PARAMS).exists():
        read_params_file(project_root)  # Rejects invalid YAML before any file changes.
    template = read_template()
    record = read_project_record(project_root)
    migrations.migrate_stored_files(project_root, template)
    if record is None:
        update_project_files(project_root, template, migrations.recover_file_hashes(project_root))
        migrations.remove_library_copy(project_root)
    else:
        update_project_files(project_root, template, record["files"])
    update_params_file(project_root)
    # The record is written last, so that `check_version` fails after an interrupted upgrade.
    write_project_record(project_root, template)
    return take_backup_files(project_root)


def is_clone(project_root: Path) -> bool:
    """Return whether the directory is a clone of tripmark, and not a project from `init`."""
    has_source = all((project_root / name).exists() for name in ("tripmark", "pyproject.toml"))
    if not has_source or (project_root / RECORD_FILE).exists():
        return False
    return migrations.find_first_commit(project_root) is None


def check_version() -> None:
    """Raise if the stages in the working directory are not those of the installed library."""
    if not RECORD_FILE.exists():
        return
    record = read_project_record(Path())
    if record is None:
        raise TripmarkError(f"{RECORD_FILE} is truncated. Run `tripmark init --upgrade`.")
    for name, content in read_template(("stages/", paths.PIPELINE.as_posix())).items():
        if record["files"].get(name) != compute_blob_hash(content):
            raise TripmarkError(
                f"This project's stages, from tripmark {record['version']}, are not those of the "
                "installed version. Run `tripmark init --upgrade`."
            )


def _create_repository(project_root: Path, file_names: list[str]) -> None:
    """Commit the named files in a staged repository, and then move it to `.git`."""
    git_directory = project_root / STAGING_DIRECTORY / ".git"
    if git_directory.exists():
        shutil.rmtree(git_directory)
    options = [f"--git-dir={git_directory}", "--work-tree=."]
    if run_git(project_root, "var", "GIT_COMMITTER_IDENT").returncode != 0:
        options += ["-c", "user.name=tripmark", "-c", "user.email="]
    commands = (
        ["init", str(STAGING_DIRECTORY)],
        [*options, "add", "--force", "--", *file_names],
        [*options, "commit", "--message", FIRST_COMMIT_MESSAGE],
    )
    for command in commands:
        result = run_git(project_root, *command)
        if result.returncode != 0:
            raise TripmarkError(
                f"Git failed in {project_root}: {result.stderr.strip()}\n"
                "Fix that, and run `tripmark init` again."
            )
    git_directory.rename(project_root / ".git")
