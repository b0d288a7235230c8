"""What a run's config keeps of how its images are read, so that it always reads them alike."""

from typing import Any

from equipart.storage.records import flatten
from equipart_data.sources.folder import BASIC_SUFFIXES

_FOLDER_LOADERS = ("equipart_data.load_folder", "equipart_data.open_source")
_FOLDER_ONLY_OPTIONS = ("bands", "suffixes", "image_root", "image_column")
_ARRAY_LOADER = "equipart_data.load_arrays"


def with_earlier_reading(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored config without these keys was trained without HEIC or DICOM files, and on the range of each type."""
    earlier: dict[str, Any] = {"value_range": None}
    if _reads_folder(stored):
        earlier |= {"suffixes": list(BASIC_SUFFIXES), "background": "white"}
    elif flatten(stored).get("data._target_") != _ARRAY_LOADER:
        return stored
    missing = {key: value for key, value in earlier.items() if key not in stored["data"]}
    return stored | {"data": stored["data"] | missing}


def _reads_folder(config: dict[str, Any]) -> bool:
    return flatten(config).get("data._target_") in _FOLDER_LOADERS
