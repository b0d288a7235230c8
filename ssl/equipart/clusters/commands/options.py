"""The options of `cluster`, and the checks that the other commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np

from equipart.clusters.fit.fitter import MethodName, MetricName
from equipart.clusters.inputs import SourceArgument
from equipart.common.schema import PrecisionName
from equipart.common.validation import check_limit
from equipart.errors import InputError

RequestedK = int | list[int] | None  # a number of clusters, several to compare, or None for auto

_MAX_SIZE = 8192
_READING_FLAGS = ("background", "value_range", "bands", "max_pixels", "suffixes", "image_column")


@dataclass(frozen=True, eq=False)
class ClusterOptions:
    """The checked arguments of `cluster`, which describes them."""

    source: SourceArgument | None
    k: RequestedK
    out: Path
    encoders: list[str]
    sizes: list[int]
    reading: dict[str, Any]  # those of the flags for reading files that were given
    head: bool
    method: MethodName
    metric: MetricName
    seed: int
    fresh: bool
    within: str | None
    duplicate_threshold: float | None
    root: str | Path | None
    labels: bool | None
    batch_size: int | None
    precision: PrecisionName | None
    device: str

    @classmethod
    def parse(cls, k: Any, out: str | Path, encoder: Any, size: Any, **others: Any) -> "ClusterOptions":
        reading = {key: value for key in _READING_FLAGS if (value := others.pop(key)) is not None}
        encoders = [str(each) for each in _as_list(encoder)]
        return cls(
            k=parse_k(k), out=Path(out).expanduser(), encoders=encoders, sizes=_as_list(size), reading=reading, **others
        )

    def __post_init__(self) -> None:
        check_choice("--precision", self.precision or "auto", ("auto", "fp32", "bf16", "fp16"))
        check_choice("--method", self.method, get_args(MethodName))
        check_choice("--metric", self.metric, get_args(MetricName))
        for size in self.sizes:
            check_positive("--size", size)
            check_limit("--size", size, _MAX_SIZE)
        check_positive("--batch-size", self.batch_size)
        check_seed(self.seed)
        if self.duplicate_threshold is not None and not 0.5 <= self.duplicate_threshold <= 1:
            raise InputError(f"--duplicate-threshold must be from 0.5 to 1, not {self.duplicate_threshold}")


def _as_list(value: Any) -> list[Any]:
    """A flag that may be given any number of times."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [value] if value not in (None, "") else []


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


def check_seed(seed: int) -> None:
    if seed < 0:
        raise InputError(f"--seed must be 0 or more, not {seed}")
