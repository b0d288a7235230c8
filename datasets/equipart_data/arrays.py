"""Images kept as arrays: NumPy's .npz and .npy files, and the IDX files of MNIST and its kin."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from equipart_data.errors import DataError
from equipart_data.images import ArrayImages, Images
from equipart_data.source import Source, Split, arrange, source_from_names, split_name

_IMAGE_KEYS = ("images", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "y", "targets", "arr_1")
_IDX_IMAGES = re.compile(r"(.*?)(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")
_READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


def load_arrays(root: str | Path) -> Source:
    """Reads a folder with train.npz and perhaps test.npz and val.npz, or one .npz or .npy file.

    An .npz holds `images`, and perhaps `labels` and `classes`. An .npy holds images alone, and is memory-mapped.
    """
    root = Path(root).expanduser()
    if not root.exists():
        raise DataError(f"{root} does not exist")
    files = array_files(root) if root.is_dir() else {"train": root}
    if "train" not in files:
        raise DataError(f"{root} holds no train.npz")

    parts: dict[str, tuple[Images, Sequence[str | None]]] = {}
    stated: list[str] = []
    contents = {split: _read_arrays(path) for split, path in ({"train": files["train"]} | files).items()}
    for split, arrays in contents.items():
        classes = arrays.get("classes", contents["train"].get("classes"))
        try:
            images = ArrayImages(_as_pixels(arrays), name=split)
            parts[split] = images, _class_names(arrays, classes, len(images))
        except DataError as error:
            raise DataError(f"{files[split]}: {error}") from None
        stated += [] if classes is None else classes.astype(str).ravel().tolist()
    if len({images.channels for images, _ in parts.values()}) > 1:
        raise DataError(f"{root}: some splits are grey and some are in colour")
    return source_from_names(parts, order=stated)


def array_files(folder: Path) -> dict[str, Path]:
    """The folder's train.npz, test.npy and so on, by split."""
    files = [path for path in sorted(folder.glob("*.[nN][pP][yzYZ]")) if path.is_file()]
    return {split: path for path in files if (split := split_name(path.stem))}


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return {"images": content}
        with content:
            known = (*_IMAGE_KEYS, *_LABEL_KEYS, "classes")
            arrays = {key.lower(): content[key] for key in content if key.lower() in known}
            found = ", ".join(content) or "nothing"
    except _READ_ERRORS as error:
        cause = "it is not a NumPy file, or holds Python objects" if "pickle" in str(error) else error
        raise DataError(f"{path} cannot be read: {cause}") from None
    if not arrays.keys() & _IMAGE_KEYS:
        raise DataError(f"{path} has no array named images; it holds {found}")
    return arrays


def _as_pixels(arrays: dict[str, np.ndarray]) -> np.ndarray:
    """uint8 `[images, height, width(, channels)]`, also from channels first, from 0..1, or from 0..255 in any type."""
    pixels = next(arrays[key] for key in _IMAGE_KEYS if key in arrays)
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3) and pixels.shape[3] not in (1, 3):
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.dtype == np.uint8 or pixels.dtype.kind not in "biuf" or pixels.ndim not in (3, 4) or not pixels.size:
        return pixels
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 255:
        raise DataError(f"images must lie in 0..255, or in 0..1, not in {low:g}..{high:g}")
    return (np.rint(pixels * np.float32(255 if high <= 1 else 1))).astype(np.uint8)


def _class_names(arrays: dict[str, np.ndarray], classes: np.ndarray | None, count: int) -> list[str | None]:
    labels = next((arrays[key] for key in _LABEL_KEYS if key in arrays), None)
    if labels is None:
        return [None] * count
    if labels.shape not in ((count,), (count, 1)):
        raise DataError(f"there are {count} images, but labels of shape {list(labels.shape)}")
    labels = labels.reshape(count)
    if labels.dtype.kind in "US":
        return [name or None for name in labels.astype(str).tolist()]
    if not np.isfinite(labels).all() or (labels != labels.astype(np.int64)).any():
        raise DataError("labels must be whole numbers (-1 for none) or names")
    numbers = labels.astype(np.int64).tolist()
    if classes is None:
        return [str(number) if number >= 0 else None for number in numbers]
    names = classes.astype(str).ravel().tolist()
    if max(numbers, default=-1) >= len(names):
        raise DataError(f"labels reach {max(numbers)}, but classes has only {len(names)} names")
    return [names[number] if number >= 0 else None for number in numbers]


def idx_files(folder: Path) -> dict[str, Path]:
    """The folder's IDX image files by split, gzipped or not."""
    matches = [_IDX_IMAGES.fullmatch(path.name) for path in sorted(folder.glob("*-ubyte*")) if path.is_file()]
    found = [match for match in matches if match]
    if len(sets := sorted({match[1] for match in found})) > 1:
        raise DataError(f"{folder} holds several sets of IDX files ({', '.join(sets)}): give each a folder")
    return {"train" if match[2] == "train" else "test": folder / match[0] for match in found}


def load_idx(folder: Path, classes: Sequence[str] = ()) -> Source:
    """Reads train-images-idx3-ubyte and its companions. Classes that are not named get their numbers as names."""
    splits = {}
    for split, path in idx_files(folder).items():
        name = re.sub(r"images([-.])idx3-ubyte(\.gz)?$", r"labels\1idx1-ubyte", path.name)
        label_files = [file for file in (folder / name, folder / f"{name}.gz") if file.exists()]
        labels = _read_idx(label_files[0], dimensions=1).astype(np.int64) if label_files else None
        splits[split] = Split(ArrayImages(_read_idx(path, dimensions=3), name=split), labels)
    count = max((split.labels.max(initial=-1) + 1 for split in splits.values() if split.labels is not None), default=0)
    return Source(arrange(splits), [*classes, *map(str, range(len(classes), count))] if count else [])


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        if content[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("the header is wrong")
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except _READ_ERRORS as error:
        raise DataError(f"{path} is not a whole IDX file of bytes: {error}") from None
