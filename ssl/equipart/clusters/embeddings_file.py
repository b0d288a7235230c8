"""The format of `embeddings.npy`: three arrays in one file, of which `np.load` reads the first.

They are the features, each row's key, and each row's checksum. Early files lack the third.
"""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from equipart.common.files import written_aside

EMBEDDINGS_FILE = "embeddings.npy"
CHUNK_ROWS = 4096
_KEYS = np.dtype([("equipart_key_v1", "<u8")])
_CHECKSUMS = np.dtype([("equipart_crc32", "<u4")])
_UNREADABLE = (OSError, ValueError, EOFError, AttributeError, SyntaxError, TypeError)


@dataclass(frozen=True, eq=False)
class KeyedFeatures:
    matrix: np.ndarray  # [N, D], memory-mapped
    keys: np.ndarray  # [N]
    checksums: np.ndarray | None  # [N]

    def find(self, wanted: np.ndarray) -> np.ndarray:
        """The row of each of the keys `wanted` [M], or -1 if it is absent or damaged."""
        rows = np.flatnonzero(np.isin(self.keys, wanted))
        rows = rows[self._is_intact(rows)]
        if not len(rows):
            return np.full(len(wanted), -1)
        rows = rows[np.argsort(self.keys[rows])]
        nearest = rows[np.searchsorted(self.keys[rows], wanted).clip(max=len(rows) - 1)]
        return np.where(self.keys[nearest] == wanted, nearest, -1)

    def _is_intact(self, rows: np.ndarray) -> np.ndarray:
        """[M], for `rows` [M]."""
        if self.checksums is not None:
            return row_checksums(self.matrix[row] for row in rows) == self.checksums[rows]
        if not len(rows):
            return np.empty(0, bool)
        # We never store a row that is zero or not finite. The damage that made one may reach into its neighbours.
        starts = range(0, len(self.keys), CHUNK_ROWS)
        largest = np.concatenate([np.abs(self.matrix[start : start + CHUNK_ROWS]).max(1) for start in starts])
        is_usable = np.pad(np.isfinite(largest) & (largest > 0), 1, constant_values=True)
        is_intact: np.ndarray = is_usable[:-2] & is_usable[1:-1] & is_usable[2:]
        return np.asarray(is_intact[rows])


def row_checksums(rows: Iterable[np.ndarray]) -> np.ndarray:
    """The CRC-32 [N] of each of N float32 `rows` [D]."""
    return np.fromiter((zlib.crc32(row.tobytes()) for row in rows), "<u4")


def read_embeddings(path: Path) -> KeyedFeatures | None:
    """None if the file is missing, cut short or someone else's."""
    checksums = None
    try:
        matrix = np.load(path, mmap_mode="r")
        with path.open("rb") as file:
            file.seek(matrix.offset + matrix.nbytes)
            keys = np.load(file)
            with suppress(*_UNREADABLE):
                checksums = np.load(file).view("<u4").reshape(len(keys))
    except _UNREADABLE:
        return None
    if keys.dtype != _KEYS or matrix.dtype != "<f4" or matrix.ndim != 2 or keys.shape != matrix.shape[:1]:
        return None
    return KeyedFeatures(np.asarray(matrix), keys.view("<u8"), checksums)


def write_embeddings(path: Path, chunks: Iterable[np.ndarray], keys: np.ndarray, dim: int) -> None:
    """Write the float32 `chunks` [n, dim], whose rows have the `keys` [N].

    It calls `write`, since a full disk kills a process that writes to a memory map.
    """
    checksums = []
    with written_aside(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (len(keys), dim)})
        for chunk in chunks:
            file.write(chunk.tobytes())
            checksums.append(row_checksums(chunk))
        for array in (keys.view(_KEYS), np.concatenate(checksums).view(_CHECKSUMS)):
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
            file.write(array.tobytes())
