"""Sources that a program hands over: an array of embeddings or of images, or a list of paths."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart.errors import InputError
from equipart_data import FileImages, Source
from equipart_data.loading.decoding import Decoder, decoder_options
from equipart_data.sources.arrays import array_source
from equipart_data.sources.reading import prepare_reading
from equipart_data.sources.shards.storage import locate
from equipart_data.sources.source import build_source

SourceArgument = str | Path | np.ndarray | torch.Tensor | Iterable[str | Path]


@dataclass(frozen=True, eq=False)
class InMemory:
    content: np.ndarray | list[str]  # embeddings [N, D], images [N, H, W] or [N, H, W, C], or paths

    def __str__(self) -> str:
        return "the list of paths" if isinstance(self.content, list) else "the array"

    @property
    def matrix(self) -> np.ndarray | None:
        """The embeddings [N, D], or None for images."""
        return self.content if isinstance(self.content, np.ndarray) and self.content.ndim == 2 else None

    def open_images(self, options: Mapping[str, Any]) -> Source:
        """With the `options` of `open_source`."""
        if isinstance(self.content, np.ndarray):
            reading = {key: options[key] for key in ("bands", "value_range") if key in options}
            return array_source({"train": {"images": self.content}}, {"train": self}, **reading)
        root = Path(options.get("image_root") or ".").expanduser()
        files = FileImages(root, self.content, decoder=decoder_from(options))
        return prepare_reading(build_source({"train": (files, [None] * len(files))}), str(root), None, 0)


def resolve_source(source: SourceArgument) -> str | Path | InMemory:
    """A URL, a path, or the checked content."""
    if isinstance(source, str | os.PathLike):
        return locate(source)
    if isinstance(source, torch.Tensor):
        source = source.detach().cpu()
        source = source.float() if source.dtype == torch.bfloat16 else source
    elif isinstance(source, Iterable) and getattr(source, "ndim", 1) == 1:
        source = list(source)
        if source and all(isinstance(item, str | os.PathLike) for item in source):
            paths = (str(Path(item).expanduser()) for item in source)
            return InMemory(list(dict.fromkeys(paths)))  # As in a table, a file that is listed twice counts once.

    wanted = "the source must be a path, a list of paths, embeddings [rows, 2 or more dimensions] or an array of images"
    try:
        array = np.asarray(source)
    except ValueError:
        raise InputError(f"{wanted}; its items differ in shape") from None
    if array.size == 0:
        raise InputError(f"{wanted}; it is empty")
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or array.shape[1:] == (1,):
        raise InputError(f"{wanted}, not {array.dtype} {list(array.shape)}")
    return InMemory(array)


def decoder_from(options: Mapping[str, Any]) -> Decoder:
    """The decoder that `open_source` would start from with these `options`."""
    return Decoder(**{"value_range": "source", **decoder_options(options)})
