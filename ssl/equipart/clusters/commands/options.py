"""Checking the options of `cluster` and `predict`."""

from collections.abc import Sequence

import numpy as np

from equipart.errors import InputError

RequestedK = int | list[int] | None  # a number of clusters, several to compare, or None for auto


def parse_k(k: int | str | Sequence[int], flag: str = "--k") -> RequestedK:
    if isinstance(k, str) and k.strip().lower() == "auto":
        return None
    text = k if isinstance(k, str) else " ".join(map(str, np.ravel(k)))
    words = text.strip("[] ").replace(",", " ").split()
    if words and all(word.isdecimal() for word in words):
        values = sorted({int(word) for word in words})
        if len(values) == 1 and values[0] >= 1:
            return values[0]
        if values[0] >= 2:
            return values
    raise InputError(f"{flag} must be a number of clusters, a list of them from 2 up such as 5,10,20, or auto; not {k}")


def check_enough_rows(k: RequestedK, count: int, noun: str, flag: str = "--k") -> None:
    """Refuse a `k` that `count` rows cannot serve. Comparing values of K fits each half of the rows."""
    if isinstance(k, int):
        if k > count:
            raise InputError(f"{flag} {k} is more than the {count} {noun}")
        return
    largest = max(k or [2])
    if 2 * largest > count:
        raise InputError(
            f"comparing K = {largest} takes at least {2 * largest} {noun}, and there are {count}; give one K"
        )


def check_choice(flag: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{flag} must be {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}")


def check_positive(flag: str, value: int | None) -> None:
    if value is not None and value < 1:
        raise InputError(f"{flag} must be at least 1, not {value}")
