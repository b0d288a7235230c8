"""Expands overrides in Hydra's sweep grammar into each run's overrides. The only sweep module that imports Hydra."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override
from omegaconf import OmegaConf

from equipart.common.console import warn
from equipart.common.validation import check_arguments, check_limit
from equipart.errors import InputError
from equipart.launch.sweep.slurm import Profile
from equipart.training.config.compose import plain_errors
from equipart.training.config.overrides import as_typed
from equipart.training.config.request import CONFIG_DIR, read_yaml, search_path_override

_MAX_RUNS = 10_000
_MAX_REPEATED_DRAWS = 20_000  # in a row; values are rounded, so even an interval runs out of new ones

Axis = list[str] | IntervalSweep  # the values of one key, in Hydra's grammar


@dataclass(frozen=True)
class Grid:
    runs: list[dict[str, str]]  # each run's overrides, as key -> value
    swept: list[str]  # the keys that were given several values
    search_path: list[str]  # overrides that let Hydra find the user's YAML files
    profile: Profile | None


def expand(arguments: Sequence[str], *, samples: int | None = None, config_dir: Path | None = None) -> Grid:
    """Every combination of values, or `samples` random ones, each with every `seed`."""
    folders = [CONFIG_DIR]
    search_path = []
    if config_dir is not None:
        if not config_dir.is_dir():
            raise InputError(f"--config-dir {config_dir} is not a folder")
        folders.append(config_dir)
        search_path.append(search_path_override(config_dir))
    with plain_errors():
        # A profile's shell lines cannot do without a password, so `Profile` refuses one.
        for_slurm = [each for each in arguments if each.lstrip("+").startswith("slurm.")]
        typed = for_slurm + as_typed([each for each in arguments if each not in for_slurm], is_sweep=True)
        parsed = OverridesParser.create().parse_overrides(typed)
        slurm_overrides = [override for override in parsed if override.key_or_group.partition(".")[0] == "slurm"]
        profile = _build_profile(slurm_overrides, folders)
        axes = {each.get_key_element(): _parse_axis(each, folders) for each in parsed if each not in slurm_overrides}
    swept = [key for key, axis in axes.items() if isinstance(axis, IntervalSweep) or len(axis) > 1]
    combinations = _product(axes) if samples is None else _sample(axes, samples)
    runs = list(itertools.islice(combinations, _MAX_RUNS + 1))
    if len(runs) > _MAX_RUNS:
        raise InputError(f"this sweep has more than {_MAX_RUNS:,} runs; draw some of them with --samples N")
    return Grid(runs, swept, search_path, profile)


def _parse_axis(override: Override, folders: list[Path]) -> Axis:
    key = override.key_or_group
    if key == "run_dir":
        raise InputError("a sweep names its runs' folders itself: leave out run_dir")
    if override.is_hydra_override():
        raise InputError(f"{key} is for python train.py -m; a sweep takes slurm=NAME, --at-once and --config-dir")
    value = override.value()
    if isinstance(value, IntervalSweep):
        if "log" in value.tags and _bounds(value)[0] <= 0:
            raise InputError(f"{override.input_line}: a log interval must lie above 0")
        return value
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if isinstance(value, Glob):
        values = value.filter(list(_list_options(key, folders)))
    else:
        listed = itertools.islice(override.sweep_string_iterator(), _MAX_RUNS + 1)
        values = list(dict.fromkeys(listed))  # without duplicates
    if not values:
        raise InputError(f"{override.input_line} has no values")
    return values


def _bounds(interval: IntervalSweep) -> list[float]:
    return sorted(end for end in (interval.start, interval.end) if end is not None)


def _list_options(group: str, folders: list[Path]) -> dict[str, Path]:
    options = {}
    for folder in folders:
        for path in sorted((folder / group).glob("*.yaml")):
            options[path.stem] = path
    return options


def _product(axes: dict[str, Axis]) -> Iterator[dict[str, str]]:
    lists = []
    for key, axis in axes.items():
        if isinstance(axis, IntervalSweep):
            raise InputError(f"{key} is an interval: add --samples N to draw from it")
        lists.append(axis)
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*lists))


def _sample(axes: dict[str, Axis], requested: int) -> Iterator[dict[str, str]]:
    """Each draw is seeded by its index and key, so samples are reproducible and a larger number extends them."""
    sampled = {key: axis for key, axis in axes.items() if key != "seed"}
    for key, axis in sampled.items():
        if isinstance(axis, list) and len(axis) > _MAX_RUNS:
            warn(f"only the first {len(axis):,} values of {key} are drawn from; an interval(...) has no such limit")
    count = min(requested, math.prod(map(_count_values, sampled.values())))
    if count > _MAX_RUNS:
        check_limit("--samples", requested, _MAX_RUNS)

    seen: set[tuple[str, ...]] = set()
    last_new = 0
    for index in itertools.count():
        if len(seen) == count or index - last_new > _MAX_REPEATED_DRAWS:
            break
        drawn = {key: _draw(axis, random.Random(f"{index} {key}")) for key, axis in sampled.items()}
        values = tuple(drawn.values())
        if values not in seen:
            seen.add(values)
            last_new = index
            yield from _product(axes | {key: [value] for key, value in drawn.items()})
    if len(seen) < requested:
        warn(f"--samples {requested} is more than the {len(seen):,} distinct settings that were found; all are used")


def _count_values(axis: Axis) -> float:
    if isinstance(axis, list):
        return len(axis)
    low, high = _bounds(axis)
    return high - low + 1 if isinstance(low, int) or low == high else math.inf


def _draw(axis: Axis, generator: random.Random) -> str:
    if isinstance(axis, list):
        return generator.choice(axis)
    low, high = _bounds(axis)
    if "log" in axis.tags:
        value = math.exp(generator.uniform(math.log(low), math.log(high)))
    else:
        value = generator.uniform(low, high)
    if isinstance(low, int):
        return str(round(value))
    if low == high:
        return repr(low)
    # Round to 3 significant digits, or to more if the interval is narrow relative to its values.
    magnitude = max(abs(low), abs(high))
    extra_digits = max(0, math.floor(math.log10(magnitude / (high - low))))
    rounded = float(f"{value:.{3 + extra_digits}g}")
    return repr(min(max(rounded, low), high))


def _build_profile(overrides: list[Override], folders: list[Path]) -> Profile | None:
    if not overrides:
        return None
    for override in overrides:
        if override.is_sweep_override():
            raise InputError(f"{override.input_line}: all runs of a command share one value; quote one with commas")
    values: dict[str, Any] = {override.key_or_group: override.value() for override in overrides}
    if "slurm" not in values:
        raise InputError(f"{overrides[0].input_line} needs a profile: add slurm=default")
    files = _list_options("slurm", folders)
    name = str(values.pop("slurm"))
    if name not in files:
        raise InputError(f"slurm={name} is not one of: {', '.join(files)}")
    defaults = _read_profile(CONFIG_DIR / "slurm" / "default.yaml")
    config = OmegaConf.create({"slurm": defaults | _read_profile(files[name])})
    for key, value in values.items():
        OmegaConf.update(config, key, value)
    plain: Any = OmegaConf.to_container(config.slurm)  # Not resolved: ${NAME} in `setup` is for the shell.
    return Profile(**check_arguments(Profile, plain, "slurm."))


def _read_profile(path: Path) -> dict[str, Any]:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines such as `partition: gpu`")
    return {str(key): value for key, value in content.items()}
