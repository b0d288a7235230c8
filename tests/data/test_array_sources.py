import gzip
import pickle

import numpy as np
import pytest
from data_samples import noise
from torchvision import datasets

import equipart_data
from equipart.training import compose_settings, train
from equipart_data import ArrayImages, DataError, Source, Split, load_arrays, open_source
from small_runs import small_overrides

PIXELS = noise(6 * 4, 5).reshape(6, 4, 5, 3)


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def test_the_digits():
    source = equipart_data.load_digits()
    images = source.splits["train"].images
    labels = source.splits["train"].labels
    assert (len(images), images.size, images.channels, images.ids[17]) == (1797, (8, 8), 1, "train/17")
    assert (images.pixels.max(), images.can_fail, images.path(0)) == (255, False, None)
    assert [source.classes[label] for label in labels[:10]] == list("0123456789")


def test_classes_match_by_name_across_files(tmp_path):
    np.savez(tmp_path / "train.npz", images=PIXELS, labels=[0, 1, 2, -1, 0, 1], classes=["dog", "cat", "ant"])
    np.savez(tmp_path / "test.npz", images=PIXELS[:2], labels=[0, 1], classes=["ant", "dog"])
    np.savez(tmp_path / "val.npz", x=PIXELS[:1], y=["cat"])
    source = open_source(tmp_path, background="black")
    assert source.classes == ["dog", "cat", "ant"]
    assert [split.labels.tolist() for split in source.splits.values()] == [[0, 1, 2, -1, 0, 1], [2, 0], [1]]
    assert source.splits["test"].images.ids == ["test/0", "test/1"]
    assert equipart_data.load_cifar10(tmp_path).classes == source.classes


def test_class_names_in_any_file_serve_the_others(tmp_path):
    np.savez(tmp_path / "train.npz", images=PIXELS, labels=[0, 1, 1, 0, 0, 1])
    np.savez(tmp_path / "test.npz", images=PIXELS[:2], labels=[1, 0], classes=["dog", "cat"])
    source = open_source(tmp_path)
    assert source.classes == ["dog", "cat"]
    assert [split.labels.tolist() for split in source.splits.values()] == [[0, 1, 1, 0, 0, 1], [1, 0]]


def without_classes(root):
    return Source({"train": Split(ArrayImages(noise(30 * 8, 8, 1).reshape(30, 8, 8)), np.arange(30) % 3)})


@pytest.mark.slow
def test_a_source_with_labels_and_no_classes_trains_to_the_end(tmp_path):
    overrides = [f"data._target_={__name__}.without_classes", "train.epochs=1"]
    summary = train(compose_settings(small_overrides(tmp_path, tmp_path / "run", *overrides)))
    assert summary["status"] == "done"
    assert without_classes(tmp_path).classes == ["0", "1", "2"]


@pytest.mark.parametrize("labels", [list("abcdef"), [0.5] * 6, [10**12] * 6])
def test_labels_that_number_no_classes_are_refused_at_once(labels):
    with pytest.raises(DataError, match="labels must"):
        Source({"train": Split(ArrayImages(PIXELS), np.array(labels))})


@pytest.mark.parametrize(
    "stored", [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / 255, PIXELS.astype("f4"), PIXELS.astype(int)]
)
def test_arrays_in_the_usual_layouts_and_ranges_are_the_same_images(tmp_path, stored):
    np.savez(tmp_path / "a.npz", images=stored)
    np.save(tmp_path / "a.npy", stored)
    for name in ("a.npz", "a.npy"):
        split = open_source(tmp_path / name).splits["train"]
        assert split.labels is None and np.array_equal(split.images.read(5), PIXELS[5])
        assert split.images.fingerprint() == ArrayImages(PIXELS).fingerprint()


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
@pytest.mark.parametrize("shape", [(8, 8, 5), (8, 12, 4), (4, 4, 20)])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("f4", 1), ("u2", 4095)])
def test_arrays_may_have_any_bands_and_depth(tmp_path, axes, shape, dtype, white):
    pixels = np.random.default_rng(0).integers(0, 256, (6, *shape))
    np.save(tmp_path / "a.npy", (pixels * white / 255).astype(dtype).transpose(axes))
    for bands, picked in ((None, slice(None)), ("all", slice(None)), ("3,0", [3, 0])):
        images = open_source(tmp_path / "a.npy", bands=bands).splits["train"].images
        assert np.array_equal(images.read(5), pixels[5][..., picked])


def test_the_range_of_deep_arrays_serves_dark_ones_too(tmp_path):
    np.savez(tmp_path / "train.npz", images=PIXELS.astype("u2") * 16)
    np.savez(tmp_path / "test.npz", images=PIXELS.astype("u2"))
    source = open_source(tmp_path)
    assert source.notes == ["value range of uint16x3 images, measured on a sample: 0 to 4095 (bands 0-2)"]
    stored = source.splits["train"].images.decoder.options()
    for dark in (source.splits["test"], open_source(tmp_path / "test.npz", **stored).splits["train"]):
        assert np.abs(dark.images.read(0) - PIXELS[0] / 16).max() < 1


def test_the_fingerprint_follows_content_and_shape():
    changed = PIXELS.copy()
    changed[-1, -1, -1, -1] ^= 1
    assert len({ArrayImages(pixels).fingerprint() for pixels in (PIXELS, changed, PIXELS.reshape(6, 5, 4, 3))}) == 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": PIXELS}, "no array named images; it holds pictures"),
        ({"images": PIXELS.reshape(6, -1)}, r"not uint8 \[6, 60\]"),
        ({"images": PIXELS * 1j}, "not complex128"),
        ({"images": PIXELS * np.nan}, "only NaN"),
        ({"images": PIXELS[:0]}, "at least one image"),
        ({"images": PIXELS, "labels": [1, 2]}, r"6 images, but labels of shape \[2\]"),
        ({"images": PIXELS, "labels": [0.5] * 6}, "whole numbers"),
        ({"images": PIXELS, "labels": range(6), "classes": ["a"]}, "labels reach 5"),
        ({"images": PIXELS, "labels": np.array([None] * 6)}, "Python objects"),
    ],
)
def test_bad_arrays_say_why(tmp_path, arrays, message):
    np.savez(tmp_path / "train.npz", **arrays)
    with pytest.raises(DataError, match=message):
        load_arrays(tmp_path)


def test_half_a_file_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", images=PIXELS)
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", PIXELS[..., 0])
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match=r"a\.npz cannot be read"):
        open_source(tmp_path / "a.npz")
    with pytest.raises(DataError, match="not a whole IDX file"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("load", "folder", "suffix", "last_class"),
    [
        (open_source, "", "", "5"),
        (equipart_data.load_mnist, "MNIST/raw", "", "9"),
        (equipart_data.load_fashion_mnist, "", ".gz", "Ankle boot"),
    ],
)
def test_idx_files(tmp_path, load, folder, suffix, last_class):
    for name, count in (("train", 6), ("t10k", 2)):
        write_idx(tmp_path / folder / f"{name}-images-idx3-ubyte{suffix}", PIXELS[:count, ..., 0])
        write_idx(tmp_path / folder / f"{name}-labels-idx1-ubyte{suffix}", np.arange(count))
    source = load(tmp_path)
    assert (list(source.splits), source.classes[-1]) == (["train", "test"], last_class)
    assert np.array_equal(source.splits["test"].images.read(1), PIXELS[1, ..., :1])
    assert source.splits["train"].labels.tolist() == list(range(6))


def test_cifar_through_torchvision(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)  # These small files have other checksums.
    image = noise(32, 32)
    content = {"data": image.transpose(2, 0, 1).reshape(1, -1), "fine_labels": [1], "fine_label_names": ["ant", "bee"]}
    (tmp_path / "cifar-100-python").mkdir()
    for name in ("train", "test", "meta"):
        (tmp_path / "cifar-100-python" / name).write_bytes(pickle.dumps(content))
    source = equipart_data.load_cifar100(tmp_path)
    assert source.classes[source.splits["test"].labels[0]] == "bee"
    assert np.array_equal(source.splits["train"].images.read(0), image)


def test_stl10s_unlabelled_images_join_train(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.stl10, "check_integrity", lambda *_: True)
    image = noise(96, 96)
    folder = tmp_path / "stl10_binary"
    folder.mkdir()
    for name in ("train", "test", "unlabeled"):
        (folder / f"{name}_X.bin").write_bytes(image.transpose(2, 1, 0).tobytes())
        (folder / f"{name}_y.bin").write_bytes(b"\2")
    (folder / "class_names.txt").write_text("airplane\nbird\n")
    source = equipart_data.load_stl10(tmp_path)
    assert (source.splits["train"].labels.tolist(), source.classes) == ([1, -1], ["airplane", "bird"])
    assert np.array_equal(source.splits["train"].images.read(1), image)


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar100", "stl10"])
def test_a_missing_data_set_is_not_downloaded_unasked(tmp_path, name):
    with pytest.raises(DataError, match="download=true"):
        getattr(equipart_data, f"load_{name}")(tmp_path)
    assert not list(tmp_path.iterdir())
