"""Converting a table's cells, whatever their type, to text and to image files."""

import ast
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tripmark.data.invalid_rows import InvalidRowError

# What pandas, R, SQL exports and spreadsheets write for a missing value.
MISSING_VALUE_TEXTS = {"nan", "NaN", "<NA>", "NA", "#N/A", "None", "null", "NULL"}
# pandas writes lists, arrays and bytes to CSV as Python literals. An array's has no commas.
STRING_LITERAL = re.compile(r"""b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
LIST_LITERAL = re.compile(rf"\[\s*(?:{STRING_LITERAL.pattern}[\s,]*)*\]")


def to_text(cell: Any, column: str) -> str:
    """Return the text of `cell` with whitespace collapsed, or "" if the cell is empty or NaN.

    Bytes are UTF-8. A list holds alternative phrasings, of which the first non-empty one is used.
    Any other type raises `InvalidRowError`, which names `column`.
    """
    if _is_missing(cell):
        return ""
    if isinstance(cell, list):
        texts = (to_text(element, column) for element in cell)
        return next(filter(None, texts), "")
    if not isinstance(cell, str | bytes):
        raise InvalidRowError(f"{column}: expected text, got a {type(cell).__name__}")
    try:
        # JSON can spell an unpaired surrogate, which does not encode.
        content = cell.encode("utf-8") if isinstance(cell, str) else cell
        return " ".join(content.decode("utf-8").split())
    except UnicodeError:
        raise InvalidRowError(f"{column}: not valid UTF-8") from None


def to_single_image(cell: Any, column: str) -> Any:
    """Unwrap a list of one image and the hub's image struct. An empty cell becomes None."""
    if isinstance(cell, list):
        if len(cell) > 1:
            raise InvalidRowError(f"{column}: expected one image, got a list of {len(cell)}")
        cell = cell[0] if cell else None
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    return None if _is_missing(cell) else cell


def to_image_file(cell: Any, column: str) -> bytes | Path:
    """Return the encoded image that `cell` holds, or the file that it was resolved to."""
    image = to_single_image(cell, column)
    if isinstance(image, bytes | Path):
        return image
    if not image:
        raise InvalidRowError(f"{column}: the cell is empty")
    if isinstance(image, str):
        raise InvalidRowError(f"{column}: {image} is not among the files")
    raise InvalidRowError(f"{column}: expected an image, got a {type(image).__name__}")


def parse_csv_cell(text: str) -> Any:
    """Recover a missing value, a list of strings or bytes from its CSV text. Other text stays."""
    stripped = text.strip()
    if stripped in MISSING_VALUE_TEXTS:
        return None
    with suppress(ValueError, SyntaxError):
        if LIST_LITERAL.fullmatch(stripped):
            with suppress(ValueError):
                return json.loads(stripped)
            return [ast.literal_eval(literal) for literal in STRING_LITERAL.findall(stripped)]
        if stripped.startswith("b") and STRING_LITERAL.fullmatch(stripped):
            return ast.literal_eval(stripped)
    return text


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))
