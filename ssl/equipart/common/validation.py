"""Validates settings against the signature that receives them, so that types and ranges are declared once.

Values are never converted, and an annotation that is not understood accepts anything: a user's class may annotate a
YAML list as `tuple[int, int]`, or a string as `Path`. OmegaConf's structured configs cannot do this job: they take only
dataclasses, refuse `Literal`, ignore ranges and read 5 as true. pydantic converts values, or refuses such a class.
"""

import dataclasses
import difflib
import inspect
import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from equipart.errors import InputError


@dataclasses.dataclass(frozen=True)
class Bounds:
    """A range constraint for `Annotated`."""

    wording: str  # for the error message
    holds: Callable[[float], bool]


Positive = Annotated[float, Bounds("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Bounds("0 or more", lambda value: value >= 0)]
Fraction = Annotated[float, Bounds("between 0 and 1", lambda value: 0 <= value <= 1)]
Natural = Annotated[int, Bounds("0 or more", lambda value: value >= 0)]
Count = Annotated[int, Bounds("1 or more", lambda value: value >= 1)]
Several = Annotated[int, Bounds("2 or more", lambda value: value >= 2)]

_TYPE_NAMES = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text", type(None): "null"}


def check_arguments(
    target: Callable[..., Any], given: Mapping[str, Any], prefix: str, *, supplied: Iterable[str] = ()
) -> dict[str, Any]:
    """Return `given` as keyword arguments for `target`, or raise an error that names the first bad `prefix + key`.

    `supplied` lists the parameters that the program passes itself.
    """
    parameters = [each for each in inspect.signature(target).parameters.values() if each.name not in supplied]
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters)
    for key in given:
        if key not in named and not takes_any_keyword:
            raise unknown_key(f"{prefix}{key}", [prefix + name for name in named])
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in given:
            raise InputError(f"{prefix}{name} needs a value")
    hints = _get_hints(target)
    return {key: _validate(value, hints.get(key), prefix + key) for key, value in given.items()}


def check_limit(name: str, value: float | None, limit: int) -> None:
    if value is not None and value > limit:
        raise InputError(f"{name} must be at most {limit:,}, not {value:,}")


def unknown_key(key: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt `key`, with the closest of the `known` keys as a suggestion."""
    matches = difflib.get_close_matches(key, list(known), n=1, cutoff=0.75)
    suggestion = f"; did you mean {matches[0]}?" if matches else ""
    return InputError(f"{key} is not a setting{suggestion}")


def _get_hints(target: Any) -> dict[str, Any]:
    if inspect.isclass(target) and not dataclasses.is_dataclass(target):
        target = target.__init__
    try:
        return get_type_hints(target, include_extras=True)
    except NameError:  # A user's class may use types that are imported only under TYPE_CHECKING.
        return {}


def _validate(value: Any, hint: Any, key: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if not isinstance(value, Mapping):
            raise InputError(f"{key} is a group of settings, and cannot be {value!r}")
        return hint(**check_arguments(hint, value, f"{key}."))
    if not _is_valid(value, hint):
        advice = f"; to keep it as typed, quote it, as in \"{key}='...'\"" if _is_valid(str(value), hint) else ""
        raise InputError(f"{key} must be {_describe(hint)}, not {value!r}{advice}")
    return value


def _is_valid(value: Any, hint: Any) -> bool:
    origin = get_origin(hint)
    args = get_args(hint)
    if origin is Annotated:
        return _is_valid(value, args[0]) and all(arg.holds(value) for arg in args if isinstance(arg, Bounds))
    if origin in (Union, types.UnionType):
        return any(_is_valid(value, arg) for arg in args)
    if origin is Literal:
        return value in args
    if origin in (list, Sequence):
        return isinstance(value, list) and all(_is_valid(item, args[0]) for item in value if args)
    if hint is float:
        return type(value) in (int, float) and math.isfinite(value)
    if hint is Path:  # As a number, 1.10 would have become another path.
        return isinstance(value, str | Path)
    if hint in _TYPE_NAMES:
        return type(value) is hint
    return True


def _describe(hint: Any) -> str:
    origin = get_origin(hint)
    args = get_args(hint)
    if origin is Annotated:
        bounds = [arg.wording for arg in args if isinstance(arg, Bounds)]
        return ", ".join([_describe(args[0]), *bounds])
    if origin in (Union, types.UnionType):
        return ", or ".join(map(_describe, args))
    if origin is Literal:
        return "one of " + ", ".join(map(str, args))
    if origin in (list, Sequence):
        return f"a list, each item {_describe(args[0])}" if args else "a list"
    return "a path" if hint is Path else _TYPE_NAMES.get(hint, str(hint))
