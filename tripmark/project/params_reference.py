"""Regenerate `params.yaml` and the tables in `docs/params.md` from the schema.

Run `python -m tripmark.project.params_reference` in the root of a clone. It resets `params.yaml`
to the defaults.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.params import get_block_type, get_declared_defaults
from tripmark.project.params_file import format_default_params_file
from tripmark.project.schema import (
    PROFILE_NAMES,
    GlobalParams,
    Phase,
    Profile,
    SamplerConfig,
    Settings,
    Source,
    WatermarkTraining,
)

REFERENCE_PAGE = Path("docs/params.md")
START_MARKER = "<!-- Generated from tripmark/project/schema.py -->\n"
END_MARKER = "<!-- End of the generated tables -->\n"
REPEATED_BLOCK_TYPES = (Source, SamplerConfig, WatermarkTraining, Phase)
MAX_DEFAULT_LENGTH = 60  # Characters. A longer default is shown only in params.yaml.


def update_reference_page(page: str) -> str:
    """Return the Markdown `page` with the current tables between its markers."""
    introduction, _, remainder = page.partition(START_MARKER)
    _, _, conclusion = remainder.partition(END_MARKER)
    sections = [
        "## Top level",
        _format_table(["Param", "Default", "Meaning"], _iter_global_rows()),
        "## In a profile",
        "Prefix these with the profile's name. A change to the inactive profile changes no result.",
        _format_table(["Param", "`demo`", "`paper`", "Meaning"], _iter_profile_rows()),
        "## Keys of repeated blocks",
        _format_table(["Block", "Key", "Meaning"], _iter_repeated_block_rows()),
    ]
    tables = "\n\n".join(sections)
    return f"{introduction}{START_MARKER}\n{tables}\n\n{END_MARKER}{conclusion}"


def _iter_fields(block_type: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted name and field of each described param, without repeated blocks' keys."""
    for name, field in block_type.model_fields.items():
        if field.description:
            yield prefix + name, field
        nested_type = get_block_type(field)
        if nested_type is not None and nested_type not in REPEATED_BLOCK_TYPES:
            yield from _iter_fields(nested_type, f"{prefix}{name}.")


def _iter_global_rows() -> Iterator[list[str]]:
    for name, field in _iter_fields(GlobalParams):
        defaults = get_declared_defaults(field)
        default_cell = _format_default(defaults["default"]) if defaults else ""
        yield [f"`{name}`", default_cell, str(field.description)]


def _iter_profile_rows() -> Iterator[list[str]]:
    for name, field in _iter_fields(Profile):
        defaults = get_declared_defaults(field)
        values = [defaults.get(profile, defaults.get("default")) for profile in PROFILE_NAMES]
        yield [f"`{name}`", *map(_format_default, values), str(field.description)]


def _iter_repeated_block_rows() -> Iterator[list[str]]:
    for block_type in REPEATED_BLOCK_TYPES:
        title = str(block_type.__doc__).removesuffix(".")
        for index, (name, field) in enumerate(block_type.model_fields.items()):
            yield [title if index == 0 else "", f"`{name}`", str(field.description)]


def _format_default(value: Any) -> str:
    text = json.dumps(value).replace('"', "")
    return f"`{text}`" if len(text) <= MAX_DEFAULT_LENGTH else "In `params.yaml`"


def _format_table(headers: list[str], rows: Iterator[list[str]]) -> str:
    separator = ["---"] * len(headers)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headers, separator, *rows))


def main() -> None:
    page = update_reference_page(REFERENCE_PAGE.read_text())
    with AtomicWriter() as writer:
        writer.create_temporary_path(REFERENCE_PAGE).write_text(page)
        writer.create_temporary_path(paths.PARAMS).write_text(format_default_params_file())


if __name__ == "__main__":
    main()
