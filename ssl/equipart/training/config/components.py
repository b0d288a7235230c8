"""Validates the `data`, `method`, `encoder` and `views` sections, and turns them into constructors and crops."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from equipart.common.passwords import map_texts
from equipart.common.schema import OptimSettings
from equipart.common.targets import OWN_PACKAGES, resolve_target, top_level
from equipart.common.validation import check_arguments, unknown_key
from equipart.errors import InputError
from equipart.models import build_encoder
from equipart.models.backbones import check_name, own_constructor
from equipart.training.config.resume import state_roles
from equipart_data import Crop, DataError
from equipart_data.sources.credentials import with_credentials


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
