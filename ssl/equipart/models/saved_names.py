"""Between the names that transformers gives tensors in memory, which change with its version, and those that it saves.

The functions take any module, and leave alone whatever is not part of one of the library's models.
"""

import copy
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from equipart.storage.tensor_file import under_prefix, with_prefix

State = Mapping[str, Tensor]

# A plain state dict has the names in memory of whichever version made it, and version 4 cannot know those of 5.
# After these replacements, in order, a tensor has the same name in both.
_SPELLINGS = {
    r"^encoder\.(patch_embeddings|layer_norm)\.(\d+)\.": r"stages.\2.\1.",
    r"^encoder\.block\.(\d+)\.": r"stages.\1.blocks.",
    r"\.attention\.output\.dense\.": ".o_proj.",
    r"\.(intermediate\.dense|mlp\.dense1)\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.dense2)\.": ".mlp.fc2.",
    r"\.(?=(q|k|v))(query|key|value)\.": r".\1_proj.",
    r"\.weights_in\.": ".gate_proj.",
    r"\.weights_out\.": ".down_proj.",
    r"\.layer_norm_1\.": ".layernorm_before.",
    r"\.layer_norm_2\.": ".layernorm_after.",
    r"^shared_position_bias\.": "",
    r"\blayer\.": "layers.",
    r"\b(vision_model|model|encoder|attention|self|interpolation|relative_position_bias|sequence_reduction|sr)\.": "",
}
_BOOKKEEPING = re.compile(r"_.*|architectures|dtype|torch_dtype|id2label|label2id|out_features|out_indices|stage_names")


def to_saved_names(module: nn.Module, state: State, prefixes: Iterable[str] = ("",)) -> dict[str, Tensor]:
    """`state` as it is to be stored. Under each of `prefixes`, it has tensors that are named as those of `module`."""
    return _convert(module, state, prefixes, _rename_for_saving)


def from_saved_names(module: nn.Module, state: State, prefixes: Iterable[str] = ("",)) -> dict[str, Tensor]:
    """The inverse of `to_saved_names`, for what any version stored. What fits nowhere keeps its name."""
    return _convert(module, state, prefixes, _rename_for_loading)


def loadable_state(module: nn.Module, state: State) -> dict[str, Tensor]:
    """A stored state dict, for `module.load_state_dict`."""
    tables: dict[str, Tensor] = {}  # Of indices, which follow from the config, and which only some versions store.
    for path, model in _find_library_models(module):
        tables |= {path + name: each for name, each in model.state_dict().items() if not each.is_floating_point()}
    return tables | from_saved_names(module, state)


def own_settings(config: Any) -> dict[str, Any]:
    """Where `config` departs from its class's defaults. Its other keys come and go with the library's version."""
    own, defaults = json.loads(json.dumps([config.to_dict(), type(config)().to_dict()], default=str))
    changed = {key: own[key] for key in defaults if own.get(key, defaults[key]) != defaults[key]}
    return {key: value for key, value in changed.items() if not _BOOKKEEPING.fullmatch(key)}


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Keeps `from_pretrained` from printing. Its caller judges the missing tensors itself."""
    logging = sys.modules["transformers"].logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _convert(
    module: nn.Module, state: State, prefixes: Iterable[str], convert: Callable[[Any, State], State]
) -> dict[str, Tensor]:
    state = dict(state)
    for path, model in _find_library_models(module):
        for prefix in prefixes:
            if own := under_prefix(prefix + path, state):
                state = {name: tensor for name, tensor in state.items() if not name.startswith(prefix + path)}
                state |= with_prefix(prefix + path, convert(model, own))
    return state


def _find_library_models(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost ones, each with the start of its tensors' names."""
    if _library_class(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _find_library_models(child, f"{path}{name}.")


def _library_class(module: nn.Module) -> Any:
    """FSDP puts a subclass in its place."""
    classes = (each for each in type(module).__mro__ if each.__module__.startswith("transformers.models."))
    return next((each for each in classes if hasattr(each, "from_pretrained")), None)


def _rename_for_saving(model: Any, state: State) -> State:
    """What `save_pretrained` does before it writes. Version 4 saves the names that it has in memory."""
    revert = getattr(sys.modules["transformers.modeling_utils"], "revert_weight_conversion", None)
    if revert is None:
        return state
    with torch.device("meta"):  # A new model, since a loaded one would repeat the names of its own file.
        new = _library_class(model)(copy.deepcopy(model.config))
    shapes = model.state_dict()
    known = {name: tensor for name, tensor in state.items() if name in shapes}
    others = {name: tensor for name, tensor in state.items() if name not in shapes}
    return others | _convert_tensors_or_counts(shapes, known, lambda tensors: revert(new, tensors))


def _rename_for_loading(model: Any, state: State) -> State:
    own = {name: torch.empty(tensor.shape, device="meta") for name, tensor in model.state_dict().items()}
    if state.keys() <= own.keys():
        return state
    saved = _rename_for_saving(model, own)
    state = _respell(state, saved)
    renamed = {name: tensor for name, tensor in state.items() if name in saved and name not in own}
    fitting = {name: each for name, each in renamed.items() if each.ndim == 0 or each.shape == saved[name].shape}
    others = {
        name: tensor
        for name, tensor in state.items()
        if name not in fitting and (name in own or tensor.is_floating_point())  # Another version's table is dropped.
    }
    # Most are only renamed. The library would build a whole network for those, and need all their values at once.
    own_names = {id(tensor): name for name, tensor in own.items()}
    others |= {own_names[id(saved[name])]: fitting.pop(name) for name in list(fitting) if id(saved[name]) in own_names}
    return others | _convert_tensors_or_counts(saved, fitting, lambda tensors: _load_with_library(model, tensors))


def _load_with_library(model: Any, state: State) -> State:
    with quiet_loading(), torch.random.fork_rng(devices=[]):  # It draws the tensors that it is not given.
        loaded, report = _library_class(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict={name: tensor.contiguous() for name, tensor in state.items()},  # read here, not in its threads
            dtype=next(iter(state.values())).dtype,
            output_loading_info=True,
        )
    return {name: tensor for name, tensor in loaded.state_dict().items() if name not in report["missing_keys"]}


def _convert_tensors_or_counts(like: State, state: State, convert: Callable[[State], State]) -> dict[str, Tensor]:
    """`convert` splits and joins tensors, so an optimiser's step counts go through it in their parameters' shapes."""
    if not state:
        return {}
    if any(tensor.ndim for tensor in state.values()):
        return dict(convert(state))
    converted = convert({name: count.expand(like[name].shape) for name, count in state.items()})
    return {name: counts[(0,) * counts.ndim].clone() for name, counts in converted.items()}


def _respell(state: State, saved: State) -> dict[str, Tensor]:
    """`state`, with the names of `saved` for those that are only spelt otherwise."""
    wanted = {unify_name(name): name for name in saved if name not in state}
    respelt = {name if name in saved else wanted.get(unify_name(name), name): each for name, each in state.items()}
    for name in [name for name in respelt if ".weights_in." in name]:  # DINOv2's SwiGLU, which version 5 splits
        if (half := respelt.pop(name.replace("weights_in", "up_proj"), None)) is not None and half.ndim:
            respelt[name] = torch.cat([respelt[name], half])
    return respelt


def unify_name(name: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
