"""Standard data sets, and IDX files, the format of MNIST. Nothing is downloaded without `download=True`."""

import gzip
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from equipart_data.errors import DataError
from equipart_data.images import ArrayImages
from equipart_data.sources.arrays import array_files, load_arrays
from equipart_data.sources.source import Source, Split, order_splits
from equipart_data.sources.unpacking import growth, unpack_limit

_DIGITS = [str(digit) for digit in range(10)]
_CLOTHES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_IMAGES_FILE = re.compile(r"(?P<prefix>.*?)(?P<split>train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")
_GZIP_MAGIC = b"\x1f\x8b"
_UINT8_TYPE_CODE = 8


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


def idx_files(folder: Path) -> dict[str, Path]:
    """The folder's IDX image files by split, gzipped or not."""
    files = {}
    prefixes = set()
    for path in sorted(folder.glob("*-ubyte*")):
        match = _IMAGES_FILE.fullmatch(path.name)
        if match and path.is_file():
            split = "train" if match["split"] == "train" else "test"
            files[split] = path
            prefixes.add(match["prefix"])
    if len(prefixes) > 1:
        raise DataError(f"{folder} holds several sets of IDX files ({', '.join(sorted(prefixes))}): give each a folder")
    return files


def load_idx(folder: Path, classes: Sequence[str] = ()) -> Source:
    """Reads the folder's image and label files. Classes beyond `classes` are named by their numbers."""
    splits = {}
    for split, path in idx_files(folder).items():
        labels = _read_labels(path)
        splits[split] = Split(ArrayImages(_read_idx(path, ndim=3), name=split), labels)
    has_labels = any(split.labels is not None for split in splits.values())
    return Source(order_splits(splits), list(classes) if has_labels else [])


def _read_labels(images_file: Path) -> np.ndarray | None:
    """int64 `[N]` from the label file that goes with `images_file`, or None if there is none."""
    name = re.sub(r"images([-.])idx3-ubyte(\.gz)?$", r"labels\1idx1-ubyte", images_file.name)
    for path in (images_file.with_name(name), images_file.with_name(f"{name}.gz")):
        if path.exists():
            return _read_idx(path, ndim=1).astype(np.int64)
    return None


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    try:
        with path.open("rb") as file:
            is_packed = file.read(2) == _GZIP_MAGIC
        with gzip.open(path) if is_packed else path.open("rb") as file:
            if file.read(4) != bytes([0, 0, _UINT8_TYPE_CODE, ndim]):
                raise ValueError("the header is wrong")
            shape = np.frombuffer(file.read(4 * ndim), ">u4", count=ndim).tolist()
            declared, packed = math.prod(shape), path.stat().st_size
            if is_packed and declared > unpack_limit(packed):
                raise DataError(f"{path} {growth(packed, declared)}; gunzip it")
            # One byte more shows a file that is too long, and makes gzip check its sum.
            content = file.read((declared if is_packed else min(declared, packed)) + 1)
        return np.frombuffer(content, np.uint8).reshape(shape)
    except DataError:
        raise
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is not a whole IDX file of bytes: {error}") from None
