"""Embeddings with their images' names and labels, from NumPy, PyTorch, Parquet and text files."""

import pickle
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart_data.decoding.calibration import calibrate
from equipart_data.decoding.decoder import Decoder
from equipart_data.errors import DataError, describe
from equipart_data.images import FileImages
from equipart_data.sources.arrays import IMAGE_KEYS
from equipart_data.sources.folder import has_image_suffix
from equipart_data.sources.tables.columns import LABEL_TITLES, PATH_TITLES, VECTOR_TITLES, as_cell, find_title
from equipart_data.sources.tables.finder import FileFinder, make_finders
from equipart_data.sources.tables.read import SAMPLE_SIZE
from equipart_data.sources.tables.vectors import Columns, read_csv_columns, read_json_columns, read_parquet_columns
from equipart_data.sources.unpacking import check_zipped_arrays

_TABLE_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_csv_columns),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_columns),
    ".parquet": read_parquet_columns,
}
TABLE_SUFFIXES = tuple(_TABLE_READERS)


@dataclass(frozen=True, eq=False)
class Embeddings:
    matrix: np.ndarray  # [N, D]
    names: list[str] | None = None
    labels: list[str] | None = None  # as written
    doubtful_title: str | None = None  # of a table's first column of numbers, if they may be ratings or the like
    skipped: list[tuple[str, str]] = field(default_factory=list)  # (id, reason)


def read_embeddings(path: Path) -> Embeddings | None:
    """None if `path` holds no vectors: it may then hold images, or list them."""
    suffix = path.suffix.lower()
    read = _TABLE_READERS.get(suffix)
    if suffix in (".npy", ".npz"):
        read = _read_numpy_columns
    elif suffix in (".pt", ".pth"):
        read = _read_torch_columns
    columns = read(path) if read and path.is_file() else None
    return None if columns is None else _from_columns(path, columns)


def names_images(path: Path, names: list[str], image_root: Path | None) -> bool:
    """Whether any of a sample of the `names` in `path` is found as a file."""
    return _finder_of(path, names, image_root) is not None


def find_pictures(path: Path, names: list[str], image_root: Path | None, decoder: Decoder) -> FileImages | None:
    """The files that the embeddings in `path` name, or None if a sample of them is not found."""
    finder = _finder_of(path, names, image_root)
    if finder is None:
        return None
    matches = map(finder.matches, names)
    # A name that means several files gets no picture, like one that means none.
    files = [found[0] if len(found) == 1 else name for name, found in zip(names, matches, strict=True)]
    images = FileImages(finder.folder, files, decoder=decoder)
    images.set_decoder(calibrate(images)[0])
    return images


def _finder_of(path: Path, names: list[str], image_root: Path | None) -> FileFinder | None:
    sample = names[:: len(names) // SAMPLE_SIZE + 1]
    return next((finder for finder in make_finders(path, image_root) if any(map(finder.matches, sample))), None)


def _from_columns(path: Path, found: Columns) -> Embeddings:
    """Picks the matrix, the names and the labels by their titles, or else by what they hold."""
    columns = found.values
    matrices = [title for title, values in columns.items() if _is_matrix(values)]
    title = find_title(matrices, VECTOR_TITLES) or (matrices[0] if len(matrices) == 1 else None)
    if title is None and matrices:
        raise DataError(f"{path} holds several matrices ({', '.join(matrices[:5])}); name one of them embeddings")
    if title is None:
        arrays = [values for values in columns.values() if isinstance(values, np.ndarray)]
        held = ", ".join(f"{array.dtype} {list(array.shape)}" for array in arrays[:5])
        raise DataError(f"{path} must hold real numbers [rows, 2 or more dimensions], not {held or 'nothing'}")
    matrix = columns[title]

    others = {key: values for key, values in columns.items() if key not in matrices and _is_column(values)}
    cells = {key: _as_cells(values) for key, values in others.items()}
    label_title = find_title(cells, (*LABEL_TITLES, "targets", "y"))
    with_suffix = [key for key, values in cells.items() if any(map(has_image_suffix, values[:SAMPLE_SIZE]))]
    texts = [key for key, values in cells.items() if key != label_title and _are_names(values, len(matrix))]
    name_title = find_title(with_suffix or cells, PATH_TITLES) or next(iter(with_suffix + texts), None)
    for key in (name_title, label_title):
        if key is not None and len(cells[key]) != len(matrix):
            raise DataError(f"{path} has {len(matrix)} embeddings, and {len(cells[key])} values in {key}")
    names, labels = (cells[key] if key else None for key in (name_title, label_title))
    return Embeddings(matrix, names, labels, found.doubtful_title, found.skipped)


def _is_matrix(values: Any) -> bool:
    is_real = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
    return is_real and values.ndim == 2 and len(values) >= 1 and values.shape[1] >= 2


def _is_column(values: Any) -> bool:
    return isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim in (1, 2))


def _are_names(cells: list[str], count: int) -> bool:
    """Whether a column with an unknown title holds one distinct text for each row. The e of 1e-3 makes no text."""
    return len(set(cells)) == len(cells) == count and any(map(str.isalpha, cells[0].replace("e", "")))


def _as_cells(values: Any) -> list[str]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    return [as_cell(value.decode(errors="backslashreplace") if isinstance(value, bytes) else value) for value in values]


def _read_numpy_columns(path: Path) -> Columns | None:
    """None for a file of images."""
    check_zipped_arrays(path)
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return Columns({"embeddings": content}) if content.ndim <= 2 else None
        with content:
            if any(key.lower() in IMAGE_KEYS and _stored_ndim(content, key) > 2 for key in content):
                return None
            return Columns({key: _npz_array(path, content, key) for key in content})
    except DataError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise DataError(f"{path} is not a whole NumPy array of numbers") from None


def _stored_ndim(content: Any, key: str) -> int:
    """From the header alone, since the array may be a large set of images."""
    with content.zip.open(f"{key}.npy") as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        return len(read_header(file)[0])


def _npz_array(path: Path, content: Any, key: str) -> np.ndarray:
    try:
        return np.asarray(content[key])
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        raise DataError(
            f"{path}: {key} holds Python objects, and loading those can run code. "
            f"Save it as np.array({key}, dtype=str), or as numbers"
        ) from None


def _read_torch_columns(path: Path) -> Columns:
    check_zipped_arrays(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise DataError(
            f"{path} is damaged, or holds Python objects, and loading those can run code. "
            "Save only tensors, and the names as a list of str"
        ) from None
    except Exception as error:  # torch raises many exception types for damaged files.
        raise DataError(f"{path} cannot be read: {describe(error).partition('. ')[0]}") from None

    if isinstance(content, list | tuple) and not _are_vectors(content):
        content = {_title_by_type(item): item for item in content}
    elif not isinstance(content, Mapping):
        content = {"embeddings": content}
    elif _are_vectors(list(content.values())) and len(content) > 1:  # file name -> vector
        content = {"names": list(content), "embeddings": list(content.values())}
    return Columns({str(key): _from_torch(value) for key, value in content.items()})


def _are_vectors(values: Any) -> bool:
    """Whether `values` is a list of tensors, all [D] or all [1, D]."""
    if not isinstance(values, list | tuple) or not all(isinstance(value, torch.Tensor) for value in values):
        return False
    return len({value.shape for value in values}) == 1 and values[0].shape[:-1] in ((), (1,)) and values[0].ndim > 0


def _title_by_type(item: Any) -> str:
    """What an item of a saved tuple, such as (features, paths, labels), stands for."""
    if not isinstance(item, torch.Tensor):
        return "names" if isinstance(item, list | tuple) and all(isinstance(name, str) for name in item) else "labels"
    return "embeddings" if item.ndim > 1 else "labels"


def _from_torch(value: Any) -> np.ndarray | list[str] | None:
    """An array for tensors, cells for a list, and None for anything else."""
    if _are_vectors(value):
        value = torch.stack([vector.reshape(-1) for vector in value])
    if isinstance(value, list | tuple):
        return [as_cell(item.tolist() if isinstance(item, torch.Tensor) else item) for item in value]
    if not isinstance(value, torch.Tensor):
        return None
    value = value.detach().to_dense()
    is_in_numpy = not value.is_floating_point() or value.dtype in (torch.float16, torch.float32, torch.float64)
    return (value if is_in_numpy else value.float()).numpy()
