"""Images' ids: names that can be printed, and lists that hold no Python string for each of many millions."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import overload

import numpy as np

_CHUNK_IDS = 2**14


def printable(name: str) -> str:
    r"""Escapes the bytes of a file name that are not UTF-8, as in `caf\xe9.png`."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class LazyIds(Sequence[str]):
    """Equal to a list of the same ids."""

    @abstractmethod
    def _at(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        positions = range(len(self))[index]
        return self._at(positions) if isinstance(positions, int) else list(map(self._at, positions))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | LazyIds) and len(self) == len(other) and all(map(str.__eq__, self, other))

    def __repr__(self) -> str:
        return f"<{len(self):,} ids: {self[:3]}>"


class PackedIds(LazyIds):
    """`text` is uint8 UTF-8, with a zero byte after each id. Id i starts at `starts[i]`, of int64 `[N + 1]`."""

    def __init__(self, text: np.ndarray, starts: np.ndarray) -> None:
        self._text = text
        self._starts = starts

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _CHUNK_IDS):
            yield from self._joined(start, min(start + _CHUNK_IDS, len(self))).split("\0")

    def _at(self, index: int) -> str:
        return self._joined(index, index + 1)

    def _joined(self, start: int, stop: int) -> str:
        return self._text[self._starts[start] : self._starts[stop] - 1].tobytes().decode()


class ChainedIds(LazyIds):
    """Several lists of ids, end to end."""

    def __init__(self, parts: Sequence[Sequence[str]]) -> None:
        self._parts = parts
        self._starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._parts)

    def _at(self, index: int) -> str:
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]
