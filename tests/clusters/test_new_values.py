"""Stored ranges and normalisation meet other images, and programs hand over their own kinds of data."""

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
import torchvision
from cluster_cases import assigned, pattern, planted, table
from PIL import Image

import equipart
from equipart.clusters import ClusterModel, cluster, predict
from equipart.models import build_encoder, save_encoder
from equipart.storage.records import read_config
from small_runs import small_overrides, small_run

pytestmark = pytest.mark.slow

KINDS = np.arange(18) % 2
PIXELS = np.stack([pattern(kind, seed) for seed, kind in enumerate(KINDS)])


def write_scans(folder, count, gain=16, offset=0, name="a", bands=1):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        values = np.dstack([pattern(number % 2, number)] * 2)[..., :bands] * float(gain) + offset
        layout = {"planarconfig": "contig"} if bands > 1 else {}
        path = folder / f"{name}{number}.tif"
        tifffile.imwrite(path, values.astype("u2").squeeze(), photometric="minisblack", **layout)
    return folder


def white_of(folder):
    ((_, white), *_) = next(iter(ClusterModel.load(folder).reading["value_range"].values()))
    return white


@pytest.mark.parametrize(("added", "fresh"), [(2, False), (2, True), (20, False)])
def test_brighter_files_get_a_range_that_holds_them(encoder, tmp_path, added, fresh):
    scans, out = write_scans(tmp_path / "scans", 20), tmp_path / "out"
    cluster(scans, 2, out, encoder=encoder)
    write_scans(scans, added, gain=40, offset=9000, name="bright")
    cluster(scans, 2, out, fresh=fresh)
    assert white_of(out) > 18000
    assert len(np.unique(np.load(out / "embeddings.npy"), axis=0)) == 20 + added


def test_much_darker_files_stay_distinct(encoder, tmp_path):
    scans, out = write_scans(tmp_path / "scans", 8, gain=250), tmp_path / "out"
    cluster(scans, 2, out, encoder=encoder)
    cluster(write_scans(scans, 8, gain=0.4, name="dark"), 2, out)
    assert len(np.unique(np.load(out / "embeddings.npy"), axis=0)) == 16


def test_a_range_lasts_while_it_fits_and_not_for_much_darker_files(encoder, tmp_path, capsys):
    scans, out = write_scans(tmp_path / "scans", 12, offset=20000), tmp_path / "out"
    cluster(scans, 2, out, encoder=encoder)
    white = white_of(out)
    write_scans(scans, 2, offset=20050, name="more")
    cluster(scans, 2, out)
    assert white_of(out) == white and "14 images, 12 of them embedded already" in capsys.readouterr().out
    cluster(write_scans(tmp_path / "dark", 12, gain=2), 2, tmp_path / "other", encoder=out)
    assert white_of(tmp_path / "other") == 511


def test_predict_names_the_images_that_its_range_spoils(encoder, tmp_path, capsys):
    scans = write_scans(tmp_path / "scans", 8)
    cluster(scans, 2, tmp_path / "out", encoder=encoder)
    write_scans(scans, 1, offset=9000, name="bright")
    write_scans(scans, 1, gain=0.2, name="dark")
    predict(tmp_path / "out", scans, tmp_path / "new.csv")
    assert "1 of the 10 images are clipped by the value range: bright0.tif" in capsys.readouterr().err
    assert [row["id"] for row in table(tmp_path / "new.clipped.csv")] == ["bright0.tif", "dark0.tif"]


def test_ranks_share_the_check_of_the_range(encoder, tmp_path, ranks):
    scans = write_scans(tmp_path / "scans", 4)
    cluster(scans, 2, tmp_path / "out", encoder=encoder)
    for name in ("0", "z"):
        write_scans(scans, 1, offset=9000, name=name)
    ranks(2).run(predict, tmp_path / "out", scans, tmp_path / "new.csv")
    assert [row["id"] for row in table(tmp_path / "new.clipped.csv")] == ["00.tif", "z0.tif"]


def test_a_run_from_another_measures_the_range_of_other_images(tmp_path):
    scans = write_scans(tmp_path / "scans", 26, bands=2)
    small_run(scans, tmp_path / "first", "train.max_steps=1", "data.bands=all", kind="folder")
    bright = write_scans(tmp_path / "bright", 26, gain=100, offset=39000, bands=2)
    overrides = [f"init_from={tmp_path / 'first'}", f"run_dir={tmp_path / 'second'}", f"data.root={bright}"]
    for steps in (1, 2):
        equipart.train([*overrides, f"train.max_steps={steps}"])
    assert read_config(tmp_path / "first")["data"]["value_range"] == {"uint16x2": [[0, 4095]] * 2}
    assert read_config(tmp_path / "second")["data"]["value_range"] == {"uint16x2": [[0, 65535]] * 2}
    assert min(ClusterModel.load(tmp_path / "second").encoder.preprocessing.mean) > 0.75


@pytest.fixture
def published_resnet(monkeypatch):
    """Stands in for the download."""
    torch.manual_seed(1)
    weights = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)


def test_a_repeat_may_resize_published_weights_but_not_others_of_their_name(published_resnet, tmp_path):
    cluster(PIXELS, 2, tmp_path / "out", encoder="resnet18", size=32)
    assert cluster(PIXELS, 2, tmp_path / "out", size=40)["size"] == 40

    tuned = build_encoder("resnet18", size=32, pretrained=True)
    tuned.backbone.conv1.weight.data += 0.01
    save_encoder(tuned, tmp_path / "tuned.safetensors")
    cluster(PIXELS, 2, tmp_path / "tuned", encoder=tmp_path / "tuned.safetensors")
    with pytest.raises(ValueError, match="only a published encoder takes another size"):
        cluster(PIXELS, 2, tmp_path / "tuned", size=40)


def test_the_mean_of_bands_is_measured_again_once_it_does_not_fit(published_resnet, tmp_path):
    scans, out = write_scans(tmp_path / "scans", 6, bands=5), tmp_path / "out"
    cluster(scans, 2, out, encoder="resnet18", size=32, bands="all", value_range=[0, 40000])
    assert max(ClusterModel.load(out).encoder.preprocessing.mean) < 0.1
    cluster(write_scans(scans, 6, gain=100, offset=10000, bands=5), 2, out)
    assert min(ClusterModel.load(out).encoder.preprocessing.mean) > 0.4

    bands_first = [np.moveaxis(tifffile.imread(scans / f"a{number}.tif"), 2, 0) for number in range(6)]
    expected = list(assigned(out / "clusters.csv").values())
    assert [row["cluster"] for row in predict(out, bands_first)] == expected
    for one in (bands_first[1], np.moveaxis(bands_first[1], 0, 2)):
        assert [row["cluster"] for row in predict(out, one)] == expected[1:2]


def test_suffixes_are_kept_by_a_repeat_and_by_predict(photos, encoder, tmp_path):
    write_scans(photos, 4)
    assert cluster(photos, 2, tmp_path / "out", encoder=encoder, suffixes=["tif"])["images"] == 4
    assert cluster(photos, 2, tmp_path / "out")["images"] == len(predict(tmp_path / "out", photos)) == 4
    assert cluster(photos, 2, tmp_path / "out", suffixes=["all"])["images"] == 34


@pytest.fixture(scope="module")
def frame(tmp_path_factory):
    """Shuffled and filtered, so that its index tells nothing of its order."""
    folder = tmp_path_factory.mktemp("frame")
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    columns = {"path": [str(folder / f"{n}.png") for n in range(18)], "label": np.array(["cat", "dog"])[KINDS]}
    return pd.DataFrame(columns | {"note": "none"}).sample(frac=1, random_state=0).drop([0, 5])


def train(run_dir, data):
    overrides = small_overrides(None, run_dir, "train.max_steps=1", "clusters=2")
    return equipart.train([each for each in overrides if not each.startswith("data")], data=data)


FORMS = {
    "series": lambda frame: frame["path"],
    "frame": lambda frame: frame,
    "two series": lambda frame: (frame["path"], frame["label"]),
    "array and series": lambda frame: (PIXELS[frame.index], frame["label"]),
    "two frames": lambda frame: (frame[["path"]], frame[["label"]]),
    "bf16": lambda frame: torch.from_numpy(PIXELS[frame.index] / 255).bfloat16(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_run_takes_rows_by_position(frame, tmp_path, form):
    result = train(tmp_path, FORMS[form](frame))
    assert np.array_equal(result.labels == result.labels[0], frame["label"] == frame["label"].iloc[0])
    assert result.summary.get("acc") == (None if form in ("series", "bf16") else 1)
    assert np.array_equal(result.predict(FORMS[form](frame[::-1])), result.labels[::-1])
    one = PIXELS[frame.index[3]]
    assert result.predict(one).tolist() == result.predict(Image.fromarray(one)).tolist() == [result.labels[3]]


def test_cluster_and_predict_take_frames_and_single_images(frame, encoder, tmp_path):
    out = tmp_path / "out"
    cluster(frame, 2, out, encoder=encoder)
    clusters = assigned(out / "clusters.csv")
    assert list(clusters) == frame["path"].tolist() == [row["id"] for row in predict(out, frame["path"])]

    one = PIXELS[frame.index[0]]
    overshooting = one / 255
    overshooting[0, 0, 0] = 1.0001
    for image in (one, overshooting, Image.fromarray(one).quantize(), [torch.from_numpy(one / 255).bfloat16()]):
        assert [row["cluster"] for row in predict(out, image)] == [clusters[frame["path"].iloc[0]]]
    with pytest.raises(ValueError, match=r"pass array\[None\] for one"):
        predict(out, np.moveaxis(one, 2, 0))
    with pytest.raises(ValueError, match=r"pass frame\['NAME'\]"):
        predict(out, frame.rename(columns={"path": "where"}))


def test_the_estimator_takes_a_bf16_tensor():
    rows, groups = planted([12, 8])
    tensor = torch.tensor(rows, requires_grad=True).bfloat16()
    assert np.array_equal(equipart.Clusterer(2, 0).fit(tensor).predict(list(tensor)), groups)


def test_white_icons_are_told_apart(encoder, tmp_path):
    (tmp_path / "icons").mkdir()
    for number, pixels in enumerate(PIXELS):
        icon = Image.new("RGBA", (16, 16), "white")
        icon.putalpha(Image.fromarray(pixels[..., 0] > 128).convert("L"))
        icon.save(tmp_path / f"icons/{number:02}.png")
    cluster(tmp_path / "icons", 2, tmp_path / "out", encoder=encoder)
    clusters = np.array(list(assigned(tmp_path / "out/clusters.csv").values()))
    assert np.array_equal(clusters != clusters[0], KINDS)
