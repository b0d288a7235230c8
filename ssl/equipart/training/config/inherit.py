"""The config of a run with `init_from`: the earlier run's, plus the user's explicit settings."""

import copy
from dataclasses import replace
from pathlib import Path

from equipart.common.run_files import flatten, has_checkpoint, put
from equipart.common.schema import mark_of
from equipart.errors import InputError
from equipart.training.config.request import Request
from equipart.training.config.resume import completed, remove_key
from equipart.training.config.stored_names import check_stored_config
from equipart.training.config.stored_reading import check_ranges_again
from equipart.training.stored_records import stored_config, stored_summary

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

    merged = completed(stored_config(earlier).content)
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
