"""The commands that create and configure a project."""

import shlex
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def init(
    directory: Annotated[
        Path | None, Argument(help="A new or empty directory, or the project to upgrade.")
    ] = None,
    upgrade: Annotated[
        bool,
        Option("--upgrade", help="Update a project's files, and add missing keys to params.yaml."),
    ] = False,
) -> None:
    """Create a working project, with Git and DVC set up."""
    if upgrade:
        _upgrade_project(directory)
        return
    from tripmark.commands import init

    project_root = init.init(directory or ".")
    print(f"Created {project_root}. Go there and run `dvc repro`.")


def _upgrade_project(directory: Path | None) -> None:
    from tripmark.commands import init
    from tripmark.commands.project_files import list_uncommitted_files
    from tripmark.project.paths import find_project_root
    from tripmark.project.template import read_template

    project_root = directory or find_project_root()
    for backup in init.upgrade(project_root):
        print(f"This version replaces a file that you had edited. Your copy is now {backup}.")
    if init.is_clone(project_root):
        print("params.yaml has every key. This is a clone: update its other files with `git pull`.")
        return
    print(f"The project is at tripmark {version('tripmark')}.")
    file_names = list_uncommitted_files(project_root, read_template())
    if file_names:
        git = ["git"] if project_root == Path() else ["git", "-C", str(project_root)]
        print(f"To stage its changes:\n{shlex.join([*git, 'add', '--', *file_names])}")


def preset(
    names: Annotated[
        list[str] | None,
        Argument(help="A preset, or an editor and a recipe: klein hardened. Omit to list them."),
    ] = None,
) -> None:
    """Write the values of presets into both profiles of params.yaml."""
    from tripmark.project.presets import apply_preset, list_presets

    if not names:
        for name, description in list_presets().items():
            print(f"{name:<10}{description}")
        return
    changes = apply_preset(*names)
    for name, (old_value, new_value) in changes.items():
        print(f"{name}: {old_value} -> {new_value}")
    if not changes:
        print(f"params.yaml already has the values of {' '.join(names)}.")
