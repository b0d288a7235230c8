"""From overrides in Hydra's sweep grammar to each run's overrides. The only part of sweeps that knows Hydra."""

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

from equipart.arguments import check_arguments
from equipart.errors import InputError
from equipart.launch.slurm import Profile
from equipart.training.config import plain_errors
from equipart.training.request import CONFIG_DIR, search_path_override
from equipart.training.yaml_files import read_yaml

_MOST_RUNS = 10_000
_TRIES_PER_SAMPLE = 100

Axis = list[str] | IntervalSweep  # the values of one key, in Hydra's grammar


@dataclass(frozen=True)
class Grid:
    runs: list[dict[str, str]]  # each run's overrides, as key -> value
    swept: list[str]  # the keys that were given several values
    search_path: list[str]  # overrides that let Hydra find the user's YAML files
    profile: Profile | None


def expand(arguments: Sequence[str], *, samples: int | None = None, config_dir: Path | None = None) -> Grid:
    """Every combination of values, or `samples` random ones, each with every `seed`."""
    folders, search_path = [CONFIG_DIR], []
    if config_dir is not None:
        if not config_dir.is_dir():
            raise InputError(f"--config-dir {config_dir} is not a folder")
        folders.append(config_dir)
        search_path.append(search_path_override(config_dir))
    with plain_errors():
        parsed = OverridesParser.create().parse_overrides(list(arguments))
        for_slurm = [override for override in parsed if override.key_or_group.partition(".")[0] == "slurm"]
        profile = _profile(for_slurm, folders)
        axes = {each.get_key_element(): _axis(each, folders) for each in parsed if each not in for_slurm}
    swept = [key for key, axis in axes.items() if isinstance(axis, IntervalSweep) or len(axis) > 1]
    runs = list(itertools.islice(_product(axes) if samples is None else _sample(axes, samples), _MOST_RUNS + 1))
    if len(runs) > _MOST_RUNS:
        raise InputError(f"this sweep has more than {_MOST_RUNS:,} runs; draw some of them with --samples N")
    return Grid(runs, swept, search_path, profile)


def _axis(override: Override, folders: list[Path]) -> Axis:
    key = override.key_or_group
    if key == "run_dir":
        raise InputError("a sweep names its runs' folders itself: leave out run_dir")
    if override.is_hydra_override():
        raise InputError(f"{key} is for python train.py -m; a sweep takes slurm=NAME, --at-once and --config-dir")
    if isinstance(interval := override.value(), IntervalSweep):
        if "log" in interval.tags and _ends(interval)[0] <= 0:
            raise InputError(f"{override.input_line}: a log interval must lie above 0")
        return interval
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if isinstance(glob := override.value(), Glob):
        values = glob.filter(list(_options(key, folders)))
    else:
        values = list(dict.fromkeys(itertools.islice(override.sweep_string_iterator(), _MOST_RUNS + 1)))
    if not values:
        raise InputError(f"{override.input_line} has no values")
    return values


def _ends(interval: IntervalSweep) -> list[float]:
    return sorted(end for end in (interval.start, interval.end) if end is not None)


def _options(group: str, folders: list[Path]) -> dict[str, Path]:
    return {path.stem: path for folder in folders for path in sorted((folder / group).glob("*.yaml"))}


def _product(axes: dict[str, Axis]) -> Iterator[dict[str, str]]:
    lists = []
    for key, axis in axes.items():
        if isinstance(axis, IntervalSweep):
            raise InputError(f"{key} is an interval: add --samples N to draw from it")
        lists.append(axis)
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*lists))


def _sample(axes: dict[str, Axis], count: int) -> Iterator[dict[str, str]]:
    """A draw depends on its number and key alone, so the same command repeats it and a larger count adds to it."""
    seen = set()
    for number in range(count * _TRIES_PER_SAMPLE):
        drawn = {key: _draw(axis, random.Random(f"{number} {key}")) for key, axis in axes.items() if key != "seed"}
        if (values := tuple(drawn.values())) not in seen:
            seen.add(values)
            yield from _product(axes | {key: [value] for key, value in drawn.items()})
        if len(seen) == count:
            return


def _draw(axis: Axis, generator: random.Random) -> str:
    if isinstance(axis, list):
        return generator.choice(axis)
    low, high = _ends(axis)
    if "log" in axis.tags:
        value = math.exp(generator.uniform(math.log(low), math.log(high)))
    else:
        value = generator.uniform(low, high)
    if isinstance(low, int):
        return str(round(value))
    digits = 3 + math.floor(math.log10(max(abs(low), abs(high)) / (high - low))) if high > low else 17
    return repr(min(max(float(f"{value:.{max(digits, 3)}g}"), low), high))


def _profile(overrides: list[Override], folders: list[Path]) -> Profile | None:
    if not overrides:
        return None
    for override in overrides:
        if override.is_sweep_override():
            raise InputError(f"{override.input_line}: all runs of a command share one value; quote one with commas")
    values: dict[str, Any] = {override.key_or_group: override.value() for override in overrides}
    if "slurm" not in values:
        raise InputError(f"{overrides[0].input_line} needs a profile: add slurm=default")
    files = _options("slurm", folders)
    if (name := str(values.pop("slurm"))) not in files:
        raise InputError(f"slurm={name} is not one of: {', '.join(files)}")
    config = OmegaConf.create({"slurm": _load(CONFIG_DIR / "slurm" / "default.yaml") | _load(files[name])})
    for key, value in values.items():
        OmegaConf.update(config, key, value)
    plain: Any = OmegaConf.to_container(config.slurm)  # Unresolved: ${NAME} in a setup line is the shell's.
    return Profile(**check_arguments(Profile, plain, "slurm."))


def _load(path: Path) -> dict[str, Any]:
    content = OmegaConf.to_container(read_yaml(path)[0])
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines such as `partition: gpu`")
    return {str(key): value for key, value in content.items()}
