"""Reading a file of weights, ours or anyone's, without running code from it."""

import argparse
import json
import pickle
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from equipart.common.run_files import MODEL_FILE
from equipart.common.tensor_file import load_tensors, read_header, stored_kind
from equipart.errors import InputError
from equipart.models.encoder import ENCODER_FILE

_EXPORT_DESCRIPTION = "encoder.json"
_EXPORT_LIBRARIES = {"transformers": "hf:", "timm": "timm:"}


class _Unread:
    """Stands in for NumPy's numbers and arrays, of which nothing is needed."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


_NUMPY_NAMES = [
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"numpy.{each.__name__}" for each in (np.dtype, np.ndarray)),
]
# What training checkpoints hold beside their tensors: their flags, rates and scores.
_PLAIN_VALUES: list[Any] = [argparse.Namespace, *((_Unread, name) for name in _NUMPY_NAMES)]


@dataclass(frozen=True)
class WeightFile:
    path: Path
    tensors: dict[str, Tensor]  # Keys of nested dicts are joined with dots.
    description: dict[str, Any]  # as from `Encoder.describe`; empty unless equipart wrote the file

    @property
    def label(self) -> str:
        """For `Encoder.origin`, which is stored and exported, and so holds no whole path."""
        has_usual_name = self.path.name in (ENCODER_FILE, MODEL_FILE)
        return f"{self.path.absolute().parent.name}/{self.path.name}" if has_usual_name else self.path.name

    @classmethod
    def read(cls, weights: str | Path) -> "WeightFile":
        """`weights` is a file, or the folder of a run, an export or a hub's model."""
        path = _find_file(weights)
        kind = stored_kind(path)
        tensors = load_tensors(path, kind)[0] if kind else _read_tensors(path)
        return cls(path, tensors, describe_weights(path))


def describe_weights(weights: str | Path) -> dict[str, Any]:
    """`WeightFile.description`, without reading the tensors."""
    path = _find_file(weights)
    if stored_kind(path):
        header = read_header(path)
        description = header.get("encoder") or header  # A checkpoint has it under that key.
        return description if description.get("architecture") else {}
    beside = path.with_name(_EXPORT_DESCRIPTION)
    if path.name != MODEL_FILE or not beside.is_file():
        return {}
    try:
        export = json.loads(beside.read_bytes())
        name = _EXPORT_LIBRARIES.get(export["library"], "") + export["name"]
        return {"architecture": {"name": name, "options": export["options"]}, "preprocessing": export["preprocessing"]}
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{beside} is damaged; export the encoder again") from error


def _find_file(weights: str | Path) -> Path:
    path = Path(weights).expanduser()
    if not path.is_dir():
        return path
    return next((path / name for name in (ENCODER_FILE, MODEL_FILE) if (path / name).exists()), path / ENCODER_FILE)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_PLAIN_VALUES):
            content = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(content, Mapping):
            raise InputError(f"{path} holds a {type(content).__name__}, not a state dict")
        return dict(_flatten(content))
    except (OSError, EOFError, LookupError, RuntimeError, pickle.UnpicklingError, SafetensorError) as error:
        if other := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"cannot read {path} as plain tensors: it also holds a {other[1]}, and loading that would run code. "
                f"If you trust the file, open it with torch.load({str(path)!r}, weights_only=False), "
                "and torch.save its state dict alone"
            ) from error
        raise InputError(f"cannot read {path} as plain tensors: {str(error).partition('. ')[0]}") from error


def _flatten(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), value.detach()  # torch.compile adds that.
        elif isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
