"""Near-duplicates, and the blank pictures and noise that are found on the way."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
from cluster_cases import page_data, planted, table, write_images
from PIL import Image, ImageEnhance, ImageOps

from equipart.clusters import cluster, predict
from equipart.clusters.duplicates import finder, neighbours, points
from equipart.distributed import get_rank, watchdog
from equipart.errors import InputError


def scene(seed):
    """64 pixels a side, with detail at several scales as in a photograph."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)) for side in (3, 6, 12)]
    return Image.fromarray(np.mean([layer.resize((64, 64)) for layer in layers], 0).astype(np.uint8))


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for seed in range(40):
        scene(seed).save(folder / f"{seed}.png")
    shutil.copy(folder / "0.png", folder / "0-equal.png")
    ImageOps.mirror(scene(1)).save(folder / "1-mirrored.png")
    scene(2).crop((3, 6, 61, 62)).save(folder / "2-cropped.png")
    scene(3).resize((24, 24)).save(folder / "3-thumbnail.png")
    ImageEnhance.Brightness(scene(4)).enhance(1.2).save(folder / "4-retouched.jpg", quality=70)
    return folder


@pytest.fixture(scope="module")
def found(scenes, encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("found")
    cluster(scenes, 2, out, encoder=encoder)
    return out


def groups(folder):
    found = {}
    for row in table(folder / "duplicates.csv"):
        found.setdefault(row["group"], []).append(row["id"])
    return sorted(map(sorted, found.values()))


def test_edited_copies_are_found_and_nothing_else_is(scenes, found):
    assert groups(found) == [[path.name, f"{path.name[0]}.png"] for path in sorted(scenes.glob("*-*"))]
    similarities = {row["id"]: float(row["similarity"]) for row in table(found / "duplicate_pairs.csv")}
    assert len(similarities) == 5 and max(similarities.values()) == 1 and 0.8 <= min(similarities.values()) < 1


@pytest.mark.slow
def test_a_higher_threshold_keeps_only_the_closest(scenes, found, tmp_path):
    shutil.copytree(found, tmp_path, dirs_exist_ok=True)
    summary = cluster(scenes, 2, tmp_path, duplicate_threshold=1)
    assert ["0-equal.png", "0.png"] in groups(tmp_path) and ["2-cropped.png", "2.png"] not in groups(tmp_path)
    assert summary["changes"] == [{"key": "duplicate_threshold", "was": 0.8, "now": 1}]
    with pytest.raises(InputError, match=r"--duplicate-threshold must be from 0\.5 to 1, not 90"):
        cluster(scenes, 2, tmp_path, duplicate_threshold=90)


def test_among_many_images_those_with_close_embeddings_are_compared(scenes, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(finder, "MAX_READ_IN_FULL", 10)
    cluster(scenes, 2, tmp_path, encoder=encoder)
    assert ["0-equal.png", "0.png"] in groups(tmp_path) and ["3-thumbnail.png", "3.png"] in groups(tmp_path)
    assert all(len({name[0] for name in group}) == 1 and "-" in group[0] for group in groups(tmp_path))


@pytest.mark.slow
def test_three_ranks_find_what_one_does(scenes, encoder, found, ranks, tmp_path):
    ranks(3).run(cluster, scenes, 2, tmp_path / "three", encoder=encoder, device="cpu")
    assert table(found / "duplicate_pairs.csv") == table(tmp_path / "three/duplicate_pairs.csv")


@pytest.mark.slow
def test_close_embeddings_are_found_among_many_rows_and_nothing_else_is(tmp_path):
    rows, _ = planted([1000] * 10, dim=64, noise=0.1)
    near = rows[:100] + np.random.default_rng(1).normal(0, 0.01, (100, 64))
    cluster(np.concatenate([rows, near, rows[-1:].repeat(700, 0)]), 10, tmp_path, method="kmeans")
    found = [sorted(int(name.removeprefix("train/")) for name in group) for group in groups(tmp_path)]
    found.remove([9999, *range(10_100, 10_800)])
    assert len(found) >= 98 and all(group == [group[0], 10_000 + group[0]] for group in found)


def test_blank_pictures_and_noise_are_outliers_even_in_a_cluster_of_their_own(scenes, encoder, tmp_path):
    photos = shutil.copytree(scenes, tmp_path / "photos")
    rng = np.random.default_rng(0)
    for number in range(3):
        Image.new("RGB", (64, 64), "black").save(photos / f"blank{number}.png")
        Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save(photos / f"noise{number}.png")
    cluster(photos, 20, tmp_path / "out", encoder=encoder)
    expected = {f"{kind}{number}.png": kind for kind in ("blank", "noise") for number in range(3)}
    data = page_data(tmp_path / "out")
    assert {data["items"]["id"][item]: data["defects"][str(item)] for item in data["outliers"][:6]} == expected
    assert {row["id"] for row in table(tmp_path / "out/outliers.csv") if row["is_outlier"] == "1"} >= expected.keys()


def write_plain(folder, count, deviation, seed=0):
    """Tiles of one colour with some grain."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        values = rng.normal([40, 60, 90], rng.choice(deviation), (16, 16, 3))
        Image.fromarray(values.round().clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    return folder


@pytest.mark.slow
@pytest.mark.usefixtures("quick")
def test_plain_water_is_a_kind_and_blank_pictures_and_noise_are_marked_by_both_commands(encoder, tmp_path):
    water = write_plain(tmp_path / "water", 100, [0.3, 1, 2])
    write_images(water, [400])
    cluster(water, 2, tmp_path / "out", encoder=encoder)
    assert sum(row["is_outlier"] == "1" for row in table(tmp_path / "out/outliers.csv")) <= 5
    more = write_plain(tmp_path / "more", 50, [0.3, 1, 2], seed=1)
    assert sum(row["is_outlier"] for row in predict(tmp_path / "out", more)) <= 2

    junk = write_plain(tmp_path / "junk", 10, [0, 12])  # They have the water's colour.
    assert all(row["is_outlier"] for row in predict(tmp_path / "out", junk))
    shutil.copytree(junk, water / "junk")
    cluster(water, 2, tmp_path / "out")
    marks = {row["id"]: row["is_outlier"] == "1" for row in table(tmp_path / "out/outliers.csv")}
    assert all(marks[f"junk/{number}.png"] for number in range(10))
    assert {row["id"]: row["is_outlier"] for row in predict(tmp_path / "out", water)} == marks


def test_each_rank_holds_its_share_of_the_points_and_finds_the_same_pairs(ranks):
    rows = torch.randn(3000, 16, generator=torch.Generator().manual_seed(0))
    rows[-100:] = rows[:100] + 0.01 * rows[100:200]

    def search():
        fetched = []
        fetch = points.ShardedPoints.fetch
        limits = {"_MAX_EXACT": 0, "_SAMPLED_POINTS": 500, "_BLOCK_SIZES": (64, 64), "_COMPARISONS_PER_TASK": 2**14 + 1}
        with (
            patch.object(points, "_CHUNK_ROWS", 128),
            patch.multiple(neighbours, **limits),
            patch.object(points.ShardedPoints, "fetch", lambda *both: fetched.append(fetch(*both)) or fetched[-1]),
        ):
            position = watchdog._Position()
            sharded = points.ShardedPoints(rows if get_rank() == 0 else rows[:0])
            return neighbours.close_pairs(sharded, 2, 0.1), len(sharded.local), max(map(len, fetched)), position.read()

    (pairs, ratios), *_ = search()
    assert {tuple(sorted(pair)) for pair in pairs.tolist()} == {(row, 2900 + row) for row in range(100)}
    found, held, fetched, positions = zip(*ranks(3).run(search), strict=True)
    assert all(torch.equal(pairs, theirs[0]) and torch.equal(ratios, theirs[1]) for theirs in found)
    assert held == (1024, 1024, 952) and max(fetched) < 600
    assert positions[0] == positions[1] == positions[2]  # Otherwise the watchdog would take a rank for a laggard.
