"""Sources that a program hands over: an array of embeddings or of images, or a list of paths."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from equipart.errors import InputError
from equipart_data import DataError, FileImages, Source
from equipart_data.loading.decoding import Decoder, decoder_options
from equipart_data.sources.array_layout import as_batch
from equipart_data.sources.arrays import array_source
from equipart_data.sources.data_frames import images_and_labels, is_frame
from equipart_data.sources.python_data import as_source, is_array, to_content, to_numpy
from equipart_data.sources.reading import prepare_reading
from equipart_data.sources.shards.storage import locate
from equipart_data.sources.source import build_source

SourceArgument = str | Path | np.ndarray | torch.Tensor | Iterable[str | Path]


@dataclass(frozen=True, eq=False)
class InMemory:
    # embeddings [N, D], images [N, H, W] or [N, H, W, C], paths, or a tuple of images of several types
    content: np.ndarray | list[str] | tuple[np.ndarray, ...]

    def __str__(self) -> str:
        return "the list of paths" if isinstance(self.content, list) else "the array"

    @property
    def matrix(self) -> np.ndarray | None:
        """The embeddings [N, D], or None for images."""
        return self.content if isinstance(self.content, np.ndarray) and self.content.ndim == 2 else None

    def open_images(self, options: Mapping[str, Any]) -> Source:
        """With the `options` of `open_source`."""
        reading = {key: options[key] for key in ("bands", "value_range") if key in options}
        if isinstance(self.content, tuple):
            return as_source(list(self.content), decoder_from({"bands": "all"} | reading))
        if isinstance(self.content, np.ndarray):
            return array_source({"train": {"images": images_for(self.content, options)}}, {"train": self}, **reading)
        root = Path(options.get("image_root") or ".").expanduser()
        files = FileImages(root, self.content, decoder=decoder_from(options))
        return prepare_reading(build_source({"train": (files, [None] * len(files))}), str(root), None, 0)


def resolve_source(source: SourceArgument) -> str | Path | InMemory:
    """A URL, a path, or the checked content."""
    if isinstance(source, str | os.PathLike):
        return locate(source)
    if isinstance(source, Image.Image):
        source = [source]  # type: ignore[list-item]
    if isinstance(source, Mapping):
        raise InputError("the source must be one set of images or embeddings, not a dict; pass one of its values")
    if is_frame(source):
        source = _content_of_frame(source)
    if isinstance(source, Iterable) and getattr(source, "ndim", 1) == 1:
        source = list(source)
        if source and all(isinstance(item, str | os.PathLike) for item in source):
            paths = (str(Path(item).expanduser()) for item in source)
            return InMemory(list(dict.fromkeys(paths)))  # As in a table, a file that is listed twice counts once.
        source = list(map(_values_of, source))

    wanted = "the source must be a path, a list of paths, embeddings [rows, 2 or more dimensions] or an array of images"
    try:
        array = to_numpy(source)
    except ValueError:
        raise InputError(f"{wanted}; its items differ in shape") from None
    if array.size == 0:
        raise InputError(f"{wanted}; it is empty")
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or array.shape[1:] == (1,):
        raise InputError(f"{wanted}, not {array.dtype} {list(array.shape)}")
    if array.ndim == 4 and isinstance(source, list) and len({np.asarray(item).dtype for item in source}) > 1:
        return InMemory(tuple(map(np.asarray, source)))  # Each type has its own white, which stacking would lose.
    return InMemory(array)


def _content_of_frame(frame: Any) -> Any:
    """Embeddings if all of a DataFrame's columns are numbers, and else its images."""
    kinds = [dtype.kind for dtype in frame.dtypes]
    if set(kinds) <= set("biuf"):
        has_gaps = frame.isna().any(axis=None) or not all(isinstance(dtype, np.dtype) for dtype in frame.dtypes)
        return frame.to_numpy(float, na_value=np.nan) if has_gaps or "b" in kinds else frame.to_numpy()
    if kinds.count("f") > 1:
        raise InputError(
            "a DataFrame holds both numbers and other columns; "
            "pass frame['NAME'] for its paths, or frame.select_dtypes('float') for its embeddings"
        )
    try:
        return images_and_labels(frame)[0]
    except DataError as error:
        raise InputError(str(error)) from None


def _values_of(item: Any) -> Any:
    """An item of a list, such that stacking gives embeddings [N, D] or images with an axis for their bands."""
    if isinstance(item, Image.Image):
        is_plain = item.mode.startswith(("I", "F")) or (item.mode in ("L", "RGB") and not item.has_transparency_data)
        item = np.asarray(item) if is_plain else Decoder()(to_content(item))
    if is_array(item):
        return np.atleast_3d(to_numpy(item)) if item.ndim == 2 else to_numpy(item)
    return item


def images_for(values: np.ndarray, reading: Mapping[str, Any]) -> np.ndarray:
    """`values` as a batch, also if it is one image with the bands of those that `reading` was made for."""
    ranges = reading.get("value_range")
    counts = [len(each) for each in ranges.values() if isinstance(each, list)] if isinstance(ranges, Mapping) else []
    bands = reading.get("bands")
    if not counts and isinstance(bands, list) and bands == list(range(len(bands))):
        counts = [len(bands)]
    return as_batch(values, counts or [reading.get("channels", 1)])


def decoder_from(options: Mapping[str, Any]) -> Decoder:
    """The decoder that `open_source` would start from with these `options`."""
    return Decoder(**{"value_range": "source", **decoder_options(options)})
