"""Run Git in a project's directory."""

import hashlib
import shutil
import subprocess
from pathlib import Path

from tripmark.errors import TripmarkError


def require_git() -> None:
    if not shutil.which("git"):
        raise TripmarkError("DVC needs Git, which is not on the PATH.")


def run_git(directory: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run `git` with `arguments` in `directory` and capture its output. A failure is not raised."""
    return subprocess.run(
        ["git", *arguments],
        cwd=directory,
        capture_output=True,
        text=True,
        errors="surrogateescape",
    )


def compute_blob_hash(content: bytes) -> str:
    """Return the SHA-1 that Git gives a file with this `content`."""
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
