import pytest
from hypothesis import given
from hypothesis import strategies as st

from tripmark.data.text_files import TextReader
from tripmark.errors import TripmarkError

LEGACY_TEXTS = {
    "cp1252": "paint the café red",
    "cp1250": "zmień niebo na żółte",
    "cp1251": "сделай небо синим",
    "shift_jis": "空を黄色にしてください",
    "gbk": "把天空变成黄色的",
}


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "table.csv"

    def read_content(content, encoding=None):
        path.write_bytes(content)
        return TextReader(encoding).read_text(path)

    return read_content


@given(
    text=st.text(st.characters(codec="utf-8", exclude_characters="\ufeff\0")),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_read_text_round_trips_unicode(read_content, text, encoding):
    assert read_content(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", LEGACY_TEXTS)
def test_read_text_uses_stated_encoding_silently(read_content, capsys, encoding):
    assert read_content(LEGACY_TEXTS[encoding].encode(encoding), encoding) == LEGACY_TEXTS[encoding]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("encoding", "shown_text"),
    [("cp1252", "paint the café red"), ("cp1250", "zmieñ niebo na ¿ó³te")],
)
def test_read_text_reports_assumed_encoding(read_content, capsys, encoding, shown_text):
    content = f"heading\r\nascii\r\n{LEGACY_TEXTS[encoding]}\r\n".encode(encoding)
    assert read_content(content).splitlines()[2] == shown_text
    output = capsys.readouterr().out
    assert f"Windows-1252 is assumed. Line 3 then reads {shown_text!r}" in output
    assert "table_encoding" in output


@pytest.mark.parametrize("encoding", LEGACY_TEXTS)
@pytest.mark.parametrize("is_stated", [False, True])
def test_read_text_rejects_mixed_encodings_by_line(read_content, encoding, is_stated):
    text = LEGACY_TEXTS[encoding]
    lines = [b"heading", text.encode("utf-8"), text.encode(encoding), text.encode("utf-8")]
    # With a stated encoding, the first line that is invalid in it may be the UTF-8 one.
    with pytest.raises(TripmarkError, match="line [23]" if is_stated else "line 3"):
        read_content(b"\n".join(lines), encoding if is_stated else None)


def test_read_text_rejects_utf8_stated_as_legacy(read_content):
    with pytest.raises(TripmarkError, match="line 1: the text is UTF-8"):
        read_content("café".encode(), "cp1250")


@pytest.mark.parametrize("encoding", ["klingon", "base64", ""])
def test_text_reader_rejects_unknown_encoding(encoding):
    with pytest.raises(TripmarkError, match=f"table_encoding: '{encoding}'"):
        TextReader(encoding)
