"""Opens a source of any kind, by what is found at its path."""

from pathlib import Path
from typing import Any

from equipart_data.arrays import array_files, idx_files, load_arrays, load_idx
from equipart_data.folder import load_folder
from equipart_data.source import Source


def open_source(path: str | Path, **options: Any) -> Source:
    """Opens a folder of images, a list of paths, one image, an .npz or .npy, or a folder of train.npz or IDX files.

    `options` are those of `load_folder`. They concern image files, and arrays do without them.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        if "train" in array_files(path):
            return load_arrays(path)
        if "train" in idx_files(path):
            return load_idx(path)
    elif path.suffix.lower() in (".npz", ".npy"):
        return load_arrays(path)
    return load_folder(path, **options)
