import errno
import os
import time
from pathlib import Path

import numpy as np
import pytest
from data_samples import save_scenes, scene

import equipart.common.console  # noqa: F401  It prints the warnings.
from equipart_data import DataError, Loader, load_folder
from equipart_data.decoding.decoder import Decoder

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
    names = []
    decode = Decoder.__call__

    def record(self, path, side):
        names.append(path.name)
        return decode(self, path, side)

    monkeypatch.setattr(Decoder, "__call__", record)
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
    content[4096 + 100] ^= 1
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


def test_a_file_replaced_with_the_same_size_and_time_is_noticed(tmp_path):
    path = tmp_path / "photos/a.bmp"
    path.parent.mkdir()
    for seed in range(2):
        scene(6, 8, seed).save(tmp_path / "new.bmp")
        os.utime(tmp_path / "new.bmp", ns=(0, 0))
        time.sleep(0.02)  # File times are coarse.
        (tmp_path / "new.bmp").replace(path)
        assert np.array_equal(read_all(tmp_path)[0], scene(6, 8, seed))


def test_a_slot_in_the_wrong_place_is_not_believed(tmp_path, expected, monkeypatch):
    monkeypatch.setattr(Path, "stat", lambda _, **__: os.stat(tmp_path / "photos"))  # noqa: PTH116
    read_all(tmp_path)
    [file] = (tmp_path / "cache").iterdir()
    content = bytearray(file.read_bytes())
    content[4096:8192] = content[8192:12288]
    file.write_bytes(content)
    assert np.array_equal(read_all(tmp_path), expected)


def test_files_that_were_away_while_it_filled_are_read_when_they_return(tmp_path, expected):
    images = open_images(tmp_path)
    (tmp_path / "photos/0.png").rename(tmp_path / "0.png")
    with Loader(images, "cpu", workers=0) as loader:
        assert next(loader.load([np.arange(8)])).failures == [(0, "file not found")]
        assert np.array_equal(read_all(tmp_path), expected[1:])
        (tmp_path / "0.png").rename(tmp_path / "photos/0.png")
        assert np.array_equal(next(loader.load([np.arange(8)])).pixels, expected.ravel())


@pytest.mark.parametrize("as_link", [False, True])
def test_a_foreign_file_in_its_place_is_left_alone(tmp_path, expected, as_link, capsys):
    path = open_images(tmp_path).cache.path
    path.unlink(missing_ok=True)
    foreign = tmp_path / "empty.txt" if as_link else path
    content = b"" if as_link else b"my notes" * 5000
    foreign.write_bytes(content)
    if as_link:
        path.symlink_to(foreign)
    assert np.array_equal(read_all(tmp_path), expected)
    assert foreign.read_bytes() == content
    assert capsys.readouterr().err.count(f"warning: the cache {path} cannot be written") == 1


def test_other_settings_get_another_file(tmp_path, expected):
    shapes = [read_all(tmp_path, **options).shape[1:] for options in ({}, {"cache_side": 4}, {"channels": 1})]
    assert shapes == [(6, 8, 3), (3, 4, 3), (6, 8, 1)]
    assert len(list((tmp_path / "cache").glob("images-v2-*.bin"))) == 3


def test_a_full_disk_only_costs_speed(tmp_path, expected, monkeypatch, capsys):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", no_room)
    assert np.array_equal(read_all(tmp_path), expected)
    assert capsys.readouterr().err.count("decoded every time: No space left on device") == 1


def test_a_cache_inside_the_source_is_refused(tmp_path, expected):
    (tmp_path / "link").symlink_to(tmp_path / "photos")
    with pytest.raises(DataError, match="inside the source"):
        open_images(tmp_path, cache=tmp_path / "link/cache")
    assert not (tmp_path / "photos/cache").exists()
