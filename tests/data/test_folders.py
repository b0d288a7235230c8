import os
import pickle
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from data_samples import contents, difference, save_scenes, scene

from equipart_data import DataError, load_folder, open_source


def unlabelled(*names):
    return dict.fromkeys(names)


TRAIN = {"train/cat/a.png": "cat", "train/dog/a.png": "dog"}
LAYOUTS = {
    "flat": {"train": unlabelled("a.png", "b.png")},
    "mixed depths": {"train": unlabelled("a.png", "b.png", "c.png", "x/y/z/d.png", "u/v/w/e.png")},
    "by date": {"train": unlabelled("2023/may/a.png", "2024/june/a.png")},
    "one folder": {"train": unlabelled("images/a.png", "images/b.png")},
    "classes": {"train": {"cat/a.png": "cat", "dog/a.png": "dog"}},
    "classes and a stray": {"train": {"cover.png": None} | {f"{n % 2}/{n}.png": str(n % 2) for n in range(12)}},
    "test lacks a class": {"train": TRAIN, "test": {"test/dog/b.png": "dog"}},
    "test has a new class": {"train": TRAIN, "test": {"test/ant/b.png": "ant", "test/dog/b.png": "dog"}},
    "val stands in": {"train": TRAIN, "test": {"Validation/cat/b.png": "cat"}},
    "val beside test": {"train": TRAIN, "test": unlabelled("test/images/b.png"), "val": {"valid/cat/b.png": "cat"}},
    "splits without classes": {"train": unlabelled("Train/a.png"), "test": unlabelled("Test/a.png")},
    "splits without train": {"train": unlabelled("test/a.png", "val/a.png")},
    "leftovers": {"train": TRAIN | unlabelled("unlabeled/c.png"), "other": unlabelled("cover.png", "old/cat/a.png")},
    "nearly a test folder": {"train": unlabelled("train/a.png"), "other": unlabelled("test1/a.png")},
    "a class named train": {"train": {"bus/a.png": "bus", "car/a.png": "car", "train/a.png": "train"}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    expected = LAYOUTS[layout]
    save_scenes(tmp_path, [name for split in expected.values() for name in split])
    source = open_source(tmp_path)
    assert contents(source) == expected
    assert list(source.splits) == list(expected)
    assert [split.labels is None for split in source.splits.values()] == [
        not any(s.values()) for s in expected.values()
    ]


def test_labels_can_be_forced_on_or_off(tmp_path):
    save_scenes(tmp_path, ["deep/10/images/a.png", "deep/9/images/a.png", "plain/cat/a.png", "plain/dog/a.png"])
    assert load_folder(tmp_path / "deep", labels=True).classes == ["9", "10"]
    assert load_folder(tmp_path / "plain", labels=False).splits["train"].labels is None


def test_litter_is_passed_over_and_odd_images_are_used(tmp_path, monkeypatch):
    root = tmp_path / "photos"
    save_scenes(root, ["C.JPG", "real.png", ".ipynb_checkpoints/a.jpg", "._b.jpg", "__MACOSX/d.jpg", "z/e.png"])
    save_scenes(tmp_path, ["elsewhere/f.png", "outside.png"])
    (root / "real.png").rename(root / "png.jpg")
    (root / "notes.txt").touch()
    (root / "camera.CR3").touch()
    os.mkfifo(root / "pipe.jpg")
    links = {"z/loop": root, "up": tmp_path, "alias": root / "z", "linked": tmp_path / "elsewhere"}
    for name, target in (links | {"gone.jpg": "nowhere", "self.jpg": "self.jpg"}).items():
        (root / name).symlink_to(target)

    counts = []
    bar = SimpleNamespace(update=counts.append)
    monkeypatch.setattr("equipart_data.sources.folder.progress_bar", lambda unit: nullcontext(bar))
    source = load_folder(root)
    images = source.splits["train"].images
    assert images.ids == ["C.JPG", "linked/f.png", "png.jpg", "z/e.png"]
    assert difference(images.read(2), scene(12, 16, seed=1)) == 0
    assert max(counts) == 4
    assert dict(source.skipped) == {
        **{"gone.jpg": "broken link", "self.jpg": "broken link", "pipe.jpg": "not a regular file"},
        "camera.CR3": ".cr3 files are not supported",
    }


def test_whatever_looks_like_an_image_is_used_or_listed(tmp_path):
    used = ["1.2.840.77", "a.png", "download", "photo.jpg?width=200"]
    save_scenes(tmp_path, [*used, ".hidden.png", "a.png.bak"])
    (tmp_path / "LICENSE").write_text("P1 is the first party.")
    os.mkfifo(tmp_path / "pipe")
    source = load_folder(tmp_path)
    assert source.splits["train"].images.ids == used
    assert source.skipped == [
        (".hidden.png", "hidden file"),
        ("a.png.bak", "holds an image, but .bak is not an image's suffix"),
    ]
    assert difference(open_source(tmp_path / "download").splits["train"].images.read(0), scene(12, 16, seed=2)) == 0


def test_suffixes_choose_the_files(tmp_path):
    save_scenes(tmp_path, ["a.TIF", "a.png", "b.scan", "c"])
    source = load_folder(tmp_path, suffixes=[".tif", ".scan"])
    assert source.splits["train"].images.ids == ["a.TIF", "b.scan"]
    assert [name for name, _ in source.skipped] == ["a.png", "c"]


def test_a_name_that_is_not_utf8_gets_a_printable_id(tmp_path):
    save_scenes(tmp_path, [os.fsdecode(b"caf\xe9.png"), "café, <b>=.png"])
    images = load_folder(tmp_path).splits["train"].images
    assert images.ids == ["café, <b>=.png", r"caf\xe9.png"]
    assert images.read(1).shape == (12, 16, 3)


def test_a_single_image_is_a_source(tmp_path):
    save_scenes(tmp_path, ["a.png", "b.png"])
    images = open_source(tmp_path / "b.png").splits["train"].images
    assert (images.ids, images.path(0)) == (["b.png"], tmp_path / "b.png")


def test_the_fingerprint_follows_the_file_list_and_not_the_root(tmp_path):
    def fingerprint(name):
        return pickle.loads(pickle.dumps(load_folder(tmp_path / name))).splits["train"].images.fingerprint()

    save_scenes(tmp_path / "here", ["a.png", "b.png"])
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert fingerprint("here") == fingerprint("there")
    (tmp_path / "there/b.png").rename(tmp_path / "there/c.png")
    assert fingerprint("here") != fingerprint("there")


def test_a_missing_or_empty_folder_is_refused(tmp_path):
    with pytest.raises(DataError, match="nothing does not exist"):
        open_source(tmp_path / "nothing")
    with pytest.raises(DataError, match=r"holds no images$"):
        open_source(tmp_path)
    (tmp_path / "a.nii.gz").touch()
    with pytest.raises(DataError, match="nii files are not supported"):
        open_source(tmp_path)


LISTED = {"img/café 1.png": "cat", "img/b,c.png": "big dog", "d.jpg": None}
CLEAN = 'path,label\nimg/café 1.png,cat\n"img/b,c.png",big dog\nd.jpg,\n'
LISTS = {
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no header": CLEAN.partition("\n")[2],
    "title and empty rows": "Photos, May 2024\n\n,\n" + CLEAN.replace("cat\n", "cat\n\n,\n") + "Total,3",
    "semicolons": "sep=;\nFile Name;CLASS\nimg/café 1.png;cat\nimg/b,c.png;big dog\nd.jpg;N/A",
    "tabs, label first": "cat\timg/café 1.png\nbig dog\timg/b,c.png\n\td.jpg",
    "spaces": "img/café 1.png cat\nimg/b,c.png   big dog\nd.jpg",
    "padded": 'path | label\n img/café 1.png | cat \n "img/b,c.png"| big  dog\nd.jpg |',
    "more columns": ',width,image,label\n0,5,img/café 1.png,cat\n1,6,"img/b,c.png",big dog\n2,7,d.jpg,',
    "windows paths": CLEAN.replace("img/", ".\\img\\"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "repeated rows": CLEAN + CLEAN,
    "comments": "# old.png\n" + CLEAN,
}


@pytest.fixture
def read_list(tmp_path):
    def read(text):
        (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_source(tmp_path / "list.csv")

    save_scenes(tmp_path, LISTED)
    return read


@pytest.mark.parametrize("form", LISTS)
def test_a_list_reads_the_same_however_it_was_saved(read_list, form):
    source = read_list(LISTS[form])
    assert (contents(source), source.skipped) == ({"train": LISTED}, [])


@pytest.mark.parametrize("text", ["{}\n{}\n{}", 'Path\n"{}"\n"{}"\n"{}"', 'file,width\n{},3\n"{}",4\n{},5'])
def test_a_list_without_labels_invents_none(read_list, text):
    assert contents(read_list(text.format(*LISTED))) == {"train": unlabelled(*LISTED)}


@pytest.mark.parametrize(
    ("labels", "classes"),
    [("Cat cat CAT.", ["Cat"]), ("A a A", ["A", "a"]), ("10 1.0e+01 2.0", ["2", "10"]), ("m² M² m²", ["m²"])],
)
def test_spellings_of_one_label_are_one_class(read_list, labels, classes):
    assert read_list("\n".join(map("{};{}".format, LISTED, labels.split()))).classes == classes


def test_a_list_has_splits_absolute_paths_and_missing_files(read_list, tmp_path):
    source = read_list(f"path,label,split\nlost.png,1,train\nimg/café 1.png,1.0,Val\n{tmp_path}/d.jpg,1,train")
    assert contents(source) == {"train": {f"{tmp_path}/d.jpg": "1"}, "test": {"img/café 1.png": "1"}}
    assert source.skipped == [("lost.png", "file not found")]
    assert np.array_equal(source.splits["test"].images.read(0), scene(12, 16))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no image files"),
        ("name,age\nAda,36", "lists no image files"),
        ("lost.png\nmissing.png", "none of the files.*lost.png"),
        ("path,split\nd.jpg,holdout", "line 2: the split is 'holdout'"),
        ("d.jpg,cat,7", "add a header"),
        ("d.jpg,cat\n\nd.jpg,dog", "line 3: d.jpg is listed again"),
        ('path,label\nd.jpg,"cat\nimg/café 1.png,dog', "line 2.*quote"),
        (b"PK\3\4\0\0\0", "not a folder, an image"),
    ],
)
def test_a_list_that_cannot_be_understood_says_why(read_list, text, message):
    with pytest.raises(DataError, match=message):
        read_list(text)
