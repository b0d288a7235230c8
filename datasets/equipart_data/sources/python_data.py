"""Images that a Python program holds: arrays, lists, torch datasets and Hugging Face datasets."""

import importlib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from equipart_data.errors import DataError
from equipart_data.loading.decoding import Content, Decoder
from equipart_data.loading.images import DecodedImages, Images
from equipart_data.sources.arrays import array_source, to_uint8_pixels
from equipart_data.sources.reading import prepare_reading
from equipart_data.sources.source import Source, build_source, split_name

NamedSplit = tuple[Images, list[str | None]]  # images, and each one's class name

_IMAGE_COLUMNS = ("image", "img", "images", "pixel_values")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "target", "class")


class ItemImages(DecodedImages):
    """The images among the `items` of a list or a dataset. An item may also hold a label, in a tuple or a dict."""

    def __init__(self, items: Any, name: str, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.items = items
        self.ids = [f"{name}/{index}" for index in range(len(items))]

    def content(self, index: int) -> Content:
        """Returns the file, the file's bytes or the values of image `index`."""
        image, _ = _split_item(self.items[index])
        return _to_content(image)


def passed_from_python(**reading: Any) -> Source:
    """Stands in a run's config for data that was given to `equipart.train`, and that no path names.

    Args:
        **reading: how its images were decoded.

    Raises:
        DataError: always, saying how to give the data again.
    """
    raise DataError(
        "this run's data was passed from Python. Pass it to equipart.train again, or give equipart eval --data"
    )


def as_source(data: Any, decoder: Decoder) -> Source:
    """A source from any of the kinds of data that `equipart.train` describes."""
    if isinstance(data, Source):
        return data
    splits = data if isinstance(data, Mapping) else {"train": data}
    names = {split_name(str(name)) or str(name): split for name, split in splits.items()}
    if "train" not in names:
        raise DataError(f"a dict of data needs a split named train; it has {', '.join(names) or 'none'}")
    names = {"train": names["train"], **names}  # The train split comes first, and sets the class order.
    arrays = {name: content for name, split in names.items() if (content := _arrays_of(split))}
    if len(arrays) == len(names):
        origins = {name: f"the {name} data" for name in names}
        return array_source(arrays, origins, bands=decoder.bands, value_range=decoder.value_range)
    if arrays:
        raise DataError("either all splits must be arrays, or none")
    source = build_source({name: _open_split(split, name, decoder) for name, split in names.items()})
    has_items = all(isinstance(split.images, ItemImages) for split in source.splits.values())
    return prepare_reading(source, "", None, 0) if has_items else source


def is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray | torch.Tensor)


def _arrays_of(data: Any) -> dict[str, np.ndarray]:
    """`data` named as in an .npz, if it is an array or a pair of one and labels. Otherwise nothing."""
    if is_array(data):
        return {"images": _to_numpy(data)}
    if isinstance(data, tuple) and len(data) == 2 and is_array(data[0]) and np.ndim(data[1]) == 1:
        return {"images": _to_numpy(data[0]), "labels": _to_numpy(data[1])}
    return {}


def _open_split(data: Any, name: str, decoder: Decoder) -> NamedSplit:
    if isinstance(data, Images):
        return data, [None] * len(data)
    if isinstance(data, str | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise DataError(f"data must be an array, a list, or a dataset with a length and indexing, not a {_kind(data)}")
    if len(data) == 0:
        raise DataError(f"the {name} data has no images")
    if hasattr(data, "features") and hasattr(data, "cast_column"):
        return _open_hugging_face(data, name, decoder)
    images = ItemImages(data, name, decoder)
    images.content(0)  # Items of the wrong kind are refused now, not skipped one by one.
    return images, _labels_of_items(data)


def _open_hugging_face(dataset: Any, name: str, decoder: Decoder) -> NamedSplit:
    """Takes the files' bytes where there are any, so that they are decoded as the same files in a folder are."""
    # It is installed, since it made `dataset`. mypy would take an import statement for our source root.
    datasets = importlib.import_module("datasets")

    features = dataset.features
    label_columns = [column for column in _LABEL_COLUMNS if column in features]
    label_columns += [column for column, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    labels: list[str | None] = [None] * len(dataset)
    if label_columns:
        class_names = getattr(features[label_columns[0]], "names", None)
        labels = [_class_name(label, class_names) for label in dataset.with_format(None)[label_columns[0]]]

    image_columns = [column for column, kind in features.items() if isinstance(kind, datasets.Image)]
    if image_columns and dataset.format["type"] != "custom":  # A transform of the user's own is kept.
        dataset = dataset.with_format(None).select_columns(image_columns[0])
        dataset = dataset.cast_column(image_columns[0], datasets.Image(decode=False))
    images = ItemImages(dataset, name, decoder)
    images.content(0)
    return images, labels


def _labels_of_items(items: Any) -> list[str | None]:
    if _split_item(items[0])[1] is None:
        return [None] * len(items)
    labels = getattr(items, "targets", None)  # torchvision's, which saves reading every image
    class_names = getattr(items, "classes", None)
    if labels is None or len(labels) != len(items) or getattr(items, "target_transform", None):
        labels = [_label_of(items, index) for index in range(len(items))]
        class_names = None
    return [_class_name(label, class_names) for label in labels]


def _label_of(items: Any, index: int) -> Any:
    try:
        return _split_item(items[index])[1]
    except Exception:  # As in the loader, which will list this image as skipped, with the reason.
        return None


def _class_name(label: Any, class_names: list[str] | None) -> str | None:
    """None for a label that is missing, negative, or not one class."""
    if isinstance(label, str):
        return label or None
    if isinstance(label, np.generic) or (is_array(label) and label.ndim == 0):
        label = label.item()
    if not isinstance(label, int | float) or not label >= 0 or label % 1:
        return None
    return str(class_names[int(label)] if class_names else int(label))


def _split_item(item: Any) -> tuple[Any, Any]:
    """The item's image, and its label or None."""
    if isinstance(item, tuple):
        return item[0], (item[1] if len(item) > 1 else None)
    if not isinstance(item, Mapping):
        return item, None
    columns = [column for column in _IMAGE_COLUMNS if column in item] or list(item)
    if len(columns) != 1 and columns[0] not in _IMAGE_COLUMNS:
        raise DataError(f"an item must have the key image; it has {', '.join(map(str, item))}")
    return item[columns[0]], next((item[column] for column in _LABEL_COLUMNS if column in item), None)


def _to_content(image: Any) -> Content:
    if isinstance(image, Mapping) and "bytes" in image:  # a Hugging Face image that is not decoded
        image = image["bytes"] or image["path"]
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        # Uncompressed TIFF holds every mode, with its palette and profile, and the decoder then treats it as any file.
        file = io.BytesIO()
        image.save(file, "TIFF", compression="raw", exif=image.getexif())
        return file.getvalue()
    if not is_array(image) or image.ndim not in (2, 3):
        found = f"{_kind(image)} {list(image.shape)}" if is_array(image) else _kind(image)
        raise DataError(f"an image must be a PIL image, a path, or an array of 2 or 3 dimensions, not a {found}")
    return _array_content(image)


def _array_content(image: Any) -> np.ndarray:
    """Values [H, W, C]. A tensor has its channels first, unless only its last size can be that of colours."""
    values = _to_numpy(image)
    if values.ndim == 2:
        values = values[:, :, None]
    elif values.shape[2] not in (1, 3, 4) and (isinstance(image, torch.Tensor) or values.shape[0] in (1, 3, 4)):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind == "f" and values.min() < 0:
        raise DataError("an image has negative values; leave Normalize out, since equipart makes the views itself")
    return values if values.dtype == np.uint16 else to_uint8_pixels(values)


def _to_numpy(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def _kind(value: Any) -> str:
    return type(value).__name__
