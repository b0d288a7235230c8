"""Well-known data sets. None is downloaded unless asked."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from equipart_data.arrays import array_files, idx_files, load_arrays, load_idx
from equipart_data.errors import DataError
from equipart_data.images import ArrayImages
from equipart_data.source import Source, Split

_DIGITS = [str(digit) for digit in range(10)]
_CLOTHES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def load_digits() -> Source:
    """scikit-learn's 1,797 digits of 8 x 8 pixels, which come with that library."""
    from sklearn import datasets  # Slow to import, and only needed here.

    digits = datasets.load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return Source({"train": Split(ArrayImages(pixels), digits.target.astype(np.int64))}, list(_DIGITS))


def load_mnist(root: str | Path, *, download: bool = False) -> Source:
    """MNIST, from IDX files in `root` or where torchvision keeps them under it."""
    return _load_idx_set("MNIST", Path(root).expanduser(), download, _DIGITS)


def load_fashion_mnist(root: str | Path, *, download: bool = False) -> Source:
    """Fashion-MNIST, from IDX files in `root` or where torchvision keeps them under it."""
    return _load_idx_set("FashionMNIST", Path(root).expanduser(), download, _CLOTHES)


def load_cifar10(root: str | Path, *, download: bool = False) -> Source:
    """CIFAR-10, from torchvision's files or from train.npz and test.npz."""
    return _load_cifar("CIFAR10", Path(root).expanduser(), download)


def load_cifar100(root: str | Path, *, download: bool = False) -> Source:
    """CIFAR-100 with its 100 fine classes, from torchvision's files or from train.npz and test.npz."""
    return _load_cifar("CIFAR100", Path(root).expanduser(), download)


def load_stl10(root: str | Path, *, download: bool = False) -> Source:
    """STL-10, from torchvision's files. Its 100,000 unlabelled images follow the 5,000 of the train split."""
    splits = {}
    for split, theirs in (("train", "train+unlabeled"), ("test", "test")):
        data = _from_torchvision("STL10", Path(root).expanduser(), download, split=theirs)
        splits[split] = Split(ArrayImages(data.data.transpose(0, 2, 3, 1), name=split), data.labels.astype(np.int64))
    return Source(splits, list(data.classes))


def _load_idx_set(name: str, root: Path, download: bool, classes: Sequence[str]) -> Source:
    if "train" in idx_files(root):
        return load_idx(root, classes)
    if download or "train" not in idx_files(root / name / "raw"):
        _from_torchvision(name, root, download)
    return load_idx(root / name / "raw", classes)


def _load_cifar(name: str, root: Path, download: bool) -> Source:
    if "train" in array_files(root):
        return load_arrays(root)
    splits = {}
    for split in ("train", "test"):
        data = _from_torchvision(name, root, download, train=split == "train")
        pixels = np.ascontiguousarray(data.data)
        splits[split] = Split(ArrayImages(pixels, name=split), np.array(data.targets, dtype=np.int64))
    return Source(splits, list(data.classes))


def _from_torchvision(name: str, root: Path, download: bool, **options: object) -> Any:
    from torchvision import datasets  # Slow to import, and only needed here.

    try:
        return getattr(datasets, name)(str(root), download=download, **options)
    except (RuntimeError, OSError) as error:
        if download:
            raise DataError(f"{name} could not be downloaded to {root}: {' '.join(str(error).split())}") from None
        raise DataError(f"{root} holds no whole copy of {name}: name its folder, or set download=true") from None
