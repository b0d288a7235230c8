"""The config of a resumed run: its stored config plus the user's explicit settings, never the current defaults.

`common/schema.py` marks which settings may change.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from equipart.common.precision import fastest_precision
from equipart.common.run_files import flatten, put
from equipart.common.schema import SECTIONS, PrecisionName, defining_settings, mark_of, section_values
from equipart.common.targets import OWN_PACKAGES, resolve_target, top_level
from equipart.models.tiny import TinyNet
from equipart.training.config.request import Request
from equipart.training.config.stored_reading import with_measured_ranges
from equipart_data import Crop, load_folder

Choices = Mapping[str, str | None]
Differences = dict[str, tuple[Any, Any]]  # dotted key -> (stored value, new value)

# If a run recorded no group choices, these sections identify each group's option. Retuned defaults do not affect that.
_IDENTIFYING_SECTIONS = {
    "data": ("data",),
    "method": ("method",),
    "encoder": ("encoder",),
    "optim": ("optim",),
    "views": ("views",),
    "augment": ("augment",),
    "preset": ("encoder", "views"),
    "experiment": ("data", "method", "encoder"),
}


def completed(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` with each missing key set to give the behaviour from before the key existed."""
    config = _with_top_level(config)
    for name, section in SECTIONS.items():
        if isinstance(config[name], dict):
            config[name] = section_values(section()) | config[name]
    for name in ("data", "method"):
        if isinstance(config.get(name), dict) and top_level(str(config[name].get("_target_"))) in OWN_PACKAGES:
            with suppress(ImportError, AttributeError, ValueError):  # `to_settings` reports a bad target.
                target = resolve_target(config[name]["_target_"])
                earlier = {"background": "white"} if target is load_folder else {}  # Its default has changed.
                config[name] = _defaults_of(target) | earlier | config[name]
    encoder = config.get("encoder")
    if isinstance(encoder, dict):
        defaults: dict[str, Any] = {"pretrained": False, "weights": None}
        if encoder.get("name") == "tiny" and "_target_" not in encoder:
            defaults |= _defaults_of(TinyNet)
        config["encoder"] = defaults | encoder
    views = config.get("views")
    if isinstance(views, dict):
        for name, crop in views.items():
            if isinstance(crop, dict):
                views[name] = asdict(Crop(size=1)) | crop
        state_roles(views)
    return config


def state_roles(views: dict[str, Any]) -> None:
    """Fill in missing roles in place. Global is the size of the views marked global or, if none is, the largest."""
    crops = [crop for crop in views.values() if isinstance(crop, dict) and isinstance(crop.get("size"), int)]
    used = [crop for crop in crops if crop.get("count", 1)]
    marked_global = [crop for crop in used if crop.get("role") == "global"]
    global_size = max((crop["size"] for crop in marked_global or used), default=None)
    for crop in crops:
        if crop.get("role") is None:
            crop["role"] = "global" if crop["size"] == global_size else "local"


def resumed(stored: dict[str, Any], choices: Choices, request: Request) -> dict[str, Any]:
    """Return the config to resume with. `differences` then finds where it contradicts the stored one."""
    if not makes_same_choices(stored, choices, request):
        return with_measured_ranges(_as_a_new_run(stored, request), stored)
    config = _with_top_level(stored)
    requested = flatten(request.config)
    names_logger = "logger" in request.groups or "logger._target_" in request.keys
    if names_logger and _identity(config, "logger") != requested.get("logger._target_"):
        config["logger"] = copy.deepcopy(request.config["logger"])  # The stored arguments are for another class.
    for key in request.keys - requested.keys():  # deleted, as by ~views.small
        remove_key(config, key)
    for key, value in requested.items():
        if key in ("train.precision", "train.shuffle") and value == "auto":
            continue  # Keep what the run resolved.
        if key in request.keys or mark_of(key).on_resume == "reset":
            put(config, key, value)
    return with_measured_ranges(config, stored)


def stored_precision(name: PrecisionName, device: torch.device) -> PrecisionName:
    """Resolve a stored precision. Runs that stored `auto` unresolved were trained in fp32 on a CPU."""
    if name != "auto":
        return name
    return "fp32" if device.type == "cpu" else fastest_precision(device)


def makes_same_choices(stored: dict[str, Any], choices: Choices, request: Request) -> bool:
    """Whether the explicit group choices of `request` match the stored run, which recorded `choices`."""
    for group in request.groups - {"logger"}:  # It does not change the result.
        if group in choices:
            if choices[group] != request.choices[group]:
                return False
        elif not _same_identity(stored, request.config, _IDENTIFYING_SECTIONS[group]):
            return False
    return True


def differences(stored: dict[str, Any], config: dict[str, Any]) -> Differences:
    """The settings that change the result and differ between the two configs."""
    old = defining_settings(completed(stored))
    new = defining_settings(completed(with_measured_ranges(config, stored)))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def retuned(stored: dict[str, Any], request: Request) -> Differences:
    """The fixed settings in which a new run with the same data, method and encoder would differ from this one."""
    if not _same_identity(stored, request.config, ("data", "method", "encoder")):
        return {}
    return {
        key: (old, new)
        for key, (old, new) in differences(stored, request.config).items()
        if mark_of(key).on_resume == "fixed" and new != "auto" and not key.startswith("fit.")
    }


def _with_top_level(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy with all top-level keys that `Settings` needs. Nested keys have their own defaults."""
    config = copy.deepcopy(config)
    config.setdefault("run_dir", None)
    config.setdefault("seed", 0)
    config.setdefault("clusters", None)
    config.setdefault("init_from", None)
    config.setdefault("augment", {"_target_": None})
    config.setdefault("logger", {"_target_": None})
    for name in SECTIONS:
        config.setdefault(name, {})
    return config


def _as_a_new_run(stored: dict[str, Any], request: Request) -> dict[str, Any]:
    """The config of a new run from `request`, with the stored values for the keys to be fitted to the data."""
    config = copy.deepcopy(request.config)
    values = flatten(stored)
    for key in config.pop("fit", {}).get("keys", []):
        if key in values:
            put(config, key, values[key])
    return config


def _same_identity(first: dict[str, Any], second: dict[str, Any], sections: Sequence[str]) -> bool:
    return all(_identity(first, section) == _identity(second, section) for section in sections)


def _identity(config: dict[str, Any], group: str) -> Any:
    """A section's target or name. For the views, their sizes and counts."""
    node = config.get(group)
    if not isinstance(node, dict):
        return node
    if group == "views":
        return {name: (crop.get("size"), crop.get("count")) for name, crop in node.items() if isinstance(crop, dict)}
    return node.get("_target_") or node.get("name")


def _defaults_of(target: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(target).parameters.values()
    return {each.name: each.default for each in parameters if isinstance(each.default, int | float | str | None)}


def remove_key(config: dict[str, Any], key: str) -> None:
    *parents, last = key.split(".")
    for name in parents:
        config = config.get(name, {})
    config.pop(last, None)
