"""What a run's config keeps of how its images are read, so that it always reads them alike."""

from typing import Any

from equipart.storage.records import flatten
from equipart_data import Images
from equipart_data.decoding.levels import EARLIER, to_check
from equipart_data.images import DecodedImages
from equipart_data.sources.folder import BASIC_SUFFIXES

_FOLDER_LOADERS = ("equipart_data.load_folder", "equipart_data.open_source")
_FOLDER_ONLY_OPTIONS = ("bands", "suffixes", "image_root", "image_column")
_ARRAY_LOADER = "equipart_data.load_arrays"


def record_reading(config: dict[str, Any], images: Images) -> None:
    """Write the ranges that were measured for `images` into `config`, and what `with_earlier_reading` would add."""
    data = config["data"]
    if _reads_folder(config):
        data.setdefault("value_range", "source")
        data.setdefault("suffixes", None)
        data.setdefault("background", "auto")
    elif data["_target_"] == _ARRAY_LOADER:
        data.setdefault("value_range", "source")
    if _is_to_be_measured(data.get("value_range")):
        data["value_range"] = images.decoder.options()["value_range"] if isinstance(images, DecodedImages) else "source"


def with_earlier_reading(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored config without these keys was trained without HEIC or DICOM files, and on the range of each type."""
    earlier: dict[str, Any] = {"value_range": None}
    if _reads_folder(stored):
        earlier |= {"suffixes": list(BASIC_SUFFIXES), "background": "white"}
    elif flatten(stored).get("data._target_") != _ARRAY_LOADER:
        return stored
    missing = {key: value for key, value in earlier.items() if key not in stored["data"]}
    return stored | {"data": stored["data"] | missing}


def with_measured_ranges(config: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """`config`, in which `data.value_range=source` means the ranges that the `stored` run has measured."""
    has_measured = any(key.startswith("data.value_range.") for key in flatten(stored))
    data = config["data"]
    has_plain_arrays = data.get("_target_") == _ARRAY_LOADER and stored["data"].get("value_range", "") is None
    if not has_measured and not has_plain_arrays:
        return config
    default = "source" if data.get("_target_") == _ARRAY_LOADER else None
    if not _is_to_be_measured(data.get("value_range", default)):
        return config
    return config | {"data": data | {"value_range": stored["data"]["value_range"]}}


def check_ranges_again(config: dict[str, Any]) -> None:
    """Change the `config` of an earlier run for a new one, whose images its measured ranges may not fit."""
    data = config["data"]
    if data.get("value_range") is not None:
        data["value_range"] = to_check(data["value_range"])
    elif data.get("_target_") == _ARRAY_LOADER:
        data["value_range"] = "source"


def drop_unasked_options(data: dict[str, Any], asked_keys: frozenset[str]) -> None:
    """A user's function that takes the place of `data=folder`'s may not know all of the options. Changes `data`."""
    if "data._target_" not in asked_keys or data.get("_target_") in _FOLDER_LOADERS:
        return
    for key in _FOLDER_ONLY_OPTIONS:
        if f"data.{key}" not in asked_keys:
            data.pop(key, None)


def _is_to_be_measured(value_range: Any) -> bool:
    return value_range == "source" or (isinstance(value_range, dict) and EARLIER in value_range)


def _reads_folder(config: dict[str, Any]) -> bool:
    return flatten(config).get("data._target_") in _FOLDER_LOADERS
