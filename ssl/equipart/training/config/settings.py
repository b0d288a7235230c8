"""A run's settings, typed and validated. `conf/config.yaml` holds the defaults and explains each key."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from equipart.common.passwords import map_texts
from equipart.common.schema import (
    SECTIONS,
    EvalSettings,
    FitSettings,
    OptimSettings,
    ParallelSettings,
    TrainSettings,
    section_values,
)
from equipart.common.targets import OWN_PACKAGES, resolve_target, top_level
from equipart.common.validation import Natural, Several, check_arguments, unknown_key
from equipart.errors import InputError
from equipart.methods import Method, Setup
from equipart.models import Encoder, build_encoder
from equipart.models.backbones import check_name, own_constructor
from equipart.storage.records import flatten, put
from equipart.training.config.merge import state_roles
from equipart.training.config.request import Request
from equipart.training.logging.sinks import Tracker
from equipart_data import Crop, DataError, Source
from equipart_data.augment.views import Augmentation
from equipart_data.sources.credentials import with_credentials

# Validates the `data`, `method`, `encoder` and `views` sections, and turns them into constructors and crops.


class Bound(partial[Any]):
    """A constructor with its arguments, and the section of the config that says so."""

    node: dict[str, Any]

    @classmethod
    def of(cls, target: Callable[..., Any], arguments: dict[str, Any], node: dict[str, Any]) -> "Bound":
        bound = cls(target, **arguments)
        bound.node = node
        return bound

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """A user's own code gets its URLs as they were typed, with the passwords that the settings leave out."""
        is_own = top_level(str(getattr(self.func, "__module__", None))) in OWN_PACKAGES
        bound = self.keywords if is_own else map_texts(with_credentials, self.keywords)
        return self.func(*arguments, **(bound | keywords))


def bind_target(node: dict[str, Any], key: str, supplied: Sequence[str] = ()) -> Bound:
    """Return the `_target_` of `node`, with the other keys validated and bound as arguments."""
    arguments = dict(node)
    path = arguments.pop("_target_", None)
    try:
        target = resolve_target(str(path))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{key}._target_: cannot import {path}: {error}") from error
    if not callable(target):
        raise InputError(f"{key}._target_={path} is neither a class nor a function")
    return Bound.of(target, check_arguments(target, arguments, f"{key}.", supplied=supplied), node)


def bind_optional(node: dict[str, Any], key: str) -> Bound | None:
    """Like `bind_target`, for a section whose `_target_` may be null."""
    if node.get("_target_") is not None:
        return bind_target(node, key)
    if arguments := sorted(node.keys() - {"_target_"}):
        raise InputError(f"{key}.{arguments[0]} needs {key}._target_")
    return None


def nest_optimizer_arguments(node: Any) -> Any:
    """With `optim._target_`, the keys that are not ours are its arguments. Move them under `arguments`."""
    if not isinstance(node, dict) or node.get("_target_") is None:
        return node
    own = {field.name for field in fields(OptimSettings)} - {"arguments"}
    arguments = {key: value for key, value in node.items() if key not in own}
    return {key: value for key, value in node.items() if key in own} | {"arguments": arguments}


def bind_encoder(node: dict[str, Any]) -> Bound:
    arguments = dict(node)
    if "_target_" in arguments:
        arguments["name"] = f"class:{arguments.pop('_target_')}"
    check_arguments(build_encoder, arguments, "encoder.", supplied=("size",))
    check_name(arguments["name"])
    if constructor := own_constructor(arguments["name"]):
        common = inspect.signature(build_encoder).parameters
        options = {key: value for key, value in arguments.items() if key not in common}
        check_arguments(constructor, options, "encoder.", supplied=("channels",))
    return Bound.of(build_encoder, arguments, node)


def build_crops(views: dict[str, Any]) -> list[Crop]:
    """Return the crops in use: global ones first, then by decreasing size."""
    views = copy.deepcopy(views)
    state_roles(views)
    crops = []
    for name, node in views.items():
        if not isinstance(node, dict):
            raise unknown_key(f"views.{name}", [f"views.{other}.{name}" for other in views if other != name])
        try:
            crops.append(Crop(**check_arguments(Crop, node, f"views.{name}.")))
        except DataError as error:
            raise InputError(f"views.{name}.{error}") from error
    crops = [crop for crop in crops if crop.count]
    crops.sort(key=lambda crop: (crop.role != "global", -crop.size))
    global_crops = [crop for crop in crops if crop.role == "global"]
    if sum(crop.count for crop in global_crops) < 2:
        raise InputError("views needs a count of at least 2 with the role global")
    sizes = {crop.size for crop in global_crops}
    if len(sizes) > 1:
        raise InputError(f"the global views must have one size, not {sorted(sizes)}; give the smaller role=local")
    return crops


COMPONENTS = ("data", "encoder", "method", "augment", "logger")  # the fields that are constructors


@dataclass(frozen=True)
class Settings:
    """The typed fields hold the values, and `config` and `request` follow them, also after `dataclasses.replace`.

    The exception is a constructor that was not made from a config: a config has no way to name it.
    """

    run_dir: str | None
    seed: Natural
    clusters: Several | None
    data: Callable[[], Source]
    views: list[Crop]  # global views first
    encoder: Callable[..., Encoder]  # takes size= and channels=
    method: Callable[[Encoder, Setup], Method]
    optim: OptimSettings
    train: TrainSettings
    eval: EvalSettings
    parallel: ParallelSettings
    config: dict[str, Any]  # all of the above as plain values, to store and to compare
    request: Request
    fit: FitSettings | None = None  # None once the settings have been fitted to the data
    augment: Callable[[], Augmentation] | None = None
    init_from: str | None = None
    logger: Callable[[], Tracker] | None = None

    def __post_init__(self) -> None:
        if self.parallel.shard and self.train.cuda_graphs:
            raise InputError("parallel.shard cannot be combined with train.cuda_graphs")
        if self.parallel.shard and self.optim._target_ is not None:
            raise InputError("parallel.shard needs a built-in optimiser, since optim._target_ may need whole weights")
        for name in ("run_dir", "init_from"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(Path(path).expanduser().absolute()))
        changes = self._changes()
        if not changes:
            return
        # A replaced value counts as typed: it is not fitted to the data, and a stored run must agree with it.
        keys = frozenset(flatten(changes))
        request = replace(self.request, config=_changed(self.request.config, changes), keys=self.request.keys | keys)
        object.__setattr__(self, "request", request)
        object.__setattr__(self, "config", _changed(self.config, changes))
        if self.fit is not None:
            object.__setattr__(self, "fit", replace(self.fit, keys=self.config["fit"]["keys"]))

    def _changes(self) -> dict[str, Any]:
        """The values that differ from those in `config`, by dotted key."""
        config = self.config
        changes: dict[str, Any] = {}
        for name in ("run_dir", "seed", "clusters", "init_from"):
            if getattr(self, name) != config.get(name):
                changes[name] = getattr(self, name)
        for name, section in SECTIONS.items():
            stated = section_values(section()) | config[name]
            for key, value in section_values(getattr(self, name)).items():
                if key not in stated or value != stated[key]:
                    changes[f"{name}.{key}"] = value
        for name in COMPONENTS:
            constructor = getattr(self, name)
            if isinstance(constructor, Bound) and constructor.node != config.get(name):
                changes[name] = constructor.node
        if self.views != build_crops(config["views"]):
            changes["views"] = {f"view_{number}": asdict(crop) for number, crop in enumerate(self.views)}
        return changes


def _changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A copy of `config` with the `changes`, which are then no longer to be fitted to the data."""
    config = copy.deepcopy(config)
    for key, value in changes.items():
        put(config, key, copy.deepcopy(value))
    if "fit" in config:
        to_fit = config["fit"]["keys"]
        config["fit"]["keys"] = [key for key in to_fit if key not in changes and key.split(".")[0] not in changes]
    return config
