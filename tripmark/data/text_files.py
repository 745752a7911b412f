"""Decoding the user's tables and captions, without silently garbling any line."""

import codecs
import math
from pathlib import Path

import charset_normalizer

from tripmark.errors import TripmarkError

MAX_FILE_BYTES = 2**30
# In order of preference. UTF-16 matches only with a byte order mark. Excel saves Windows-1252.
DEFAULT_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# A few characters of a multibyte encoding, such as GBK, can be valid UTF-8 by accident.
MIN_UTF8_CHARACTERS_IN_MULTIBYTE_TEXT = 6
MAX_QUOTED_CHARACTERS = 200
ENCODING_HINT = "Save the whole file as UTF-8, or state its encoding with -S table_encoding=NAME."


class TextReader:
    """Reads the text files of one data set, and reports the first whose encoding it had to assume.

    Args:
        encoding: The value of `table_encoding`: a Python codec name, or None for the defaults.
    """

    def __init__(self, encoding: str | None) -> None:
        if encoding is not None:
            try:
                "a".encode(encoding)
            except (LookupError, ValueError):
                raise TripmarkError(
                    f"table_encoding: {encoding!r} is not a text encoding. "
                    "Expected a name such as utf-8, cp1250 or shift_jis."
                ) from None
        self._encoding = encoding
        self._has_reported_assumption = False

    def read_text(self, path: Path) -> str:
        """Return the text of `path`. Raise, naming the line, if it is not all in one encoding."""
        if path.stat().st_size > MAX_FILE_BYTES:
            raise TripmarkError(f"{path} is larger than the limit of 1 GiB.")
        content = path.read_bytes()
        encoding = codecs.lookup(self._encoding or _select_encoding(content)).name
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError as error:
            line_number = len(error.object[: error.start + 1].splitlines())
            raise TripmarkError(
                f"{path}, line {line_number}: not valid in the encoding {encoding}. {ENCODING_HINT}"
            ) from None
        if not encoding.startswith("utf") and not content.isascii():
            is_single_byte = len(text) == len(content)
            _reject_utf8_lines(path, content, encoding, is_single_byte)
            if self._encoding is None:
                self._report_assumption(path, content, encoding)
        return text.removeprefix("\ufeff")

    def _report_assumption(self, path: Path, content: bytes, encoding: str) -> None:
        if self._has_reported_assumption:
            return
        self._has_reported_assumption = True
        line_number, line = _list_non_ascii_lines(content)[0]
        print(
            f"{path} is not UTF-8, so the encoding Windows-1252 is assumed. Line {line_number} "
            f"then reads {line.decode(encoding)[:MAX_QUOTED_CHARACTERS]!r}. If that is wrong, "
            "state the encoding, as in -S table_encoding=cp1250."
        )


def _select_encoding(content: bytes) -> str:
    """Return the first of `DEFAULT_ENCODINGS` in which `content` is valid, or else UTF-8."""
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=DEFAULT_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    valid_encodings = {name for match in matches for name in match.could_be_from_charset}
    return min(valid_encodings, key=DEFAULT_ENCODINGS.index, default="utf_8")


def _reject_utf8_lines(path: Path, content: bytes, encoding: str, is_single_byte: bool) -> None:
    """Raise if a line of a file in a legacy `encoding` is really UTF-8."""
    min_character_count = 1 if is_single_byte else MIN_UTF8_CHARACTERS_IN_MULTIBYTE_TEXT
    utf8_line_numbers = []
    other_line_numbers = []
    for line_number, line in _list_non_ascii_lines(content):
        try:
            character_count = sum(not character.isascii() for character in line.decode("utf-8"))
        except UnicodeDecodeError:
            other_line_numbers.append(line_number)
        else:
            if character_count >= min_character_count:
                utf8_line_numbers.append(line_number)
    if utf8_line_numbers and other_line_numbers:
        raise TripmarkError(
            f"{path} mixes encodings: line {other_line_numbers[0]} is not UTF-8, but line "
            f"{utf8_line_numbers[0]} is. Retype or convert the lines that are not, and save the "
            "whole file as UTF-8."
        )
    if utf8_line_numbers:
        raise TripmarkError(
            f"{path}, line {utf8_line_numbers[0]}: the text is UTF-8, but table_encoding is "
            f"{encoding}. Set table_encoding to null."
        )


def _list_non_ascii_lines(content: bytes) -> list[tuple[int, bytes]]:
    numbered_lines = enumerate(content.splitlines(), start=1)
    return [(line_number, line) for line_number, line in numbered_lines if not line.isascii()]
