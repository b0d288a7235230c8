"""A run's settings, typed and validated. `conf/config.yaml` holds the defaults and explains each key."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from equipart.common.nested import map_texts, put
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
from equipart.training.config.limits import check_limits
from equipart.training.config.request import Config, Request
from equipart.training.logging.sinks import Tracker
from equipart.training.optim.custom import bind_optimizer
from equipart_data import Crop, DataError, Source
from equipart_data.augment.views import Augmentation
from equipart_data.sources.locations import with_credentials

COMPONENTS = ("data", "encoder", "method", "augment", "logger")  # the fields that are constructors


@dataclass(frozen=True)
class Settings:
    """A typed view of `request.config`. A value that `dataclasses.replace` changes is written back to that config.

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
    request: Request
    config: Config = field(init=False)  # `request.config`: all of the above as plain values, to store and to compare
    fit: FitSettings | None = None  # None once the settings have been fitted to the data
    augment: Callable[[], Augmentation] | None = None
    init_from: str | None = None
    logger: Callable[[], Tracker] | None = None

    @classmethod
    def from_request(cls, request: Request) -> Self:
        """Validate all that needs neither the data nor the model. Stored names must have been checked."""
        config = request.config
        check_limits(config)
        builders: dict[str, Callable[[Any], Any]] = {
            "data": partial(bind_target, key="data"),
            "views": build_crops,
            "encoder": bind_encoder,
            "method": partial(bind_target, key="method", supplied=("encoder", "setup")),
            "augment": partial(_bind_optional, key="augment"),
            "logger": partial(_bind_optional, key="logger"),
            "optim": _nest_optimizer_arguments,
            "fit": lambda node: FitSettings(**check_arguments(FitSettings, node, "fit.")),
        }
        check_sections(config)
        values = config | {name: build(config[name]) for name, build in builders.items() if name in config}
        settings = cls(**check_arguments(cls, values, "", supplied=("request",)), request=request)
        needed = getattr(values["method"].func, "min_global_views", Method.min_global_views)
        if sum(crop.count for crop in settings.views if crop.role == "global") < needed:
            raise InputError(f"views needs a count of at least {needed} with the role global")
        if settings.optim._target_ is not None:
            bind_optimizer(settings.optim)
        return settings

    def with_request(self, request: Request) -> Self:
        """The settings that `request` gives, with those constructors of these that no config can name."""
        if request == self.request:
            return self
        constructors = {name: getattr(self, name) for name in COMPONENTS}
        unnamed = {name: each for name, each in constructors.items() if not isinstance(each, Bound | None)}
        settings = self.from_request(request)
        return replace(settings, **unnamed) if unnamed else settings

    def __post_init__(self) -> None:
        if self.parallel.shard and self.train.cuda_graphs:
            raise InputError("parallel.shard cannot be combined with train.cuda_graphs")
        if self.parallel.shard and self.optim._target_ is not None:
            raise InputError("parallel.shard needs a built-in optimiser, since optim._target_ may need whole weights")
        set_field = partial(object.__setattr__, self)
        for name in ("run_dir", "init_from"):
            if (path := getattr(self, name)) is not None:
                set_field(name, str(Path(path).expanduser().absolute()))
        if replaced := self._find_replaced_values():
            # They count as asked for: they are not fitted to the data, and a stored run must agree with them.
            config = copy.deepcopy(self.request.config)
            for key, value in replaced.items():
                put(config, key, copy.deepcopy(value))
            if self.fit is not None:
                to_fit = [key for key in self.fit.keys if replaced.keys().isdisjoint({key, key.partition(".")[0]})]
                config["fit"]["keys"] = to_fit
                set_field("fit", replace(self.fit, keys=to_fit))
            set_field(
                "request", Request(config, self.request.keys.union(replaced), self.request.groups, self.request.choices)
            )
        set_field("config", self.request.config)

    def _find_replaced_values(self) -> dict[str, Any]:
        """The fields' values that differ from those in the config, by dotted key."""
        config = self.request.config
        plain = {name: getattr(self, name) for name in ("run_dir", "seed", "clusters", "init_from")}
        plain |= {name: part.node for name in COMPONENTS if isinstance(part := getattr(self, name), Bound)}
        replaced = {name: value for name, value in plain.items() if value != config.get(name)}
        for name, section in SECTIONS.items():
            stated = section_values(section()) | config[name]
            for key, value in section_values(getattr(self, name)).items():
                if key not in stated or value != stated[key]:
                    replaced[f"{name}.{key}"] = value
        if self.views != build_crops(config["views"]):
            replaced["views"] = {f"view_{number}": asdict(crop) for number, crop in enumerate(self.views)}
        return replaced


def check_sections(config: Config) -> None:
    for name in ("views", *COMPONENTS):
        if not isinstance(config.get(name, {}), dict):
            raise InputError(f"{name} is a group of settings, and cannot be {config[name]!r}")


class Bound(partial[Any]):
    """A constructor with its arguments, and the section of the config that says so."""

    node: Config

    @classmethod
    def of(cls, target: Callable[..., Any], arguments: dict[str, Any], node: Config) -> Self:
        bound = cls(target, **arguments)
        bound.node = node
        return bound

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """A user's own code gets its URLs as they were typed, with the passwords that the settings leave out."""
        is_ours = top_level(str(getattr(self.func, "__module__", None))) in OWN_PACKAGES
        bound = self.keywords if is_ours else map_texts(with_credentials, self.keywords)
        return self.func(*arguments, **(bound | keywords))


def bind_target(node: Config, key: str, supplied: Sequence[str] = ()) -> Bound:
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


def _bind_optional(node: Config, key: str) -> Bound | None:
    """Like `bind_target`, for a section whose `_target_` may be null."""
    if node.get("_target_") is not None:
        return bind_target(node, key)
    if arguments := sorted(node.keys() - {"_target_"}):
        raise InputError(f"{key}.{arguments[0]} needs {key}._target_")
    return None


def bind_encoder(node: Config) -> Bound:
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


def _nest_optimizer_arguments(node: Any) -> Any:
    """With `optim._target_`, the keys that are not ours are its arguments. Move them under `arguments`."""
    if not isinstance(node, dict) or node.get("_target_") is None:
        return node
    ours = {each.name for each in fields(OptimSettings)} - {"arguments"}
    arguments = {key: value for key, value in node.items() if key not in ours}
    return {key: value for key, value in node.items() if key in ours} | {"arguments": arguments}


def build_crops(views: Config) -> list[Crop]:
    """Return the crops in use: global ones first, then by decreasing size."""
    views = copy.deepcopy(views)
    fill_view_roles(views)
    crops = []
    for name, node in views.items():
        if not isinstance(node, dict):
            if name not in {each.name for each in fields(Crop)}:
                raise InputError(f"views.{name} is a group of settings, and cannot be {node!r}")
            raise unknown_key(f"views.{name}", [f"views.{other}.{name}" for other in views if other != name])
        try:
            crops.append(Crop(**check_arguments(Crop, node, f"views.{name}.")))
        except DataError as error:
            raise InputError(f"views.{name}.{error}") from error
    crops = [crop for crop in crops if crop.count]
    crops.sort(key=lambda crop: (crop.role != "global", -crop.size))
    global_crops = [crop for crop in crops if crop.role == "global"]
    sizes = {crop.size for crop in global_crops}
    if len(sizes) > 1:
        raise InputError(f"the global views must have one size, not {sorted(sizes)}; give the smaller role=local")
    return crops


def fill_view_roles(views: Config) -> None:
    """Fill in missing roles in place. Global is the size of the views marked global or, if none is, the largest."""
    crops = [crop for crop in views.values() if isinstance(crop, dict) and isinstance(crop.get("size"), int)]
    used = [crop for crop in crops if crop.get("count", 1)]
    marked_global = [crop for crop in used if crop.get("role") == "global"]
    global_size = max((crop["size"] for crop in marked_global or used), default=None)
    for crop in crops:
        if crop.get("role") is None:
            crop["role"] = "global" if crop["size"] == global_size else "local"
