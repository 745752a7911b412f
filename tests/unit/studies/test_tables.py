import re

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from tripmark.studies.tables import format_latex_tables, format_text_table


def make_table(cell_lengths):
    """Return one row, in which column N holds the Nth capital letter, repeated."""
    columns = {
        f"run-{index}": [chr(ord("A") + index) * length]
        for index, length in enumerate(cell_lengths)
    }
    return pd.DataFrame(columns, index=["demo.watermarks.stegastamp.training.refine.steps"])


@given(st.lists(st.integers(1, 150), min_size=1, max_size=12))
def test_text_table_keeps_every_cell_within_100_columns(cell_lengths):
    text = format_text_table(make_table(cell_lengths))
    assert max(map(len, text.splitlines())) <= 100
    assert [text.count(chr(ord("A") + index)) for index in range(len(cell_lengths))] == cell_lengths


@given(st.integers(1, 12))
def test_latex_tables_are_no_wider_than_line(column_count):
    latex = format_latex_tables(make_table([1] * column_count), "Caption")
    for column_specification in re.findall(r"\\begin{tabular}(.*)", latex):
        widths = re.findall(r"([\d.]+)\\linewidth", column_specification)
        assert len(widths) <= 4
        assert round(sum(map(float, widths)), 6) <= 1
    assert latex.count("run-") == column_count
