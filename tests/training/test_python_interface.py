"""`equipart.train`, and settings that a program changes."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

import equipart
from commands import ROOT, assert_same_run
from equipart.storage.records import read_config
from equipart.training import compose_settings, train
from equipart.training.evaluate import evaluate
from equipart_data import ArrayImages, Source, Split
from equipart_data.sources.python import as_source
from small_runs import logged, small_overrides, write_patterns

pytestmark = pytest.mark.slow

LABELS = np.arange(40) // 10
NAMES = np.array(list("abcd"))[LABELS]
BACK = np.arange(40)[::-1]
NOISE = np.random.default_rng(0).normal(0, 20, (40, 8, 8, 3))
PIXELS = (np.random.default_rng(1).integers(0, 256, (4, 8, 8, 3))[LABELS] + NOISE).clip(0, 255).astype(np.uint8)
TENSORS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


def overrides(run_dir, *more):
    return [each for each in small_overrides(None, run_dir, "train.epochs=2", *more) if not each.startswith("data")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for number, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (root / f"class_{label}").mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / f"class_{label}" / f"{number:02}.png")
    return root


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return equipart.train(overrides(tmp_path_factory.mktemp("run")), data=(PIXELS, LABELS))


def hugging_face(folder):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"photo": datasets.Image(), "kind": datasets.ClassLabel(names=list("abcd"))})
    return datasets.Dataset.from_dict({"photo": list(map(Image.fromarray, PIXELS)), "kind": LABELS}, features)


KINDS = {
    "float tensor": lambda folder: (TENSORS, torch.from_numpy(LABELS)),
    "TensorDataset": lambda folder: TensorDataset(TENSORS, torch.from_numpy(LABELS)),
    "ImageFolder": ImageFolder,
    "Subset": lambda folder: Subset(ImageFolder(folder), range(40)),
    "paths": lambda folder: list(zip(sorted(folder.glob("*/*")), LABELS, strict=True)),
    "dicts": lambda folder: [{"image": pixels, "label": label} for pixels, label in zip(PIXELS, NAMES, strict=True)],
    "Hugging Face": hugging_face,
    "Hugging Face, reordered": lambda folder: hugging_face(folder).select(BACK).select(BACK).with_format("torch"),
    "by split": lambda folder: {"train": hugging_face(folder), "validation": hugging_face(folder)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_gives_the_same_pixels_and_labels(folder, kind):
    split = as_source(KINDS[kind](folder)).splits["train"]
    assert np.array_equal([split.images.read(index) for index in range(40)], PIXELS)
    assert np.array_equal(split.labels, LABELS)


@pytest.mark.parametrize("kind", ["ImageFolder", "Source", "path"])
def test_it_trains_again_in_one_process_and_as_on_the_array(result, folder, tmp_path, kind):
    data = {
        "ImageFolder": ImageFolder(folder),
        "Source": Source({"train": Split(ArrayImages(PIXELS), LABELS)}),
        "path": folder,
    }
    again = equipart.train(overrides(tmp_path, "train.workers=1"), data=data[kind])
    assert logged(tmp_path) == pytest.approx(logged(result.run_dir), rel=1e-4)
    assert np.array_equal(again.labels, result.labels)


def test_the_result_embeds_and_predicts(result, folder):
    assert (result.summary["status"], result.summary["clusters"], result.labels.shape) == ("done", 4, (40,))
    for images in (PIXELS, folder, list(map(Image.fromarray, PIXELS))):
        assert np.array_equal(result.predict(images), result.labels)
    preprocessing = result.encoder.preprocessing
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    with torch.no_grad():
        np.testing.assert_allclose(result.embed(TENSORS), result.encoder((TENSORS - mean) / std), atol=1e-5)


def test_an_unreadable_image_keeps_its_place(folder, tmp_path):
    paths = sorted(folder.glob("*/*"))
    paths[3] = tmp_path / "missing.png"
    result = equipart.train(overrides(tmp_path / "run", "clusters=4"), data=paths)
    assert np.flatnonzero(result.labels < 0).tolist() == [3]
    assert np.array_equal(result.predict(paths), result.labels)
    assert np.flatnonzero(np.isnan(result.embed(paths)).any(axis=1)).tolist() == [3]


def test_a_run_resumes_on_the_same_data_only(result, tmp_path):
    equipart.train(overrides(tmp_path, "train.max_steps=2"), data=(PIXELS, LABELS))
    with pytest.raises(ValueError, match="was trained on other images"):
        equipart.train({"run_dir": tmp_path}, data=255 - PIXELS)
    with pytest.raises(ValueError, match="passed from Python"):
        evaluate(tmp_path)
    equipart.train({"run_dir": tmp_path, "train.workers": 0}, data=(PIXELS, LABELS))
    assert_same_run(tmp_path, result.run_dir)


def test_the_callers_generators_and_flags_are_left_alone(tmp_path, monkeypatch):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    before = state()
    with torch.no_grad():
        equipart.train(" ".join(overrides(tmp_path, "train.max_steps=1")), data=PIXELS).predict(PIXELS)
        assert not torch.is_grad_enabled()
    assert state() == before
    assert not torch.backends.cudnn.benchmark


def test_a_run_without_final_clusters_says_so(tmp_path):
    result = equipart.train(overrides(tmp_path, "train.max_minutes=1e-9"), data=PIXELS)
    assert result.summary["status"] == "stopped"
    with pytest.raises(ValueError, match=r"stopped by train\.max_minutes"):
        result.predict(PIXELS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter(PIXELS), "with a length and indexing"),
        ([1, 2, 3], "an image must be a PIL image"),
        ([], "has no images"),
        (TensorDataset(TENSORS - 0.5), "leave Normalize out"),
        (PIXELS.reshape(40, -1), r"must be uint8 \[images, height"),
        ({"test": PIXELS}, "needs a split named train"),
        ((PIXELS, LABELS[:5]), "40 images, but labels of shape"),
    ],
)
def test_bad_data_is_refused_before_a_folder_is_made(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        equipart.train(overrides(tmp_path / "run"), data=data)
    assert not (tmp_path / "run").exists()


def train_and_predict(run_dir):
    result = equipart.train(overrides(run_dir), data=(PIXELS, LABELS))
    return result.labels, result.predict(PIXELS[:1]), result.embed(PIXELS)


def test_every_rank_gets_the_whole_result(result, ranks, tmp_path):
    for labels, first, features in ranks(2).run(train_and_predict, tmp_path):
        assert np.array_equal(labels, result.labels)
        assert first.tolist() == [labels[0]]
        np.testing.assert_allclose(features, result.embed(PIXELS), atol=0.02)


def test_replaced_settings_are_used_and_stored(tmp_path):
    settings = compose_settings(small_overrides(write_patterns(tmp_path), tmp_path / "old"))
    typed = "seed=3", "train.epochs=1", "views.large.count=3", "method.temperature=0.3"
    other = compose_settings(small_overrides(tmp_path, tmp_path / "typed", *typed))
    changes = {"seed": 3, "train": replace(settings.train, epochs=1), "views": other.views, "method": other.method}
    train(replace(settings, run_dir=tmp_path / "new", **changes))
    train(other)
    assert not (tmp_path / "old").exists()
    assert_same_run(tmp_path / "new", tmp_path / "typed")
    stored = compose_settings([f"run_dir={tmp_path / 'new'}"])
    assert (stored.seed, stored.train.epochs, stored.views) == (3, 1, other.views)
    assert read_config(tmp_path / "new")["method"] == read_config(tmp_path / "typed")["method"]


def test_a_replaced_setting_is_not_fitted_to_the_data(tmp_path):
    settings = compose_settings(["data=arrays", f"data.root={tmp_path}"])
    assert "train.batch_size" in settings.fit.keys
    assert "train.batch_size" not in replace(settings, train=replace(settings.train, batch_size=9)).fit.keys


def test_the_readmes_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names)
    assert np.array_equal(names["result"].predict(names["images"]), names["result"].labels)
    assert len(set(names["result"].labels)) == 10
