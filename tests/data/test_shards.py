import io
import json
import os
import pickle
import shutil
import sys
import tarfile
import zipfile
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_samples import contents

from equipart_data import Blocks, DataError, Loader, epoch_batches, open_source
from equipart_data.sources.shards import formats as shard_formats
from equipart_data.sources.shards import images as shard_images
from equipart_data.sources.shards import indexing
from equipart_data.sources.shards import parquet as parquet_shards
from equipart_data.sources.shards import tar as tar_shards
from shard_samples import (
    CLASSES,
    encoded,
    picture,
    samples,
    write_archive,
    write_folder,
    write_parquet,
    write_tar,
    write_webdataset,
)

ROWS = samples(24)
WRITERS = {
    "zip": lambda root: write_archive(root / "all", write_folder(root / "photos", ROWS), "zip"),
    "tar of a folder": lambda root: write_archive(root / "all", write_folder(root / "photos", ROWS), "tar"),
    "tar.gz of a folder": lambda root: write_archive(root / "all", write_folder(root / "photos", ROWS), "gztar"),
    "webdataset": lambda root: write_webdataset(root / "shards", ROWS, 10),
    "webdataset with json": lambda root: write_webdataset(
        root / "shards", ROWS, 10, label=lambda number: {"json": {"url": "x", "label": CLASSES[number]}}
    ),
    "webdataset, compressed": lambda root: write_webdataset(root / "shards", ROWS, 10, name="%03d.tar.gz"),
    "webdataset, numbered without zeros": lambda root: write_webdataset(root / "shards", ROWS, 2, name="%d.tar"),
    "range": lambda root: f"{write_webdataset(root / 'shards', ROWS, 10)}/shard-{{000..002}}.tar",
    "wildcard": lambda root: f"{write_webdataset(root / 'shards', ROWS, 10).parent}/*/shard-*.tar",
    "parquet": lambda root: write_parquet(root / "set/data", ROWS, 10).parent,
    "one parquet file": lambda root: write_parquet(root, ROWS, 24, split="test") / "test-00000-of-00001.parquet",
}


def load_all(images, **options):
    """Each image's pixels, or the reason why it has none."""
    with Loader(images, "cpu", **options) as loader:
        (batch,) = loader.load([np.arange(len(images))])
    found = dict(zip(batch.indices.tolist(), (image.numpy() for image in batch), strict=True)) | dict(batch.failures)
    return [found[index] for index in range(len(images))]


def seeds_of(source, count=24):
    """The seed of each training image that can be read."""
    seeds = {picture(seed).tobytes(): seed for seed in range(count)}
    loaded = load_all(source.splits["train"].images, workers=0)
    return [seeds[pixels.tobytes()] for pixels in loaded if not isinstance(pixels, str)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_each_kind_gives_the_folders_pixels_and_labels_in_its_order(tmp_path, kind):
    location = WRITERS[kind](tmp_path)
    files = sorted(tmp_path.rglob("*"))
    source = open_source(location)
    train = source.splits["train"]
    assert (list(source.splits), source.skipped) == (["train"], [])
    assert train.labels.tolist() == [label for *_, label in ROWS]
    assert source.classes in (CLASSES, ["0", "1", "2"])
    assert len(set(train.images.ids)) == 24
    expected = [np.asarray(picture(seed)) for seed in range(24)]
    assert np.array_equal(load_all(train.images, workers=0), expected)
    assert np.array_equal(load_all(train.images, workers=2), expected)
    assert np.array_equal(load_all(train.images, workers=1, blocks=train.images.blocks()), expected)
    assert np.array_equal(pickle.loads(pickle.dumps(train.images)).read(-1), expected[-1])
    assert sorted(tmp_path.rglob("*")) == files


def test_an_id_names_the_member_and_among_several_shards_the_shard(tmp_path):
    folder = write_folder(tmp_path / "photos", ROWS)
    archive = shutil.make_archive(str(tmp_path / "all"), "zip", folder)
    in_zip, in_folder = (open_source(path).splits["train"].images for path in (archive, folder))
    assert in_zip.ids == in_folder.ids
    assert in_zip.fingerprint() == in_folder.fingerprint()
    assert open_source(write_webdataset(tmp_path / "tar", ROWS, 10)).splits["train"].images.ids[9:11] == [
        *("shard-000.tar/9.png", "shard-001.tar/10.png")
    ]
    ids = open_source(write_parquet(tmp_path / "parquet", ROWS, 24)).splits["train"].images.ids
    assert ids[-1] == "train-00000-of-00001.parquet/0023.png"


def test_splits_come_from_the_shards_names_and_classes_from_the_features(tmp_path):
    write_parquet(tmp_path / "data", ROWS[:16], 10, classes=["NA", "cat", "Cat"])
    write_parquet(
        tmp_path / "data", [(*row[:2], -1) for row in ROWS[:2]], 9, split="test", classes=["NA", "cat", "Cat"]
    )
    write_parquet(tmp_path / "data", ROWS[20:], 10, split="validation", classes=["NA", "cat", "Cat"])
    (tmp_path / "teaser.png").write_bytes(encoded(0))
    source = open_source(tmp_path)
    assert source.classes == ["NA", "cat", "Cat"]
    classes = {split: Counter(labels.values()) for split, labels in contents(source).items()}
    assert classes == {"train": {"NA": 8, "cat": 8}, "test": {None: 2}, "val": {"Cat": 4}}
    assert source.skipped == [("teaser.png", "an image file among shards")]
    assert open_source(tmp_path, labels=False).splits["train"].labels is None


IMAGE = encoded(0)
LAYOUTS = {
    "splits inside": (
        {"a.tar": ["set/train/cat/1.png", "set/train/dog/1.png", "set/val/dog/1.png"]},
        {"train": ["cat", "dog"], "test": ["dog"]},
    ),
    "an archive per split": (
        {"train.tar": ["train_images/cat/1.png", "train_images/dog/1.png"], "test.tar": ["test_images/1.png"]},
        {"train": ["cat", "dog"], "test": [None]},
    ),
    "an archive per class": ({"cat.tar": ["cat/1.png"], "dog.tar": ["dog/1.png"]}, {"train": ["cat", "dog"]}),
    "flat shards": ({"cat.tar": ["1.png"], "dog.tar": ["1.png"]}, {"train": [None, None]}),
    "unlabelled": ({"train-0.tar": ["1.png"], "unlabeled-0.tar": ["1.png"]}, {"train": [None, None]}),
    "only a test split": ({"test-0.tar": ["1.png"], "val-0.tar": ["1.png"]}, {"train": [None, None]}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    shards, expected = LAYOUTS[layout]
    for name, members in shards.items():
        write_tar(tmp_path / name, dict.fromkeys(members, IMAGE))
    assert {split: list(labels.values()) for split, labels in contents(open_source(tmp_path)).items()} == expected
    if layout == "flat shards":
        assert open_source(tmp_path, labels=True).classes == ["cat", "dog"]


def test_odd_members_of_a_tar_file(tmp_path):
    members = [
        *[
            ("./a.v1.png", IMAGE),
            ("a.cls", b"3\r\n"),
            ("b.JSON", json.dumps({"Class": 1.0}).encode()),
            ("b.png", IMAGE),
        ],
        *[("c.img", IMAGE), ("c.json", b"{broken"), ("c.txt", b"a caption"), ("no_suffix", IMAGE), ("README", b"hi")],
        *[("b.png", encoded(1)), ("._b.png", b"fork"), ("__MACOSX/b.png", b"fork"), ("raw.nef", b"?"), ("in.zip", b"")],
        (os.fsdecode(b"caf\xe9.png"), IMAGE),
    ]
    path = write_tar(tmp_path / "odd.tar", members)
    with tarfile.open(path, "a") as archive:
        for name, kind, target in [("hard.png", tarfile.LNKTYPE, "no_suffix"), ("out.png", tarfile.SYMTYPE, "../x")]:
            entry = tarfile.TarInfo(name)
            entry.type = kind
            entry.linkname = target
            archive.addfile(entry)
    path.write_bytes(path.read_bytes() + write_tar(tmp_path / "more.tar", {"joined.png": encoded(2)}).read_bytes())

    source = open_source(path)
    assert contents(source)["train"] == {
        **{"a.v1.png": "3", "b.png": "1", "c.img": None, "no_suffix": None, "b.png#4": None},
        **dict.fromkeys([r"caf\xe9.png", "joined.png", "hard.png"]),
    }
    assert seeds_of(source) == [0, 0, 0, 0, 1, 0, 2, 0]
    assert sorted(dict(source.skipped)) == ["in.zip", "out.png", "raw.nef"]


def test_odd_members_of_a_zip_file(tmp_path):
    path = tmp_path / "odd.ZIP"
    methods = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("set/metadata.csv", "file_name;label\nimg/0.png;x\ncafé.png;y")
        archive.writestr("set/caf__.png", encoded(4))
        for seed, method in enumerate(methods):
            archive.writestr(f"set\\img\\{seed}.png", encoded(seed), method)
        archive.writestr("locked.png", IMAGE)
        archive.filelist[-1].flag_bits |= 1
    path.write_bytes(path.read_bytes().replace(b"caf__", "café".encode()))  # UTF-8 without its flag
    source = open_source(path)
    labels = {"set/café.png": "y", "set/img/0.png": "x"} | dict.fromkeys(f"set/img/{n}.png" for n in (1, 2, 3))
    assert (contents(source), source.skipped) == ({"train": labels}, [("locked.png", "encrypted")])
    assert seeds_of(source) == [4, 0, 1, 2, 3]


def test_parquet_from_other_writers(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(1))
    pictures = [{"bytes": IMAGE, "path": None}, {"bytes": None, "path": "a.png"}, None, {"bytes": None, "path": "x"}]
    pq.write_table(pa.table({"mask": pictures, "img": pictures}), tmp_path / "structs.parquet")
    source = open_source(tmp_path / "structs.parquet")
    assert source.splits["train"].images.ids == ["0", "a.png", "2", "x"]
    assert seeds_of(source) == [0, 1]
    assert source.skipped == [("structs.parquet", "column mask is not used, only img")]

    pq.write_table(pa.table({"id": [7, 7], "jpg": [IMAGE, IMAGE], "class": ["x", None]}), tmp_path / "plain.parquet")
    assert contents(open_source(tmp_path / "plain.parquet")) == {"train": {"7": "x", "7#1": None}}


def test_an_archive_beside_the_images_is_listed_and_left_alone(tmp_path):
    folder = write_folder(tmp_path / "photos", ROWS[:6])
    shutil.move(write_archive(tmp_path / "backup", folder, "tar"), folder)
    source = open_source(folder)
    assert source.splits["train"].images.ids == [path for path, *_ in ROWS[:6]]
    assert list(dict(source.skipped)) == ["backup.tar"]


def _overwrite(content, start, length, byte=b"\x55"):
    return content[:start] + byte * length + content[start + length :]


def _header_of(content, name):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return archive.getmember(name)


TAR_DAMAGE = {  # and the images that it costs
    "cut inside an image": (lambda data: data[: _header_of(data, "14.png").offset_data + 9], range(14, 20)),
    "cut between images": (lambda data: data[: _header_of(data, "14.cls").offset], range(14, 20)),
    "a bad header": (lambda data: _overwrite(data, _header_of(data, "14.png").offset_data - 512, 512), [14]),
    "a bad last header": (lambda data: _overwrite(data, _header_of(data, "19.png").offset_data - 512, 512), [19]),
    "zeros": (lambda data: _overwrite(data, _header_of(data, "14.png").offset, 2048, b"\0"), [14]),
    "a web page": (lambda data: b"<html>Not found</html>" * 99, range(10, 20)),
    "empty": (lambda data: b"", range(10, 20)),
}


@pytest.mark.parametrize("damage", TAR_DAMAGE)
def test_a_damaged_tar_shard_costs_its_own_images(tmp_path, damage):
    change, lost = TAR_DAMAGE[damage]
    shard = write_webdataset(tmp_path, ROWS, 10) / "shard-001.tar"
    shard.write_bytes(change(shard.read_bytes()))
    for source in (open_source(tmp_path), open_source(tmp_path)):
        assert seeds_of(source) == [seed for seed in range(24) if seed not in lost]
        assert {name.partition("/")[0] for name, _ in source.skipped} == {"shard-001.tar"}


def test_damage_in_the_other_formats_costs_its_own_images(tmp_path):
    shards = sorted(write_parquet(tmp_path / "parquet", ROWS, 10).iterdir())
    shards[0].write_bytes(shards[0].read_bytes()[:-100])
    column = pq.read_metadata(shards[1]).row_group(1).column(0)
    shards[1].write_bytes(
        _overwrite(shards[1].read_bytes(), column.dictionary_page_offset or column.data_page_offset, 20)
    )
    source = open_source(tmp_path / "parquet")
    assert [name for name, _ in source.skipped] == [shards[0].name]
    assert seeds_of(source) == [*range(10, 15), *range(20, 24)]
    assert "the shard is damaged" in load_all(source.splits["train"].images)[5]

    shard = write_webdataset(tmp_path / "gz", ROWS, 10, name="%d.tar.gz") / "1.tar.gz"
    shard.write_bytes(shard.read_bytes()[:-1500])
    source = open_source(tmp_path / "gz")
    assert {*range(11), *range(20, 24)} <= set(seeds_of(source)) < set(range(24))
    assert "1.tar.gz" in dict(source.skipped)

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for seed in range(3):
            archive.writestr(f"{seed}.png", encoded(seed))
    content = (tmp_path / "a.zip").read_bytes()
    (tmp_path / "a.zip").write_bytes(_overwrite(content, content.index(encoded(1)) + len(encoded(1)) - 2, 1))
    assert "CRC" in load_all(open_source(tmp_path / "a.zip").splits["train"].images)[1]
    (tmp_path / "a.zip").write_bytes(content[:-50])
    with pytest.raises(DataError, match=r"a\.zip holds no images that can be used .* damaged"):
        open_source(tmp_path / "a.zip")


def test_shards_that_are_missing_are_listed(tmp_path):
    write_webdataset(tmp_path, ROWS, 10)
    source = open_source(f"{tmp_path}/shard-{{001..003}}.tar")
    assert source.skipped == [("shard-003.tar", "file not found")]
    (tmp_path / "shard-001.tar").unlink()
    assert load_all(source.splits["train"].images)[0] == "file not found"
    assert seeds_of(source) == [20, 21, 22, 23]
    for location in ("nothing.tar", "*.zip", "x-{0..3}.tar"):
        with pytest.raises(DataError, match="does not exist"):
            open_source(tmp_path / location)


@pytest.fixture
def listed(monkeypatch):
    """The names of the shards that have been listed."""
    names = []

    def list_shard(storage, shard, *arguments):
        names.append(shard.name)
        return shard_formats.list_shard(storage, shard, *arguments)

    monkeypatch.setattr(indexing, "list_shard", list_shard)
    return names


def show_progress(monkeypatch, update):
    monkeypatch.setattr("equipart_data.progress._display", lambda *_: nullcontext(SimpleNamespace(update=update)))


def test_the_index_is_built_once_and_follows_the_shards(tmp_path, listed, monkeypatch):
    monkeypatch.setenv("EQUIPART_INDEX_DIR", str(tmp_path / "index"))
    folder = write_webdataset(tmp_path / "shards", ROWS, 10)
    counts = []
    show_progress(monkeypatch, counts.append)
    first = open_source(folder).splits["train"].images
    open_source(folder)
    assert listed == ["shard-000.tar", "shard-001.tar", "shard-002.tar"]
    assert max(counts) == 24

    write_tar(folder / "shard-001.tar", {"10.png": encoded(23)})
    source = open_source(folder)
    assert listed[3:] == ["shard-001.tar"]
    assert seeds_of(source) == [*range(10), 23, *range(20, 24)]
    assert [source.splits["train"].images.stamp(index) == first.stamp(index) for index in (9, 10)] == [True, False]
    assert len(list((tmp_path / "index").rglob("*.safetensors"))) == 1

    for path in (tmp_path / "index").rglob("*"):
        if path.is_file():
            content = path.read_bytes()
            path.unlink()
            path.write_bytes(_overwrite(content, len(content) - 30, 8))
    assert contents(open_source(folder)) == contents(source)
    assert len(listed) == 7


def test_an_interrupted_index_resumes(tmp_path, listed, monkeypatch):
    def interrupt(count):
        if count >= 20:
            raise KeyboardInterrupt

    write_webdataset(tmp_path, ROWS, 10)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        show_progress(patch, interrupt)
        open_source(f"{tmp_path}/*.tar")
    listed.clear()
    assert seeds_of(open_source(tmp_path)) == list(range(24))
    assert listed == ["shard-002.tar"]


def test_processes_build_the_same_index_and_it_needs_no_writable_folder(tmp_path, monkeypatch):
    expected = contents(open_source(write_webdataset(tmp_path, ROWS, 3)))
    monkeypatch.setattr(indexing, "_MIN_BYTES_FOR_PROCESSES", 0)
    monkeypatch.setenv("EQUIPART_INDEX_DIR", str(tmp_path / "shard-000.tar/index"))
    source = open_source(tmp_path)
    assert contents(source) == expected
    assert "set EQUIPART_INDEX_DIR" in source.notes[0]


def test_the_image_cache_serves_shards(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"a.png": IMAGE})
    options = {"cache": tmp_path / "cache", "cache_side": 8}
    images = open_source(shard, **options).splits["train"].images
    first = images.read(0)
    shard.unlink()
    assert first.shape == (6, 8, 3)
    assert np.array_equal(images.read(0), first)
    write_tar(shard, {"a.png": encoded(1)})
    assert not np.array_equal(open_source(shard, **options).splits["train"].images.read(0), first)


def test_what_cannot_be_read_in_place_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_shards, "_MAX_UNPACKED_BYTES", 100)
    with pytest.raises(DataError, match="Decompress it"):
        open_source(write_tar(tmp_path / "a.tgz", {"a.png": IMAGE}, "w:gz"))
    write_parquet(tmp_path / "set", ROWS, 24)
    (tmp_path / "set/teaser.png").write_bytes(IMAGE)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match="pip install pyarrow"):
        open_source(tmp_path / "set")


@pytest.mark.parametrize("workers", [0, 3])
def test_in_block_order_a_row_group_is_decoded_once(tmp_path, monkeypatch, workers):
    images = open_source(write_parquet(tmp_path, samples(120), 50)).splits["train"].images
    decoded = []
    read = parquet_shards.read_row_group
    monkeypatch.setattr(parquet_shards, "read_row_group", lambda *args: decoded.append(args[1::2]) or read(*args))
    monkeypatch.setattr("equipart_data.images._MIN_CACHE_BYTES", 0)  # It cannot hold the whole set.
    blocks = Blocks(images.blocks().starts, window=6)
    with Loader(images, "cpu", workers=workers, blocks=blocks) as loader:
        batches = list(loader.load(epoch_batches(120, 6, seed=0, epoch=0, blocks=blocks)))
    assert len(decoded) == len(set(decoded)) == len(blocks) == 24
    for batch in batches:
        assert np.array_equal(list(batch), [picture(int(index)) for index in batch.indices])


def test_in_block_order_a_tar_shard_is_read_in_long_runs(tmp_path, monkeypatch):
    images = open_source(write_tar(tmp_path / "a.tar", {f"{n}.png": IMAGE for n in range(450)})).splits["train"].images
    spans = []
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *args: spans.append(args[1]) or pread(*args))
    with Loader(images, "cpu", workers=0, blocks=images.blocks()) as loader:
        assert sum(map(len, loader.load(epoch_batches(450, 64, seed=0, epoch=0, blocks=images.blocks())))) == 450
    assert sorted(round(length / max(spans), 1) for length in spans) == [0.5, 1, 1, 1, 1]


def test_a_sample_of_a_large_parquet_set_decodes_few_row_groups(tmp_path, monkeypatch):
    images = open_source(write_parquet(tmp_path, ROWS, 24, per_group=4)).splits["train"].images
    assert sorted(images.sample_indices(99)) == list(range(24))
    monkeypatch.setattr(shard_images, "_SAMPLE_BYTES", 100)
    assert sorted(Counter(index // 4 for index in images.sample_indices(99)).values()) == [4, 4]


def test_a_copy_with_a_cache_does_not_load_the_index_again(tmp_path, monkeypatch):
    images = open_source(WRITERS["webdataset"](tmp_path)).splits["train"].images
    monkeypatch.delattr(indexing.IndexRequest, "load")
    assert np.array_equal(images.with_cache(tmp_path / "cache", 64).read(3), picture(3))
