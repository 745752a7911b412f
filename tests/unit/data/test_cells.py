import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tripmark.data.cells import parse_csv_cell, to_text
from tripmark.data.invalid_rows import InvalidRowError


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (" make  it\nred ", "make it red"),
        ("café".encode(), "café"),
        (["", None, "first", "second"], "first"),
        ([[b"nested"]], "nested"),
        ([], ""),
        (None, ""),
        (float("nan"), ""),
    ],
)
def test_to_text_returns_text_of_cell(cell, expected):
    assert to_text(cell, "edit_prompt") == expected


@pytest.mark.parametrize("cell", [{"en": "red"}, 3, True, b"caf\xe9", "\ud83d", [0.5]])
def test_to_text_rejects_other_values(cell):
    with pytest.raises(InvalidRowError, match="edit_prompt: "):
        to_text(cell, "edit_prompt")


@given(st.lists(st.text(), max_size=3), st.sampled_from([repr, json.dumps]))
def test_parse_csv_cell_inverts_list_serialization(texts, serialize):
    assert parse_csv_cell(serialize(texts)) == texts


@given(st.binary())
def test_parse_csv_cell_inverts_bytes_repr(content):
    assert parse_csv_cell(repr(content)) == content


@pytest.mark.parametrize("text", ["[sic] keep it", "[red]", "'quoted'", "banana", "none of it"])
def test_parse_csv_cell_keeps_ordinary_text(text):
    assert parse_csv_cell(text) == text
