"""Deep images and any number of bands, from the files to the exported encoder."""

import json
import runpy
import shutil

import numpy as np
import pytest
import tifffile
import torch
import yaml
from PIL import Image

from commands import assert_same_run, equipart
from equipart.clusters import ClusterModel, cluster, export, predict
from equipart.errors import InputError
from equipart.models import build_encoder, save_encoder
from equipart.storage.result_folder import ResultFolder
from equipart_data import ImageBatch, load_folder
from small_runs import small_run

SCALES = np.array([1, 1, 1, 40, 200])
SMALL_VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 16}


def tile(kind, seed):
    """uint16 [16, 16, 5]. The kinds differ only in the last two bands."""
    values = np.random.default_rng([kind, seed]).normal(128, 10, (16, 16, 5))
    values[..., 3:] += np.random.default_rng(kind).uniform(-80, 80, (4, 4, 2)).repeat(4, 0).repeat(4, 1)
    return (values * SCALES).astype(np.uint16)


def write_tiles(folder, count=30, brightness=1.0):
    for number in range(count):
        path = folder / f"kind{number % 3}/{number}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        values = (tile(number % 3, number) * brightness).astype(np.uint16)
        tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig")
    return folder


def train_on(tiles, run, *overrides):
    return small_run(tiles, run, "data.bands=all", "data.value_range=source", *overrides, kind="folder")


def rows(path):
    return {line.split(",")[0]: line.split(",")[1:3] for line in path.read_text().splitlines()[1:]}


@pytest.fixture
def tiles(tmp_path):
    return write_tiles(tmp_path / "tiles")


@pytest.mark.slow
def test_all_bands_train_predict_and_export(tiles, tmp_path, capsys):
    run = tmp_path / "run"
    assert train_on(tiles, run)["acc"] == 1
    assert "value range of uint16x5 images, measured on a sample" in capsys.readouterr().out
    model = ClusterModel.load(run)
    images = load_folder(tiles, bands="all").splits["train"].images
    pixels = np.stack([images.read(index) for index in range(len(images))])
    np.testing.assert_allclose(model.encoder.preprocessing.mean, pixels.mean((0, 1, 2)) / 255, atol=1e-3)
    np.testing.assert_allclose(model.encoder.preprocessing.std, pixels.std((0, 1, 2)) / 255, atol=1e-3)

    # Measured on one image alone, the ranges would be others.
    predict(run, tiles / "kind1/1.tif", tmp_path / "one.csv")
    found = rows(tmp_path / "one.csv")["1.tif"]
    assert np.float64(found) == pytest.approx(np.float64(rows(run / "clusters.csv")["kind1/1.tif"]), abs=1e-4)
    with pytest.raises(InputError, match="takes 5 bands, and 3 are read"):
        predict(run, tiles, tmp_path / "three.csv", bands=[0, 1, 2])

    encode, transform = runpy.run_path(export(run) / "load.py")["load"]()
    expected = model.encoder.preprocessing(ImageBatch.of([pixels[0]]))
    assert (transform(tifffile.imread(images.path(0))) - expected).abs().mean() < 0.01
    torch.testing.assert_close(encode(expected), model.encoder(expected))


@pytest.mark.slow
def test_a_resumed_run_keeps_what_it_measured(tiles, tmp_path):
    train_on(tiles, tmp_path / "whole")
    train_on(tiles, tmp_path / "stopped", "train.max_steps=3")
    shutil.copytree(tmp_path / "stopped", tmp_path / "thinned")
    train_on(tiles, tmp_path / "stopped")
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")

    for path in (tiles / "kind2").iterdir():
        path.unlink()
    train_on(tiles, tmp_path / "thinned")
    whole, thinned = (ClusterModel.load(tmp_path / name) for name in ("whole", "thinned"))
    assert thinned.reading == whole.reading != load_folder(tiles, bands="all").splits["train"].images.decoder.options()
    assert thinned.encoder.preprocessing == whole.encoder.preprocessing


@pytest.mark.slow
def test_deep_arrays_resume_and_predict_as_their_files_do(tiles, tmp_path, capsys):
    np.save(tmp_path / "tiles.npy", np.stack([tile(number % 3, number) for number in range(30)]))
    run = tmp_path / "run"
    for steps in (1, 2):
        small_run(tmp_path / "tiles.npy", run, "+data.bands=[4,3]", f"train.max_steps={steps}")
    printed = capsys.readouterr().out
    assert "uint16x5 images, as stored" in printed and "keeps its stored settings" not in printed
    predict(run, tiles / "kind1/1.tif", tmp_path / "one.csv")
    found = rows(tmp_path / "one.csv")["1.tif"]
    assert np.float64(found) == pytest.approx(np.float64(rows(run / "clusters.csv")["train/1"]), abs=1e-4)


@pytest.mark.slow
def test_a_run_that_stored_no_suffixes_keeps_its_files_and_its_range(tmp_path):
    scans = tmp_path / "scans"
    scans.mkdir()
    for number in range(28):
        Image.fromarray(tile(number % 3, number)[..., 3]).save(scans / f"{number}.png")
    small_run(scans, tmp_path / "whole", "data.value_range=null", kind="folder")
    run = tmp_path / "run"
    small_run(scans, run, "data.value_range=null", "train.max_steps=3", kind="folder")
    config = yaml.safe_load((run / "config.yaml").read_text())
    del config["data"]["bands"], config["data"]["suffixes"]
    ResultFolder(run).write_text("config.yaml", yaml.safe_dump(config))

    (scans / "no_suffix").write_bytes((scans / "0.png").read_bytes())
    small_run(scans, run, kind="folder")
    assert_same_run(tmp_path / "whole", run)
    assert list(rows(run / "skipped.csv")) == ["no_suffix"]


@pytest.fixture
def published(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**SMALL_VIT)).save_pretrained(tmp_path / "vit")
    geometry = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    transformers.BitImageProcessor(**geometry).save_pretrained(tmp_path / "vit")
    return f"hf:{tmp_path / 'vit'}"


@pytest.mark.slow
def test_cluster_fits_a_published_encoder_to_the_bands_and_keeps_what_it_measured(tiles, tmp_path, published, capsys):
    out = tmp_path / "out"
    (ending,) = equipart("cluster", tiles, "--k", 3, "--out", out, "--encoder", published, "--bands", "4,3,2,1")
    assert "value range of uint16x5 images" in ending.output
    assert json.loads((out / "summary.json").read_text())["reading"]["bands"] == [4, 3, 2, 1]
    write_tiles(tiles / "more", count=9, brightness=1.02)
    for encoder in (published, None):
        cluster(tiles, 3, out, encoder=encoder)
    printed = capsys.readouterr().out
    assert "39 images, 30 of them embedded already" in printed
    assert "39 images, 39 of them embedded already" in printed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "timm:test_vit", "tiny", "class:custom_parts.Unnormalized", "published"])
@pytest.mark.parametrize("channels", [2, 7])
@torch.no_grad()
def test_weights_for_rgb_give_a_grey_image_its_features_in_any_number_of_bands(name, channels, tmp_path, request):
    if name == "published":
        name = request.getfixturevalue("published")
        weights = {"pretrained": True}
    else:
        save_encoder(build_encoder(name, size=32), tmp_path / "rgb.safetensors")
        weights = {"weights": tmp_path / "rgb.safetensors"}
    for_rgb = build_encoder(name, size=32, **weights).eval()
    for_bands = build_encoder(name, size=32, channels=channels, **weights).eval()
    grey = torch.randn(2, 1, 32, 32)
    bands = grey.expand(-1, channels, -1, -1)
    torch.testing.assert_close(for_bands(bands), for_rgb(grey.expand(-1, 3, -1, -1)), atol=1e-4, rtol=1e-4)

    ClusterModel(for_bands, None, torch.eye(for_bands.dim)[:2]).save(tmp_path)
    bands = torch.randn(2, channels, 32, 32)
    torch.testing.assert_close(ClusterModel.load(tmp_path).encoder(bands), for_bands(bands))
    if channels == 7 and not name.startswith(("tiny", "class:")):
        encode, _ = runpy.run_path(export(tmp_path) / "load.py")["load"]()
        torch.testing.assert_close(encode(bands), for_bands(bands))
