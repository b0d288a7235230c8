"""The config of a resumed run: its stored config plus the user's explicit settings, never the current defaults.

`common/schema.py` marks which settings may change.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from equipart.common.precision import fastest_precision
from equipart.common.schema import SECTIONS, PrecisionName, defining_settings, mark_of, section_values
from equipart.common.targets import OWN_PACKAGES, resolve_target, top_level
from equipart.errors import InputError
from equipart.methods import Method
from equipart.models.backbones import check_stored_encoder
from equipart.models.tiny import TinyNet
from equipart.storage.files import write_json, write_text
from equipart.storage.ownership import is_own
from equipart.storage.records import (
    CONFIG_FILE,
    FORMAT_VERSION,
    UnusableRecord,
    flatten,
    has_checkpoint,
    put,
    read_record,
    read_summary,
)
from equipart.storage.trust import check_nested_targets, check_stored_target
from equipart.training.config.request import Request
from equipart.training.config.stored_reading import check_ranges_again, with_measured_ranges
from equipart.training.logging.sinks import Tracker
from equipart.training.stored_records import stored_config, stored_summary
from equipart_data import Crop, Source, load_folder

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


def fill_missing_keys(config: dict[str, Any]) -> dict[str, Any]:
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
    """Return the config to resume with. `find_differences` then finds where it contradicts the stored one."""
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


def find_differences(stored: dict[str, Any], config: dict[str, Any]) -> Differences:
    """The settings that change the result and differ between the two configs."""
    old = defining_settings(fill_missing_keys(stored))
    new = defining_settings(fill_missing_keys(with_measured_ranges(config, stored)))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def retuned(stored: dict[str, Any], request: Request) -> Differences:
    """The fixed settings in which a new run with the same data, method and encoder would differ from this one."""
    if not _same_identity(stored, request.config, ("data", "method", "encoder")):
        return {}
    return {
        key: (old, new)
        for key, (old, new) in find_differences(stored, request.config).items()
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


# A run that ended before its first checkpoint starts again from the settings that it stored.

REQUEST_FILE = ".request.json"  # stands in for `config.yaml` while the data is opened


class Attempt(NamedTuple):
    config: dict[str, Any]
    choices: dict[str, str | None]
    has_failed: bool = False


def earlier_attempt(run_dir: Path) -> Attempt | None:
    """What `run_dir` last stored of its settings, or None if no run was started or queued there."""
    if attempt := _recorded(run_dir / REQUEST_FILE):
        return attempt
    summary = read_summary(run_dir)
    path = run_dir / CONFIG_FILE
    if not (path.exists() and (summary or is_own(path))):
        return _recorded(run_dir / "job.json")  # of a sweep
    config = stored_config(run_dir).content
    if not _is_whole(config):
        raise InputError(f"{path} has lost settings; delete it, and type the whole command again")
    return Attempt(config, summary.get("choices", {}), summary.get("status") == "failed")


def restarted(run_dir: Path, request: Request) -> Attempt:
    """What to start from step 0 with: an earlier attempt's settings plus `request`, or else `request` alone.

    Nothing is lost yet, so any setting may change. A command that names its data is whole, and if it differs from the
    attempt or follows its failure, it replaces it.
    """
    new = Attempt(request.config, request.choices)
    earlier = earlier_attempt(run_dir)
    if earlier is None:
        return new
    config = resumed(earlier.config, earlier.choices, request)
    if "fit" in config:
        config["fit"]["keys"] = [key for key in config["fit"]["keys"] if key not in request.keys]
    is_same_recipe = makes_same_choices(earlier.config, earlier.choices, request)
    names_data = request.groups & {"data", "experiment"} or "data._target_" in request.keys
    is_other_data = request.config["data"].get("_target_") != config["data"].get("_target_")  # as Python may pass
    is_other = is_other_data or not is_same_recipe or bool(find_differences(earlier.config, config))
    if names_data and (is_other or earlier.has_failed):
        return new
    if not is_same_recipe:
        raise InputError(
            f"{run_dir} holds a run with other choices, which ended before its first checkpoint. "
            "Leave them out to start it again, or type the whole command, with data= or experiment="
        )
    if not any(key.startswith("data.value_range") for key in request.keys):
        check_ranges_again(config)  # No weights depend on them yet, and the images may have changed.
    return Attempt(config, earlier.choices)


@contextmanager
def request_kept(run_dir: Path, attempt: Attempt) -> Iterator[None]:
    """Store `attempt` at once, as opening the data may take minutes. An error leaves the folder as it was."""
    path = run_dir / REQUEST_FILE
    earlier = path.read_text(encoding="utf-8") if path.exists() else None
    write_json(path, {"version": FORMAT_VERSION, "config": attempt.config, "choices": attempt.choices})
    try:
        yield
    except Exception:
        if earlier is None:
            path.unlink(missing_ok=True)
        elif path.exists():
            write_text(path, earlier)
        raise


def _recorded(path: Path) -> Attempt | None:
    with suppress(UnusableRecord):
        record = read_record(path)
        if _is_whole(record.get("config")):
            return Attempt(record["config"], record.get("choices") or {})
    return None


def _is_whole(config: Any) -> bool:
    sections = ("data", "views", "encoder", "method")
    return isinstance(config, dict) and all(isinstance(config.get(name), dict) for name in sections)


# The config of a run with `init_from`: the earlier run's, plus the user's explicit settings.

_WHOLE_RECIPES = {"experiment", "preset"}
_NOT_INHERITED = ("run_dir", "init_from", "train.precision")


def inherited(request: Request) -> Request:
    """`request` with the settings of the run `init_from` in place of the defaults, if it names one."""
    config = request.config
    if config.get("init_from") is None:
        return request
    earlier = Path(config["init_from"])
    if not has_checkpoint(earlier):
        if config.get("run_dir") and has_checkpoint(Path(config["run_dir"])):
            return request  # It resumes from its own files.
        raise InputError(f"init_from: {earlier} is not a run with a checkpoint; for an encoder, use encoder.weights")
    if config.get("run_dir") and Path(config["run_dir"]).resolve() == earlier.resolve():
        raise InputError(f"init_from starts a new run, so run_dir must be another folder than {earlier}")

    choices = stored_summary(earlier).content.get("choices", {})
    other_groups = {group for group in request.groups if choices.get(group) != request.choices[group]}
    if other_groups & _WHOLE_RECIPES:
        return request

    merged = fill_missing_keys(stored_config(earlier).content)
    for group in other_groups | {"logger"}:
        merged[group] = copy.deepcopy(config[group])
    requested = flatten(config)
    for key in request.keys - requested.keys():  # deleted, as by ~views.small
        remove_key(merged, key)
    for key, value in requested.items():
        is_incidental = not mark_of(key).changes_result and key.split(".")[0] != "data"
        if key in request.keys or key in _NOT_INHERITED or mark_of(key).on_resume == "reset" or is_incidental:
            put(merged, key, value)
    if not any(key.startswith("data.value_range") for key in request.keys):
        check_ranges_again(merged)
    check_stored_config(merged, earlier, asked=config)
    asked_choices = {group: request.choices[group] for group in request.groups}
    return replace(request, config=merged, choices=choices | asked_choices)


# Checks the classes and functions that a stored config names, before anything imports or calls them.

_RETURN_TYPES = {"data": Source, "method": Method, "optim": Optimizer, "logger": Tracker}


def check_stored_config(config: dict[str, Any], run_dir: Path, asked: dict[str, Any] | None = None) -> None:
    """Check all of `config`, from `run_dir`, apart from the values that the user's own config `asked` has too."""
    for section, node in config.items():
        if not isinstance(node, dict):
            continue
        asked_node = (asked or {}).get(section) or {}
        stored = {key: value for key, value in node.items() if key not in asked_node or asked_node[key] != value}
        if section == "encoder":
            _check_encoder(stored, node, run_dir)
            continue
        if section in _RETURN_TYPES and stored.get("_target_") is not None:
            check_stored_target(stored.pop("_target_"), _RETURN_TYPES[section], run_dir)
        check_nested_targets(stored, run_dir)


def _check_encoder(stored: dict[str, Any], node: dict[str, Any], run_dir: Path) -> None:
    name = f"class:{node['_target_']}" if "_target_" in node else str(node.get("name"))
    # `weights` is read as plain tensors.
    options = {key: value for key, value in stored.items() if key not in ("_target_", "name", "weights")}
    if options or stored.keys() & {"_target_", "name"}:
        check_stored_encoder(name, options, run_dir)
