"""Floats on another scale than a model's or than their neighbours', and the column that holds the images."""

import io
import tarfile

import numpy as np
import pytest
from cluster_cases import assigned, pattern
from PIL import Image

import equipart
from equipart.clusters import cluster, predict
from small_runs import small_overrides

pytestmark = pytest.mark.slow

KINDS = np.arange(30) // 10
PIXELS = np.stack([pattern(kind, seed) for seed, kind in enumerate(KINDS)])
FLOATS = (PIXELS / 255).astype("f4")


def clusters_in(out):
    return list(assigned(out / "clusters.csv").values())


def predicted(out, source, **options):
    return [row["cluster"] for row in predict(out, source, **options)]


def train(run_dir, data):
    overrides = small_overrides(None, run_dir, "train.max_steps=1", "clusters=3")
    return equipart.train([each for each in overrides if not each.startswith("data")], data=data)


def are_the_kinds(clusters):
    return np.array_equal(np.equal.outer(clusters, clusters), np.equal.outer(KINDS, KINDS))


def test_a_model_of_ordinary_pictures_reads_floats_on_other_scales(encoder, tmp_path, capsys):
    out = tmp_path / "out"
    cluster(FLOATS, 3, out, encoder=encoder)
    assert are_the_kinds(clusters_in(out))
    for white in (2.5, 4, 10, 25, 254.5):
        assert predicted(out, FLOATS * white) == clusters_in(out)

    dim = PIXELS // 5
    assert predict(out, dim / 255) == predict(out, dim + 0.1) == predict(out, dim)
    for white in (0.02, 33):
        predict(out, FLOATS * white)
        assert f"reach only {white}, and are read as dim pictures" in capsys.readouterr().out
        assert predicted(out, FLOATS * white, value_range="source") == clusters_in(out)


@pytest.mark.parametrize("other", [FLOATS, FLOATS * 254.5, PIXELS.astype("u2") * 257], ids=["1", "255", "65535"])
def test_each_type_in_a_list_has_its_own_white(encoder, tmp_path, other):
    mixed = [PIXELS[number] if number % 2 else other[number] for number in range(30)]
    cluster(mixed, 3, tmp_path / "mixed", encoder=encoder)
    assert are_the_kinds(clusters_in(tmp_path / "mixed"))
    cluster(PIXELS, 3, tmp_path / "plain", encoder=encoder)
    assert predicted(tmp_path / "plain", mixed) == clusters_in(tmp_path / "plain")


def test_a_run_takes_a_list_of_several_types(tmp_path):
    mixed = [PIXELS[number] if number % 2 else FLOATS[number] for number in range(30)]
    result = train(tmp_path, mixed)
    assert are_the_kinds(result.labels)
    assert np.array_equal(result.embed(mixed), result.embed(list(PIXELS)))


@pytest.mark.parametrize(("most", "stray"), [(1, 255), (255, 1)])
def test_floats_in_0_to_1_beside_floats_in_0_to_255_are_refused(encoder, tmp_path, most, stray):
    values = FLOATS * most
    values[3] = FLOATS[3] * stray
    cluster(FLOATS, 3, tmp_path / "plain", encoder=encoder)
    for call in (
        lambda: cluster(values, 3, tmp_path / "out", encoder=encoder),
        lambda: predict(tmp_path / "plain", values),
        lambda: train(tmp_path / "run", list(values)),
    ):
        with pytest.raises(ValueError, match=rf"train/3 (has values )?in 0\.\.{stray}\b.*--value-range image"):
            call()
    cluster(values, 3, tmp_path / "out", encoder=encoder, value_range="image")
    assert are_the_kinds(clusters_in(tmp_path / "out"))


def test_pictures_that_fade_to_black_are_on_one_scale(encoder, tmp_path):
    values = np.concatenate([FLOATS * 255, [FLOATS[0] * white for white in (60, 10, 1, 0)]])
    cluster(PIXELS, 3, tmp_path / "out", encoder=encoder)
    assert predict(tmp_path / "out", values) == predict(tmp_path / "out", np.rint(values).astype("u1"))


def write_samples(path):
    """Only the field `depth` tells the kinds."""
    with tarfile.open(path, "w") as archive:
        for number, pixels in enumerate(PIXELS):
            for field, values in (("image", pattern(7, number)), ("depth", pixels)):
                file = io.BytesIO()
                Image.fromarray(values).save(file, "PNG")
                member = tarfile.TarInfo(f"{number:02}.{field}.png")
                member.size = file.tell()
                archive.addfile(member, io.BytesIO(file.getvalue()))
    return path


def test_the_image_column_is_kept_by_a_repeat_and_by_predict(photos, encoder, tmp_path):
    samples, out = write_samples(tmp_path / "samples.tar"), tmp_path / "out"
    cluster(samples, 3, out, encoder=encoder, image_column="depth")
    first = assigned(out / "clusters.csv")
    assert {row["id"]: row["cluster"] for row in predict(out, samples)} == first
    for options in ({}, {"encoder": encoder, "fresh": True}):
        cluster(samples, 3, out, **options)
        assert assigned(out / "clusters.csv") == first
    cluster(None, 2, tmp_path / "part", within=f"{out}:0")
    assert assigned(tmp_path / "part/clusters.csv").keys() <= first.keys()

    assert predict(out, samples, image_column="image")[0]["id"].endswith("00.image.png")
    assert predicted(out, PIXELS) == list(first.values())
    assert len(predict(out, photos)) == len(predict(out, sorted(photos.rglob("*.png")))) == 30


def test_a_run_hands_its_image_column_to_its_model(tmp_path):
    samples = write_samples(tmp_path / "samples.tar")
    result = equipart.train(
        small_overrides(samples, tmp_path / "run", "train.max_steps=1", "data.image_column=depth", kind="folder")
    )
    assert predict(tmp_path / "run", samples)[0]["id"].endswith("00.depth.png")
    assert np.array_equal(result.predict(samples), result.labels)
    assert np.array_equal(result.predict(PIXELS), result.labels)
