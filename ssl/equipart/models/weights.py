"""Reading anyone's file of weights without running code from it, and finding in it the network that fits an encoder."""

import argparse
import json
import math
import pickle
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from equipart.common.nested import flatten
from equipart.errors import InputError
from equipart.models.layers import fit_first_layer, is_needed
from equipart.models.saved_names import from_saved_names
from equipart.storage.records import ENCODER_FILE, MODEL_FILE
from equipart.storage.tensor_file import load_tensors, read_header, stored_kind, under_prefix

State = dict[str, Tensor]

_EXPORT_DESCRIPTION = "encoder.json"
_EXPORT_LIBRARIES = {"transformers": "hf:", "timm": "timm:"}
# What only training needs. Any other tensor that has no place, such as a register token, would change the features.
_TRAINING_PARTS = re.compile(
    r"(\w*(head|class(?!_)|proj|predict|prototype|decoder|queue|cent(er|re)|logit|loss|criterion)\w*|fc|aux\d|AuxLogits)"
    r"(\..*)?|.*mask(_token|ed_embed)|pooler\.dense\..*"
)
# Of several networks in one file, the first of these is taken. Each is the one that its methods evaluate.
_ROLES = {
    "the teacher": r"teacher",
    "the query encoder": r"encoder_q|base_encoder|query",
    "the network": None,
    "the moving average": r"(\b|_)ema(\b|_)",
    "the student": r"student",
    "the key encoder": r"encoder_k|momentum|target|(\b|_)key(\b|_)",
}
# The positions of a ViT in timm, torchvision and transformers, and the option that sets their number.
_POSITIONS = {
    "pos_embed": "img_size",
    "encoder.pos_embedding": "image_size",
    "embeddings.position_embeddings": "image_size",
}
_TIMM_PATCHES = "patch_embed.proj.weight"
_MOCO_SMALL_WIDTH = 384
_SWAV_STD = (0.228, 0.224, 0.225)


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
        if not isinstance(content, dict):
            raise InputError(f"{path} holds a {type(content).__name__}, not a state dict")
        tensors = {name: value.detach() for name, value in flatten(content).items() if isinstance(value, Tensor)}
        return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}  # torch.compile adds that.
    except (OSError, EOFError, LookupError, RuntimeError, pickle.UnpicklingError, SafetensorError) as error:
        if other := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"cannot read {path} as plain tensors: it also holds a {other[1]}, and loading that would run code. "
                f"If you trust the file, open it with torch.load({str(path)!r}, weights_only=False), "
                "and torch.save its state dict alone"
            ) from error
        raise InputError(f"cannot read {path} as plain tensors: {str(error).partition('. ')[0]}") from error


@dataclass(frozen=True)
class FoundNetwork:
    """The tensors of `file` under `prefix`, as they are `stored`, and `renamed` for `module`."""

    file: WeightFile
    module: nn.Module
    prefix: str
    stored: State
    renamed: State

    @cached_property
    def tensors(self) -> State:
        return fit_first_layer(self.renamed, self.module)

    @property
    def is_for_grey(self) -> bool:
        """Whether filters for one channel were spread over RGB."""
        spread = [name for name, tensor in self.renamed.items() if tensor is not self.tensors[name]]
        return any((self.renamed[name].shape[1], self.tensors[name].shape[1]) == (1, 3) for name in spread)

    @property
    def role(self) -> str:
        roles = (role for role, words in _ROLES.items() if words and re.search(words, self.prefix))
        return next(roles, "the network")

    def problems(self) -> list[str]:
        wanted = self.module.state_dict()
        problems = []
        for name, tensor in wanted.items():
            if name not in self.tensors and is_needed(name, tensor):
                problems.append(f"{name} is missing")
            elif name in self.tensors and self.tensors[name].shape != tensor.shape:
                problems.append(f"{name} has shape {list(self.tensors[name].shape)}, not {list(tensor.shape)}")
        # A deeper network of the same family holds every tensor of a shallower one.
        others = [name for name, tensor in self.tensors.items() if name not in wanted and tensor.is_floating_point()]
        return problems + [f"{name} has no place" for name in others if not _TRAINING_PARTS.fullmatch(name)]

    def other_options(self) -> dict[str, Any]:
        """The options in which this network differs from `module`, as far as the file shows them."""
        wanted = self.module.state_dict()
        shapes = {name: each.shape for name, each in (self.tensors | self.stored).items() if name in wanted}
        options: dict[str, Any] = {}
        if isinstance(self.module, torchvision.models.ResNet) and shapes.get("conv1.weight", ())[2:] == (3, 3):
            options |= {"small_stem": True} if wanted["conv1.weight"].shape[-1] != 3 else {}
        # torchvision's Inceptions rescale their input for the published weights, which have ImageNet's classifier.
        if getattr(self.module, "transform_input", None) is False and len(self.stored.get("fc.weight", ())) == 1000:
            options["transform_input"] = True
        patch = next((shapes[name][-1] for name in wanted if len(shapes.get(name, ())) == 4), None)
        for name, option in _POSITIONS.items():
            if patch and len(shapes.get(name, ())) == 3 and shapes[name][2] == wanted[name].shape[2]:
                side = math.isqrt(shapes[name][1])  # Class and register tokens are too few to count.
                if _TIMM_PATCHES in wanted and patch != wanted[_TIMM_PATCHES].shape[-1]:
                    options |= {"patch_size": patch, option: side * patch}
                elif side != math.isqrt(wanted[name].shape[1]):
                    options[option] = side * patch
        # No shape shows the heads. MoCo v3, which has this prefix, gives its ViT-S twice as many as all others do.
        if self.prefix.endswith(("base_encoder.", "momentum_encoder.")) and _TIMM_PATCHES in wanted:
            options |= {"num_heads": 12} if len(wanted[_TIMM_PATCHES]) == _MOCO_SMALL_WIDTH else {}
        return options

    def load(self) -> None:
        if problems := self.problems():
            settings = " ".join(f"++encoder.{key}={value}" for key, value in self.other_options().items())
            advice = f"; it needs {settings}" if settings else ""
            raise InputError(
                f"{self.file.path} is for another architecture: {problems[0]} "
                f"({len(problems)} tensors do not fit){advice}"
            )
        wanted = self.module.state_dict()
        self.module.load_state_dict({name: self.tensors.get(name, tensor) for name, tensor in wanted.items()})

    def normalisation(self) -> dict[str, Any]:
        """The mean and std that the layout implies, if any."""
        if "projection_head.0.weight" in self.stored:
            return {"std": _SWAV_STD}
        published = getattr(self.module, "pretrained_cfg", None)
        if published and f"{published.get('classifier')}.weight" in self.stored:  # timm's own, trained with labels
            return {"mean": published["mean"], "std": published["std"]}
        return {}


def find_network(file: WeightFile, module: nn.Module, prefix: str | None = None) -> FoundNetwork:
    """The tensors that fit `module` best, under any prefix or the given one."""
    needed = {name for name, tensor in module.state_dict().items() if is_needed(name, tensor)}

    def count_missing(network: FoundNetwork) -> int:
        return len(needed - network.tensors.keys())

    if prefix is None:
        counts = Counter(name[: dot.end()] for name in file.tensors for dot in re.finditer(r"\.", name))
        large = [each for each, count in counts.items() if 2 * count >= len(needed)]
        prefixes = ["", *(each for each in large if not each.startswith("optimizer"))]
    else:
        prefixes = [f"{prefix.rstrip('.')}." if prefix else ""]

    networks = []
    for each in sorted(prefixes, key=lambda each: (len(each), each)):
        stored = under_prefix(each, file.tensors)
        readings = (FoundNetwork(file, module, each, stored, tensors) for tensors in _list_layouts(stored, module))
        networks.append(min(readings, key=lambda network: (count_missing(network), len(network.problems()))))

    def rank(network: FoundNetwork) -> tuple[int, int, bool]:
        return count_missing(network), list(_ROLES).index(network.role), bool(network.problems())

    best = min(networks, key=rank)
    rivals = [network for network in networks if network is not best and rank(network) == rank(best)]
    for rival in [] if best.problems() else rivals:
        if not all(torch.equal(best.tensors[name], rival.tensors[name]) for name in needed):
            raise InputError(
                f"{file.path} holds several such networks; choose one with "
                f"+encoder.weights_prefix={best.prefix!r} or +encoder.weights_prefix={rival.prefix!r}"
            )
    return best


def _list_layouts(stored: State, module: nn.Module) -> Iterator[State]:
    """`stored`, under each of the usual ways to name its tensors."""
    yield from_saved_names(module, stored)
    if not isinstance(module, nn.Sequential):
        yield _name_children(stored, module)
    # DINOv2 trains with its blocks in numbered chunks.
    unchunked = {re.sub(r"^blocks\.\d+\.(?=\d+\.)", "blocks.", name): tensor for name, tensor in stored.items()}
    yield unchunked
    # timm has a function for each family that renames the files of its authors.
    family = type(module).__module__
    if family.startswith("timm.") and (rename := getattr(sys.modules[family], "checkpoint_filter_fn", None)):
        with suppress(AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            renamed = rename(dict(unchunked), module)
            # It also resamples what does not fit, which for all but the positions makes another network.
            resampled = {name for name in renamed.keys() & stored.keys() if renamed[name].shape != stored[name].shape}
            patches = renamed.get(_TIMM_PATCHES)
            has_own_patches = patches is None or any(patches.shape == tensor.shape for tensor in stored.values())
            if has_own_patches and resampled <= {"pos_embed"}:
                yield renamed


def _name_children(stored: State, module: nn.Module) -> State:
    """Undo `nn.Sequential(*network.children())`. What follows the last of them is the classifier."""
    heads = {name.partition(".")[0] for name in stored}
    numbers = sorted(filter(str.isdecimal, heads), key=int)
    children = [name for name, child in module.named_children() if child.state_dict()]
    if len(numbers) == len(children) + 1 and stored.get(f"{numbers[-1]}.weight", torch.empty(0)).ndim == 2:
        children.append("classifier")
    names = dict(zip(numbers, children, strict=False))
    parts = ((*name.partition("."), tensor) for name, tensor in stored.items())
    return {names.get(head, head) + dot + rest: tensor for head, dot, rest, tensor in parts}
