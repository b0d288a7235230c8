"""SageMaker's hyperparameters, as Hydra's overrides.

Its toolkit gives them twice: as JSON in `SM_HPS`, and as `--key value` on the command line. There a value has lost its
type, and older toolkits pass it unquoted through a shell, which drops an empty one and splits or expands others.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from equipart.errors import InputError
from equipart.training.config.overrides import quote

_HYDRA_FLAGS = (
    *("help", "hydra-help", "version", "cfg", "resolve", "package", "run", "multirun", "shell-completion"),
    *("config-path", "config-name", "config-dir", "experimental-rerun", "info"),
)


def to_overrides(arguments: Sequence[str]) -> list[str]:
    """Turn `SM_HPS`, and any other `--key value` in `arguments`, into `key=value`. Hydra's own flags stay."""
    hyperparameters = _read_hyperparameters()
    kept = []
    overrides = []
    for key, value in hyperparameters.items():
        if key in _HYDRA_FLAGS:
            kept.append(f"--{key}" if value in (None, "", True) else f"--{key}={value}")
        else:
            overrides += _to_overrides(key, value)
    remaining = _without_copies(arguments, hyperparameters)
    for argument in remaining:
        key, has_value, attached = argument.removeprefix("--").partition("=")
        if argument.startswith("--") and key not in _HYDRA_FLAGS:
            value = attached if has_value else next(remaining, None)
            if value is None or (value.startswith("--") and not has_value):
                raise InputError(f"{argument} needs a value")
            overrides += _to_overrides(key, value)
        elif "=" in argument and not argument.startswith("-"):
            overrides.append(argument)
        else:
            kept.append(argument)
    return kept + overrides  # Hydra takes no flag between two overrides.


def _read_hyperparameters() -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(hyperparameters := json.loads(os.environ.get("SM_HPS") or "{}"), dict):
            return hyperparameters
    raise InputError('SM_HPS must be a JSON object, such as {"train.epochs": 2}')


def _without_copies(arguments: Sequence[str], hyperparameters: dict[str, Any]) -> Iterator[str]:
    """Leave out each hyperparameter's flag, and what follows it up to a flag or an override from elsewhere."""
    value = None  # of the flag that is being left out, without the punctuation that a shell may remove
    for argument in arguments:
        key = argument.removeprefix("--")
        if key != argument and key in hyperparameters:
            value = re.sub(r"\W", "", str(hyperparameters[key]))
        elif value is None or (re.match(r"-|~\w|\+*[\w.@]+(/\w+)?=", argument) and re.sub(r"\W", "", key) not in value):
            value = None
            yield argument


def _to_overrides(key: str, value: Any) -> list[str]:
    """A text may be in Hydra's grammar, or be how Python prints a value. One that is neither is taken as it is."""
    if key.startswith("~"):
        return [key]
    if isinstance(value, dict) and value:
        return [each for name, item in value.items() for each in _to_overrides(f"{key}.{name}", item)]
    if value in ("", "None"):
        value = None
    if isinstance(value, str):
        with suppress(HydraException):
            if not OverridesParser.create().parse_override(f"{key}={value}").is_sweep_override():
                return [f"{key}={value}"]
    return [f"{key}={_in_hydras_grammar(value)}"]


def _in_hydras_grammar(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(_in_hydras_grammar, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_in_hydras_grammar(item)}" for name, item in value.items()) + "}"
    return quote(value) if isinstance(value, str) else json.dumps(value)
