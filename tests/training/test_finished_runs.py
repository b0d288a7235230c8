"""A finished run never hands back its results for other images."""

import shutil

import numpy as np
import pytest
from PIL import Image

import equipart
from small_runs import small_overrides

pytestmark = pytest.mark.slow


def noise(seed, count=24):
    return np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 3), np.uint8)


def train(run_dir, data):
    overrides = [each for each in small_overrides("", run_dir, "train.epochs=2") if not each.startswith("data")]
    return equipart.train(overrides, data=data)


@pytest.mark.parametrize("wrap", [np.asarray, list], ids=["array", "list"])
def test_other_data_from_python_is_refused(wrap, tmp_path):
    labels = train(tmp_path, wrap(noise(0))).labels
    for other in (noise(1), noise(0)[::-1], noise(0, 30)):
        with pytest.raises(ValueError, match="trained on other images"):
            train(tmp_path, wrap(other))
    assert train(tmp_path, wrap(noise(0))).labels.tolist() == labels.tolist()


def test_new_files_are_named_and_changed_ones_are_refused(tmp_path, capsys):
    photos = tmp_path / "photos"
    photos.mkdir()
    for number, pixels in enumerate(noise(0)):
        Image.fromarray(pixels).save(photos / f"{number:02}.bmp")
    labels = train(tmp_path / "run", photos).labels
    shutil.copy(photos / "00.bmp", photos / "new.bmp")
    assert train(tmp_path / "run", photos).labels.tolist() == [*labels, -1]
    assert "1 files are new, such as new.bmp" in capsys.readouterr().err
    shutil.copy(photos / "00.bmp", photos / "01.bmp")
    with pytest.raises(ValueError, match=r"01\.bmp has changed.*equipart predict"):
        train(tmp_path / "run", photos)


def test_other_test_images_are_named(tmp_path, capsys):
    for seed, is_other in [(1, False), (1, False), (2, True)]:
        train(tmp_path, {"train": noise(0), "test": noise(seed)})
        assert ("the other splits have changed" in capsys.readouterr().err) == is_other
