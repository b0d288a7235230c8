import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_samples import contents, save_scenes

from equipart_data import DataError, open_source

KAGGLE = {"a1.jpg": "0", "b2.png": "1", "1.2.840.jpg": "0", "007.jpg": "1"}
TABLES = {
    "ids": "id,label\na1,0\nb2,1\n1.2.840,0\n007,1",
    "names": "image,label\na1.jpg,0\nb2.png,1\n1.2.840.jpg,0\n007.jpg,1",
    "after a spreadsheet": "Image ID;Target\r\nA1;0\r\nb2;1\r\n1.2.840;0\r\n7;1\r\nTotal;2",
    "unknown titles": ",id_code,diagnosis\n0,a1,0\n1,b2,1\n2,1.2.840,0\n3,007,1",
    "no header": "a1 0\nb2 1\n1.2.840 0\n007 1",
    "from another machine": "\n".join(rf"C:\kaggle\input\{name},{label}" for name, label in KAGGLE.items()),
}


@pytest.fixture
def kaggle(tmp_path):
    def read(text, name="labels.csv", **options):
        (tmp_path / name).write_text(text)
        return open_source(tmp_path / name, **options)

    save_scenes(tmp_path / "train", KAGGLE)
    return read


@pytest.mark.parametrize("form", TABLES)
@pytest.mark.parametrize("has_root", [True, False])
def test_ids_may_lack_a_folder_or_a_suffix(kaggle, tmp_path, form, has_root):
    source = kaggle(TABLES[form], image_root=tmp_path / "train" if has_root else None)
    assert (contents(source), source.skipped) == ({"train": KAGGLE}, [])
    assert source.splits["train"].images.path(0) == tmp_path / "train/a1.jpg"


@pytest.mark.parametrize("header", ["", "id,label\n", "Key,Class\n"])
def test_a_missing_id_is_listed_wherever_it_stands(kaggle, header):
    source = kaggle(f"{header}lost1,0\na1,0\nlost two,1\nb2,1\n# a note")
    assert contents(source) == {"train": {"a1.jpg": "0", "b2.png": "1"}}
    assert list(dict(source.skipped)) == ["lost1", "lost two"]


def test_a_caption_may_have_lines_that_begin_like_rows(kaggle):
    source = kaggle('id,label,caption\n7,0,"seen in\n2024, May"\na1,1,"Big" dog')
    assert contents(source) == {"train": {"007.jpg": "0", "a1.jpg": "1"}}


@pytest.mark.parametrize(
    "rows",
    [
        'a1,"0\nb2,1',
        'a1,"0\nb2,"1"',
        'a1.jpg,"0\nb2.png,nails of 2"',
        'a1,"0\nb2,nails of 2"',
        'a1.jpg,"0\nb2.png, 2"',
        'a1.jpg,"0\nb2.png,(2)"',
        '"a1.jpg,0\nb2.png,1"\n007.jpg,1',
    ],
)
def test_an_open_quote_takes_in_no_row(kaggle, rows):
    with pytest.raises(DataError, match="line 2: a quote is left open"):
        kaggle(f"id,label\n{rows}")


def test_an_open_quote_in_a_folders_metadata_is_reported(kaggle, tmp_path):
    (tmp_path / "train/metadata.csv").write_text('file_name,label\na1.jpg,"cat\nb2.png, nails of 2"\n007.jpg,dog')
    (note,) = open_source(tmp_path / "train").notes
    assert "line 2: a quote is left open" in note


def test_below_a_header_any_text_is_an_id(kaggle):
    assert kaggle("May 2024\nid,label\nlost one,cat\na1,dog").skipped == [("lost one", "file not found")]


@pytest.mark.parametrize("name", ["empty.csv", "empty.jsonl"])
def test_an_empty_table_is_refused(kaggle, name):
    with pytest.raises(DataError, match="lists no image files"):
        kaggle("", name)


def test_a_list_of_files_without_suffixes_loses_none(tmp_path):
    save_scenes(tmp_path, ["0.jpg", "3", "old/gone.jpg"])
    (tmp_path / "list.txt").write_text("gone_first\n0.jpg\n3\ngone.jpg\ngone_too\n")
    source = open_source(tmp_path / "list.txt")
    assert source.splits["train"].images.ids == ["0.jpg", "3"]
    assert list(dict(source.skipped)) == ["gone_first", "gone.jpg", "gone_too"]


def test_labels_and_row_numbers_are_not_taken_for_numbered_files(tmp_path):
    save_scenes(tmp_path / "images", ["0.png", "1.png", "2.png"])
    (tmp_path / "t.csv").write_text(",label,id\n0,1,2\n1,0,0\n2,0,1")
    assert contents(open_source(tmp_path / "t.csv")) == {"train": {"2.png": "1", "0.png": "0", "1.png": "0"}}


def test_an_id_that_means_two_files_is_not_guessed(kaggle, tmp_path):
    save_scenes(tmp_path / "test_images", ["a1.jpg"])
    with pytest.raises(DataError, match=r"line 2: a1 may be test_images/a1\.jpg or train/a1\.jpg; .* --root"):
        kaggle("id\na1")
    for name, folder in {"train.csv": "train", "test.csv": "test_images"}.items():
        assert kaggle("id\na1", name).splits["train"].images.root == tmp_path / folder
    with pytest.raises(DataError, match="--root"):
        kaggle("id\nb2", "test.csv")
    with pytest.raises(DataError, match="nowhere is not a folder"):
        kaggle("id\na1", image_root=tmp_path / "nowhere")
    with pytest.raises(DataError, match="is for a table"):
        open_source(tmp_path, image_root=tmp_path)


def test_a_column_with_an_unknown_title_holds_labels_only_on_request(kaggle):
    assert kaggle("id,has_cactus\na1,0\nb2,1").classes == []
    assert kaggle("id,has_cactus\na1,0\nb2,1", labels=True).classes == ["0", "1"]


@pytest.mark.parametrize(("labels", "count"), [("1 1,000", 2), ("1 1.000", 2), ("1 1,0", 1), ("1000 1000.000", 1)])
def test_a_thousand_is_not_one(kaggle, labels, count):
    assert len(kaggle("a1;{}\nb2;{}".format(*labels.split())).classes) == count


RECORDS = [
    {"file_name": "a.png", "label": "cat", "objects": {"bbox": [1, 2]}},
    {"label": 3, "file_name": "sub/é.png", "text": 'two\nlines, "quoted"'},
    {"file_name": "c.png", "label": None},
    {"file_name": "lost.png", "label": "cat"},
]


def write_metadata(path):
    flat = [{"file_name": record["file_name"], "label": str(record["label"] or "")} for record in RECORDS]
    if path.suffix == ".jsonl":
        path.write_text("\r\n".join(map(json.dumps, RECORDS)) + "\n\n", encoding="utf-8-sig")
    elif path.suffix == ".csv":
        path.write_text("file_name,label\n" + "\n".join(",".join(row.values()) for row in flat))
    else:
        pq.write_table(pa.Table.from_pylist(flat), path)


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.parquet"])
def test_hugging_faces_metadata_gives_labels_as_a_list_and_in_a_folder(tmp_path, name):
    expected = {"a.png": "cat", "sub/é.png": "3", "c.png": None}
    save_scenes(tmp_path / "train", expected)
    write_metadata(tmp_path / "train" / name)
    for path, prefix in [(f"train/{name}", ""), ("train", ""), ("", "train/")]:
        source = open_source(tmp_path / path)
        assert contents(source) == {"train": {prefix + file: label for file, label in expected.items()}}
        assert source.skipped == [(f"{prefix}lost.png", "file not found")]
    assert open_source(tmp_path, labels=False).classes == []


@pytest.mark.parametrize("rows", ['a.png,"cat\nb.png,dog', "a.png,cats, black\nb.png,cats, white"])
def test_metadata_with_a_broken_row_gives_no_wrong_labels(tmp_path, rows):
    save_scenes(tmp_path, ["a.png", "b.png"])
    (tmp_path / "metadata.csv").write_text(f"file_name,label\n{rows}")
    source = open_source(tmp_path)
    assert source.classes == []
    assert "metadata.csv, line 2" in source.notes[0]


def test_metadata_that_gives_no_labels_leaves_the_folders_own(tmp_path):
    save_scenes(tmp_path, ["cat/a.png", "dog/b.png"])
    (tmp_path / "metadata.csv").write_text("file_name,text\ncat/a.png,a caption")
    (tmp_path / "cat/metadata.csv").write_text("patient,label\n1,x")
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "cat/a.png"}\n{"file_name": ')
    source = open_source(tmp_path)
    assert source.classes == ["cat", "dog"]
    assert "metadata.jsonl, line 2" in source.notes[0]
    with pytest.raises(DataError, match="line 2: expected one JSON object per line"):
        open_source(tmp_path / "metadata.jsonl")
