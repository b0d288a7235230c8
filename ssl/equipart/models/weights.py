"""Loading third-party weight files. A file that does not fill the whole encoder is an error."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from equipart.common.tensor_file import under_prefix
from equipart.errors import InputError
from equipart.models.first_layer import fit_first_layer

_WRAPPERS = ("state_dict", "teacher", "model")
_CLASSIFIERS_AND_HEADS = (
    "fc.",
    "head",
    "classifier.",
    "projection_head.",
    "prototypes.",
    "aux1.",
    "aux2.",
    "AuxLogits.",
)
_SWAV_STD = (0.228, 0.224, 0.225)


def load_weights(module: nn.Module, path: Path) -> dict[str, Any]:
    """Fill `module` from a bare, prefixed or wrapped state dict. Return the preprocessing that the layout implies."""
    stored = _read_state_dict(path)
    wanted = module.state_dict()
    needed = [name for name in wanted if not name.endswith("num_batches_tracked")]
    found = fit_first_layer(under_prefix(_find_prefix(stored, needed), stored), module)
    problems = [f"{name} is missing" for name in needed if name not in found]
    problems += [
        f"{name} has shape {list(found[name].shape)}, not {list(wanted[name].shape)}"
        for name in needed
        if name in found and found[name].shape != wanted[name].shape
    ]
    # A deeper network of the same family holds every tensor of a shallower one.
    problems += [
        f"{name} has no place" for name in found if name not in wanted and not name.startswith(_CLASSIFIERS_AND_HEADS)
    ]
    if problems:
        raise InputError(f"{path} is for another architecture: {problems[0]} ({len(problems)} tensors do not fit)")
    module.load_state_dict(wanted | {name: found[name] for name in wanted if name in found})
    if "projection_head.0.weight" in found:
        return {"std": _SWAV_STD}
    published = getattr(module, "pretrained_cfg", None)
    if published and f"{published.get('classifier')}.weight" in found:  # timm's own, trained with labels
        return {"mean": published["mean"], "std": published["std"]}
    return {}


def _find_prefix(stored: Mapping[str, Tensor], needed: list[str]) -> str:
    """The shortest prefix, such as `module.`, under which `stored` has the most of the `needed` names."""

    def count_matches(prefix: str) -> int:
        return sum(prefix + name in stored for name in needed)

    prefixes = {name.removesuffix(needed[0]) for name in stored if name.endswith(needed[0])}
    return max(sorted(prefixes, key=len), key=count_matches, default="")


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # Training checkpoints often hold their flags.
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, LookupError, RuntimeError, pickle.UnpicklingError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as plain tensors: {str(error).partition('.')[0]}") from error
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict")
    for key in _WRAPPERS:
        if isinstance(content.get(key), Mapping):
            content = content[key]
            break
    return {name: value for name, value in content.items() if isinstance(value, Tensor)}
