"""Detects which kind of source a path holds."""

from pathlib import Path
from typing import Any

from equipart_data.sources.arrays import array_files, load_arrays
from equipart_data.sources.folder import load_folder
from equipart_data.sources.idx import idx_files, load_idx
from equipart_data.sources.shards.storage import is_url
from equipart_data.sources.source import Source


def open_source(path: str | Path, **options: Any) -> Source:
    """Opens a source of any kind.

    Args:
        path: anything that `load_folder` takes, an .npz or .npy file, or a folder with train.npz or IDX files.
        **options: passed to `load_folder`. Arrays take only `bands` and `value_range`, and IDX files none.

    Returns:
        The source's splits and classes.
    """
    if is_url(path):
        return load_folder(path, **options)
    path = Path(path).expanduser()
    array_options = {key: options[key] for key in ("bands", "value_range") if key in options}
    if path.is_dir():
        if "train" in array_files(path):
            return load_arrays(path, **array_options)
        if "train" in idx_files(path):
            return load_idx(path)
    elif path.suffix.lower() in (".npz", ".npy"):
        return load_arrays(path, **array_options)
    return load_folder(path, **options)
