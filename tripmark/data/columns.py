"""The columns of a pair, and matching them with a source's headings."""

import re
from collections.abc import Sequence

from tripmark.data.parquet import Row
from tripmark.errors import TripmarkError
from tripmark.project.schema import Columns

IMAGE_COLUMNS = ("original_image", "edited_image")
CAPTION_COLUMNS = ("original_prompt", "edited_prompt")
TEXT_COLUMNS = ("original_prompt", "edit_prompt", "edited_prompt")
MAX_LISTED_CHARACTERS = 300

ColumnMap = dict[str, str]
"""Maps our column names to a source's headings."""


class MissingColumnsError(TripmarkError):
    """A table lacks a required column, so it may not be a table of pairs at all."""


def normalize_column_name(heading: str) -> str:
    """Remove case, separators, and the suffix with which `datasets` marks a column of files."""
    name = re.sub(r"[\s_-]+", "_", heading.strip().casefold())
    return "image" if name == "file_name" else name.removesuffix("_file_name")


def match_columns(headings: Sequence[str], columns: Columns, source: object) -> ColumnMap:
    """Find each of `columns` among `headings`. `source` names the table in errors.

    The captions may be absent, unless `columns` renames them.
    """
    column_map = {}
    missing_names = []
    for canonical_name, source_name in columns:
        normalized_name = normalize_column_name(source_name)
        matches = [name for name in headings if normalize_column_name(name) == normalized_name]
        if len(matches) > 1:
            raise TripmarkError(
                f"{source} has {len(matches)} columns for {source_name}: {matches}."
            )
        if matches:
            column_map[canonical_name] = matches[0]
        elif canonical_name not in CAPTION_COLUMNS or source_name != canonical_name:
            missing_names.append(canonical_name)
    if missing_names:
        expected = ", ".join(getattr(columns, name) for name in missing_names)
        actual = ", ".join(filter(None, headings))[:MAX_LISTED_CHARACTERS] or "none"
        raise MissingColumnsError(
            f"{source} lacks the columns {expected}. It has {actual}. "
            f"Map its headings with -S columns.{missing_names[0]}=NAME."
        )
    return column_map


def rename_columns(record: Row, column_map: ColumnMap) -> Row:
    """Return the mapped cells of `record` under our names. An absent cell becomes None."""
    return {name: record.get(heading) for name, heading in column_map.items()}
