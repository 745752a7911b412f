"""Recognizing the layout of `local_pairs`, and the user's own splits in it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from tripmark.data.columns import MissingColumnsError
from tripmark.data.manifests import (
    FileIndex,
    iter_directory_pairs,
    iter_manifest_pairs,
    iter_prompt_pairs,
)
from tripmark.data.parquet import Row
from tripmark.data.tables import TEXT_TABLE_SUFFIXES, iter_parquet_rows
from tripmark.data.text_files import TextReader
from tripmark.errors import TripmarkError
from tripmark.project.schema import Columns

SPLITS_BY_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
STANDARD_TABLE_WORDS = {"metadata", *SPLITS_BY_NAME}
SHARD_NUMBER = re.compile(r"\d+-of-\d+")

RowsByTable = dict[Path, list[Row]]


def open_local_pairs(
    root: Path, files: Sequence[Path], columns: Columns, table_encoding: str | None
) -> dict[str, Iterable[Row]]:
    """Return the rows of each split that the user's files define. No image is read yet.

    Args:
        root: The directory, or single Parquet file, that `local_pairs` names.
        files: Every file below `root`, sorted.
        columns: The source's names for our columns.
        table_encoding: The encoding of tables and captions, or None for the defaults.
    """
    text_reader = TextReader(table_encoding)
    shards = [file for file in files if file.suffix.lower() == ".parquet"]
    prompt_files = [file for file in files if file.name.lower() == "prompt.json"]
    # Beside a prompt.json, metadata.jsonl holds scores and not pairs.
    prompt_directories = {file.parent for file in prompt_files}
    tables = [
        file
        for file in files
        if file.suffix.lower() in TEXT_TABLE_SUFFIXES and file.parent not in prompt_directories
    ]
    if root in (*tables, *prompt_files):
        raise TripmarkError(f"local_pairs: name the directory, {root.parent}, and not its table.")
    if shards or prompt_files:
        tables = list(filter(_has_standard_name, tables))
    if tables and shards:
        raise _create_conflict_error(tables[0], shards[0])

    rows_by_table, column_errors = _read_tables(root, tables, files, columns, text_reader)
    unlisted_rows = list(iter_prompt_pairs(prompt_files, files)) if prompt_files else []
    if not (rows_by_table or shards or prompt_files):
        unlisted_rows = list(iter_directory_pairs(root, files, columns, text_reader))
        if not any("edit_prompt" in row for row in unlisted_rows):
            raise column_errors[0] if column_errors else _create_layout_error(root)
    for error in column_errors:
        print(f"Ignored a table: {error}")

    row_groups: dict[str, list[Iterable[Row]]] = defaultdict(list)
    for table, rows in rows_by_table.items():
        # The name of the only table, such as my_test_edits.csv, does not select a split.
        is_name_ignored = len(rows_by_table) == 1 and not _has_standard_name(table)
        table_split = _find_split(root, table, use_file_name=not is_name_ignored)
        for row in rows:
            row_groups[table_split or _find_image_split(root, row)].append([row])
    for row in unlisted_rows:
        row_groups[_find_image_split(root, row)].append([row])
    for shard in shards:
        shard_split = None if shard == root else _find_split(root, shard)
        row_groups[shard_split or "train"].append(iter_parquet_rows(shard, columns))
    if "train" not in row_groups:
        raise TripmarkError(f"local_pairs: {root} holds no training rows.")
    return {split: chain.from_iterable(groups) for split, groups in row_groups.items()}


def _read_tables(
    root: Path,
    tables: Sequence[Path],
    files: Sequence[Path],
    columns: Columns,
    text_reader: TextReader,
) -> tuple[RowsByTable, list[MissingColumnsError]]:
    """Read the tables that list pairs. Also return why the others were taken not to.

    A table with a standard name, such as metadata.csv, must list pairs. It supersedes other
    tables of its split, which may be backups or scores.
    """
    standard_splits = {
        _find_split(root, table) or "train" for table in tables if _has_standard_name(table)
    }
    file_index = FileIndex(root, files if tables else [])
    rows_by_table = {}
    column_errors = []
    for table in tables:
        is_standard = _has_standard_name(table)
        if not is_standard and (_find_split(root, table) or "train") in standard_splits:
            print(f"Ignored {table}: a table with a standard name lists the pairs of its split.")
            continue
        try:
            rows_by_table[table] = list(
                iter_manifest_pairs(table, file_index, columns, text_reader)
            )
        except MissingColumnsError as error:
            if is_standard:
                raise
            column_errors.append(error)
    _reject_competing_tables(root, list(rows_by_table))
    return rows_by_table, column_errors


def _reject_competing_tables(root: Path, tables: Sequence[Path]) -> None:
    """Raise if two tables may be versions of one, such as pairs_v1.csv and pairs_v2.csv."""
    tables_by_role: dict[tuple[object, ...], Path] = {}
    for table in tables:
        if _has_standard_name(table) or SHARD_NUMBER.search(table.stem):
            role: tuple[object, ...] = (table.with_suffix(""),)
        else:
            role = (table.parent, _find_split(root, table) or "train")
        if role in tables_by_role:
            raise _create_conflict_error(tables_by_role[role], table)
        tables_by_role[role] = table


def _has_standard_name(table: Path) -> bool:
    return set(_split_words(table.stem)) <= STANDARD_TABLE_WORDS


def _find_split(root: Path, file: Path, use_file_name: bool = True) -> str | None:
    """Return the split that a word in the file's name, or else its nearest directory, names."""
    names = _split_words(file.stem) if use_file_name else []
    directories = file.parts[len(root.parts) : -1]
    names += [directory.lower() for directory in reversed(directories)]
    return next((SPLITS_BY_NAME[name] for name in names if name in SPLITS_BY_NAME), None)


def _find_image_split(root: Path, row: Row) -> str:
    image = row.get("original_image")
    if not isinstance(image, Path):
        return "train"
    return _find_split(root, image, use_file_name=False) or "train"


def _split_words(stem: str) -> list[str]:
    return re.split(r"[\W_]+", stem.lower())


def _create_conflict_error(first: Path, second: Path) -> TripmarkError:
    return TripmarkError(f"local_pairs: both {first} and {second} list pairs. Keep one.")


def _create_layout_error(root: Path) -> TripmarkError:
    return TripmarkError(
        f"local_pairs: {root} holds no Parquet file, CSV or JSONL table, prompt.json, or "
        "control/ and target/ directories with .txt captions."
    )
