"""Reading anyone's file of weights without running code from it, and what the files beside it say of the network."""

import json
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from equipart.errors import InputError, is_out_of_memory
from equipart.storage.records import ENCODER_FILE, MODEL_FILE
from equipart.storage.tensor_file import is_safetensors, load_tensors, read_header, stored_kind

EXPORT_DESCRIPTION = "encoder.json"
_SHARD_INDEX = f"{MODEL_FILE}.index.json"
_HUB_FILES = (MODEL_FILE, _SHARD_INDEX, "pytorch_model.bin", "open_clip_model.safetensors")
_HUB_NAME = re.compile(r"\w[\w.@-]*(/\w[\w.@-]*)?")


@dataclass(frozen=True)
class WeightFile:
    path: Path
    tensors: dict[str, Tensor]  # Keys of nested dicts and lists are joined with dots.
    description: dict[str, Any]  # as from `Encoder.describe`; empty unless equipart wrote the file
    unread: list[str]  # the classes and functions that its pickle names, and that were not called

    @classmethod
    def read(cls, weights: str | Path) -> "WeightFile":
        """`weights` is a file, or the folder of a run, an export or a hub's model."""
        path = find_file(weights)
        unread: list[str] = []
        tensors = load_tensors(path, kind)[0] if (kind := stored_kind(path)) else _read_tensors(path, unread)
        return cls(path, tensors, describe_weights(path), [name for name in unread if not name.startswith("numpy.")])

    def published_colours(self) -> dict[str, Any]:
        """The mean and std that a hub's model states beside its weights."""
        if self.description or self.path.name not in _HUB_FILES:
            return {}
        processor = read_json(self.path.with_name("preprocessor_config.json"))
        is_plain = not processor.get("include_top") and abs(processor.get("rescale_factor", 1 / 255) * 255 - 1) < 1e-6
        keys = ("mean", "std") if processor.get("do_normalize") and is_plain else ()  # Others scale twice.
        stated: dict[str, Any] = {key: processor.get(f"image_{key}") for key in keys}
        stated = stated or hub_config(self.path).get("pretrained_cfg", {})
        stated = stated or read_json(self.path.with_name("open_clip_config.json")).get("preprocess_cfg", {})
        return {key: tuple(stated[key]) for key in ("mean", "std") if isinstance(stated.get(key), list)}


def find_file(weights: str | Path) -> Path:
    path = Path(weights).expanduser()
    if not path.is_dir():
        return path
    return next((path / name for name in (ENCODER_FILE, *_HUB_FILES) if (path / name).exists()), path / ENCODER_FILE)


def describe_weights(weights: str | Path) -> dict[str, Any]:
    """`WeightFile.description`, without reading the tensors."""
    path = find_file(weights)
    if stored_kind(path):
        header = read_header(path)
        description = header.get("encoder") or header  # A checkpoint has it under that key.
        return description if description.get("architecture") else {}
    return describe_export(path.parent) if path.name == MODEL_FILE else {}


def describe_export(folder: Path) -> dict[str, Any]:
    """As from `Encoder.describe`, with the model's `reading`. Empty if `folder` is no export."""
    if not (folder / EXPORT_DESCRIPTION).is_file():
        return {}
    export = read_json(folder / EXPORT_DESCRIPTION)
    try:
        name, options = export["name"], export["options"]
        if export["library"] == "transformers":
            pooling = {} if options["pooling"] == "tokens" else {"pooling": options["pooling"]}
            name, options = f"hf:{name}", {"config": read_json(folder / "config.json")} | pooling
        return {
            "architecture": {"name": f"timm:{name}" if export["library"] == "timm" else name, "options": options},
            "preprocessing": export["preprocessing"],
            "origin": export.get("initial_weights", "not recorded"),
            "reading": export.get("reading", {}),
        }
    except (LookupError, TypeError) as error:
        raise InputError(f"{folder / EXPORT_DESCRIPTION} is damaged; export the encoder again") from error


def hub_config(path: Path) -> dict[str, Any]:
    """The config beside a hub model's weights at `path`. Empty for any other file."""
    return read_json(path.with_name("config.json")) if path.name in _HUB_FILES else {}


def hub_name(weights: str | Path) -> str | None:
    """The name under which its own library opens a hub's model that lies in a folder."""
    path = find_file(weights).absolute()
    config = hub_config(path)
    if "architecture" in config:
        return f"timm:local-dir:{path.parent}"
    return f"hf:{path.parent}" if "model_type" in config else None


def public_name(name: str) -> str:
    """An encoder's `name`, with only the last part of a local folder, for what is handed on."""
    library, colon, location = name.rpartition(":")
    return library + colon + (location if _HUB_NAME.fullmatch(location) else PurePath(location).name)


def public_origin(description: Mapping[str, Any]) -> str:
    name = description["architecture"]["name"]
    return str(description.get("origin", "not recorded")).replace(name, public_name(name))


def trace_origin(path: Path, description: Mapping[str, Any], role: str = "the network") -> str:
    """`Encoder.origin` for weights from `path`, whose `description` may tell their own. It holds no whole path."""
    has_usual_name = path.name in (ENCODER_FILE, *_HUB_FILES)
    label = f"{path.absolute().parent.name}/{path.name}" if has_usual_name else path.name
    return f"{role} in {label}" + (f", which began as: {public_origin(description)}" if description else "")


def read_json(path: Path) -> dict[str, Any]:
    """Empty unless the file holds an object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _read_tensors(path: Path, unread: list[str]) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    try:
        if path.name == _SHARD_INDEX:
            shards = sorted({PurePath(name).name for name in read_json(path)["weight_map"].values()})
            return {name: tensor for shard in shards for name, tensor in load_file(path.with_name(shard)).items()}
        if path.suffix == ".safetensors" or is_safetensors(path):
            return load_file(path)
        return dict(_walk(_unpickle(path, unread), ""))
    except Exception as error:  # A file that is not what it seems can make an unpickler raise anything.
        if is_out_of_memory(error):
            raise
        raise InputError(f"cannot read {path} as plain tensors: {_explain(error, path, unread)}") from error


def _explain(error: Exception, path: Path, unread: list[str]) -> str:
    if "weights_only" not in str(error) and not unread:
        return f"{str(error).partition('. ')[0]}. Check that the file is whole"
    with path.open("rb") as file:
        if not file.read(2).startswith((b"PK", b"\x80", b"./")):  # torch's formats: zip, pickle and tar
            return "neither torch nor safetensors wrote it. It may be a web page, or a pointer of Git LFS"
    refused = re.search(r"(?<=GLOBAL )\S+|TorchScript", str(error))
    held = refused[0] if refused else ", ".join(unread[-3:]) or "a pickle of another kind"
    return (
        f"it holds {held}, and loading that would run code. "
        f"If you trust the file, open it with torch.load({str(path)!r}, weights_only=False), "
        "and torch.save its state dict alone"
    )


class _NumPyValue:
    """Stands in for NumPy's numbers and arrays, whose state is no dict."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _OtherObject:
    """Stands in for any other class or function. Its result is a bare dict, which takes items and attributes alike."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def _unpickle(path: Path, unread: list[str]) -> Any:
    """torch's restricted unpickler stops at each name that it does not know. That name then gets a stand-in."""
    while True:
        stand_ins: list[Any] = [(_NumPyValue if name.startswith("numpy.") else _OtherObject, name) for name in unread]
        try:
            with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:
            found = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            name = found and (found[1] if "." in found[1] else f"builtins.{found[1]}")
            if not name or name in unread:
                raise
            unread.append(name)


def _walk(node: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested dicts and lists, and in modules that were pickled whole."""
    if isinstance(node, Tensor) and path:
        yield path[:-1], node.detach()
    elif isinstance(node, list | tuple):
        yield from _walk(dict(enumerate(node)), path)
    elif isinstance(node, dict):
        fields = getattr(node, "__dict__", {})
        unsaved = fields.get("_non_persistent_buffers_set", ())
        for children in (node, *(fields.get(name, {}) for name in ("_parameters", "_buffers", "_modules"))):
            for key, child in dict.items(children):
                if key not in unsaved:
                    yield from _walk(child, f"{path}{key}.")
