"""Reading the rows of CSV, JSONL and Parquet tables under our column names."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tripmark.data.cells import parse_csv_cell
from tripmark.data.columns import match_columns, normalize_column_name, rename_columns
from tripmark.data.parquet import Row
from tripmark.errors import TripmarkError
from tripmark.images.decode import SUFFIXES
from tripmark.project.schema import Columns

CSV_SUFFIXES = (".csv", ".tsv")
TEXT_TABLE_SUFFIXES = (*CSV_SUFFIXES, ".jsonl", ".ndjson")
DELIMITERS = ",;\t|"
MAX_LINES_BEFORE_HEADER = 30
HEADER_SEARCH_CHARACTERS = 20_000
PARQUET_BATCH_SIZE = 64
UNCLOSED_QUOTE = "a quote opens here and does not close"
IMAGE_SUFFIX_PATTERN = "|".join(map(re.escape, SUFFIXES))
IMAGE_FILE_CELL = re.compile(f'({IMAGE_SUFFIX_PATTERN})"? *([{DELIMITERS}\r\n]|$)', re.IGNORECASE)


def iter_text_rows(table: Path, text: str, columns: Columns) -> Iterator[tuple[int, Row]]:
    """Parse `text`, the content of the CSV or JSONL file `table`. Yield line numbers and rows."""
    if table.suffix.lower() in CSV_SUFFIXES:
        return _iter_csv_rows(table, text, columns)
    return _iter_jsonl_rows(table, text, columns)


def iter_parquet_rows(shard: Path, columns: Columns) -> Iterator[Row]:
    """Yield the rows of the Parquet file `shard`, reading only the mapped `columns`."""
    try:
        file = pq.ParquetFile(shard, pre_buffer=False)
        column_map = match_columns(file.schema_arrow.names, columns, shard)
        headings = list(dict.fromkeys(column_map.values()))
        batches = file.iter_batches(PARQUET_BATCH_SIZE, columns=headings)
        records = (record for batch in batches for record in batch.to_pylist())
        for index, record in enumerate(records):
            yield rename_columns(record, column_map) | {"position": f"{shard.name}, row {index}"}
    except (pa.ArrowException, OSError) as error:
        raise TripmarkError(f"{shard} is unreadable: {error}") from None


def _iter_csv_rows(table: Path, text: str, columns: Columns) -> Iterator[tuple[int, Row]]:
    delimiter, header_index = _find_header(text, columns)
    reader = _create_csv_reader(text, delimiter)
    line_number = header_index + 1  # The line on which the current row starts.
    try:
        header: list[str] = next(islice(reader, header_index, None), [])
        column_map = match_columns(header, columns, table)
        column_count = 1 + max(index for index, heading in enumerate(header) if heading.strip())
        line_number = reader.line_num + 1
        for cells in reader:
            is_multiline = reader.line_num > line_number
            if is_multiline and any(map(_has_unclosed_quote, cells)):
                raise csv.Error(UNCLOSED_QUOTE)
            if "".join(cells[column_count:]).strip():
                error = f"more cells than headings: quote text that contains {delimiter!r}"
                yield line_number, {"error": error}
            elif cells != header and "".join(cells).strip():
                record = dict(zip(header, map(parse_csv_cell, cells), strict=False))
                yield line_number, rename_columns(record, column_map)
            line_number = reader.line_num + 1
    except csv.Error as error:
        cause = UNCLOSED_QUOTE if "field limit" in str(error) else error
        raise TripmarkError(f"{table}, line {line_number}: {cause}.") from None


def _create_csv_reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _has_unclosed_quote(cell: str) -> bool:
    """Return whether `cell` has swallowed later rows: its later lines name an image file."""
    later_lines = cell.splitlines(keepends=True)[1:]
    return bool(IMAGE_FILE_CELL.search("".join(later_lines)))


def _find_header(text: str, columns: Columns) -> tuple[str, int]:
    """Return the delimiter and the row index that give the most of the expected headings.

    A tie goes to the delimiter that splits the first row into the most headings.
    """
    expected_names = {normalize_column_name(name) for _, name in columns}
    scores = {}
    for delimiter in DELIMITERS:
        reader = _create_csv_reader(text[:HEADER_SEARCH_CHARACTERS], delimiter)
        for row_index, cells in enumerate(islice(reader, MAX_LINES_BEFORE_HEADER)):
            names = set(map(normalize_column_name, cells))
            tie_breaker = len(names) if row_index == 0 else 0
            scores[delimiter, row_index] = (len(expected_names & names), tie_breaker)
    return max(scores, key=scores.__getitem__, default=(",", 0))


def _iter_jsonl_rows(table: Path, text: str, columns: Columns) -> Iterator[tuple[int, Row]]:
    records = {}
    for line_number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if not line.strip():
            continue
        try:
            records[line_number] = dict(json.loads(line).items())
        except (ValueError, AttributeError, RecursionError):
            raise TripmarkError(f"{table}, line {line_number}: not one JSON object.") from None
    headings = dict.fromkeys(key for record in records.values() for key in record)
    column_map = match_columns(list(headings), columns, table)
    for line_number, record in records.items():
        yield line_number, rename_columns(record, column_map)
