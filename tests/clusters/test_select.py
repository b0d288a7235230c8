"""`equipart select`: an even subset of distinct training images, which every command takes as its source."""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from cluster_cases import assigned, contents, pattern, planted, table, write_images
from PIL import Image

from equipart import cli
from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters import balance, cluster, select
from equipart.clusters.embed import StoredFeatures
from equipart.errors import InputError
from equipart_data import open_source
from small_runs import small_run, write_patterns

pytestmark = pytest.mark.usefixtures("quick")


def draw(rows, n, seed=0, max_cells=4096):
    before, balance._MAX_CELLS = balance._MAX_CELLS, max_cells
    try:
        return balance.draw_balanced(StoredFeatures.from_matrix(rows), unit_rows, n, seed, torch.device("cpu"))
    finally:
        balance._MAX_CELLS = before


def ids_in(path):
    return [row["id"] for row in table(path)]


@pytest.fixture(scope="module")
def _unlike(encoder, tmp_path_factory):
    base = tmp_path_factory.mktemp("unlike")
    names = [*(f"train/kind{number % 2}/{number}.png" for number in range(14)), "test/kind0/14.png"]
    copies = {"train/kind0/copy.png": 2, "train/kind0/mirror.png": 4, "test/kind0/seen.png": 6}
    for name, kind in ({name: kind for kind, name in enumerate(names)} | copies).items():
        (base / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pattern(kind, 0)[:, :: -1 if "mirror" in name else 1]).save(base / "photos" / name)
    cluster(base / "photos", 2, base / "out", encoder=encoder, method="kmeans")
    return base


@pytest.fixture
def result(_unlike, tmp_path):
    """Of 14 unlike training images, of which one has a copy, one a mirror image, and one a copy in the test split."""
    return shutil.copytree(_unlike / "out", tmp_path / "out")


@pytest.mark.parametrize("sizes", [[2000, 800, 300, 100, 50, 20], [3000, 30, 30, 30, 30]])
def test_a_twentieth_of_classes_of_100_to_1_is_even(sizes):
    rows, groups = planted(sizes, noise=0.12)
    counts = np.bincount(groups[draw(rows, len(rows) // 20)], minlength=len(sizes))
    assert counts.sum() == len(rows) // 20
    assert counts.max() <= 4 * counts.min()


def test_kinds_that_the_first_sample_misses_are_found():
    rows, groups = planted([20_000, *8 * [10]], noise=0.08)  # The sample has a fortieth of the rows.
    assert set(groups[draw(rows, 90, max_cells=64)]) == set(range(9))


def test_there_are_exactly_n_rows():
    rows = np.concatenate([planted([60, 20, 1])[0], np.ones((9, 32), np.float32)])
    for count, n in [(1, 1), (2, 1), (90, 1), (90, 37), (90, 89), (90, 90)]:
        assert len(set(draw(rows[:count], n))) == n
    assert len(set(draw(rows[-9:], 4))) == 4


def test_the_seed_decides_and_the_number_of_ranks_does_not(ranks):
    rows, _ = planted([3000, 300, 30], noise=0.15)
    alone = draw(rows, 150, max_cells=128).tolist()
    assert [each.tolist() for each in ranks(3).run(draw, rows, 150, max_cells=128)] == [alone] * 3
    assert draw(rows, 150, seed=1, max_cells=128).tolist() != alone


def test_neither_copies_nor_held_out_images_are_drawn(result, encoded):
    ids = select(result, 13)
    assert set(ids) == {f"train/kind{number % 2}/{number}.png" for number in range(14) if number != 6}
    assert encoded == [[]]
    with pytest.raises(InputError, match="--n 14 is more than the 13 distinct training images"):
        select(result, 14)

    lines = (result / "clusters.csv").read_text().splitlines()
    (result / "clusters.csv").write_text("\n".join([lines[0], *(line for line in lines[:0:-1] if "/7." not in line)]))
    assert select(result, 12) == [name for name in ids if "/7." not in name]


def test_ranks_write_one_table_and_all_hear_of_an_error(ranks, result, tmp_path):
    ids = select(result, 5, tmp_path / "one.csv")
    shutil.rmtree(result / "embedding_store")
    assert ranks(3).run(select, result, 5, tmp_path / "three.csv") == [ids] * 3
    assert (tmp_path / "three.csv").read_bytes() == (tmp_path / "one.csv").read_bytes()

    def too_many():
        with pytest.raises(InputError) as error:
            select(result, 14)
        return str(error.value)

    assert ranks(3).run(too_many) == ["--n 14 is more than the 13 distinct training images"] * 3


def test_the_table_is_a_source_for_cluster_select_and_train(result, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli.app(["select", "out", "--n", "10", "--out", "far/away/subset.csv"], standalone_mode=False)
    ids = ids_in(Path("far/away/subset.csv"))
    assert "acc" in cluster("far/away/subset.csv", 2, "again", encoder=encoder, method="kmeans")
    assert list(assigned(Path("again/clusters.csv"))) == ids

    assert set(select("again", 8, "smaller.csv")) < set(ids)
    shutil.rmtree("far")
    small_run("smaller.csv", tmp_path / "run", "train.batch_size=4", "train.epochs=1", kind="folder")
    assert list(assigned(Path("run/clusters.csv"))) == ids_in(Path("smaller.csv"))


def test_no_file_of_the_users_is_lost(result, tmp_path):
    (tmp_path / "subset.csv").write_text("mine")
    for n in (3, 4, 4):
        select(result, n, tmp_path / "subset.csv")
    mine, earlier = sorted(tmp_path.glob("subset.kept*"))
    assert (mine.read_text(), len(table(earlier))) == ("mine", 3)
    assert len(table(tmp_path / "subset.csv")) == 4
    for out, message in [(result / "clusters.csv", "would overwrite"), (result, "a folder"), ("a.json", "end in .csv")]:
        with pytest.raises(InputError, match=message):
            select(result, 3, tmp_path / out)


def test_a_read_only_result_is_not_written_to(result, tmp_path, monkeypatch, encoded):
    before = contents(result)
    monkeypatch.setattr(os, "access", lambda path, mode, **_: Path(path) != result)
    ids = select(result, 5, tmp_path / "subset.csv")
    assert contents(result) == before
    assert encoded == [[]]
    monkeypatch.undo()
    assert select(result, 5) == ids


def test_a_source_that_has_moved_is_named_and_one_that_has_changed_is_refused(_unlike, result, tmp_path):
    moved = shutil.copytree(_unlike / "photos", tmp_path / "moved;=1")
    assert select(result, 5, tmp_path / "subset.csv", source=moved) == select(result, 5)
    assert ";=" not in (tmp_path / "subset.csv").read_text()
    assert open_source(tmp_path / "subset.csv").splits["train"].images.root == moved
    Image.fromarray(pattern(99, 0)).save(moved / "train/kind1/1.png")
    with pytest.raises(InputError, match=r"train/kind1/1\.png has changed"):
        select(result, 5, source=moved)
    with pytest.raises(InputError, match="lacks most of the ids"):
        select(result, 5, source=moved / "test")


def test_a_subset_of_embeddings_gives_its_vectors_and_its_pictures(tmp_path):
    rows, groups = planted([20, 10], noise=0.3)
    names = [f"={number}" for number in range(30)]
    (tmp_path / "pictures").mkdir()
    for number, name in enumerate(names):
        Image.fromarray(pattern(number, 0)).save(tmp_path / f"pictures/{name}.png")
    np.savez(tmp_path / "rows.npz", embeddings=rows, ids=names, labels=groups)
    cluster(tmp_path / "rows.npz", 2, tmp_path / "out", root=tmp_path / "pictures")
    ids = select(tmp_path / "out", 12, tmp_path / "subset.csv")
    assert ids_in(tmp_path / "subset.csv") == [f"./{name}" for name in ids]

    assert cluster(tmp_path / "subset.csv", 2, tmp_path / "again")["encoder"] is None
    assert list(assigned(tmp_path / "again/clusters.csv")) == ids_in(tmp_path / "subset.csv")
    images = open_source(tmp_path / "subset.csv").splits["train"].images
    assert [images.read(index).tolist() for index in range(12)] == [pattern(int(name[1:]), 0).tolist() for name in ids]


def test_points_from_python_are_drawn_by_distance(tmp_path):
    groups = np.repeat([0, 1, 2], [900, 60, 30])  # All three lie in one direction.
    points = np.random.default_rng(0).normal(size=(len(groups), 2)) + 20 * (groups[:, None] + 1)
    cluster(points, 3, tmp_path)
    with pytest.raises(InputError, match="give it as --source"):
        select(tmp_path, 45)
    rows = [int(name.removeprefix("train/")) for name in select(tmp_path, 45, source=points)]
    assert np.bincount(groups[rows], minlength=3).min() >= 8


def test_a_run_is_embedded_once_and_only_on_its_own_images(tmp_path, encoded):
    small_run(write_patterns(tmp_path, test=11), tmp_path / "run", "train.epochs=1")
    ids = select(tmp_path / "run", 30, tmp_path / "subset.csv")
    assert all(name.startswith("train/") for name in ids)
    assert select(tmp_path / "run", 30) == ids
    assert [bool(each) for each in encoded] == [True, False]
    small_run(tmp_path / "subset.csv", tmp_path / "second", "train.epochs=1")
    assert list(assigned(tmp_path / "second/clusters.csv")) == ids

    np.savez(tmp_path / "train.npz", images=np.load(tmp_path / "train.npz")["images"][::-1])
    with pytest.raises(InputError, match="not the images that"):
        select(tmp_path / "run", 30)


@pytest.mark.parametrize("version", ["1", "1.1"])
def test_folders_of_earlier_releases(version, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / f"stored/version_{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for folder, source in [("clusters", tmp_path / "train.npz"), ("runs/swav", tmp_path)]:
        with pytest.raises(InputError, match="if it has moved, say where with --source"):
            select(tmp_path / folder, 12)
        ids = select(tmp_path / folder, 12, tmp_path / "subset.csv", source=source)
        assert open_source(tmp_path / "subset.csv").splits["train"].images.ids == ids
        assert {int(name.removeprefix("train/")) % 4 for name in ids} == {0, 1, 2, 3}


@pytest.mark.parametrize("shape", [(8, 8, 3), (16,)], ids=["images", "embeddings"])
def test_a_subset_of_rows_notices_that_they_have_moved(encoder, tmp_path, shape):
    rows = np.random.default_rng(0).integers(0, 256, (30, *shape)).astype(np.uint8 if len(shape) > 1 else np.float32)
    options = {"method": "kmeans"} | ({"encoder": encoder} if len(shape) > 1 else {})
    np.save(tmp_path / "rows.npy", rows)
    cluster(tmp_path / "rows.npy", 2, tmp_path / "all", **options)
    select(tmp_path / "all", 8, tmp_path / "subset.csv")
    assert cluster(tmp_path / "subset.csv", 2, tmp_path / "some", **options)["images"] == 8
    np.save(tmp_path / "rows.npy", rows[1:])
    with pytest.raises(ValueError, match="its row numbers may mean other images"):
        cluster(tmp_path / "subset.csv", 2, tmp_path / "other", **options)


def test_a_subset_keeps_the_suffixes_of_its_run(tmp_path):
    images = write_images(tmp_path / "images", [6, 6])
    for path in list(images.rglob("*.png")):
        path.rename(path.with_suffix(".scan"))
    small_run(images, tmp_path / "run", "data.suffixes=[.scan]", "train.max_steps=1", kind="folder")
    ids = select(tmp_path / "run", 2, tmp_path / "subset.csv")
    assert open_source(tmp_path / "subset.csv").splits["train"].images.ids == ids
