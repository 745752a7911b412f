"""`tripmark init` and its upgrade, with a small template in the layout of an installed wheel."""

import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from importlib.metadata import version
from itertools import count
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tripmark.cli import app
from tripmark.commands.init import check_version, init, upgrade
from tripmark.errors import TripmarkError
from tripmark.project.params import load_default_params, read_params_file
from tripmark.watermarks.preflight import PUSH_DISABLED, PUSH_ENABLED

OLD_TEMPLATE = {
    ".gitignore": b"*.partial\n*.partial.*\n",
    "dvc.yaml": b"# Old\n" + PUSH_ENABLED,
    "stages/changed.py": b"old",
    "stages/unchanged.py": b"same",
    "stages/audit/pipeline.yaml": b"old",
    "docs/obsolete.md": b"old",
}
NEW_TEMPLATE = {
    ".gitignore": b"*.partial\n*.partial.*\n/new-output\n",
    "dvc.yaml": b"# New\n" + PUSH_ENABLED,
    "stages/changed.py": b"new",
    "stages/unchanged.py": b"same",
    "stages/audit/pipeline.yaml": b"new",
    "models/miniature/new.safetensors": bytes(range(256)) * 400,
}
WEIGHTS_NAME = "models/miniature/new.safetensors"
FILE_SYSTEM_EVENTS = {"os.link", "os.remove", "os.rename", "os.rmdir", "subprocess.Popen"}


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def read_files(directory):
    """Return the content of every file outside `directory/.git`, by name."""
    files = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*")}
    return {
        name: path.read_bytes()
        for name, path in files.items()
        if path.is_file() and not name.startswith(".git/")
    }


def run_git(directory, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=directory, text=True)


def run_in_child(prepare, function, *arguments):
    """Call `prepare` and then `function` in a forked process. Return whether it succeeded."""
    process_id = os.fork()
    if process_id == 0:
        try:
            prepare()
            function(*arguments)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(process_id, 0)[1] == 0


def kill_before_event(event_index):
    """Return a function that makes the process die before that file system operation."""
    event_indices = count()

    def handle_event(event, _):
        if event in FILE_SYSTEM_EVENTS and next(event_indices) == event_index:
            os._exit(1)

    return lambda: sys.addaudithook(handle_event)


def set_file_size_limit(byte_count, signal_handler):
    """Return a function after which a longer write kills the process or, with SIG_IGN, fails."""

    def prepare():
        signal.signal(signal.SIGXFSZ, signal_handler)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, byte_count))

    return prepare


def iter_interrupted_copies(source, function):
    """Yield one copy of the directory `source` for each way in which `function` is interrupted."""
    copies = (
        shutil.copytree(source, source.with_name(f"interrupted-{index}")) for index in count()
    )
    for byte_count in (0, 2000, 50_000):
        for signal_handler in (signal.SIG_DFL, signal.SIG_IGN):
            directory = next(copies)
            prepare = set_file_size_limit(byte_count, signal_handler)
            assert not run_in_child(prepare, function, directory)
            yield directory
    for event_index, directory in enumerate(copies):
        if run_in_child(kill_before_event(event_index), function, directory):
            return
        yield directory


@pytest.fixture
def install_template(tmp_path, monkeypatch):
    def install(contents):
        shutil.rmtree(tmp_path / "package", ignore_errors=True)
        write_files(tmp_path / "package/template", contents)

    monkeypatch.setattr("tripmark.project.template.PACKAGE_DIRECTORY", tmp_path / "package")
    install(NEW_TEMPLATE)
    return install


@pytest.fixture
def old_project(tmp_path, install_template, monkeypatch):
    install_template(OLD_TEMPLATE)
    project = init(tmp_path / "project")
    install_template(NEW_TEMPLATE)
    monkeypatch.chdir(project)
    return project


def test_init_commits_template_params_and_record(tmp_path, install_template):
    project = init(tmp_path / "project")
    expected_names = {*NEW_TEMPLATE, "README.md", "params.yaml", ".tripmark.json"}
    assert read_files(project).keys() == expected_names
    assert set(run_git(project, "ls-tree", "-r", "--name-only", "HEAD").split()) == expected_names
    assert run_git(project, "status", "--porcelain") == ""
    assert read_params_file(project) == load_default_params()
    assert json.loads((project / ".tripmark.json").read_text())["version"] == version("tripmark")


@pytest.mark.parametrize("name", ["used", "missing/../used", "used/README.md"])
def test_init_rejects_used_path(name, tmp_path, install_template):
    write_files(tmp_path / "used", {"README.md": b"user's"})
    with pytest.raises(TripmarkError, match="not an empty directory"):
        init(tmp_path / name)
    assert read_files(tmp_path / "used") == {"README.md": b"user's"}


def test_init_completes_after_any_interruption(tmp_path, install_template):
    expected_files = read_files(init(tmp_path / "expected"))
    (tmp_path / "empty").mkdir()
    for project in iter_interrupted_copies(tmp_path / "empty", init):
        for name, content in read_files(project).items():
            assert ".partial" in name or content == expected_files[name]
        init(project)
        assert read_files(project) == expected_files
        assert run_git(project, "status", "--porcelain", "--ignored") == ""


def test_init_completes_after_git_failure(tmp_path, install_template, monkeypatch):
    project = tmp_path / "project"
    with monkeypatch.context() as patch:
        patch.setenv("GIT_AUTHOR_DATE", "invalid")
        with pytest.raises(TripmarkError, match="Git failed"):
            init(project)
    (project / "photo.jpg").write_bytes(b"user's")
    init(project)
    assert run_git(project, "status", "--porcelain") == "?? photo.jpg\n"


def test_upgrade_completes_after_any_interruption(old_project, tmp_path):
    user_files = {"stages/changed.py": b"edited", "params.yaml": b"seed: 7  # Comment\n"}
    write_files(old_project, user_files)
    old_files = read_files(old_project)
    upgrade(shutil.copytree(old_project, tmp_path / "expected"))
    expected_files = read_files(tmp_path / "expected")
    assert expected_files["before-upgrade-1/stages/changed.py"] == b"edited"
    assert expected_files["params.yaml"].startswith(user_files["params.yaml"])

    for project in iter_interrupted_copies(old_project, upgrade):
        for name, content in read_files(project).items():
            is_temporary = ".partial" in name or name.endswith(".unreported")
            assert is_temporary or content in (old_files.get(name), expected_files.get(name))
        assert upgrade(project) == [project / "before-upgrade-1/stages/changed.py"]
        assert read_files(project) == expected_files


@pytest.mark.parametrize("name", [WEIGHTS_NAME, ".tripmark.json"])
@pytest.mark.parametrize("byte_count", [0, 100])
def test_upgrade_restores_file_that_earlier_version_truncated(name, byte_count, old_project):
    upgrade()
    expected_files = read_files(old_project)
    os.truncate(name, byte_count)
    assert upgrade() == []
    assert read_files(old_project) == expected_files


def test_upgrade_keeps_user_files_and_backs_up_replaced_ones(old_project):
    unchanged = dict.fromkeys(["README.md", "stages/unchanged.py", WEIGHTS_NAME], b"user's")
    replaced = dict.fromkeys(["audit/dvc.yaml", "docs/obsolete.md", "dvc.yaml"], b"user's")
    write_files(old_project, unchanged | replaced | {".gitignore": b"/notes\n"})
    assert upgrade() == [Path("before-upgrade-1", name) for name in replaced]
    assert read_files(old_project / "before-upgrade-1") == replaced
    files = read_files(old_project)
    assert files.items() >= unchanged.items()
    assert files["audit/dvc.yaml"] == b"new"
    assert "docs/obsolete.md" not in files
    assert files[".gitignore"] == b"/notes\n" + NEW_TEMPLATE[".gitignore"]
    assert upgrade() == []


def test_upgrade_rejects_invalid_params_file_before_any_change(old_project):
    Path("params.yaml").write_text("seed: [")
    old_files = read_files(old_project)
    with pytest.raises(TripmarkError, match="not valid YAML"):
        upgrade()
    assert read_files(old_project) == old_files


@pytest.mark.parametrize(
    "private_files",
    [
        {"dvc.yaml": b"# Old\n" + PUSH_DISABLED},
        {"models/keys.json": b'{"format": 1, "fingerprints": ["0123"]}'},
    ],
)
def test_upgrade_disables_push_with_private_key(private_files, old_project):
    write_files(old_project, private_files)
    assert upgrade() == []
    assert Path("dvc.yaml").read_bytes() == b"# New\n" + PUSH_DISABLED


@pytest.mark.parametrize("working_directory", [".", "stages"])
def test_upgrade_command_advises_staging_only_its_files(
    working_directory, old_project, monkeypatch
):
    user_names = ["photo.jpg", "marked/photo.jpg", "docs/photo.jpg", "stages/unchanged.py"]
    write_files(old_project, dict.fromkeys([*user_names, "stages/changed.py"], b"user's"))
    monkeypatch.chdir(working_directory)
    output = CliRunner().invoke(app, ["init", "--upgrade"]).output
    subprocess.run(shlex.split(output[output.index("git ") :].strip("`.\n")), check=True)
    staged_names = run_git(old_project, "diff", "--cached", "--name-only").split()
    changed_names = NEW_TEMPLATE.keys() - {"stages/unchanged.py"}
    assert set(staged_names) == {*changed_names, "docs/obsolete.md", ".tripmark.json"}


def test_check_version_requires_upgrade_only_for_other_template(old_project):
    with pytest.raises(TripmarkError, match="init --upgrade"):
        check_version()
    upgrade()
    Path("stages/changed.py").write_text("edited")
    check_version()


def test_upgrade_changes_only_params_in_clone(tmp_path):
    names = ["pyproject.toml", "tripmark/api.py", "stages/keys.py", "dvc.yaml"]
    clone_files = dict.fromkeys(names, b"clone's")
    write_files(tmp_path, clone_files | {"params.yaml": b"seed: 7\n"})
    assert "git pull" in CliRunner().invoke(app, ["init", "--upgrade", str(tmp_path)]).output
    assert read_params_file(tmp_path) == load_default_params() | {"seed": 7}
    (tmp_path / "params.yaml").unlink()
    assert read_files(tmp_path) == clone_files


def test_upgrade_rejects_directory_without_project(tmp_path):
    with pytest.raises(TripmarkError, match="not a tripmark project"):
        upgrade(tmp_path)
