"""Stored embeddings belong to an image's content, and not to its name, size or time."""

import os
import shutil
import tarfile

import numpy as np
import pytest
from cluster_cases import assigned, pattern, planted
from PIL import Image

from equipart.clusters import cluster
from equipart.errors import InputError
from equipart_data import FileImages

pytestmark = pytest.mark.slow


def write_bitmaps(folder, kinds):
    """All have one size and one time."""
    folder.mkdir(exist_ok=True)
    for number, kind in kinds.items():
        Image.fromarray(pattern(kind, number)).save(folder / f"{number:03}.bmp")
        os.utime(folder / f"{number:03}.bmp", (10**9, 10**9))
    return folder


def pack(folder, path):
    with tarfile.open(path, "w") as shard:
        for file in sorted(folder.iterdir()):
            shard.add(file, file.name)
    os.utime(path, (10**9, 10**9))
    return path


def groups(out):
    found = np.array([*assigned(out / "clusters.csv").values()])
    return (found != found[0]).astype(int).tolist()


@pytest.mark.parametrize("is_packed", [False, True], ids=["files", "shard"])
def test_one_image_that_is_replaced_with_equal_size_and_time_is_noticed(is_packed, encoder, encoded, tmp_path):
    kinds = {number: number % 2 for number in range(200)}
    for change in ({}, {151: 0}):
        photos = write_bitmaps(tmp_path / "photos", change or kinds)
        cluster(pack(photos, tmp_path / "a.tar") if is_packed else photos, 2, tmp_path / "out", encoder=encoder)
        assert groups(tmp_path / "out") == list((kinds | change).values())
    assert len(encoded[1]) == 1


@pytest.mark.parametrize(("fresh", "changed"), [(False, range(100, 200)), (True, [151])])
def test_where_files_show_no_trace_a_sample_does_and_fresh_reads_all(fresh, changed, encoder, monkeypatch, tmp_path):
    monkeypatch.setattr(FileImages, "stamp", lambda *_: "as on a file system without times")
    kinds = {number: number % 2 for number in range(200)}
    cluster(write_bitmaps(tmp_path / "photos", kinds), 2, tmp_path / "out", encoder=encoder)
    change = dict.fromkeys(changed, 0)
    cluster(write_bitmaps(tmp_path / "photos", change), 2, tmp_path / "out", fresh=fresh)
    assert groups(tmp_path / "out") == list((kinds | change).values())


def test_a_moved_folder_is_not_embedded_again_and_an_untouched_one_is_hardly_read(
    encoder, encoded, monkeypatch, tmp_path
):
    photos = write_bitmaps(tmp_path / "photos", {number: number % 2 for number in range(200)})
    cluster(photos, 2, tmp_path / "out", encoder=encoder)
    moved = shutil.copytree(photos, tmp_path / "moved", copy_function=shutil.copy)
    cluster(moved, 2, tmp_path / "out")
    read = []
    checksum = FileImages.checksum
    monkeypatch.setattr(FileImages, "checksum", lambda images, index: read.append(index) or checksum(images, index))
    cluster(moved, 3, tmp_path / "out")
    assert encoded[1:] == [[], []] and len(read) == 64


def test_within_refuses_ids_that_now_mean_other_rows(tmp_path):
    rows, _ = planted([30, 20])
    cluster(rows, 2, tmp_path / "out")
    assert cluster(rows, 2, tmp_path / "part", within=f"{tmp_path}/out:1")["images"] == 20
    with pytest.raises(InputError, match="train/30 has changed since it was clustered"):
        cluster(rows[::-1], 2, tmp_path / "part", within=f"{tmp_path}/out:1")


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True)])
def test_within_takes_unchanged_shards_of_a_store_whichever_job_was_fresh(first, second, encoder, tmp_path):
    shard = pack(write_bitmaps(tmp_path / "photos", {number: number % 2 for number in range(20)}), tmp_path / "a.tar")
    cluster(f"file://{shard}", 2, tmp_path / "out", encoder=encoder, fresh=first)
    assert cluster(None, 2, tmp_path / "part", within=f"{tmp_path}/out:0", fresh=second)["images"] == 10
