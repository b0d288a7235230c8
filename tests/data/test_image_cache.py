import errno
import os

import numpy as np
import pytest
from data_samples import save_scenes, scene

from equipart_data import DataError, Loader, load_folder
from equipart_data.decoding import Decoder

NAMES = [f"{number}.png" for number in range(8)]


def open_images(root, **options):
    return load_folder(root / "photos", **{"cache": root / "cache", "cache_side": 8, **options}).splits["train"].images


def read_all(root, **options):
    images = open_images(root, **options)
    return np.stack([images.read(index) for index in range(len(images))])


@pytest.fixture
def expected(tmp_path):
    save_scenes(tmp_path / "photos", NAMES)
    images = open_images(tmp_path, cache=None)
    return np.stack([images.read_reduced(index, 8) for index in range(len(images))])


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that this process decodes."""
    names, decode = [], Decoder.__call__
    monkeypatch.setattr(
        Decoder, "__call__", lambda self, path, side: names.append(path.name) or decode(self, path, side)
    )
    return names


def fill_from_a_rank(root):
    with Loader(open_images(root), "cpu", workers=2) as loader:
        return next(loader.load([np.arange(8)])).pixels.numpy()


def test_ranks_fill_one_cache_together_and_it_spares_decoding(tmp_path, expected, decoded, ranks):
    for pixels in ranks(3).run(fill_from_a_rank, tmp_path):
        assert np.array_equal(pixels, expected.ravel())
    assert np.array_equal(read_all(tmp_path), expected)
    assert decoded == [] and len(list((tmp_path / "cache").iterdir())) == 1
    assert sorted(path.name for path in (tmp_path / "photos").iterdir()) == NAMES


def test_damaged_slots_are_decoded_again_once(tmp_path, expected, decoded):
    read_all(tmp_path)
    [file] = (tmp_path / "cache").iterdir()
    content = bytearray(file.read_bytes())
    content[100] ^= 1
    file.write_bytes(content[:-10])
    decoded.clear()
    for _ in range(2):
        assert np.array_equal(read_all(tmp_path), expected)
    assert decoded == ["0.png", "7.png"]


def test_an_edited_or_deleted_file_is_noticed(tmp_path, expected):
    images = open_images(tmp_path)
    read_all(tmp_path)
    scene(5, 7).save(tmp_path / "photos/0.png")
    (tmp_path / "photos/1.png").unlink()
    assert np.array_equal(images.read(0), scene(5, 7))
    with pytest.raises(DataError, match="file not found"):
        images.read(1)


def test_other_settings_get_another_file(tmp_path, expected):
    shapes = [read_all(tmp_path, **options).shape[1:] for options in ({}, {"cache_side": 4}, {"channels": 1})]
    assert shapes == [(6, 8, 3), (3, 4, 3), (6, 8, 1)]
    assert len(list((tmp_path / "cache").glob("images-v1-*.bin"))) == 3


def test_a_full_disk_only_costs_speed(tmp_path, expected, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", no_room)
    assert np.array_equal(read_all(tmp_path), expected)


def test_a_cache_inside_the_source_is_refused(tmp_path, expected):
    (tmp_path / "link").symlink_to(tmp_path / "photos")
    with pytest.raises(DataError, match="inside the source"):
        open_images(tmp_path, cache=tmp_path / "link/cache")
    assert not (tmp_path / "photos/cache").exists()
