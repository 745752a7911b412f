import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.data import ROOT
from tripmark.project.atomic_write import AtomicWriter

# Kills itself immediately before the first operation that publishes a temporary path.
KILLED_WRITER = """
import os, signal, sys
from pathlib import Path
from tripmark.project.atomic_write import AtomicWriter

sys.addaudithook(
    lambda event, _: event in ("os.rename", "os.link") and os.kill(os.getpid(), signal.SIGKILL)
)
with AtomicWriter(concurrent=True, overwrite=False) as writer:
    writer.create_temporary_path(Path(sys.argv[1])).write_text("killed")
"""


def write_output(temporary_path, is_directory, text):
    if is_directory:
        temporary_path.mkdir()
        temporary_path /= "file"
    temporary_path.write_text(text)


def read_output(path):
    return (path / "file" if path.is_dir() else path).read_text()


def create_exclusive_writer():
    return AtomicWriter(concurrent=True, overwrite=False)


def test_killed_writer_leaves_only_files_that_rerun_removes(tmp_path):
    output = tmp_path / "a.png"
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER, output], cwd=ROOT)
    assert process.returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir())
    assert not output.exists()
    with create_exclusive_writer() as writer:
        writer.create_temporary_path(output).write_text("rerun")
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("is_directory", [False, True])
@pytest.mark.parametrize("supports_hard_links", [True, False])
def test_second_of_two_writers_fails(tmp_path, monkeypatch, is_directory, supports_hard_links):
    def reject_link(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not supports_hard_links:
        monkeypatch.setattr(os, "link", reject_link)
    output = tmp_path / "output"
    with pytest.raises(FileExistsError), create_exclusive_writer() as slow_writer:
        slow_path = slow_writer.create_temporary_path(output)
        write_output(slow_path, is_directory, "slow")
        with create_exclusive_writer() as fast_writer:
            write_output(fast_writer.create_temporary_path(output), is_directory, "fast")
        assert read_output(slow_path) == "slow"
    assert read_output(output) == "fast"
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("name", ["keep", "new/../keep", "keep/new/.."])
def test_exclusive_writer_preserves_existing_directory(tmp_path, name):
    write_output(tmp_path / "keep", True, "old")
    with pytest.raises(FileExistsError), create_exclusive_writer() as writer:
        write_output(writer.create_temporary_path(tmp_path / name), True, "new")
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "keep", tmp_path / Path("keep/file")]
    assert read_output(tmp_path / "keep") == "old"
