"""The files that a project gets from the installed package, and the record of their hashes."""

import json
import tomllib
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tripmark.project.atomic_write import AtomicWriter, read_versioned_json, write_versioned_json
from tripmark.project.git import compute_blob_hash

PACKAGE_DIRECTORY = Path(__file__).parents[1]
RECORD_FILE = Path(".tripmark.json")
FIRST_COMMIT_MESSAGE = "Start a tripmark project"
README = b"""# A tripmark project

`dvc repro` trains and measures the demo, and ends in `reports/index.html`. Run it in the
environment where tripmark is installed. [Params](docs/params.md) lists every setting.
"""


def read_template(prefixes: tuple[str, ...] = ("",)) -> dict[str, bytes]:
    """Return the content of each template file whose POSIX name starts with one of `prefixes`.

    `params.yaml` is not part of the template, because it is generated from the schema.
    """
    root = PACKAGE_DIRECTORY / "template"
    entries = ["."]
    if not root.exists():  # In a clone, pyproject.toml lists the files that a wheel would hold.
        root = PACKAGE_DIRECTORY.parent
        pyproject = tomllib.loads((root / "pyproject.toml").read_text())
        entries = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]

    template = {"README.md": README} if "README.md".startswith(prefixes) else {}
    for entry in entries:
        for name in list_file_names(root, entry):
            if name.startswith(prefixes):
                template[name] = (root / name).read_bytes()
    return template


def list_file_names(root: Path, entry: str) -> list[str]:
    """Return the POSIX names in `root` of the files at or below `entry`, except bytecode."""
    candidates = [root / entry, *(root / entry).rglob("*")]
    files = [path for path in candidates if path.is_file() and path.suffix != ".pyc"]
    return [path.relative_to(root).as_posix() for path in files]


def read_project_record(project_root: Path) -> dict[str, Any] | None:
    """Return the `version` that last wrote the project, and the blob hashes of its `files`.

    Return None if the record is missing or truncated.
    """
    path = project_root / RECORD_FILE
    try:
        json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return read_versioned_json(path)


def write_project_record(project_root: Path, template: dict[str, bytes]) -> None:
    hashes = {name: compute_blob_hash(content) for name, content in sorted(template.items())}
    with AtomicWriter() as writer:
        temporary_path = writer.create_temporary_path(project_root / RECORD_FILE)
        write_versioned_json(temporary_path, {"version": version("tripmark"), "files": hashes})
