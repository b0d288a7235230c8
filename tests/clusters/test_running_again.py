"""A repeat loses nothing, names what has changed, and reuses embeddings only for the same content."""

import itertools
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from cluster_cases import assert_same_table, assigned, contents, pattern, planted, write_images
from PIL import Image

from commands import equipart
from equipart.clusters import ClusterModel, cluster, predict
from equipart.errors import InputError
from equipart.storage.records import read_summary
from equipart_data import FileImages

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


def zero(path, start, size):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))


@pytest.fixture(params=["version_1", "version_1.1"])
def released(request, tmp_path):
    """The 70 images and the clusters that a release stored."""
    with tarfile.open(Path(__file__).parents[1] / f"stored/{request.param}.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith(("./clusters", "./train.npz"))]
        archive.extractall(tmp_path, members, filter="data")
    return tmp_path / "train.npz", tmp_path / "clusters"


def test_edits_survive_beside_the_new_table(photos, out, capsys):
    edited = (out / "clusters.csv").read_text().replace("kind0/0.png,0", "kind0/0.png,2")
    (out / "clusters.csv").write_text(edited)
    cluster(photos, 2, out)
    assert (out / "clusters.kept-1.csv").read_text() == edited
    assert "clusters.kept-1.csv" in capsys.readouterr().err
    assert set(assigned(out / "clusters.csv").values()) == {0, 1}
    kept = sorted(out.glob("*.kept-*"))
    assert [path.name for path in kept] == ["clusters.kept-1.csv"]
    cluster(photos, 3, out)
    assert sorted(out.glob("*.kept-*")) == kept


def test_other_images_and_settings_are_named_and_the_earlier_embeddings_kept(photos, out, encoded, tmp_path, capsys):
    first = (out / "clusters.csv").read_bytes()
    others = write_images(tmp_path / "others", [4, 4], first=100)
    summary = cluster(others, 2, out, precision="bf16", background="black")
    changes = {change["key"]: (change["was"], change["now"]) for change in summary["changes"]}
    assert changes == {
        "source": (str(photos), str(others)),
        "precision": ("fp32", "bf16"),
        "background": ("auto", "black"),
    }
    output = capsys.readouterr().out
    assert "precision is now bf16; in the earlier results it was fp32" in output
    assert "MB of embeddings of other images or settings" in output
    assert len(np.load(out / "embeddings.npy")) == 8

    cluster(photos, 3, out, background="auto")
    assert list(map(len, encoded)) == [8, 0]
    assert (out / "clusters.csv").read_bytes() == first
    written = (out / "embeddings.npy").stat()
    assert cluster(photos, 2, out)["changes"] == []
    assert (out / "embeddings.npy").stat().st_ino == written.st_ino  # An equal one is not written again.


@pytest.mark.parametrize(("size", "again"), [(2, 1), (2000, 5)])
def test_damaged_embeddings_are_computed_again(size, again, photos, out, encoded, capsys):
    features = np.load(out / "embeddings.npy")
    table = (out / "clusters.csv").read_bytes()
    (path,) = out.glob("embedding_store/*.bin")
    zero(path, 10 * path.stat().st_size // 30 + 4 * int(features[10].argmax()) + 2, size)
    zero(out / "embeddings.npy", 1000, 1000)
    cluster(photos, 3, out)
    assert len(encoded[0]) == again
    assert f"of the embeddings in {out} are damaged" in capsys.readouterr().err
    np.testing.assert_allclose(np.load(out / "embeddings.npy"), features, atol=1e-6)
    assert [line[:-3] for line in (out / "clusters.csv").read_bytes().split()] == [line[:-3] for line in table.split()]


def test_damaged_embeddings_of_a_release_are_computed_again_and_an_edit_survives(released, encoded):
    images, out = released
    features = np.load(out / "embeddings.npy")
    has_checksums = (out / ".equipart").exists()
    zero(out / "embeddings.npy", 128 + 10 * features[0].nbytes, features[0].nbytes)
    edited = (out / "clusters.csv").read_text() + "mine,0,0\n"
    (out / "clusters.csv").write_text(edited)
    assert cluster(images, 2, out, method="neighbours", precision="fp32")["images"] == 70
    assert encoded == [["train/10"] if has_checksums else ["train/9", "train/10", "train/11"]]
    np.testing.assert_allclose(np.load(out / "embeddings.npy"), features, atol=1e-5)
    assert (out / "clusters.kept-1.csv").read_text() == edited


def test_the_embeddings_of_a_release_are_lent_and_outlive_a_job_on_other_images(released, encoded, tmp_path):
    images, out = released
    cluster(images, 2, tmp_path / "part", within=f"{out}:0")
    cluster(np.random.default_rng(0).integers(0, 256, (6, 8, 8), np.uint8), 2, out)
    cluster(images, 2, out)
    assert list(map(len, encoded)) == [0, 6, 0]


def test_a_damaged_model_does_not_give_way_to_the_default_encoder(photos, encoder, out, encoded):
    os.truncate(out / "model.safetensors", 100)
    with pytest.raises(InputError, match=r"model\.safetensors is damaged.* give --encoder again"):
        cluster(photos, 3, out)
    cluster(photos, 3, out, encoder=encoder)
    assert encoded == [[]] and (out / "model.kept-1.safetensors").stat().st_size == 100


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")], ids=["lost", "empty"])
def test_a_folder_without_its_summary_is_still_ours(damage, photos, out, encoded):
    damage(out / "summary.json")
    assert cluster(photos, 2, out)["clusters"] == 2
    assert encoded == [[]]


def test_a_kill_between_renames_leaves_the_old_results_or_the_new(photos, out, tmp_path):
    def die_at(number):
        counter = itertools.count()
        rename = Path.replace

        def counted(path, target):
            if Path(target).parent == out and next(counter) == number:
                os._exit(9)
            return rename(path, target)

        Path.replace = counted

    for number, k in [(0, 7), (2, 4), (5, 6)]:
        (ending,) = equipart("cluster", photos, "--k", k, "--out", out, before=lambda number=number: die_at(number))
        assert ending.status == 9 and not (out / "summary.json").exists()
        predict(out, photos, tmp_path / "again.csv")
        assert read_summary(out)["clusters"] == len(ClusterModel.load(out).centroids) == k
        assert_same_table(out / "clusters.csv", tmp_path / "again.csv")


def test_predict_refuses_any_results_tables_and_keeps_other_tables(photos, out, tmp_path):
    other = shutil.copytree(out, tmp_path / "other")
    (tmp_path / "link.csv").symlink_to(other / "clusters.csv")
    before = contents(other)
    for path in (other / "clusters.csv", other / "../other/skipped.csv", tmp_path / "link.csv"):
        with pytest.raises(InputError, match="would overwrite"):
            predict(out, photos, path)
    assert contents(other) == before

    for name in ("mine.csv", "mine.skipped.csv"):
        (tmp_path / name).write_text(json.dumps(name))
    for _ in range(2):
        predict(out, photos, tmp_path / "mine.csv")
    kept = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("*.kept-*")}
    assert kept == {"mine.kept-1.csv": "mine.csv", "mine.skipped.kept-1.csv": "mine.skipped.csv"}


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
        cluster(
            pack(photos, tmp_path / "a.tar") if is_packed else photos,
            2,
            tmp_path / "out",
            encoder=encoder,
            method="kmeans",
        )
        assert groups(tmp_path / "out") == list((kinds | change).values())
    assert len(encoded[1]) == 1


@pytest.mark.parametrize(("fresh", "changed"), [(False, range(100, 200)), (True, [151])])
def test_where_files_show_no_trace_a_sample_does_and_fresh_reads_all(fresh, changed, encoder, monkeypatch, tmp_path):
    monkeypatch.setattr(FileImages, "stamp", lambda *_: "as on a file system without times")
    kinds = {number: number % 2 for number in range(200)}
    cluster(write_bitmaps(tmp_path / "photos", kinds), 2, tmp_path / "out", encoder=encoder, method="kmeans")
    change = dict.fromkeys(changed, 0)
    cluster(write_bitmaps(tmp_path / "photos", change), 2, tmp_path / "out", method="kmeans", fresh=fresh)
    assert groups(tmp_path / "out") == list((kinds | change).values())


def test_a_moved_folder_is_not_embedded_again_and_an_untouched_one_is_hardly_read(
    encoder, encoded, monkeypatch, tmp_path
):
    photos = write_bitmaps(tmp_path / "photos", {number: number % 2 for number in range(200)})
    cluster(photos, 2, tmp_path / "out", encoder=encoder, method="kmeans")
    moved = shutil.copytree(photos, tmp_path / "moved", copy_function=shutil.copy)
    cluster(moved, 2, tmp_path / "out", method="kmeans")
    read = []
    checksum = FileImages.checksum
    monkeypatch.setattr(FileImages, "checksum", lambda images, index: read.append(index) or checksum(images, index))
    cluster(moved, 3, tmp_path / "out", method="kmeans")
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
    shutil.rmtree(tmp_path / "out/embedding_store")  # as the manual allows
    assert cluster(None, 2, tmp_path / "part", within=f"{tmp_path}/out:0", fresh=second)["images"] == 10
