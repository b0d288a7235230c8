"""The one way in for images that a program holds: arrays, lists, DataFrames, torch and Hugging Face datasets."""

import importlib
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from equipart_data.decoding.decoder import Content, Decoder
from equipart_data.errors import DataError
from equipart_data.images import DecodedImages, FileImages, Images
from equipart_data.labels import split_name
from equipart_data.sources.arrays import ArraySplit, as_batch, class_name, has_bands_first, source_of_arrays
from equipart_data.sources.reading import prepare_reading
from equipart_data.sources.source import Source, Split, build_source

LabelledSplits = Mapping[str, tuple[Any, Any]]  # name -> its images, and the labels that came beside them or None

_IMAGE_COLUMNS = ("image", "img", "images", "pixel_values")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "target", "class")
_PATH_COLUMNS = ("path", "image_path", "file", "file_name", "filename", "file_path", "filepath")
_INSPECTED_ITEMS = 16
_NORMALISED_MINIMUM = (-10, -0.4)  # Resizing does not undershoot so far, and Hounsfield's air lies lower.


class ItemImages(DecodedImages):
    """The images among the `items` of a list or a dataset. An item may also hold a label, in a tuple or a dict."""

    def __init__(self, items: Any, name: str, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.items = items
        self.ids = [f"{name}/{index}" for index in range(len(items))]
        self._has_bands_first = _has_bands_first(items)

    def content(self, index: int) -> Content:
        """Returns the file, the file's bytes or the values of image `index`."""
        image, _ = _split_item(self.items[index])
        content = _to_content(image)
        if not isinstance(content, np.ndarray):
            return content
        if content.ndim == 2:
            return content[:, :, None]
        # An axis of 1 or 3 tells its own layout. Any other follows the rest of the items.
        has_colours = not {content.shape[0], content.shape[2]}.isdisjoint((1, 3))
        is_first = has_bands_first([content.shape]) if has_colours else self._has_bands_first
        return content.transpose(1, 2, 0) if is_first else content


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


def as_source(data: Any, /, **options: Any) -> Source:
    """A source from any of the kinds of data that `equipart.train` describes, or from one image.

    `options` are those of `open_source`. Those that do not say how images are decoded are ignored.
    """
    if isinstance(data, Source):
        return data
    decoder = Decoder.from_options(options)
    if isinstance(data, Image.Image):
        data = [data]
    elif is_array(data):
        data = as_batch(to_numpy(data), _known_band_counts(options))
    splits = data if isinstance(data, Mapping) else {"train": data}
    splits = {split_name(str(name)) or str(name): _split_off_labels(split) for name, split in splits.items()}
    if "train" not in splits:
        raise DataError(f"a dict of data needs a split named train; it has {', '.join(splits) or 'none'}")
    splits = {"train": splits["train"], **splits}  # The train split comes first, and sets the class order.
    are_arrays = [is_array(images) for images, _ in splits.values()]
    if all(are_arrays):
        return _source_of_arrays(splits, decoder)
    if any(are_arrays):
        raise DataError("either all splits must be arrays, or none")
    return _source_of_items(splits, decoder)


def files_source(paths: Sequence[str], **options: Any) -> Source:
    """A source whose ids are the `paths`, which start from the option `image_root`, or else the working folder."""
    root = Path(options.get("image_root") or ".").expanduser()
    return prepare_reading(Source({"train": Split(FileImages(root, paths, decoder=Decoder.from_options(options)))}))


def _known_band_counts(options: Mapping[str, Any]) -> list[int]:
    """How many bands the images had that `options` were stored for. It tells one image from several grey ones."""
    ranges = options.get("value_range")
    counts = [len(each) for each in ranges.values() if isinstance(each, list)] if isinstance(ranges, Mapping) else []
    bands = options.get("bands")
    if not counts and isinstance(bands, list) and bands == list(range(len(bands))):
        counts = [len(bands)]
    return counts or [options.get("channels", 1)]


def _source_of_arrays(splits: LabelledSplits, decoder: Decoder) -> Source:
    arrays = {
        name: ArraySplit(f"the {name} data" if len(splits) > 1 else "the array", to_numpy(images), labels)
        for name, (images, labels) in splits.items()
    }
    return source_of_arrays(arrays, decoder.bands, decoder.value_range)


def _source_of_items(splits: LabelledSplits, decoder: Decoder) -> Source:
    opened = {}
    for name, (items, labels) in splits.items():
        images, classes = _open_split(items, name, decoder)
        if labels is not None and len(labels) != len(images):
            raise DataError(f"the {name} data has {len(images)} images, but {len(labels)} labels")
        opened[name] = images, classes if labels is None else [class_name(label, None) for label in labels]
    source = build_source(opened)
    has_own_images = any(not isinstance(split.images, ItemImages) for split in source.splits.values())
    return source if has_own_images else prepare_reading(source)


def is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray | torch.Tensor)


def to_numpy(values: Any) -> np.ndarray:
    """Also from a tensor on any device, and in bf16, which NumPy lacks."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        return np.asarray([to_numpy(each) for each in values])
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _split_off_labels(data: Any) -> tuple[Any, Any]:
    """The images, to be indexed by position, and the labels that came beside them or None."""
    labels = None
    if isinstance(data, tuple) and len(data) == 2 and _is_flat(data[1]) and _holds_images(data[0]):
        data, labels = data
        numbers = to_numpy(labels)
        labels = (numbers if numbers.dtype.kind in "biuf" else np.array(labels, object)).reshape(-1)
    if is_frame(data):
        data, own_labels = images_and_labels(data)
        labels = own_labels if labels is None else labels
    is_series = hasattr(data, "iloc")  # Its rows count by position, and never by their index.
    is_list = is_series or (isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype.kind in "OU")
    return data.tolist() if is_list else data, labels


def is_frame(data: Any) -> bool:
    """Whether it is a DataFrame. pandas itself is not imported."""
    return hasattr(data, "iloc") and data.ndim == 2


def images_and_labels(frame: Any) -> tuple[list[Any], list[Any] | None]:
    """A DataFrame's column of images or paths, and its column of labels if it has one."""
    columns = {str(name).lower(): frame.iloc[:, position] for position, name in enumerate(frame.columns)}
    labels = next((columns.pop(name).tolist() for name in _LABEL_COLUMNS if name in columns), None)
    candidates = [name for name, column in columns.items() if len(column) and _may_be_image(column.iloc[0])]
    named = [name for name in candidates if name in (*_IMAGE_COLUMNS, *_PATH_COLUMNS)]
    if len(chosen := named or candidates) != 1:
        found = ", ".join(map(str, frame.columns[:10])) or "none"
        raise DataError(f"it is unclear which of a DataFrame's columns ({found}) holds images; pass frame['NAME']")
    return columns[chosen[0]].tolist(), labels


def _may_be_image(value: Any) -> bool:
    has_axes = getattr(value, "ndim", 0) >= 2
    return has_axes or isinstance(value, str | os.PathLike | bytes | dict | Image.Image)


def _is_flat(values: Any) -> bool:
    if isinstance(values, list | range):
        return all(np.ndim(value) == 0 and not isinstance(value, Image.Image) for value in values[:1])
    return getattr(values, "ndim", None) == 1 or (is_frame(values) and values.shape[1] == 1)


def _holds_images(data: Any) -> bool:
    return hasattr(data, "__len__") and not isinstance(data, str | bytes)


def _open_split(data: Any, name: str, decoder: Decoder) -> tuple[Images, list[str | None]]:
    """The images, and each one's class name."""
    if isinstance(data, Images):
        return data, [None] * len(data)
    if isinstance(data, str | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        kind = type(data).__name__
        raise DataError(f"data must be an array, a list, or a dataset with a length and indexing, not a {kind}")
    if len(data) == 0:
        raise DataError(f"the {name} data has no images")
    if hasattr(data, "features") and hasattr(data, "cast_column"):
        return _open_hugging_face(data, name, decoder)
    return ItemImages(data, name, decoder), _labels_of_items(data)


def _open_hugging_face(dataset: Any, name: str, decoder: Decoder) -> tuple[Images, list[str | None]]:
    """Takes the files' bytes where there are any, so that they are decoded as the same files in a folder are."""
    # It is installed, since it made `dataset`. mypy would take an import statement for our source root.
    datasets = importlib.import_module("datasets")

    features = dataset.features
    label_columns = [column for column in _LABEL_COLUMNS if column in features]
    label_columns += [column for column, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    labels: list[str | None] = [None] * len(dataset)
    if label_columns:
        class_names = getattr(features[label_columns[0]], "names", None)
        labels = [class_name(label, class_names) for label in dataset.with_format(None)[label_columns[0]]]

    image_columns = [column for column, kind in features.items() if isinstance(kind, datasets.Image)]
    if image_columns and dataset.format["type"] != "custom":  # A transform of the user's own is kept.
        dataset = dataset.with_format(None).select_columns(image_columns[0])
        dataset = dataset.cast_column(image_columns[0], datasets.Image(decode=False))
    return ItemImages(dataset, name, decoder), labels


def _has_bands_first(items: Any) -> bool:
    """The layout of the arrays among `items`. Items of the wrong kind are refused now, not skipped one by one."""
    first, _ = _split_item(items[0])
    if not isinstance(content := _to_content(first), np.ndarray):
        return False
    lowest, highest = _NORMALISED_MINIMUM
    if content.dtype.kind == "f" and lowest < content.min() < highest and content.max() < -lowest:
        raise DataError("an image has negative values; leave Normalize out, since equipart makes the views itself")
    shapes = {content.shape}
    for index in range(1, min(len(items), _INSPECTED_ITEMS)):
        with suppress(Exception):  # The loader will list this image as skipped, with the reason.
            shapes.add(tuple(_split_item(items[index])[0].shape))
    shapes = {shape for shape in shapes if len(shape) == 3}
    if len({side for shape in shapes for side in shape}) <= 1:  # Nothing tells, so each library's custom holds.
        return isinstance(first, torch.Tensor)
    return has_bands_first(shapes)


def _labels_of_items(items: Any) -> list[str | None]:
    if _split_item(items[0])[1] is None:
        return [None] * len(items)
    labels = getattr(items, "targets", None)  # torchvision's, which saves reading every image
    class_names = getattr(items, "classes", None)
    if labels is None or len(labels) != len(items) or getattr(items, "target_transform", None):
        labels = [_label_of(items, index) for index in range(len(items))]
        class_names = None
    return [class_name(label, class_names) for label in labels]


def _label_of(items: Any, index: int) -> Any:
    try:
        return _split_item(items[index])[1]
    except Exception:  # As in the loader, which will list this image as skipped, with the reason.
        return None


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
    """The file, the file's bytes or the values of one image. Values keep their axes."""
    if isinstance(image, Mapping) and "bytes" in image:  # a Hugging Face image that is not decoded
        image = image["bytes"] or image["path"]
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        # Uncompressed TIFF holds every mode, with its palette and profile, and the decoder then treats it as any file.
        file = io.BytesIO()
        image.save(file, "TIFF", compression="raw", exif=image.getexif())
        return file.getvalue()
    if not is_array(image) or image.ndim not in (2, 3):
        found = type(image).__name__ + (f" {list(image.shape)}" if is_array(image) else "")
        raise DataError(f"an image must be a PIL image, a path, or an array of 2 or 3 dimensions, not a {found}")
    values = to_numpy(image)
    if values.dtype.kind not in "biuf":
        raise DataError(f"an image must hold real numbers, not {values.dtype}")
    return values * np.uint8(255) if values.dtype == bool else values
