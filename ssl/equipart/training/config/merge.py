"""Joins what a run stored with what the user asks for.

The rule: a setting keeps its stored value unless the user asks for another, or its mark in `common/schema.py` is not
among those that the case keeps. Today's defaults never replace a stored value. `merge` applies the rule in all cases:

- A run with a checkpoint resumes. `check_against_run` refuses a change to a fixed setting, except more epochs for a
  finished run.
- A run without one starts again, and any setting may change.
- `init_from` starts a new run from the settings of another.
- A sweep's job takes the settings of the run that it repeats, or adds a seed to.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from equipart.common.console import say
from equipart.common.nested import ABSENT, flatten, lookup, put, remove
from equipart.common.schema import (
    ADJUSTABLE,
    FIXED,
    INCIDENTAL,
    RANK_LAYOUT,
    SECTIONS,
    Mark,
    defining_settings,
    mark_of,
    section_values,
)
from equipart.common.targets import OWN_PACKAGES, resolve_target, top_level
from equipart.errors import InputError
from equipart.models.tiny import TinyNet
from equipart.storage.records import has_checkpoint
from equipart.training.config.request import Choices, Config, Differences, Request
from equipart.training.config.settings import fill_view_roles
from equipart.training.config.stored import StoredRun, check_stored_names, read_stored_run
from equipart_data import Crop
from equipart_data.decoding.levels import EARLIER, mark_as_earlier

ARRAY_LOADER = "equipart_data.load_arrays"

# The marks whose settings keep their stored values, unless the user asks for others.
_KEPT_BY_THE_SAME_RUN = (FIXED, ADJUSTABLE, INCIDENTAL)
_KEPT_BY_INIT_FROM = (FIXED, ADJUSTABLE)
_KEPT_IN_A_SWEEP = (FIXED, ADJUSTABLE, RANK_LAYOUT)

# The sections that tell a group's option where none was recorded, for the groups that are no section themselves.
_SECTIONS_OF_GROUP = {"preset": ("encoder", "views"), "experiment": ("data", "method", "encoder")}
_MAX_LISTED = 5


def merge(stored: StoredRun, request: Request, keep: Collection[Mark], new_sections: Iterable[str] = ()) -> Config:
    """The stored config, with the values of `request` for what it asks for and for all marks outside `keep`.

    `new_sections` come whole from `request`. Each class or function that is left of the stored ones has been checked.
    """
    config = _copy_with_top_level(stored.config)
    renewed = [key for key in flatten(request.config) if mark_of(key) not in keep]
    for key in [*new_sections, *sorted(request.keys), *renewed]:
        value = lookup(request.config, key, ABSENT)
        if value is ABSENT:
            remove(config, key)
        else:
            put(config, key, copy.deepcopy(value))
    check_stored_names(config, stored.folder, asked=request.config)
    return config


def merge_with_run(request: Request, run_dir: Path) -> Request:
    """What to resume `run_dir` with, or to start it again with. `request` itself for a new run."""
    stored = read_stored_run(run_dir)
    return request if stored is None else _continue_run(stored, request)


def check_against_run(request: Request, run_dir: Path) -> tuple[Request, Differences]:
    """Refuse a `request` that contradicts the run in `run_dir`. Return what to run, and the settings that change.

    Call it under the folder's lock. It repeats `merge_with_run`, which changes nothing unless the folder has changed.
    """
    stored = read_stored_run(run_dir)
    if stored is None:
        return request, {}
    merged = _continue_run(stored, request)
    changes = find_differences(stored.config, merged.config) if stored.has_progress else {}
    refused = {key: values for key, values in changes.items() if mark_of(key) == FIXED}
    longer = ""
    if "train.epochs" in request.keys and is_longer(*refused.get("train.epochs", (0, 0))):
        if stored.is_done:
            del refused["train.epochs"]
        else:
            longer = ". Once it is finished, a larger train.epochs extends it"
    if refused:
        raise InputError(
            f"{run_dir} holds a run with other settings: {list_changes(refused, '{} was {} and is now {}')}. "
            f"Repeat its settings to resume it, or use a new run_dir{longer}"
        )
    if merged.retuned:
        retuned = list_changes(merged.retuned, "{} is {}, where a new run would get {}")
        say(f"the run keeps its stored settings: {retuned}")
    return merged, changes


def is_longer(was: Any, now: Any) -> bool:
    """For two values of `train.epochs`. A stored one may have been edited into anything."""
    return isinstance(was, int) and isinstance(now, int) and now > was


def _continue_run(stored: StoredRun, request: Request) -> Request:
    has_same_choices = makes_same_choices(stored.config, stored.choices, request)
    if stored.has_progress:
        return _resume(stored, request) if has_same_choices else _as_new_run(stored, request)

    # Nothing is lost yet. A command that names its data is whole, and replaces an attempt that failed or differs.
    is_whole_command = bool(request.groups & {"data", "experiment"}) or "data._target_" in request.keys
    if not has_same_choices and not is_whole_command:
        raise InputError(
            f"{stored.folder} holds a run with other choices, which ended before its first checkpoint. "
            "Leave them out to start it again, or type the whole command, with data= or experiment="
        )
    if is_whole_command and (stored.has_failed or not has_same_choices):
        return request
    merged = _resume(stored, request)
    if "fit" in merged.config:
        merged.config["fit"]["keys"] = [key for key in merged.config["fit"]["keys"] if key not in request.keys]
    is_same = _has_same_parts(merged.config, request.config, ["data"])  # Data from Python is named by no key.
    if is_whole_command and (not is_same or find_differences(stored.config, merged.config)):
        return request
    _measure_ranges_again(merged.config, request)
    return merged


def _resume(stored: StoredRun, request: Request) -> Request:
    names_logger = "logger" in request.groups or "logger._target_" in request.keys
    is_other_logger = names_logger and not _has_same_parts(stored.config, request.config, ["logger"])
    config = merge(stored, request, _KEPT_BY_THE_SAME_RUN, ["logger"] if is_other_logger else [])
    _keep_resolved_values(config, stored.config)
    retuned = request.retuned or _find_retuned(config, request.config)
    return replace(request, config=config, choices=stored.choices, retuned=retuned)


def _as_new_run(stored: StoredRun, request: Request) -> Request:
    """Other choices ask for all that they give, apart from what the run has resolved. That may still be the same."""
    config = copy.deepcopy(request.config)
    for key in config.pop("fit", {}).get("keys", []):
        put(config, key, lookup(stored.config, key, lookup(config, key)))
    _keep_resolved_values(config, stored.config)
    return replace(request, config=config)


def merge_with_init_from(request: Request) -> Request:
    """`request` with the settings of the run `init_from` in place of the defaults, if it names one.

    A group for which the user has chosen another option comes whole from that option.
    """
    stored = _read_init_from(request.config)
    if stored is None:
        return request
    chosen = {group: request.choices[group] for group in request.groups}
    other_groups = [group for group, option in chosen.items() if stored.choices.get(group) != option]
    if "experiment" in other_groups or "preset" in other_groups:  # Each is a whole recipe.
        return request
    asked = replace(request, config=copy.deepcopy(request.config))
    if "data" not in other_groups and "data.cache" not in request.keys:
        remove(asked.config, "data.cache")  # Unlike the other settings for speed, it stays with the images.
    config = merge(stored, asked, _KEPT_BY_INIT_FROM, [*other_groups, "logger", "init_from", "train.precision"])
    _measure_ranges_again(config, request)
    return replace(request, config=config, choices=stored.choices | chosen)


def _read_init_from(config: Config) -> StoredRun | None:
    if config.get("init_from") is None:
        return None
    earlier = Path(config["init_from"])
    run_dir = Path(config["run_dir"]) if config.get("run_dir") else None
    stored = read_stored_run(earlier) if has_checkpoint(earlier) else None
    if stored is None:
        if run_dir and has_checkpoint(run_dir):
            return None  # The new run has begun, and resumes from its own files.
        raise InputError(f"init_from: {earlier} is not a run with a checkpoint; for an encoder, use encoder.weights")
    if run_dir and run_dir.resolve() == earlier.resolve():
        raise InputError(f"init_from starts a new run, so run_dir must be another folder than {earlier}")
    return replace(stored, config=fill_missing_keys(stored.config))


def inherit_settings(stored: Config, config: Config, run_dir: Path) -> Config:
    """For a sweep: the `stored` config of `run_dir`, with the seed of `config` and its settings for speed and logs."""
    return merge(StoredRun(run_dir, stored, {}), Request(config), _KEPT_IN_A_SWEEP, ["seed", "logger"])


def is_to_be_measured(value_range: Any) -> bool:
    """Whether a `data.value_range` is still to be resolved from the images."""
    return value_range == "source" or (isinstance(value_range, dict) and EARLIER in value_range)


def _keep_resolved_values(config: Config, stored: Config) -> None:
    """Where `config` leaves a value to the hardware or the data, give it the one that the stored run has resolved."""
    for key in ("train.precision", "train.shuffle"):
        if lookup(config, key) == "auto":
            put(config, key, lookup(stored, key, "auto"))
    # An absent range is `source` for arrays, and a stored None is the range of their type.
    are_arrays = lookup(config, "data._target_") == ARRAY_LOADER
    stored_range = lookup(stored, "data.value_range", "source")
    is_resolved = (isinstance(stored_range, dict) and stored_range) or (are_arrays and stored_range is None)
    if is_resolved and is_to_be_measured(lookup(config, "data.value_range", "source" if are_arrays else None)):
        put(config, "data.value_range", stored_range)


def _measure_ranges_again(config: Config, request: Request) -> None:
    """For a run from step 0, whose images may not fit the ranges that an earlier one has measured."""
    data = config["data"]
    if any(key.startswith("data.value_range") for key in request.keys):
        return
    if data.get("value_range") is not None:
        data["value_range"] = mark_as_earlier(data["value_range"])
    elif data.get("_target_") == ARRAY_LOADER:
        data["value_range"] = "source"


def makes_same_choices(stored: Config, choices: Choices, request: Request) -> bool:
    """Whether the groups that `request` asks for are those of the stored run, which recorded `choices`."""
    for group in request.groups - {"logger"}:  # It does not change the result.
        if group in choices:
            if choices[group] != request.choices.get(group):
                return False
        elif not _has_same_parts(stored, request.config, _SECTIONS_OF_GROUP.get(group, [group])):
            return False
    return True


def find_differences(stored: Config, config: Config) -> Differences:
    """The settings that change the result and differ between the two configs."""
    config = copy.deepcopy(config)
    _keep_resolved_values(config, stored)
    old = defining_settings(fill_missing_keys(stored))
    new = defining_settings(fill_missing_keys(config))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def list_changes(changes: Differences, template: str) -> str:
    """One line for a message. `template` takes a key, its stored value and its new one."""
    items = [template.format(key, *values) for key, values in changes.items()]
    if len(items) > _MAX_LISTED:
        items = [*items[:_MAX_LISTED], f"and {len(items) - _MAX_LISTED} more"]
    return "; ".join(items)


def _find_retuned(stored: Config, new_run: Config) -> Differences:
    """The fixed settings in which a new run with the same data, method and encoder would differ."""
    if not _has_same_parts(stored, new_run, ("data", "method", "encoder")):
        return {}
    return {
        key: (old, new)
        for key, (old, new) in find_differences(stored, new_run).items()
        if mark_of(key) == FIXED and new != "auto" and not key.startswith("fit.")
    }


def _has_same_parts(first: Config, second: Config, sections: Iterable[str]) -> bool:
    return all(_identity(first, section) == _identity(second, section) for section in sections)


def _identity(config: Config, section: str) -> Any:
    """A section's target or name, which retuned defaults do not affect. For the views, their sizes and counts."""
    node = config.get(section)
    if not isinstance(node, dict):
        return node
    if section == "views":
        return {name: (crop.get("size"), crop.get("count")) for name, crop in node.items() if isinstance(crop, dict)}
    return node.get("_target_") or node.get("name")


def fill_missing_keys(config: Config) -> Config:
    """A copy of `config` in which each missing key has its default in the code, which never changes."""
    config = _copy_with_top_level(config)
    defaults = {name: section_values(section()) for name, section in SECTIONS.items()}
    for name in ("data", "method"):
        target = str(lookup(config, f"{name}._target_"))
        if top_level(target) in OWN_PACKAGES:  # Any other name must be checked before it is imported.
            with suppress(ImportError, AttributeError, TypeError, ValueError):  # Building the settings reports it.
                defaults[name] = _defaults_of(resolve_target(target))
    defaults["encoder"] = {"pretrained": False, "weights": None}
    if _identity(config, "encoder") == "tiny":
        defaults["encoder"] |= _defaults_of(TinyNet)
    views = config["views"] if isinstance(config.get("views"), dict) else {}
    defaults |= {f"views.{name}": asdict(Crop(size=1)) for name in views}
    for key, values in defaults.items():
        if isinstance(section := lookup(config, key, {}), dict):
            put(config, key, values | section)
    fill_view_roles(views)
    return config


def _copy_with_top_level(config: Config) -> Config:
    """The keys inside a section have their defaults in its class or function, and these have none there."""
    config = copy.deepcopy(config)
    for name in SECTIONS:
        config.setdefault(name, {})
    config.setdefault("seed", 0)
    config.setdefault("clusters", None)
    return config


def _defaults_of(target: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(target).parameters.values()
    return {each.name: each.default for each in parameters if isinstance(each.default, int | float | str | None)}
