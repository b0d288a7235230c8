"""Checking settings against the signature that will receive them, so that types and ranges are declared once."""

import dataclasses
import difflib
import inspect
import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from equipart.errors import InputError


@dataclasses.dataclass(frozen=True)
class Bounds:
    wording: str
    holds: Callable[[float], bool]


Positive = Annotated[float, Bounds("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Bounds("0 or more", lambda value: value >= 0)]
Fraction = Annotated[float, Bounds("between 0 and 1", lambda value: 0 <= value <= 1)]
Natural = Annotated[int, Bounds("0 or more", lambda value: value >= 0)]
Count = Annotated[int, Bounds("1 or more", lambda value: value >= 1)]
Several = Annotated[int, Bounds("2 or more", lambda value: value >= 2)]

_KINDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text", type(None): "null"}


def check_arguments(
    target: Callable[..., Any], given: Mapping[str, Any], prefix: str, *, supplied: Iterable[str] = ()
) -> dict[str, Any]:
    """Return `given` as keyword arguments for `target`, or name the first `prefix + key` that does not fit.

    `supplied` lists the parameters that the program fills in itself.
    """
    parameters = {name: value for name, value in inspect.signature(target).parameters.items() if name not in supplied}
    named = {name: value for name, value in parameters.items() if not value.kind.name.startswith("VAR_")}
    if not any(value.kind is value.VAR_KEYWORD for value in parameters.values()):
        for key in given.keys() - named.keys():
            raise unknown_key(f"{prefix}{key}", [prefix + name for name in named])
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in given:
            raise InputError(f"{prefix}{name} needs a value")
    hints = _hints(target)
    return {key: _checked(value, hints.get(key), prefix + key) for key, value in given.items()}


def unknown_key(key: str, known: Iterable[str]) -> InputError:
    guess = difflib.get_close_matches(key, list(known), n=1, cutoff=0.75)
    return InputError(f"{key} is not a setting" + (f"; did you mean {guess[0]}?" if guess else ""))


def _hints(target: Any) -> dict[str, Any]:
    annotated = target.__init__ if inspect.isclass(target) and not dataclasses.is_dataclass(target) else target
    try:
        return get_type_hints(annotated, include_extras=True)
    except NameError:  # A user's class may name types that exist only for a type checker.
        return {}


def _checked(value: Any, hint: Any, key: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if not isinstance(value, Mapping):
            raise InputError(f"{key} is a group of settings, and cannot be {value!r}")
        return hint(**check_arguments(hint, value, f"{key}."))
    if not _fits(value, hint):
        raise InputError(f"{key} must be {_wording(hint)}, not {value!r}")
    return value


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _fits(value, parts[0]) and all(part.holds(value) for part in parts if isinstance(part, Bounds))
    if origin in (Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin in (list, Sequence):
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if hint is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is hint if hint in _KINDS else True


def _wording(hint: Any) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return ", ".join([_wording(parts[0]), *(part.wording for part in parts if isinstance(part, Bounds))])
    if origin in (Union, types.UnionType):
        return ", or ".join(map(_wording, parts))
    if origin is Literal:
        return "one of " + ", ".join(map(str, parts))
    if origin in (list, Sequence):
        return f"a list, each item {_wording(parts[0])}"
    return _KINDS.get(hint, str(hint))
