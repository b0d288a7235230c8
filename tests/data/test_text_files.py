import pytest

from equipart_data import DataError
from equipart_data.sources.text_files import read_table, read_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["", "m².png", "a.png,€5\n", "café.png\nl\u2019œuf.png\n"])
def test_short_texts_are_decoded_exactly(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize(
    "text",
    [
        'id,cluster,score\n" a,b;c.png",0,0.5\né.png,1,0.25\n',
        'id;cluster;score\r\n" a,b;c.png";0;0,5\r\n;;\r\né.png;1;0,25\r\n',
        'Photos, May\n\n"cluster"\t"id"\tnote\n0\t a,b;c.png\n\n1\té.png\t"two\nlines"',
    ],
)
def test_a_table_gives_the_named_columns(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_table(tmp_path / "a.csv", ["id", "cluster"]) == [(" a,b;c.png", "0"), ("é.png", "1")]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot be read"), (b"PK\3\4\0\0\0", "not a text file"), (b"id,score\na,1", "columns id, cluster")],
)
def test_an_unreadable_table_says_why(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_table(tmp_path / "a.csv", ["id", "cluster"])
