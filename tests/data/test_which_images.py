"""Every image is used or listed, in its own split and with its own label, or the source is refused."""

import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_samples import contents, save_scenes

from equipart_data import DataError, open_source
from equipart_data.sources.shards import storage
from shard_samples import encoded, picture, write_tar

IMAGE = encoded(0)
MASK = encoded(1)


def cells(content, count=2):
    return [{"bytes": content, "path": None}] * count


def write_shard(path, /, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tar":
        return write_tar(path, {"0.png": IMAGE, "1.png": IMAGE})
    pq.write_table(pa.table(columns or {"image": cells(IMAGE)}), path)
    return path


def shards_by_split(source):
    return {split: sorted({name.rpartition("/")[0] for name in ids}) for split, ids in contents(source).items()}


def first_image(source):
    return source.splits["train"].images.read(0).tobytes()


def parts(*names):
    return [f"{name}-00000-of-00001.parquet" for name in names]


SPLITS = {
    "eval": {"train": parts("train"), "test": parts("eval")},
    "dev": {"train": parts("train"), "test": parts("test"), "val": parts("dev")},
    "eval beside test": {"train": parts("train"), "test": parts("test"), "eval": parts("eval")},
    "shifted": {"train": parts("data/train"), "test": parts("data/test"), "test_ood": parts("data/test_ood")},
    "unknown": {"train": parts("train", "unsupervised"), "holdout": parts("holdout")},
    "shifted tar": {"train": ["train-0.tar"], "test": ["test-0.tar"], "test_ood": ["test_ood-0.tar"]},
    "a class of trains": {"train": ["airliner.tar", "bullet_train.tar", "bus.tar"]},
    "only trains": {"train": ["bullet_train.tar", "freight_train.tar"]},
    "a class of tubes": {"train": ["bus.tar", "test_tube.tar"]},
    "in folders": {"train": ["train/bus.tar", "train/test_tube.tar"], "test": ["test/bullet_train.tar"]},
    "with a prefix": {"train": ["in1k-train-0.tar"], "test": ["in1k-val-0.tar"], "other": ["in1k-extra-0.tar"]},
    "with other words": {"train": ["img_train.tar"], "test": ["img_test_v2.tar"], "val": ["val2017.tar"]},
    "pairs in folders": {
        "train": ["dev/train-0.tar", "prod/train-0.tar"],
        "test": ["dev/test-0.tar", "prod/test-0.tar"],
    },
    "a pair in train": {"train": ["train/train-0.tar"], "test": ["test/0.tar"], "val": ["train/val-0.tar"]},
    "dev without train": {"train": ["dev/0.tar", "prod/0.tar"]},
    "nearly test": {"train": ["train.tar"], "other": ["TestImages.tar"]},
    "the rest": {"train": ["shard-0.tar", "shard-1.tar"], "test": ["test.tar"]},
}


@pytest.mark.parametrize("layout", SPLITS)
def test_splits_come_from_whole_names(tmp_path, layout):
    for names in SPLITS[layout].values():
        for name in names:
            write_shard(tmp_path / name)
    assert shards_by_split(open_source(tmp_path)) == SPLITS[layout]


@pytest.mark.parametrize("names", [("train", "bus", "car"), ("bullet_train", "test_tube", "bus")])
def test_a_shard_that_may_be_a_split_or_a_class_is_not_guessed(tmp_path, names):
    for name in names:
        write_shard(tmp_path / f"{name}.tar")
    with pytest.raises(DataError, match=r"may be the train split, or a class beside bus\. For classes, add --labels"):
        open_source(tmp_path)
    source = open_source(tmp_path, labels=True)
    assert (list(source.splits), source.classes) == (["train"], sorted(names))


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        ("train valley bus", {"train": 3}),
        ("train eval", {"train": 1, "test": 1}),
        *(
            (f"train {name}", {"train": 1, "other": 1})
            for name in ("TestImages", "testA", "testimages", "valImages", "validate", "tests")
        ),
        ("bullet_train test_tube bus", {"train": 3}),
    ],
)
def test_so_do_those_of_folders(tmp_path, folders, sizes):
    save_scenes(tmp_path, [f"{folder}/a.png" for folder in folders.split()])
    assert {split: len(ids) for split, ids in contents(open_source(tmp_path)).items()} == sizes


@pytest.mark.parametrize("folders", ["race_track test_track train_track", "train2017 val2017"])
def test_folders_without_train_stay_one_split_as_in_stored_runs(tmp_path, folders):
    save_scenes(tmp_path, [f"{folder}/a.png" for folder in folders.split()])
    with pytest.warns(UserWarning, match="are all training images. For splits, name them train and test"):
        sources = [open_source(tmp_path), open_source(tmp_path, labels=True)]
    assert [(list(source.splits), source.classes) for source in sources] == [(["train"], folders.split())] * 2


@pytest.mark.parametrize("folders", ["bus testudo train", "bus train train_station"])
def test_nor_is_a_folder_guessed(tmp_path, folders):
    save_scenes(tmp_path, [f"{folder}/a.png" for folder in folders.split()])
    with pytest.raises(DataError, match=r"may be the train split, or a class beside .* add --labels"):
        open_source(tmp_path)
    source = open_source(tmp_path, labels=True)
    assert (list(source.splits), source.classes) == (["train"], folders.split())


def test_subsets_and_splits_are_those_of_the_card(tmp_path):
    for name in ("birds/a", "birds/b", "cars/a", "cars/b", "old"):
        write_shard(tmp_path / f"{name}.parquet")
    configs = [
        {"config_name": "birds", "data_files": "birds/*"},
        {
            "config_name": "cars",
            "default": True,
            "data_dir": "cars",
            "data_files": [{"split": "train", "path": "b.*"}, {"split": "ood", "path": ["a.parquet"]}],
        },
    ]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n# Card")
    source = open_source(tmp_path)
    assert shards_by_split(source) == {"train": ["cars/b.parquet"], "ood": ["cars/a.parquet"]}
    assert sorted(dict(source.skipped)) == ["birds/a.parquet", "birds/b.parquet", "old.parquet"]
    birds, everything = source.notes[0].split("'")[1::2]
    assert shards_by_split(open_source(birds)) == {"train": ["a.parquet", "b.parquet"]}
    assert len(open_source(everything).splits["train"].images) == 10


def test_a_split_column_holds_rows_out(tmp_path):
    splits = ["train", "Test", "train", "validation", "query", ""]
    names = [f"{number}.png" for number in range(6)]
    expected = {"train": ["0.png", "2.png", "5.png"], "test": ["1.png"], "val": ["3.png"], "query": ["4.png"]}
    images = [{"bytes": encoded(seed), "path": name} for seed, name in enumerate(names)]
    write_shard(tmp_path / "train.parquet", image=images, split=splits)
    save_scenes(tmp_path / "folder", names)
    (tmp_path / "folder/metadata.csv").write_text(
        "\n".join(map("{},{}".format, ["file_name", *names], ["split", *splits]))
    )
    shutil.make_archive(tmp_path / "all", "zip", tmp_path / "folder")
    members = {}
    for number, split in enumerate(splits):
        members |= {f"{number}.png": IMAGE, f"{number}.json": json.dumps({"split": split}).encode()}
    write_tar(tmp_path / "all.tar", members)
    for name in ("train.parquet", "folder", "all.zip", "all.tar"):
        assert {split: list(ids) for split, ids in contents(open_source(tmp_path / name)).items()} == expected
    images = open_source(tmp_path / "train.parquet").splits["train"].images
    assert [images.read(index).tobytes() for index in range(3)] == [picture(seed).tobytes() for seed in (0, 2, 5)]


def write_with_masks(path, title):
    if path.suffix == ".parquet":
        return write_shard(path, mask=cells(MASK), **{title: cells(IMAGE)})
    members = {f"{key}.{field}.png": data for key in "ab" for field, data in [("mask", MASK), (title, IMAGE)]}
    if path.suffix == ".tar":
        return write_tar(path, members)
    for name, content in members.items():
        (path.parent / name).write_bytes(content)
    path.write_text(f"mask,{title}\n" + "".join(f"{key}.mask.png,{key}.{title}.png\n" for key in "ab"))
    return path


@pytest.mark.parametrize("name", ["a.parquet", "a.tar", "a.csv"])
def test_masks_are_not_taken_for_the_images(tmp_path, name):
    source = open_source(write_with_masks(tmp_path / name, "image"))
    assert (len(source.splits["train"].images), first_image(source)) == (2, picture(0).tobytes())

    path = write_with_masks(tmp_path / name, "scan")
    with pytest.raises(DataError, match="has images in mask and in scan; say which to use with --image-column"):
        open_source(path)
    assert first_image(open_source(path, image_column="scan")) == picture(0).tobytes()
    assert first_image(open_source(path, image_column="mask")) == picture(1).tobytes()
    with pytest.raises(DataError, match="no images in scna; --image-column may be mask or scan"):
        open_source(path, image_column="scna")


def test_files_that_begin_alike_are_no_fields(tmp_path):
    names = ["cat.0.png", "cat.1.png", "dog.0.png", "dog.1.png"]
    path = write_tar(tmp_path / "a.tar", {"cat.0.cls": b"x"} | dict.fromkeys(names, IMAGE))
    assert contents(open_source(path)) == {"train": dict.fromkeys(names) | {"cat.0.png": "x"}}


@pytest.mark.parametrize("fields", [("png", "cls"), ("input.png", "output.cls"), ("png", "meta.json")])
@pytest.mark.parametrize("label_first", [False, True])
def test_labels_are_those_of_webdataset_s_samples(tmp_path, fields, label_first):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    members = []
    for label, key in enumerate(["0", "1", "0", "x/2", "1"]):
        sample = [(f"{key}.{fields[0]}", IMAGE), (f"{key}.{fields[1]}", str(label).encode())]
        members += reversed(sample) if label_first else sample
    path = write_tar(tmp_path / "a.tar", members)
    with path.open("rb") as stream:
        theirs = [int(each[fields[1]]) for each in group_by_keys(tar_file_expander([{"url": "", "stream": stream}]))]
    assert open_source(path).splits["train"].labels.tolist() == theirs == [0, 1, 2, 3, 4]


def test_no_member_or_shard_vanishes(tmp_path):
    write_tar(tmp_path / "a.tar", dict.fromkeys(["../a.png", "/b.png", "x/../../../c.png", ".old/d.png"], IMAGE))
    write_shard(tmp_path / "a.parquet")
    write_shard(tmp_path / "b.tar")
    write_shard(tmp_path / "b.parquet", key=["0", "1"], caption=["x", "y"])  # as from img2dataset
    write_shard(tmp_path / "c.parquet", url=["x"])
    write_tar(tmp_path / "d.tar", {"0.npy": b"?"})
    (tmp_path / "e.tar.zst").touch()
    (tmp_path / "f.tar").symlink_to("nowhere")
    for location in (tmp_path, f"{tmp_path}/*"):
        source = open_source(location)
        assert source.splits["train"].images.ids == [
            *("a.parquet/0", "a.parquet/1", "a.tar/a.png", "a.tar/b.png", "a.tar/c.png", "b.tar/0.png", "b.tar/1.png")
        ]
        assert sorted(dict(source.skipped)) == ["a.tar/.old/d.png", "c.parquet", "d.tar", "e.tar.zst", "f.tar"]


def test_nothing_vanishes_from_a_folder_or_a_list(tmp_path):
    names = [f"{number}.png" for number in range(21)]
    save_scenes(tmp_path, [*names, ".old/a.png"])
    write_shard(tmp_path / "more.parquet")
    write_shard(tmp_path / "labels.parquet", path=names)
    (tmp_path / "unmounted").symlink_to("nowhere")
    assert list(dict(open_source(tmp_path).skipped)) == [".old/", "more.parquet", "unmounted"]

    (tmp_path / "list.csv").write_text("path,label\n0.png,x\ntotal eclipse,x\n#7,y\nTotal,3")
    assert list(dict(open_source(tmp_path / "list.csv").skipped)) == ["total eclipse", "#7"]
    (tmp_path / "list.csv").write_text("path,label\n0.png,cats, black\n1.png,cats, white")
    with pytest.raises(DataError, match="line 2: there are more cells than titles"):
        open_source(tmp_path / "list.csv")


def test_images_in_a_form_that_is_not_read_get_a_remedy(tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/data-00000-of-00001.arrow").touch()
    with pytest.raises(DataError, match=r"Arrow files are not read; .*to_parquet"):
        open_source(tmp_path / "saved")
    lists = write_shard(tmp_path / "pairs/train.parquet", images=[cells(IMAGE)], text=["a caption"])
    for location in (lists, lists.parent):
        with pytest.raises(DataError, match="column images holds lists; give each image a row"):
            open_source(location)
    blobs = write_shard(tmp_path / "blobs.parquet", blob=[IMAGE])
    with pytest.raises(DataError, match="add --image-column blob"):
        open_source(blobs)
    assert first_image(open_source(blobs, image_column="blob")) == picture(0).tobytes()


def rewrite(path, write):
    """With the same size and modification time."""
    before = path.stat()
    write()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize("has_change_times", [True, False])
def test_a_rewritten_shard_is_listed_again(tmp_path, monkeypatch, has_change_times):
    if not has_change_times:
        monkeypatch.setattr(storage.Storage, "stat", lambda self, name: storage.StoredFile(name, 10240, "0"))
    path = write_tar(tmp_path / "a.tar", {"a.png": IMAGE})
    before = open_source(path).splits["train"].images.stamp(0)
    rewrite(path, lambda: write_tar(path, {"b.png": IMAGE}))
    images = open_source(path).splits["train"].images
    assert images.ids == ["b.png"]
    assert images.stamp(0) != before


def test_fresh_trusts_no_index(tmp_path, monkeypatch):
    monkeypatch.setattr(storage.Storage, "with_sample", lambda self, file: storage.StoredFile(file.name, file.size, ""))
    open_source(write_tar(tmp_path / "a.tar", {"a.png": IMAGE}))
    path = write_tar(tmp_path / "a.tar", {"b.png": IMAGE})
    found = [open_source(path, fresh=fresh).splits["train"].images.ids[0] for fresh in (False, True, False)]
    assert found == ["a.png", "b.png", "b.png"]


def test_the_stamp_of_a_row_with_only_a_path_follows_the_file(tmp_path):
    (tmp_path / "files").mkdir()
    files = [tmp_path / "files/a.bmp", tmp_path / "files/b.bmp"]
    for file in files:
        picture(0).save(file)
    rows = [{"bytes": None, "path": str(files[0])}, {"bytes": None, "path": "files/b.bmp"}, *cells(IMAGE, 1)]
    path = write_shard(tmp_path / "a.parquet", image=rows)

    def stamps():
        images = open_source(path, cache=tmp_path / "cache").splits["train"].images
        return [(images.stamp(index), images.read(index).tobytes()) for index in range(3)]

    for changed, file in enumerate(files):
        before = stamps()
        rewrite(file, lambda file=file: picture(1).save(file))
        after = stamps()
        assert [index for index in range(3) if before[index] != after[index]] == [changed]
        assert after[changed][1] == picture(1).tobytes()
