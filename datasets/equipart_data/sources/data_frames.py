"""pandas objects, whose rows count by position and never by their index. pandas itself is not imported."""

import os
from typing import Any

from equipart_data.errors import DataError

IMAGE_COLUMNS = ("image", "img", "images", "pixel_values")
LABEL_COLUMNS = ("label", "labels", "fine_label", "target", "class")
_PATH_COLUMNS = ("path", "image_path", "file", "file_name", "filename", "file_path", "filepath")


def is_series(data: Any) -> bool:
    return hasattr(data, "iloc") and data.ndim == 1


def is_frame(data: Any) -> bool:
    return hasattr(data, "iloc") and data.ndim == 2


def images_and_labels(frame: Any) -> tuple[list[Any], list[Any] | None]:
    """A DataFrame's column of images or paths, and its column of labels if it has one."""
    columns = {str(name).lower(): frame.iloc[:, position] for position, name in enumerate(frame.columns)}
    labels = next((columns.pop(name).tolist() for name in LABEL_COLUMNS if name in columns), None)
    candidates = [name for name, column in columns.items() if len(column) and _may_be_image(column.iloc[0])]
    named = [name for name in candidates if name in (*IMAGE_COLUMNS, *_PATH_COLUMNS)]
    if len(chosen := named or candidates) != 1:
        found = ", ".join(map(str, frame.columns[:10])) or "none"
        raise DataError(f"it is unclear which of a DataFrame's columns ({found}) holds images; pass frame['NAME']")
    return columns[chosen[0]].tolist(), labels


def _may_be_image(value: Any) -> bool:
    is_array = getattr(value, "ndim", 0) >= 2
    return is_array or isinstance(value, str | os.PathLike | bytes | dict) or hasattr(value, "getbands")
