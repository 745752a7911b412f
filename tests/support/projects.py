"""Creating projects, and running commands in them as a user would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

from tests.support.data import ROOT, make_params_file
from tripmark.project.params import merge_params, set_params

PROJECT_FILES = ("dvc.yaml", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/.gitignore")


def start_process(project, *command):
    """Start `command` in its own process group, with stderr merged into the stdout pipe."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.Popen(
        command,
        cwd=project,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def run_process(project, *command):
    """Run `command`, and return its exit status and output."""
    with start_process(project, *command) as process:
        output, _ = process.communicate()
    return process.returncode, output


def run_checked(project, *command):
    """Run `command`, assert that it succeeds, and return its output."""
    status, output = run_process(project, *command)
    assert status == 0, output
    return output


def set_git_identity(project):
    run_checked(project, "git", "config", "user.name", "tests")
    run_checked(project, "git", "config", "user.email", "tests@example.invalid")


def commit_all(project):
    run_checked(project, "git", "add", ".")
    run_checked(project, "git", "commit", "--message", "Snapshot")


def create_project(project, directories=(), changes=None):
    """Create a Git repository with DVC's files, the params, and copies of `directories`."""
    for directory in directories:
        shutil.copytree(ROOT / directory, project / directory)
    (project / ".dvc").mkdir()
    for file in PROJECT_FILES:
        shutil.copy(ROOT / file, project / file)
    YAML().dump(make_params_file(changes), project / "params.yaml")
    run_checked(project, "git", "init")
    set_git_identity(project)
    commit_all(project)


def change_params(project, changes):
    """Apply `changes`, by their full dotted names, to the project's params.yaml."""
    file = Path(project, "params.yaml")
    yaml = YAML(typ="safe")
    yaml.dump(set_params(yaml.load(file), changes), file)


def write_examples(project):
    """Save the files that docs/extending.md shows, and return the params that it shows."""
    page = (ROOT / "docs/extending.md").read_text()
    for code, name in re.findall(r"```python\n(# (custom/\w+\.py)\n.*?)```", page, re.S):
        (project / name).write_text(code)
    params = {}
    for block in re.findall(r"```yaml\n(.*?)```", page, re.S):
        params = merge_params(params, YAML(typ="safe").load(block))
    return params
