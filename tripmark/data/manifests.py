"""Pairs that are stored as image files: listed by a table, by prompt files, or by matching names.

A row may name only a file under `local_pairs`, because DVC notices changes to no other.
"""

import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tripmark.data.cells import to_single_image
from tripmark.data.columns import IMAGE_COLUMNS, normalize_column_name
from tripmark.data.invalid_rows import InvalidRowError
from tripmark.data.parquet import Row
from tripmark.data.tables import iter_text_rows
from tripmark.data.text_files import TextReader
from tripmark.images.decode import SUFFIXES
from tripmark.project.schema import Columns

TRAINER_DIRECTORY_NAMES = {"control": "original_image", "target": "edited_image"}
CAPTION_SUFFIX = ".txt"


class FileIndex:
    """Resolves the file names in a table to the `files` below `root`."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self._root = root
        self._files_by_path = {os.path.normpath(file): file for file in files}

    def find_file(self, name: str, table: Path) -> Path | None:
        """Look up `name` relative to `table`, and then relative to the root."""
        for directory in (table.parent, self._root):
            path = os.path.normpath(directory / name.replace("\\", "/"))
            file = self._files_by_path.get(path) or self._files_by_folded_path.get(_fold_path(path))
            if file:
                return file
        return None

    @cached_property
    def _files_by_folded_path(self) -> dict[str, Path]:
        return {_fold_path(path): file for path, file in self._files_by_path.items()}


def iter_manifest_pairs(
    table: Path, file_index: FileIndex, columns: Columns, text_reader: TextReader
) -> Iterator[Row]:
    """Yield the rows of the CSV or JSONL file `table`, with file names resolved to paths."""
    table_name = f"{table.parent.name}/{table.name}"
    for line_number, row in iter_text_rows(table, text_reader.read_text(table), columns):
        try:
            for column in IMAGE_COLUMNS:
                row[column] = _resolve_image(row.get(column), column, table, file_index)
        except InvalidRowError as error:
            row["error"] = str(error)
        yield row | {"position": f"{table_name}, line {line_number}"}


def iter_prompt_pairs(prompt_files: Sequence[Path], files: Sequence[Path]) -> Iterator[Row]:
    """Yield the pairs of InstructPix2Pix's layout: prompt.json, SEED_0.jpg and SEED_1.jpg."""
    prompt_files_by_directory = {file.parent: file for file in prompt_files}
    existing_files = set(files)
    for file in files:
        prompt_file = prompt_files_by_directory.get(file.parent)
        if prompt_file is None or not file.stem.endswith("_0"):
            continue
        edited_file = file.with_stem(f"{file.stem.removesuffix('_0')}_1")
        yield _read_prompt_file(prompt_file) | {
            "original_image": file,
            "edited_image": edited_file if edited_file in existing_files else edited_file.name,
            "position": f"{file.parent.name}/{file.name}",
        }


def iter_directory_pairs(
    root: Path, files: Sequence[Path], columns: Columns, text_reader: TextReader
) -> Iterator[Row]:
    """Yield the pairs of a trainer's layout: control/NAME.png, target/NAME.png and NAME.txt.

    The two directories may also have the names in `columns`. The caption is in either one, and
    the target's takes precedence.
    """
    columns_by_directory_name = TRAINER_DIRECTORY_NAMES | {
        normalize_column_name(getattr(columns, column)): column for column in IMAGE_COLUMNS
    }
    # A pair's key is its files' relative path, without that directory and without the suffix.
    files_by_pair: dict[tuple[str, ...], dict[str, list[Path]]] = defaultdict(dict)
    for file in files:
        if file.suffix.lower() not in SUFFIXES and not _is_caption(file):
            continue
        directories = file.parts[len(root.parts) : -1]
        for index in reversed(range(len(directories))):
            column = columns_by_directory_name.get(normalize_column_name(directories[index]))
            if column:
                stem = unicodedata.normalize("NFC", file.stem)
                key = (*directories[:index], "*", *directories[index + 1 :], stem)
                files_by_pair[key].setdefault(column, []).append(file)
                break
    for key, files_by_column in sorted(files_by_pair.items()):
        if not all(_is_caption(file) for group in files_by_column.values() for file in group):
            yield _build_directory_pair(files_by_column, text_reader) | {"position": "/".join(key)}


def _build_directory_pair(files_by_column: dict[str, list[Path]], text_reader: TextReader) -> Row:
    row: Row = {}
    for column in IMAGE_COLUMNS:
        files = files_by_column.get(column, [])
        images = [file for file in files if not _is_caption(file)]
        if len(images) == 1:
            row[column] = images[0]
        else:
            row["error"] = f"{column}: expected one image with this name, found {len(images)}"
        for caption_file in filter(_is_caption, files):
            row["edit_prompt"] = text_reader.read_text(caption_file)
    return row


def _is_caption(file: Path) -> bool:
    return file.suffix.lower() == CAPTION_SUFFIX


def _read_prompt_file(prompt_file: Path) -> Row:
    try:
        prompts = json.loads(prompt_file.read_bytes())
        return {
            "original_prompt": prompts.get("input", prompts.get("caption")),
            "edit_prompt": prompts.get("edit"),
            "edited_prompt": prompts.get("output"),
        }
    except (ValueError, AttributeError):
        return {"error": f"{prompt_file.name} is not one JSON object"}


def _resolve_image(cell: Any, column: str, table: Path, file_index: FileIndex) -> Any:
    """Return the file that `cell` names. A name that matches no file is returned as it is."""
    image = to_single_image(cell, column)
    if not isinstance(image, str):
        return image
    name = image.strip()
    return file_index.find_file(name, table) or name


def _fold_path(path: str) -> str:
    """Normalize case and Unicode form, as macOS and Windows do when they compare names."""
    return unicodedata.normalize("NFC", path).casefold()
