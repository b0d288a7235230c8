"""IDX files, the format of MNIST."""

import gzip
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from equipart_data.errors import DataError
from equipart_data.images import ArrayImages
from equipart_data.sources.source import Source, Split, order_splits
from equipart_data.sources.unpacking import describe_growth, unpack_limit

_IMAGES_FILE = re.compile(r"(?P<prefix>.*?)(?P<split>train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")
_GZIP_MAGIC = b"\x1f\x8b"
_UINT8_TYPE_CODE = 8


def find_idx_files(folder: Path) -> dict[str, Path]:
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
    for split, path in find_idx_files(folder).items():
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
                raise DataError(f"{path} {describe_growth(packed, declared)}; gunzip it")
            # One byte more shows a file that is too long, and makes gzip check its sum.
            content = file.read((declared if is_packed else min(declared, packed)) + 1)
        return np.frombuffer(content, np.uint8).reshape(shape)
    except DataError:
        raise
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is not a whole IDX file of bytes: {error}") from None
