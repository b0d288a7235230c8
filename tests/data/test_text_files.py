import pytest

from equipart_data import DataError
from equipart_data.sources.tables.read import decode_text, read_columns

pytestmark = pytest.mark.filterwarnings("ignore:.* is not UTF-8")

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["", "m².png", "café.png,5 €\n", "café.png\nl\u2019œuf.png\n"])
def test_short_texts_are_decoded_exactly(text, encoding):
    assert decode_text(text.replace("\n", "\r\n").encode(encoding), "a.txt") == text


NAMES = {
    "cp1251": [["кошки"], ["Горы", "люди", "море"], ["лес", "ёж", "розы", "чёрные кошки", "фото с iPhone"]],  # noqa: RUF001
    "cp932": [["猫", "犬"], ["風景", "自動車"], ["ねこ", "イヌ"], ["ひまわり", "いぬ", "バラ", "鳥", "犬", "Tシャツ"]],
    "cp1252": [["œufs"], ["São"], ["Öl", "Bäume"], ["€5", "été"], ["château", "île", "maçã", "Größe", "niños"]],
}
NAMES["cp1252"] += [["à trier", "chats", "à jeter"], ["Ö"], ["Ø"], ["É"], ["ça"], ["Müll"], ["“big” cats"]]


@pytest.mark.parametrize(("code_page", "names"), [(page, names) for page in NAMES for names in NAMES[page]])
def test_a_few_names_are_read_as_excel_saved_them(tmp_path, code_page, names):
    rows = [(str(number), name) for number, name in enumerate(names)]
    for encoding in (code_page, "utf-8", "utf-8-sig", "utf-16"):
        text = "".join(f"{number};{name}\r\n" for number, name in [("cluster", "name"), *rows])
        (tmp_path / "names.csv").write_bytes(text.encode(encoding))
        assert read_columns(tmp_path / "names.csv", ["cluster", "name"]) == rows


@pytest.mark.parametrize("code_page", NAMES)
def test_a_few_names_are_read_among_many_ascii_lines(code_page):
    names = max(NAMES[code_page], key=len)
    rows = [f"img/{number}.jpg,{name}" for number, name in enumerate(["cat"] * 500 + names + ["dog"] * 1500)]
    text = "\n".join(["path,label", *rows])
    assert decode_text(text.encode(code_page), "a.csv") == text


TOO_SHORT = [("cp1251", "Горы\n1,люди"), ("cp1251", "їжа"), ("cp1252", "öö"), ("cp932", "猫"), ("cp1252", "€5")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_exactly_however_odd_it_looks(encoding):
    for text in ["É", "ёж", "猫", "m²", "€5 ±½", *(name for _, name in TOO_SHORT)]:
        assert decode_text(f"0,{text}".encode(encoding), "a.txt") == f"0,{text}"


@pytest.mark.parametrize(
    ("code_page", "name"),
    [
        *TOO_SHORT,
        ("cp949", "고양이"),
        ("gbk", "玫瑰"),
        ("cp1253", "σκύλος"),
        ("cp1255", "חתול"),
        ("cp1250", "Żółw"),
        ("cp1252", "é"),
    ],
)
def test_a_code_page_is_never_assumed_in_silence(tmp_path, code_page, name):
    (tmp_path / "names.csv").write_bytes(f"cluster,name\n0,{name}\n".encode(code_page))
    with pytest.warns(UserWarning, match=r"names\.csv is not UTF-8, and was read as cp\d+ text.* save it as UTF-8"):
        read_columns(tmp_path / "names.csv", ["cluster", "name"])


@pytest.mark.parametrize(
    "cell", ["mostly indoor\nblack, white, grey", "cats\nblack, white", "seen in\n2024", "seen in\n2024, May", "a\n\nb"]
)
def test_a_cell_may_have_several_lines(tmp_path, cell):
    (tmp_path / "names.csv").write_text(f'cluster,name,note\n0,cats,"{cell}"\n1,"{cell}",\n')
    assert read_columns(tmp_path / "names.csv", ["cluster", "name"]) == [("0", "cats"), ("1", cell)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cluster,name\n0,cats, black\n1,cats, white", "line 2: there are more cells than titles, so 'black'"),
        ("Names\ncluster;name;\n0;dogs;\n1;cats;white", "line 4: there are more cells"),
        ('cluster,name\n0,dogs\n1,"cats\n2,birds', "line 3: a quote is left open"),
        ('cluster,name\n0,"cats\n1,"dogs"\n2,birds', "line 2: a quote is left open"),
        ('cluster,name\n0,"cats\n1,nails of 2"\n2,birds', "line 2: a quote is left open"),
        ('cluster,name,note\n0,"cats\n1,nails of 2",x', "line 2: a quote is left open"),
        ('cluster,name\n0,"big" cats', "line 2: .* text follows it"),
        ("cluster,name\n0,cats\n1;dogs", "line 3: '1;dogs' is one cell"),
        ("cluster,name,name\n0,cats,dogs", "line 1: .* one column named name"),
    ],
)
def test_no_cell_or_row_is_dropped(tmp_path, text, message):
    (tmp_path / "names.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_columns(tmp_path / "names.csv", ["cluster", "name"])


@pytest.mark.parametrize(
    "text",
    ['cluster,name,\n0,"cats, black",\n1\n', 'cluster, name\n0, "cats, black"\n1,', "cluster;name\n0;cats, black\n1;"],
)
def test_a_name_may_hold_a_comma(tmp_path, text):
    (tmp_path / "names.csv").write_text(text)
    assert read_columns(tmp_path / "names.csv", ["cluster", "name"]) == [("0", "cats, black"), ("1", "")]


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
    assert read_columns(tmp_path / "a.csv", ["id", "cluster"]) == [(" a,b;c.png", "0"), ("é.png", "1")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"PK\3\4\0\0\0", "not a text file"),
        (b"a.jpg\0b.jpg\0", "not a text file"),
        (b"id,score\na,1", "columns id, cluster"),
    ],
)
def test_an_unreadable_table_says_why(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_columns(tmp_path / "a.csv", ["id", "cluster"])
