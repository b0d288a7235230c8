"""Turns SageMaker's hyperparameters, which arrive as `--key value`, into Hydra's `key=value`."""

from collections.abc import Sequence
from contextlib import suppress

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from equipart.errors import InputError

_HYDRA_FLAGS = (
    *("help", "hydra-help", "version", "cfg", "resolve", "package", "run", "multirun", "shell-completion"),
    *("config-path", "config-name", "config-dir", "experimental-rerun", "info"),
)


def to_overrides(arguments: Sequence[str]) -> list[str]:
    """Hydra's own flags, and arguments that are overrides already, stay as they are."""
    kept = []
    overrides = []
    remaining = iter(arguments)
    for argument in remaining:
        key, has_value, attached = argument.removeprefix("--").partition("=")
        if argument.startswith("--") and key not in _HYDRA_FLAGS:
            value = attached if has_value else next(remaining, None)
            if value is None or (value.startswith("--") and not has_value):
                raise InputError(f"{argument} needs a value")
            overrides.append(_to_override(key, value))
        elif "=" in argument and not argument.startswith("-"):
            overrides.append(argument)
        else:
            kept.append(argument)
    return kept + overrides  # Hydra takes no flag between two overrides.


def _to_override(key: str, value: str) -> str:
    """SageMaker passes None as an empty text, and quotes nothing: a path may hold a comma or an equals sign."""
    override = f"{key}={value or 'null'}"
    with suppress(HydraException):
        if not OverridesParser.create().parse_override(override).is_sweep_override():
            return override
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
