"""Manifests: what recognises a set of images later, and what happens when it has changed."""

import os
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest
from data_samples import noise
from PIL import Image

from equipart_data import ArrayImages, DataError, FileImages, Images, Loader, Source, Split, load_folder
from equipart_data.gaps import align
from equipart_data.manifest import Manifest, scores_digest
from shard_samples import encoded, picture, write_tar

NAMES = [f"kind{number // 3}/{number}.bmp" for number in range(6)]


def write(path, seed):
    """Uncompressed, so that all have one size, and with the times of any file that it replaces."""
    times = path.stat() if path.exists() else None
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(noise(4, 4, seed=seed)).save(path)
    if times:
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def train_images(root):
    return load_folder(root).splits["train"].images


@pytest.fixture
def manifest(tmp_path):
    """Of six files in `tmp_path`, as it comes back from a file."""
    for seed, name in enumerate(NAMES):
        write(tmp_path / name, seed)
    return Manifest.from_arrays(Manifest.of_sample(train_images(tmp_path)).to_arrays())


def test_a_lost_file_keeps_its_place_and_is_read_when_it_returns(tmp_path, manifest):
    (tmp_path / NAMES[1]).unlink()
    source, warnings = align(load_folder(tmp_path), manifest)
    train = source.splits["train"]
    assert (train.images.ids, train.labels.tolist()) == (NAMES, [0, -1, 0, 1, 1, 1])
    assert warnings == [f"1 of the run's 6 files are gone, such as {NAMES[1]}; they are skipped"]
    manifest.check_contents(train.images)
    with pytest.raises(DataError, match="file not found"):
        train.images.read(1)
    write(tmp_path / NAMES[1], 1)
    assert all(np.array_equal(train.images.read(index), noise(4, 4, seed=index)) for index in range(6))


def test_a_file_that_was_struck_from_the_list_stays_out_though_it_is_cached(tmp_path, manifest):
    FileImages(tmp_path, NAMES).with_cache(tmp_path / "cache", 8).read(0)
    source, _ = align(Source({"train": Split(FileImages(tmp_path, NAMES[:0:-1]))}), manifest)
    with pytest.raises(DataError, match="no longer in the source"):
        source.splits["train"].images.with_cache(tmp_path / "cache", 8).read(0)


def test_new_files_and_the_loss_of_most_are_refused(tmp_path, manifest):
    write(tmp_path / "kind0/new.bmp", 9)
    with pytest.raises(DataError, match=r"1 files are new, such as kind0/new\.bmp"):
        align(load_folder(tmp_path), manifest)
    source, [warning] = align(load_folder(tmp_path), manifest, allow_new=True)
    assert source.splits["train"].images.ids == NAMES and "not in the results" in warning
    for name in ["kind0/new.bmp", *NAMES[:4]]:
        (tmp_path / name).unlink()
    with pytest.raises(DataError, match="4 of its 6 files are missing"):
        align(load_folder(tmp_path), manifest)


def test_a_changed_file_is_refused_unless_it_is_exempt_or_unreadable(tmp_path, manifest):
    write(tmp_path / NAMES[2], 9)
    images = train_images(tmp_path)
    with pytest.raises(DataError, match=f"{NAMES[2]} has changed"):
        manifest.check_contents(images)
    manifest.check_contents(images, exempt=[NAMES[2]])
    (tmp_path / NAMES[2]).write_text("<html>")
    manifest.check_contents(images)


def test_a_file_beyond_the_checksums_is_checked_by_its_size(tmp_path, manifest):
    Image.fromarray(noise(5, 5)).save(tmp_path / NAMES[2])
    with pytest.raises(DataError, match=f"{NAMES[2]} has changed"):
        replace(manifest, checksums=np.full(6, -1)).check_contents(train_images(tmp_path))


def write_shard(folder, number, seeds):
    samples = [[(f"{seed}.png", encoded(seed)), (f"{seed}.cls", b"%d" % number)] for seed in seeds]
    write_tar(folder / f"{number}.tar", [member for sample in samples for member in sample])


def test_a_lost_shard_keeps_its_place_and_other_shards_are_refused(tmp_path):
    for number in range(3):
        write_shard(tmp_path, number, range(2 * number, 2 * number + 2))
    whole = train_images(tmp_path)
    ids, manifest = list(whole.ids), Manifest.from_arrays(Manifest.of_sample(whole).to_arrays())
    write_shard(tmp_path, 1, [2])
    source, [warning] = align(load_folder(tmp_path), manifest)
    images = source.splits["train"].images
    assert "1 of the run's shards are lost or damaged, such as 1.tar" in warning
    assert (images.ids, images.fingerprint()) == ([*ids[:2], "1.tar/#0", "1.tar/#1", *ids[4:]], manifest.fingerprint)
    assert (source.splits["train"].labels == -1).tolist() == [False, False, True, True, False, False]
    manifest.check_contents(images)
    for blocks in (None, images.blocks()):
        with Loader(images, "cpu", workers=0, blocks=blocks) as loader:
            [batch] = loader.load([np.array([5, 2, 0])])
        assert batch.failures == [(2, "its shard was lost or damaged after the run began")]
        assert np.array_equal(np.stack(list(batch)), [picture(5), picture(0)])

    for number, message in [(1, r"1\.tar has changed"), (9, r"the shard 9\.tar is new")]:
        write_shard(tmp_path, number, [7, 8])
        with pytest.raises(DataError, match=message):
            align(load_folder(tmp_path), manifest)
        (tmp_path / f"{number}.tar").unlink()
    write_shard(tmp_path, 2, [4])
    with pytest.raises(DataError, match="4 of its 6 images are in lost or damaged shards"):
        align(load_folder(tmp_path), manifest)


class Own(Images):
    ids = ("a", "b")

    def __init__(self, seed):
        self.seed = seed

    def read(self, index):
        return np.random.default_rng(self.seed).integers(0, 256, (4, 4, 3), np.uint8)


def test_a_users_own_images_are_checked_by_their_pixels_unless_they_are_random():
    for seed in (None, 0):
        Manifest.of_sample(Own(seed)).check_contents(Own(seed))
        assert scores_digest([Own(seed)], np.arange(2)) == scores_digest([Own(seed)], np.arange(2))
    with pytest.raises(DataError, match="a has changed"):
        Manifest.of_sample(Own(0)).check_contents(Own(1))
    assert len({scores_digest([Own(seed)], np.arange(2) + shift) for seed, shift in [(0, 0), (1, 0), (0, 1)]}) == 3


def test_the_checksums_of_pixels_that_format_1_stored_are_compared():
    checksums = np.array([zlib.crc32(Own(0).read(0))])
    stored = replace(Manifest.of_sample(Own(0)), indices=np.array([0]), checksums=checksums, sizes=np.array([-1]))
    replace(stored, is_of_pixels=True).check_contents(Own(0))
    with pytest.raises(DataError, match="a has changed"):
        replace(stored, is_of_pixels=True).check_contents(Own(1))


def test_without_a_record_the_fingerprint_decides():
    first, second = (Source({"train": Split(ArrayImages(noise(3, 4, 4, seed)))}) for seed in range(2))
    manifest = Manifest(3, first.splits["train"].images.fingerprint())
    assert align(first, manifest) == (first, [])
    manifest.check_contents(first.splits["train"].images)
    with pytest.raises(DataError, match="3 with fingerprint"):
        align(second, manifest)


@pytest.mark.usefixtures("manifest")
def test_a_full_manifest_reads_again_only_what_was_touched(tmp_path, monkeypatch):
    monkeypatch.setattr("equipart_data.manifest._SAMPLE_SIZE", 0)
    earlier = Manifest.of_all(train_images(tmp_path))
    assert len(set(earlier.contents.tolist())) == 6
    write(tmp_path / "copy.tmp.bmp", 0)
    (tmp_path / "copy.tmp.bmp").replace(tmp_path / NAMES[4])
    os.utime(tmp_path / NAMES[4], ns=(0, 0))
    planted = replace(earlier, checksums=earlier.checksums + 1)
    images = train_images(tmp_path)
    expected = earlier.contents[[0, 1, 2, 3, 0, 5]]
    assert (Manifest.of_all(images, planted).contents - expected).tolist() == [1, 1, 1, 1, 0, 1]
    assert np.array_equal(Manifest.of_all(images, planted, fresh=True).contents, expected)
    monkeypatch.undo()  # The sample shows that these stamps cannot be trusted.
    assert np.array_equal(Manifest.of_all(images, planted).contents, expected)


def test_the_small_modules_load_without_torch():
    modules = "equipart_data.identity, equipart_data.sources.locations"
    code = f"import sys, {modules}; from equipart_data import DataError; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
