"""Formatting tables of strings as plain text, Markdown and LaTeX. Every cell stays literal text."""

import re
import textwrap

import pandas as pd
from tabulate import LATEX_ESCAPE_RULES, tabulate

from tripmark.report.labels import format_number

TEXT_WIDTH = 100
MAX_TEXT_CELL_WIDTH = 30

# A label column and three value columns fit a 3.25 in column of a paper, in \footnotesize.
LATEX_VALUE_COLUMNS = 3
LATEX_VALUE_WIDTH = 0.24  # As a fraction of \linewidth. The label column takes the remainder.
INTERVAL_PATTERN = re.compile(r"(-?[\d.]+) \((-?[\d.]+) to (-?[\d.]+)\)")


def format_estimate(estimate: pd.Series | None) -> str:
    """Format a `value`, and its `low` and `high` unless they are NaN."""
    if estimate is None or pd.isna(estimate["value"]):
        return format_number(None)
    value = format_number(estimate["value"])
    if estimate[["low", "high"]].isna().any():
        return value
    return f"{value} ({format_number(estimate['low'])} to {format_number(estimate['high'])})"


def format_text_table(table: pd.DataFrame) -> str:
    """Format `table` within TEXT_WIDTH, in as many blocks as needed. Each repeats the index."""
    wrapped = table.map(_wrap_text).rename(index=_wrap_text, columns=_wrap_text)

    def format_block(start: int, stop: int) -> str:
        return tabulate(wrapped.iloc[:, start:stop], headers="keys", disable_numparse=True)

    blocks = []
    start = 0
    for index in range(1, len(table.columns)):
        if max(map(len, format_block(start, index + 1).splitlines())) > TEXT_WIDTH:
            blocks.append(format_block(start, index))
            start = index
    blocks.append(format_block(start, len(table.columns)))
    return "\n\n".join(blocks)


def _wrap_text(text: str) -> str:
    return textwrap.fill(text, MAX_TEXT_CELL_WIDTH)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|#&~$!]", r"\\\g<0>", " ".join(text.split()))


def format_markdown_table(table: pd.DataFrame) -> str:
    """Format the columns of `table`, without its index."""
    escaped = table.map(escape_markdown).rename(columns=escape_markdown)
    return escaped.to_markdown(index=False, disable_numparse=True)


def escape_latex(text: str) -> str:
    return "".join(
        LATEX_ESCAPE_RULES.get(character, character) for character in " ".join(text.split())
    )


def format_latex_tables(table: pd.DataFrame, caption: str) -> str:
    r"""Format `table`, with its index, as floats that are `\linewidth` wide. They need booktabs.

    Cells wrap, and more than LATEX_VALUE_COLUMNS columns continue in another float.
    """
    floats = []
    for start in range(0, len(table.columns), LATEX_VALUE_COLUMNS):
        block = table.iloc[:, start : start + LATEX_VALUE_COLUMNS]
        floats.append(_format_latex_float(block, f"{caption} (Continued.)" if start else caption))
    return "\n".join(floats)


def _format_latex_float(table: pd.DataFrame, caption: str) -> str:
    column_count = len(table.columns)
    label_width = 1 - LATEX_VALUE_WIDTH * column_count
    label_column = rf"p{{{label_width:.2f}\linewidth}}"
    value_column = rf"p{{\dimexpr{LATEX_VALUE_WIDTH}\linewidth-2\tabcolsep\relax}}"
    lines = [
        r"\begin{table}",
        rf"\caption{{{escape_latex(caption)}}}",
        r"\footnotesize\setlength{\tabcolsep}{2pt}",
        rf"\begin{{tabular}}{{@{{}}{label_column}{value_column * column_count}@{{}}}}",
        r"\toprule",
        _format_latex_row(["", *table.columns]),
        r"\midrule",
        *(_format_latex_row(list(row)) for row in table.itertuples()),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _format_latex_row(cells: list[str]) -> str:
    formatted_cells = (rf"\raggedright {_format_latex_cell(cell)}" for cell in cells)
    return " & ".join(formatted_cells) + r" \tabularnewline"


def _format_latex_cell(text: str) -> str:
    match = INTERVAL_PATTERN.fullmatch(text)
    if match:
        value, low, high = match.groups()
        return rf"${value}$\newline{{\scriptsize $[{low}$, ${high}]$}}"
    # Allow line breaks inside param names and paths, and hyphenation of a cell's first word.
    breakable = re.sub(r"(\\_|[./])(?=[A-Za-z])", r"\1\\allowbreak{}", escape_latex(text))
    return rf"\hspace{{0pt}}{breakable}"
