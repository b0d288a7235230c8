"""A table with the columns `id,subset_of` stands for those training images of any source."""

import io
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from data_samples import contents, noise
from PIL import Image

from equipart_data import DataError, Loader, load_arrays, open_source
from equipart_data.gaps import align
from equipart_data.manifest import Manifest

PIXELS = np.stack([noise(8, 8, seed=seed) for seed in range(12)])
NAMES = [f"{'train' if row < 10 else 'test'}/{'ab'[row % 2]}/{row:02}.png" for row in range(12)]


def png(row):
    file = io.BytesIO()
    Image.fromarray(PIXELS[row]).save(file, "PNG")
    return file.getvalue()


def write_source(kind, folder):
    """Its path, and the subset's further cells."""
    folder.mkdir()
    if kind in ("folder", "table"):
        for row, name in enumerate(NAMES):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(png(row))
        if kind == "table":
            (folder.parent / "list.csv").write_text("path,label\n" + "".join(f"{name},{name[-5]}\n" for name in NAMES))
            return folder.parent / "list.csv", {"root": folder}
    elif kind == "zip":
        with zipfile.ZipFile(folder / "all.zip", "w") as archive:
            for row, name in enumerate(NAMES):
                archive.writestr(name, png(row))
        return folder / "all.zip", {}
    elif kind in ("tar", "tar.gz"):
        for shard in range(3):
            with tarfile.open(folder / f"{shard}.{kind}", "w:gz" if kind == "tar.gz" else "w") as archive:
                for row in range(4 * shard, 4 * shard + 4):
                    member = tarfile.TarInfo(NAMES[row])
                    member.size = len(png(row))
                    archive.addfile(member, io.BytesIO(png(row)))
        return folder / f"*.{kind}", {}
    elif kind == "parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        columns = {"image": [{"bytes": png(0)}] * 12, "mask": [{"bytes": png(row)} for row in range(12)]}
        parquet.write_table(arrow.table(columns), folder / "train.parquet", row_group_size=3)
        return folder, {"image_column": "mask"}
    else:
        values = PIXELS if kind == "arrays" else PIXELS.astype(np.uint16) * 16
        np.savez(folder / "train.npz", images=values[:10], labels=np.arange(10) % 2)
        np.savez(folder / "test.npz", images=values[10:])
    return folder, {}


def write_subset(path, ids, source, **cells):
    rows = [["id", "subset_of", *cells], *([name, source, *cells.values()] for name in ids)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("kind", ["folder", "table", "zip", "tar", "tar.gz", "parquet", "arrays", "deep arrays"])
def test_a_subset_has_the_pixels_ids_and_labels_of_its_source(kind, tmp_path):
    source, cells = write_source(kind, tmp_path / "source")
    whole = open_source(source, image_root=cells.get("root"), image_column=cells.get("image_column"))
    rows = [1, 2, 8, 9]
    ids = [whole.splits["train"].images.ids[row] for row in rows]
    path = write_subset(tmp_path / "subset.csv", [*ids[::-1], "gone.png"], source, **cells)
    subset = open_source(path, cache=tmp_path / "cache")
    assert contents(subset) == {"train": {name: contents(whole)["train"][name] for name in ids}}
    assert [name for name, _ in subset.skipped] == ["gone.png"]

    images = pickle.loads(pickle.dumps(subset.splits["train"].images))  # as another rank gets them
    assert images.ids == ids
    with Loader(images, "cpu", workers=0, blocks=images.blocks()) as loader:
        [batch] = loader.load([np.arange(4)])
    np.testing.assert_array_equal(np.stack(list(batch)), [whole.splits["train"].images.read(row) for row in rows])

    # A run must not resume on as many other images, even from the same shards.
    write_subset(path, [whole.splits["train"].images.ids[0], *ids[1:]], source, **cells)
    with pytest.raises(DataError):
        align(open_source(path), Manifest.of_sample(images))


def test_held_out_images_stay_out_and_a_source_may_move(tmp_path):
    source, _ = write_source("folder", tmp_path / "source")
    path = write_subset(tmp_path / "subset.csv", [NAMES[0], NAMES[11]], "source")
    assert contents(open_source(path)) == {"train": {NAMES[0]: "a"}}
    shutil.move(source, tmp_path / "moved")
    with pytest.raises(DataError, match="does not exist; if the images have moved, say where with --root"):
        open_source(path)
    assert contents(open_source(path, image_root=tmp_path / "moved")) == {"train": {NAMES[0]: "a"}}


def test_a_standard_set_is_named_by_its_name(tmp_path):
    path = write_subset(tmp_path / "subset.csv", ["train/3", "train/15"], "digits:")
    assert contents(open_source(path)) == {"train": {"train/3": "3", "train/15": "5"}}
    with pytest.raises(DataError, match="no arrays"):
        load_arrays(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,subset_of\n", "it names 0"),
        ("id,subset_of\ntrain/0,digits:\ntrain/1,other\n", "it names 2"),
        ("id,subset_of\ntrain/0,subset.csv\n", "is a subset itself"),
        ("id,subset_of\ntest/0,digits:\n", "none of the ids"),
        ("id,subset_of\ntrain/0,\n", "names no image files"),
        ("id;subset_of;split\ntrain/0;digits:;test\n", "has a column split"),
    ],
)
def test_a_faulty_table_is_refused(text, message, tmp_path):
    (tmp_path / "subset.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        open_source(tmp_path / "subset.csv")


def test_excels_first_line_and_a_row_added_by_its_id_alone(tmp_path):
    (tmp_path / "subset.csv").write_text("sep=;\r\nid;subset_of\r\ntrain/3;digits:\r\ntrain/15;\r\n")
    assert contents(open_source(tmp_path / "subset.csv")) == {"train": {"train/3": "3", "train/15": "5"}}
