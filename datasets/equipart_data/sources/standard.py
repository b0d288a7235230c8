"""Standard data sets. Nothing is downloaded without `download=True`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from equipart_data.errors import DataError
from equipart_data.images import ArrayImages
from equipart_data.sources.arrays import find_array_files, load_arrays
from equipart_data.sources.idx import find_idx_files, load_idx
from equipart_data.sources.source import Source, Split

_DIGITS = [str(digit) for digit in range(10)]
_CLOTHES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def load_digits() -> Source:
    """Loads the 1,797 digits of 8 x 8 pixels that ship with scikit-learn.

    Returns:
        A source with only a train split.
    """
    from sklearn import datasets  # Slow to import, and only needed here.

    digits = datasets.load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return Source({"train": Split(ArrayImages(pixels), digits.target.astype(np.int64))}, list(_DIGITS))


def load_mnist(root: str | Path, *, download: bool = False) -> Source:
    """Loads MNIST.

    Args:
        root: a folder with the IDX files, or torchvision's root folder.
        download: whether to download missing files into `root`.

    Returns:
        A source with a train and a test split.
    """
    return _load_idx_set("MNIST", Path(root).expanduser(), download, _DIGITS)


def load_fashion_mnist(root: str | Path, *, download: bool = False) -> Source:
    """Loads Fashion-MNIST.

    Args:
        root: a folder with the IDX files, or torchvision's root folder.
        download: whether to download missing files into `root`.

    Returns:
        A source with a train and a test split.
    """
    return _load_idx_set("FashionMNIST", Path(root).expanduser(), download, _CLOTHES)


def load_cifar10(root: str | Path, *, download: bool = False) -> Source:
    """Loads CIFAR-10.

    Args:
        root: torchvision's root folder, or a folder with train.npz and test.npz.
        download: whether to download missing files into `root`.

    Returns:
        A source with a train and a test split.
    """
    return _load_cifar("CIFAR10", Path(root).expanduser(), download)


def load_cifar100(root: str | Path, *, download: bool = False) -> Source:
    """Loads CIFAR-100, with its 100 fine classes.

    Args:
        root: torchvision's root folder, or a folder with train.npz and test.npz.
        download: whether to download missing files into `root`.

    Returns:
        A source with a train and a test split.
    """
    return _load_cifar("CIFAR100", Path(root).expanduser(), download)


def load_stl10(root: str | Path, *, download: bool = False) -> Source:
    """Loads STL-10.

    Args:
        root: torchvision's root folder.
        download: whether to download missing files into `root`.

    Returns:
        A source with a train and a test split. In train, 100,000 unlabelled images follow the 5,000 labelled ones.
    """
    splits = {}
    for split, torchvision_split in (("train", "train+unlabeled"), ("test", "test")):
        data = _from_torchvision("STL10", Path(root).expanduser(), download, split=torchvision_split)
        pixels = data.data.transpose(0, 2, 3, 1)
        splits[split] = Split(ArrayImages(pixels, name=split), data.labels.astype(np.int64))
    return Source(splits, list(data.classes))


def _load_idx_set(name: str, root: Path, download: bool, classes: Sequence[str]) -> Source:
    if "train" in find_idx_files(root):
        return load_idx(root, classes)
    if download or "train" not in find_idx_files(root / name / "raw"):
        _from_torchvision(name, root, download)
    return load_idx(root / name / "raw", classes)


def _load_cifar(name: str, root: Path, download: bool) -> Source:
    if "train" in find_array_files(root):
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
