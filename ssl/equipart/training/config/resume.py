"""A run is defined by what it stored, not by today's defaults.

To resume, start from the stored config and apply what the user asked for. `schema.py` marks what may change.
"""

import copy
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from equipart.devices import fastest_precision
from equipart.models.tiny import TinyNet
from equipart.run_files import flatten, put
from equipart.schema import SECTIONS, PrecisionName, defining_settings, mark_of
from equipart.training.request import Request
from equipart_data import Crop

Choices = Mapping[str, str | None]
Differences = dict[str, tuple[Any, Any]]  # dotted key -> its stored value, and the other

# What shows the choice of a group, in a run that recorded none. Retuning leaves these alone.
_TELLTALES = {
    "data": ("data",),
    "method": ("method",),
    "encoder": ("encoder",),
    "optim": ("optim",),
    "views": ("views",),
    "preset": ("encoder", "views"),
    "experiment": ("data", "method", "encoder"),
}


def completed(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of `config` in which each absent key has the value that gives the behaviour from before it existed."""
    config = _with_top_level(config)
    for name, section in SECTIONS.items():
        if isinstance(config[name], dict):
            config[name] = asdict(section()) | config[name]
    for name in ("data", "method"):
        if isinstance(config.get(name), dict) and str(config[name].get("_target_")).startswith("equipart"):
            with suppress(ImportError, AttributeError, ValueError):  # `to_settings` reports a bad target.
                config[name] = _defaults_of(pkgutil.resolve_name(config[name]["_target_"])) | config[name]
    if isinstance(encoder := config.get("encoder"), dict):
        defaults = _defaults_of(TinyNet) if encoder.get("name") == "tiny" and "_target_" not in encoder else {}
        config["encoder"] = {"pretrained": False, "weights": None} | defaults | encoder
    if isinstance(views := config.get("views"), dict):
        for name, crop in views.items():
            if isinstance(crop, dict):
                views[name] = asdict(Crop(size=1)) | crop
        state_roles(views)
    return config


def state_roles(views: dict[str, Any]) -> None:
    """A view without a role is global if it has the size of the global ones, or else the largest size."""
    crops = [crop for crop in views.values() if isinstance(crop, dict) and isinstance(crop.get("size"), int)]
    used = [crop for crop in crops if crop.get("count", 1)]
    stated = [crop for crop in used if crop.get("role") == "global"]
    size = max((crop["size"] for crop in stated or used), default=None)
    for crop in crops:
        if crop.get("role") is None:
            crop["role"] = "global" if crop["size"] == size else "local"


def resumed(stored: dict[str, Any], choices: Choices, request: Request) -> dict[str, Any]:
    """The config with which a stored run goes on. `differences` then shows what contradicts it."""
    if not makes_same_choices(stored, choices, request):
        return _as_a_new_run(stored, request)
    config, asked = _with_top_level(stored), flatten(request.config)
    for key in request.keys - asked.keys():  # as with ~views.small
        _remove(config, key)
    for key, value in asked.items():
        keeps_precision = key == "train.precision" and value == "auto"
        if (key in request.keys or mark_of(key).on_resume == "reset") and not keeps_precision:
            put(config, key, value)
    return config


def stored_precision(name: PrecisionName, device: torch.device) -> PrecisionName:
    """A run that stored `auto`, and not what it resolved to, was trained in fp32 if on a CPU."""
    if name != "auto":
        return name
    return "fp32" if device.type == "cpu" else fastest_precision(device)


def makes_same_choices(stored: dict[str, Any], choices: Choices, request: Request) -> bool:
    """Whether each group that `request` chooses is the stored run's. `choices` are those that the run recorded."""
    for group in request.groups:
        if group in choices:
            if choices[group] != request.choices[group]:
                return False
        elif any(_identity(stored, part) != _identity(request.config, part) for part in _TELLTALES[group]):
            return False
    return True


def differences(stored: dict[str, Any], config: dict[str, Any]) -> Differences:
    """The settings that change the result, and differ."""
    was, now = (defining_settings(completed(each)) for each in (stored, config))
    return {key: (was.get(key), now.get(key)) for key in was | now if was.get(key) != now.get(key)}


def retuned(stored: dict[str, Any], request: Request) -> Differences:
    """The fixed settings that a new run of the same data, method and encoder would get otherwise today."""
    if any(_identity(stored, group) != _identity(request.config, group) for group in ("data", "method", "encoder")):
        return {}
    return {
        key: (was, now)
        for key, (was, now) in differences(stored, request.config).items()
        if mark_of(key).on_resume == "fixed" and now != "auto" and not key.startswith("fit.")
    }


def _with_top_level(config: dict[str, Any]) -> dict[str, Any]:
    """A copy that `Settings` can be built from, since the keys further down have their own defaults."""
    absent: dict[str, Any] = {"run_dir": None, "seed": 0, "clusters": None} | {name: {} for name in SECTIONS}
    return copy.deepcopy(config | {key: value for key, value in absent.items() if key not in config})


def _as_a_new_run(stored: dict[str, Any], request: Request) -> dict[str, Any]:
    """What `request` would start. Whatever it would fit to the data is taken as stored."""
    config, values = copy.deepcopy(request.config), flatten(stored)
    for key in config.pop("fit", {}).get("keys", []):
        if key in values:
            put(config, key, values[key])
    return config


def _identity(config: dict[str, Any], group: str) -> Any:
    node = config.get(group)
    if not isinstance(node, dict):
        return node
    if group == "views":
        return {name: (crop.get("size"), crop.get("count")) for name, crop in node.items() if isinstance(crop, dict)}
    return node.get("_target_") or node.get("name")


def _defaults_of(target: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(target).parameters.values()
    return {each.name: each.default for each in parameters if isinstance(each.default, int | float | str | None)}


def _remove(config: dict[str, Any], key: str) -> None:
    *parents, last = key.split(".")
    for name in parents:
        config = config.get(name, {})
    config.pop(last, None)
