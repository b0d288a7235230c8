"""Finding, among the tensors of a file, the network that fits an encoder."""

import io
import math
import re
import string
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from equipart.errors import InputError
from equipart.models.layers import fit_first_layer, is_needed
from equipart.models.pairing import pair_tensors, spell, unwrap
from equipart.models.saved_names import from_saved_names
from equipart.models.weight_file import WeightFile
from equipart.storage.tensor_file import under_prefix, with_prefix

State = dict[str, Tensor]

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
    "the moving average": r"(\b|_)ema(\b|_)|averaged",
    "the student": r"student",
    "the key encoder": r"encoder_k|momentum|target|(\b|_)key(\b|_)",
}
_LAYER_TENSOR = re.compile(r"\.(weight|bias|running_(mean|var))(_[gv]|\.original\d)?$")
_MOCO_SMALL_WIDTH = 384
_SWAV_STD = (0.228, 0.224, 0.225)
_TIMM_PATCHES = "patch_embed.proj.weight"
_MAX_LISTED = 6


@dataclass(frozen=True)
class FoundNetwork:
    """One way to read the tensors of `file` under `prefix` as those of `module`."""

    file: WeightFile
    module: nn.Module
    prefix: str
    paired: State  # under the module's names
    unplaced: State  # the others
    is_converted: bool  # whether the module's library has renamed both

    @cached_property
    def wanted(self) -> State:
        return self.module.state_dict()

    @cached_property
    def tensors(self) -> State:
        return fit_first_layer(self.paired, self.module)

    @cached_property
    def missing(self) -> list[str]:
        return [name for name, tensor in self.wanted.items() if is_needed(name, tensor) and name not in self.paired]

    @cached_property
    def problems(self) -> list[str]:
        problems = [f"{name} is missing" for name in self.missing]
        for name, tensor in self.tensors.items():
            if not is_needed(name, self.wanted[name]):
                continue
            if tensor.shape != self.wanted[name].shape:
                problems.append(f"{name} has shape {list(tensor.shape)}, not {list(self.wanted[name].shape)}")
            elif not tensor.is_floating_point():
                problems.append(f"{name} holds {tensor.dtype}")
        # A deeper network of the same family holds every tensor of a shallower one.
        return problems + [f"{name} has no place" for name in self._strays()]

    def _strays(self) -> list[str]:
        """The unplaced tensors, but for heads: known by name, or as a separate part of linear layers or scalars."""
        stored = under_prefix(self.prefix, self.file.tensors)
        in_use = {name.partition(".")[0] for name in (stored.keys() - self.unplaced.keys()) | self.paired.keys()}
        strays = []
        parts: dict[str, State] = defaultdict(dict)
        for name, tensor in self.unplaced.items():
            child = name.partition(".")[0]
            if not tensor.is_floating_point() or _TRAINING_PARTS.fullmatch(name):
                continue
            if child in in_use or re.search("embed|token", name):
                strays.append(name)
            else:  # The numbered layers of a Sequential make one part.
                parts[child.rstrip(string.digits)][name] = tensor
        return strays + [name for part in parts.values() if not _is_head(part) for name in part]

    @property
    def role(self) -> str:
        roles = (role for role, words in _ROLES.items() if words and re.search(words, self.prefix, re.IGNORECASE))
        return next(roles, "the network")

    @property
    def is_for_grey(self) -> bool:
        """Whether filters for one channel were spread over RGB."""
        spread = [name for name, tensor in self.paired.items() if tensor is not self.tensors[name]]
        return any((self.paired[name].shape[1], self.tensors[name].shape[1]) == (1, 3) for name in spread)

    @property
    def has_classifier(self) -> bool:
        """Whether it has the last layer of timm's own weights, which were trained with labels."""
        published = getattr(self.module, "pretrained_cfg", {})
        return f"{self.prefix}{published.get('classifier')}.weight" in self.file.tensors

    def other_options(self) -> dict[str, Any]:
        """The options in which this network differs from `module`, as far as the file shows them."""
        options: dict[str, Any] = {}
        is_resnet = isinstance(self.module, torchvision.models.ResNet) and "conv1.weight" in self.paired
        if is_resnet and self.paired["conv1.weight"].shape[2:] == (3, 3) != self.wanted["conv1.weight"].shape[2:]:
            options["small_stem"] = True
        # torchvision's Inceptions rescale their input for the published weights, which have ImageNet's classifier.
        if getattr(self.module, "transform_input", None) is False and len(self.unplaced.get("fc.weight", ())) == 1000:
            options["transform_input"] = True
        return options | self._vit_options()

    def _vit_options(self) -> dict[str, Any]:
        names = {spell(name): name for name in self.paired}
        if not {"pos_embed", _TIMM_PATCHES} <= names.keys():
            return {}
        positions, own_positions = (state[names["pos_embed"]].shape for state in (self.paired, self.wanted))
        patches, own_patches = (state[names[_TIMM_PATCHES]].shape for state in (self.paired, self.wanted))
        if len(positions) != 3 or len(patches) != 4 or patches[0] != own_patches[0]:
            return {}
        is_timm = _TIMM_PATCHES in self.wanted
        options: dict[str, Any] = {"patch_size": patches[-1]} if is_timm and patches[-1] != own_patches[-1] else {}
        side = math.isqrt(positions[1])  # Class and register tokens are too few to count.
        if options or side != math.isqrt(own_positions[1]):
            options["img_size" if is_timm else "image_size"] = side * patches[-1]
        if type(self.module).__module__ != "timm.models.vision_transformer":
            return options
        others = {spell(name) for name in self.unplaced}
        if any(name.endswith(".ls1.gamma") for name in others):  # as DINOv2's code trains a ViT of any size
            options["init_values"] = 1e-5
        if "fc_norm.weight" in others and "norm.weight" in self.missing:  # as MAE's code fine-tunes
            options["global_pool"] = "avg"
        # No shape shows the heads. MoCo v3, which has these prefixes, gives its ViT-S twice as many as all others do.
        if re.search(r"(base|momentum)_encoder\.", self.prefix) and patches[0] == _MOCO_SMALL_WIDTH:
            options["num_heads"] = 12
        return options

    def normalisation(self) -> dict[str, Any]:
        """The mean and std that the layout implies, if any."""
        implied: dict[str, Any] = {"std": _SWAV_STD} if "projection_head.0.weight" in self.unplaced else {}
        published = getattr(self.module, "pretrained_cfg", {})
        if self.has_classifier and "fc_norm.weight" not in self.paired:  # MAE's code keeps ImageNet's statistics.
            implied = {"mean": published["mean"], "std": published["std"]}
        return implied

    def load(self) -> None:
        assert not self.problems
        state = {name: each for name, each in self.tensors.items() if each.shape == self.wanted[name].shape}
        # What the features do not need is cleared, since otherwise no two builds would be the same encoder.
        rest = {name: each * 0 if each.is_floating_point() else each for name, each in self.wanted.items()}
        self.module.load_state_dict(rest | state)

    def report(self) -> list[str]:
        """Lines on what was loaded from where, and what was not."""
        stored = under_prefix(self.prefix, self.file.tensors)
        # A library's converter renames tensors, but seldom copies them.
        addresses = {tensor.data_ptr() for tensor in self.paired.values()}
        kept = [name for name, each in stored.items() if name in self.paired or each.data_ptr() in addresses]
        used = {self.prefix + name for name in (kept if self.is_converted else stored.keys() - self.unplaced.keys())}
        where = f" under {self.prefix[:-1]}" if self.prefix else ""
        lines = [f"loaded {self.role} in {self.file.path}: {len(used)} tensors{where}"]
        if left := [name for name in self.file.tensors if name not in used]:
            lines.append(f"  left over: {_summarise(left, used)}")
        if self.file.unread:
            lines.append(f"  not read, so that no code runs: {_shorten(self.file.unread)}")
        return [line if line.isprintable() else repr(line)[1:-1] for line in lines]


def _is_head(part: State) -> bool:
    """Whether it holds only scalars, or linear layers with their norms. A bare table, as of positions, is neither."""
    shaped = {name: tensor.ndim for name, tensor in part.items() if tensor.ndim}
    return max(shaped.values(), default=2) == 2 and all(map(_LAYER_TENSOR.search, shaped))


def find_network(file: WeightFile, module: nn.Module, prefix: str | None = None, *, convert: bool) -> FoundNetwork:
    """The tensors that fit `module` best, under any prefix, or under one that has the given `prefix` in it.

    If none fit, `convert` lets the module's library try to rename them.
    """
    wanted = module.state_dict()
    counts = Counter(name[: dot.end()] for name in file.tensors for dot in re.finditer(r"\.", name))
    needed = sum(is_needed(name, tensor) for name, tensor in wanted.items())
    prefixes = ["", *(each for each, count in counts.items() if 2 * count >= needed)]
    prefixes = [each for each in prefixes if not re.search(r"(^|\.)optimizer", each)]
    typed = prefix and f"{prefix.rstrip('.')}."
    if typed is not None:
        around = [
            each for each in prefixes if typed and (f".{typed}" in f".{each}" or f".{typed}" in f".{unwrap(each)}")
        ]
        if typed and not around and typed not in counts:
            raise InputError(
                f"encoder.weights_prefix: {file.path} has no {prefix}, but {_shorten(prefixes[1:]) or 'no prefix'}"
            )
        prefixes = [typed, *around]
    stored = {each: under_prefix(each, file.tensors) for each in sorted(prefixes, key=lambda each: (-len(each), each))}

    def read(prefix: str, state: State, *, is_converted: bool = False) -> Iterator[FoundNetwork]:
        same = state.keys() & wanted.keys()
        pairings = [({name: state[name] for name in wanted if name in same}, same)]
        if not is_converted:
            pairings += [pair_tensors(state, wanted, as_sequential=each) for each in (False, True)]
        for paired, used in pairings:
            unplaced = {name: tensor for name, tensor in state.items() if name not in used}
            yield FoundNetwork(file, module, prefix, paired, unplaced, is_converted)

    networks = [network for each, state in stored.items() for network in read(each, state)]
    if convert and all(network.problems for network in networks):
        converted = ((each, renamed) for each, state in stored.items() for renamed in _convert(state, module))
        networks += [network for each, state in converted for network in read(each, state, is_converted=True)]

    def rank(network: FoundNetwork) -> tuple[int, ...]:
        preference = -1 if network.prefix == typed else list(_ROLES).index(network.role)
        return len(network.missing), bool(network.problems), preference, len(network.problems)

    best = min(networks, key=rank)
    for rival in networks:
        is_rival = not best.problems and rival.prefix != best.prefix and rank(rival) == rank(best)
        shared = [name for name in best.paired if is_rival and is_needed(name, wanted[name])]
        if not all(torch.equal(best.paired[name], rival.paired[name]) for name in shared):
            choices = " or ".join(f"+encoder.weights_prefix={each.prefix!r}" for each in (best, rival))
            raise InputError(f"{file.path} holds several such networks; choose one with {choices}")
    return best


def _convert(stored: State, module: nn.Module) -> Iterator[State]:
    """`stored`, as the library of `module` renames the files of a network's authors."""
    yield from_saved_names(module, stored)
    family = type(module).__module__
    if not family.startswith("timm.") or not (rename := getattr(sys.modules[family], "checkpoint_filter_fn", None)):
        return
    plain = {unwrap(name): tensor for name, tensor in stored.items()}
    for state in (plain, with_prefix("visual.", plain)):  # It knows the image half of CLIP only under that name.
        with suppress(AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            with redirect_stdout(io.StringIO()):
                renamed = rename(dict(state), module)
            # It also resamples what does not fit, which for all but the positions makes another network.
            resampled = {name for name in renamed.keys() & plain.keys() if renamed[name].shape != plain[name].shape}
            patches = renamed.get(_TIMM_PATCHES)
            has_own_patches = patches is None or any(patches.shape == tensor.shape for tensor in plain.values())
            if has_own_patches and resampled <= {"pos_embed"}:
                yield renamed | _dropped_biases(plain, renamed)


def _dropped_biases(stored: State, renamed: State) -> State:
    """For DINOv3, timm drops the biases that its model lacks, which is right only if they are zero."""
    addresses = {tensor.data_ptr() for tensor in renamed.values()}
    biases = (name.removesuffix("weight") + "bias" for name in renamed if name.endswith(".weight"))
    dropped = [name for name in biases if name in stored and name not in renamed]
    return {name: stored[name] for name in dropped if stored[name].data_ptr() not in addresses and stored[name].any()}


def _summarise(left: Iterable[str], used: set[str]) -> str:
    """The largest parts of the file that hold only tensors that are `left`, each with their number."""
    in_use = {name[: dot.end()] for name in used for dot in re.finditer(r"\.", name)}
    starts = ([name[: dot.end()] for dot in re.finditer(r"\.|$", name)] for name in left)
    counts = Counter(next(start for start in each if start not in in_use) for each in starts)
    return _shorten([f"{part}* ({count})" if part.endswith(".") else part for part, count in counts.items()])


def _shorten(names: list[str]) -> str:
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")
