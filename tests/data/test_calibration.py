"""The ranges and the bands that are fitted to a source."""

import json

import numpy as np
import pytest
import tifffile
from data_samples import difference, save_scenes, scene

from equipart_data import DataError, Loader, load_folder, thumbnails

GREY = np.asarray(scene().convert("L")).astype(int)


def write(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    planarconfig = "contig" if values.ndim == 3 else None
    tifffile.imwrite(path, values, photometric="minisblack", planarconfig=planarconfig, **options)


def train_images(root, **options):
    return load_folder(root, **options).splits["train"].images


def test_one_range_serves_all_images_and_splits_and_a_hot_pixel_is_left_out(tmp_path):
    bright = (GREY * 16).astype("u2")
    bright[0, 0] = 65535
    write(tmp_path / "train/bright.tif", bright)
    write(tmp_path / "train/dim.tif", (GREY * 4).astype("u2"))
    write(tmp_path / "test/other.tif", (GREY * 8).astype("u2"))
    source = load_folder(tmp_path, channels=1)
    assert source.notes == ["value range of uint16x1 images, measured on a sample: 0 to 4095"]
    assert difference(source.splits["train"].images.read(0)[..., 0], GREY) < 1
    assert difference(source.splits["train"].images.read(1)[..., 0], GREY / 4) < 1
    assert difference(source.splits["test"].images.read(0)[..., 0], GREY / 2) < 1
    assert train_images(tmp_path, value_range=None).read(1).max() <= 4


@pytest.mark.parametrize(
    ("dtype", "fill", "tag"),
    [
        *(("f4", -9999, "-9999"), ("f4", -3.4e38, "-3.4e+38"), ("f8", np.nan, "nan"), ("f4", -99.9, "-99.9")),
        *(("i2", -32768, "-32768"), ("u2", 65535, "65535"), ("i4", 99999, "99999"), ("f4", -9999, None)),
        *(("f4", -99999, None), ("i4", -(2**31), None)),
    ],
)
def test_no_data_is_left_out_of_the_range_and_is_black(tmp_path, dtype, fill, tag):
    values = (GREY * 8).astype(dtype)
    values[:10] = fill
    write(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, tag, True)] if tag else [])
    pixels = train_images(tmp_path, channels=1).read(0)[..., 0]
    assert not pixels[:10].any()
    assert difference(pixels[10:], GREY[10:]) < 1


@pytest.mark.parametrize(("tags", "shown"), [([(42113, "s", 0, "65535", True)], 0), ([], 255)])
def test_a_fill_of_65535_does_not_darken_12_bit_colour(tmp_path, tags, shown):
    colour = np.asarray(scene())
    values = colour.astype("u2") * 16
    values[:10] = 65535
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extratags=tags)
    pixels = train_images(tmp_path).read(0)
    assert (pixels[:10] == shown).all()
    assert difference(pixels[10:], colour[10:]) < 1


def test_each_band_gets_its_own_range(tmp_path):
    write(tmp_path / "a.tif", np.dstack([GREY * 40, GREY / 1000, GREY + 5000, -GREY, GREY * 0]).astype("f4"))
    pixels = train_images(tmp_path, bands="all").read(0)
    for band, sign in enumerate([1, 1, 1, -1]):
        assert np.ptp(pixels[..., band]) > 100
        assert np.corrcoef(pixels[..., band].ravel(), sign * GREY.ravel())[0, 1] > 0.999
    assert not pixels[..., 4].any()


def test_stored_ranges_serve_new_images_and_only_a_new_kind_is_measured(tmp_path):
    write(tmp_path / "old/a.tif", (GREY * 16).astype("u2"))
    write(tmp_path / "new/a.tif", (GREY * 4).astype("u2"))
    write(tmp_path / "new/b.tif", (GREY * 4).astype("f4"))
    stored = json.loads(json.dumps(train_images(tmp_path / "old", channels=1).decoder.options()))
    images = train_images(tmp_path / "new", **stored)
    assert difference(images.read(0)[..., 0], GREY / 4) < 1
    assert difference(images.read(1)[..., 0], GREY) < 1


def test_a_deep_image_that_the_sample_missed_is_not_black(tmp_path):
    save_scenes(tmp_path, ["train/a.png"])
    write(tmp_path / "test/a.tif", (GREY * 16).astype("u2"))
    assert difference(load_folder(tmp_path, channels=1).splits["test"].images.read(0)[..., 0], GREY) < 1


def test_all_bands_pass_through_the_cache_the_workers_and_the_thumbnails(tmp_path):
    pixels = np.dstack([scene(seed=seed) for seed in range(3)])[..., :7]
    for name in "ab":
        write(tmp_path / f"tiles/{name}.tif", pixels.astype("u2") * 257)
    write(tmp_path / "tiles/c.tif", pixels[..., :4].astype("u2") * 257)
    assert "up to 7 bands" in load_folder(tmp_path / "tiles").notes[0]

    source = load_folder(tmp_path / "tiles", bands="all", cache=tmp_path / "cache")
    assert "2 with 7, 1 with 4" in source.notes[0]
    images = source.splits["train"].images
    with Loader(images, "cpu", workers=1) as loader:
        for batch in loader.load([np.arange(3)] * 2):
            assert [difference(image, pixels) for image in batch] == [0, 0]
            assert batch.failures == [(2, "has bands 0 to 3, and band 6 is wanted")]
    whole = np.asarray(scene().resize((48, 48)))
    assert difference(thumbnails(images, [0], 48)[0], whole) == 0
    grey = np.asarray(scene(seed=1).resize((48, 48)))[..., [2, 2, 2]]
    assert difference(thumbnails(train_images(tmp_path / "tiles", bands=[5, 0]), [0], 48)[0], grey) == 0
    with pytest.raises(DataError, match="band 7 is wanted, but the images have only bands 0 to 6"):
        load_folder(tmp_path / "tiles", bands=[0, 7])
