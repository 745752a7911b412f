import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from dvc.utils.hydra import apply_overrides
from typer.testing import CliRunner

from tests.support.data import ROOT, make_params
from tripmark.cli import app
from tripmark.errors import TripmarkError
from tripmark.project.atomic_write import write_versioned_json
from tripmark.project.params import load_project_params
from tripmark.watermarks.keys import (
    compute_fingerprints,
    keygen,
    load_keys,
    resolve_keys,
    select_keys,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_keygen(*arguments):
    return CliRunner().invoke(app, ["keygen", *arguments], catch_exceptions=False)


def init_repository():
    subprocess.run(["git", "init", "--quiet"], check=True)
    shutil.copy(ROOT / ".gitignore", ".")


def test_keygen_writes_owner_only_file_and_never_overwrites():
    assert keygen("a.key") != keygen("b.key")
    content = Path("a.key").read_text()
    assert Path("a.key").stat().st_mode & 0o777 == 0o600
    assert run_keygen("a.key").exit_code == 1
    assert run_keygen("new/../a.key").exit_code == 1
    assert Path("a.key").read_text() == content


def test_keygen_appends_keys():
    (first_fingerprint,) = keygen("a.key")
    result = run_keygen("a.key", "--add", "--count", "2")
    assert "-S triggers=3 -S shared_target=true" in result.stdout
    fingerprints = compute_fingerprints(load_keys(Path("a.key")))
    assert fingerprints[0] == first_fingerprint
    assert len(set(fingerprints)) == 3
    assert Path("a.key").stat().st_mode & 0o777 == 0o600
    assert run_keygen("none.key", "--add").exit_code == 1
    assert [file.name for file in Path().iterdir()] == ["a.key"]


@pytest.mark.parametrize(
    ("name", "flags"), [("models/keys.json", {}), ("bundle/keys.json", {"public": True})]
)
def test_keygen_rejects_appending_to_public_keys(name, flags):
    Path(name).parent.mkdir()
    write_versioned_json(Path(name), {"keys": ["0" * 25]} | flags)
    with pytest.raises(TripmarkError, match="holds public keys"):
        keygen(name, add=True)
    assert len(load_keys(Path(name))) == 1


def test_keygen_appends_after_killed_run():
    keygen("a.key")
    program = """
import os
from tripmark.watermarks import keys
keys.format_versioned_json = lambda _: os._exit(9)
keys.keygen("a.key", add=True)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 9
    assert len(keygen("a.key", add=True)) == 2
    assert [file.name for file in Path().iterdir()] == ["a.key"]


def test_keygen_leaves_no_file_on_full_disk(monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tripmark.watermarks.keys.format_versioned_json", raise_disk_full)
    with pytest.raises(TripmarkError, match="No space left"):
        keygen("a.key")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "name", ["my key", "it's", 'a"b', "é,(1)=[x]", "$(ls) `ls`", "a\\b", "${x}"]
)
def test_keygen_prints_command_that_survives_shell(name):
    options = run_keygen(f"{name}.key").stdout.partition("dvc exp run ")[2]
    output = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {options}"], text=True)
    flag, *overrides = output.splitlines()
    Path("params.yaml").write_text("key_file: none")
    apply_overrides("params.yaml", overrides)
    assert flag == "-S"
    assert load_project_params().key_file == f"{name}.key"


def test_keygen_suggests_path_relative_to_project_root(monkeypatch):
    Path("params.yaml").touch()
    Path("keys").mkdir()
    monkeypatch.chdir("keys")
    assert "-S key_file=keys/a.key" in run_keygen(str(Path("a.key").resolve())).stdout


@pytest.mark.parametrize("name", ["secret", "key.json", "new/directory/secret", "link/secret"])
def test_keygen_rejects_path_that_git_would_track(name):
    init_repository()
    Path("tracked").mkdir()
    Path("link").symlink_to("tracked")
    with pytest.raises(TripmarkError, match="Git would record"):
        keygen(name)
    assert not Path(name).exists()


def test_select_keys_rejects_key_that_git_would_track():
    keygen("secret")
    init_repository()
    with pytest.raises(TripmarkError, match="Git would record secret"):
        select_keys(make_params({"key_file": "secret"}))


def test_resolve_keys_rejects_other_key():
    init_repository()
    keygen("a.key")
    keygen("b.key")
    write_versioned_json(Path("keys.json"), select_keys(make_params({"key_file": "a.key"})))
    assert resolve_keys(Path("keys.json"), Path("a.key")).shape == (1, 100)
    with pytest.raises(TripmarkError, match=r"which b\.key does not hold"):
        resolve_keys(Path("keys.json"), Path("b.key"))
