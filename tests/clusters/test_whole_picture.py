"""What shows only at an image's ends or borders counts, except for a model that was stored with a crop."""

import runpy
from unittest import mock

import numpy as np
import pytest
import torch
from cluster_cases import assigned, pattern
from PIL import Image

from equipart.clusters import ClusterModel, cluster, export, predict
from equipart.models import build_encoder, load_encoder, save_encoder
from equipart.training.evaluate import evaluate
from equipart_data import ImageBatch
from small_runs import logged, small_run

pytestmark = pytest.mark.slow


def write_strips(folder, *, is_tall=False):
    """Three kinds of 16 x 80 pixels, which differ only in the colour of the last fifth."""
    for kind in range(3):
        (folder / f"kind{kind}").mkdir(parents=True)
        for number in range(9):
            pixels = np.full((16, 80, 3), 128, np.uint8)
            pixels[:, 64:] = pattern(0, 9 * kind + number) // 8
            pixels[:, 64:, kind] += 200
            Image.fromarray(pixels.swapaxes(0, 1) if is_tall else pixels).save(folder / f"kind{kind}/{number}.png")
    return folder


def assert_kinds_are_clusters(path):
    pairs = {(name.partition("/")[0], number) for name, number in assigned(path).items()}
    assert len(pairs) == len({number for _, number in pairs}) == 3


def as_released():
    """The releases of format 1 gave every encoder a crop."""
    return mock.patch.dict(build_encoder.__kwdefaults__, crop_fraction=1.0)


@pytest.fixture
def published(tmp_path):
    pytest.importorskip("transformers")
    from published import publish_dinov2

    return publish_dinov2(tmp_path / "published")


@pytest.mark.parametrize("is_tall", [False, True])
def test_strips_are_clustered_predicted_and_exported_by_their_ends(is_tall, published, tmp_path):
    strips = write_strips(tmp_path / "strips", is_tall=is_tall)
    out = tmp_path / "out"
    cluster(strips, 3, out, encoder=published)
    assert_kinds_are_clusters(out / "clusters.csv")
    predict(out, strips, tmp_path / "predicted.csv")
    assert assigned(tmp_path / "predicted.csv") == assigned(out / "clusters.csv")

    encode, transform = runpy.run_path(export(out) / "load.py")["load"]()
    images = torch.stack([transform(Image.open(strips / name)) for name in assigned(out / "clusters.csv")])
    np.testing.assert_allclose(encode(images).detach(), np.load(out / "embeddings.npy"), atol=1e-4)


def test_a_run_and_eval_cluster_strips_by_their_ends(tmp_path):
    strips = write_strips(tmp_path / "strips")
    run = tmp_path / "run"
    small_run(strips, run, "train.epochs=1", kind="folder")
    assert_kinds_are_clusters(run / "clusters.csv")
    assert evaluate(run, data=strips, device="cpu")["acc"] == 1


@pytest.mark.parametrize("source", ["name", "weights"])
def test_the_border_of_a_large_square_picture_counts(source, tmp_path):
    options = {"size": 112, "widths": [4], "strides": [4]}
    if source == "weights":
        save_encoder(build_encoder("tiny", crop_fraction=0.875, **options), tmp_path / "old.safetensors")
        options["weights"] = tmp_path / "old.safetensors"
    preprocessing = build_encoder("tiny", **options).preprocessing
    framed = np.pad(np.zeros((220, 220, 3), np.uint8), [(2, 2), (2, 2), (0, 0)], constant_values=255)
    (view,) = preprocessing(ImageBatch.of([framed]))
    assert all((edge > view[0, 56, 56] + 1).all() for edge in (view[0, 0], view[0, -1], view[0, :, 0], view[0, :, -1]))


def test_a_folder_that_was_made_with_a_crop_keeps_it_and_its_embeddings_until_fresh(published, tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for number in range(12):
        Image.fromarray(np.hstack([pattern(number % 3, number), pattern(4, number)])).save(photos / f"{number}.png")
    out = tmp_path / "out"
    with as_released():
        cluster(photos, 3, out, encoder=published)
    before = np.load(out / "embeddings.npy")
    for flags in ({}, {"encoder": published}):
        cluster(photos, 3, out, **flags)
        assert ClusterModel.load(out).encoder.preprocessing.crop_fraction == 1
        np.testing.assert_array_equal(np.load(out / "embeddings.npy"), before)
    cluster(photos, 3, out, fresh=True)
    assert ClusterModel.load(out).encoder.preprocessing.crop_fraction is None
    assert np.abs(np.load(out / "embeddings.npy") - before).max() > 0.01


@pytest.mark.filterwarnings("ignore:only 1 of 3 clusters")  # The crop makes all strips equal.
def test_a_resumed_run_keeps_its_crop_and_views_but_a_new_one_does_not(tmp_path):
    strips = write_strips(tmp_path / "strips")

    def train(name, *overrides):
        small_run(strips, tmp_path / name, "train.epochs=1", "train.precision=fp64", *overrides, kind="folder")
        return logged(tmp_path / name), load_encoder(tmp_path / name).preprocessing.crop_fraction

    cropped = train("cropped", "+encoder.crop_fraction=1.0")
    with as_released():
        train("old", "train.max_steps=1")
    assert train("old") == cropped
    losses, crop_fraction = train("new")
    assert crop_fraction is None and losses != pytest.approx(cropped[0], rel=1e-3)
    assert train("from_old", f"init_from={tmp_path / 'old'}")[1] is None
