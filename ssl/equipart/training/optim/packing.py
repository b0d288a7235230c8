"""Any optimiser's nested state as flat tensors, so that a checkpoint needs no pickle."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from equipart.errors import InputError

_OUTLINE = "outline"  # the bytes of a JSON document that has each tensor's name in its place


def pack_state(state: Any) -> dict[str, Tensor]:
    """`state` is dicts, lists and tuples of tensors and plain values."""
    tensors: dict[str, Tensor] = {}

    def outline(node: Any, path: str) -> Any:
        if isinstance(node, Tensor):
            tensors[path] = node
            return {"tensor": path}
        if isinstance(node, dict):  # As pairs, since JSON would turn keys that are numbers into text.
            return {"dict": [[key, outline(value, f"{path}.{key}")] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            kind = "list" if isinstance(node, list) else "tuple"
            return {kind: [outline(value, f"{path}.{index}") for index, value in enumerate(node)]}
        if isinstance(node, int | float | str | None):
            return node
        raise InputError(f"the optimiser's {path} is a {type(node).__name__}, which a checkpoint cannot hold")

    text = json.dumps(outline(state, "state"))
    return tensors | {_OUTLINE: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def unpack_state(tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `pack_state`."""

    def fill(node: Any) -> Any:
        match node:
            case {"tensor": name}:
                return tensors[name]
            case {"dict": pairs}:
                return {key: fill(value) for key, value in pairs}
            case {"list": values}:
                return [fill(value) for value in values]
            case {"tuple": values}:
                return tuple(fill(value) for value in values)
        return node

    return fill(json.loads(tensors[_OUTLINE].numpy().tobytes()))
