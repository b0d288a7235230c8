"""`embeddings.npy`, and the journal from which an interrupted job continues.

Each stored row has a key: a hash of the encoder, the way files are read, and the file's path, size and time. Only rows
whose key is not found are computed. Files are written with `write`, since a full disk kills a writer to a memory map.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart.clusters.catalogue import Catalogue
from equipart.clusters.features import StoredFeatures
from equipart.devices import FORMATS
from equipart.files import written_aside
from equipart.models import Encoder
from equipart.schema import PrecisionName
from equipart_data import Images

EMBEDDINGS_FILE = "embeddings.npy"
_KEYS = np.dtype([("equipart_key_v1", "<u8")])  # of a second array in the same file, which `np.load` passes over
_JOURNAL = ".journal-"
_ROWS_AT_ONCE = 4096


class EmbeddingStore:
    """For rank 0 alone. Its `precision` is the first of `precisions` in which the folder holds any of the features.

    If there is none, it is the first. `reading` holds the options that decide which pixels a file stands for.
    """

    def __init__(
        self,
        folder: Path,
        catalogue: Catalogue,
        encoder: Encoder,
        reading: dict[str, Any],
        precisions: Sequence[PrecisionName],
    ) -> None:
        stamps = [stamp for images in catalogue.images.values() for stamp in _stamps(images)]
        self._finished = read_stored(folder / EMBEDDINGS_FILE)
        self._record = np.dtype([("features", "<f4", (encoder.dim,)), ("key", "<u8")])

        def use(precision: PrecisionName) -> bool:
            fingerprint = _fingerprint(encoder, reading | {"precision": str(FORMATS[precision])})
            self.precision = precision
            self._keys = np.frombuffer(b"".join(_hash(f"{fingerprint} {stamp}") for stamp in stamps), "<u8")
            self._journal = folder / f"{_JOURNAL}{fingerprint}"
            is_finished = self._finished is not None and np.isin(self._keys, self._finished[1]).any()
            return bool(is_finished) or (self._journal.exists() and self._journal.stat().st_size > 0)

        is_new = self._finished is None and not any(folder.glob(f"{_JOURNAL}*"))
        if is_new or not any(map(use, dict.fromkeys(precisions))):
            use(precisions[0])
        with self._journal.open("ab") as file:
            file.truncate(file.tell() - file.tell() % self._record.itemsize)  # A kill may have cut the last one short.

    def missing(self) -> np.ndarray:
        """The rows [n] that have no features yet."""
        return np.flatnonzero(~np.isin(self._keys, np.concatenate([keys for _, keys in self._holdings()])))

    def append(self, rows: np.ndarray, features: np.ndarray) -> None:
        """`rows` is [n] and `features` [n, dim]."""
        records = np.empty(len(rows), self._record)
        records["features"], records["key"] = features, self._keys[rows]
        with self._journal.open("ab") as file:
            file.write(records.tobytes())

    def assemble(self, staging: Path) -> StoredFeatures:
        """All rows that have features. Unless the finished file holds exactly those, write a new one in `staging`."""
        rows = np.delete(np.arange(len(self._keys)), self.missing())
        keys = self._keys[rows]
        if self._finished is not None and np.array_equal(self._finished[1], keys):
            return StoredFeatures(self._finished[0], np.arange(len(rows)), rows)
        shape = (len(rows), *self._record["features"].shape)
        holdings = [(matrix, _positions(keys, held)) for matrix, held in self._holdings()]
        with written_aside(staging / EMBEDDINGS_FILE) as partial, partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                piece = np.empty((min(_ROWS_AT_ONCE, len(rows) - start), shape[1]), "<f4")
                for matrix, positions in holdings:
                    some = positions[start : start + _ROWS_AT_ONCE]
                    if (some >= 0).any():
                        piece[some >= 0] = matrix[some[some >= 0]]
                file.write(piece.tobytes())
            np.save(file, keys.view(_KEYS))
        return StoredFeatures(np.load(staging / EMBEDDINGS_FILE, mmap_mode="r"), np.arange(len(rows)), rows)

    def drop_journals(self) -> None:
        for path in self._journal.parent.glob(f"{_JOURNAL}*"):
            path.unlink()

    def _holdings(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Features [n, dim] with their keys [n]."""
        is_empty = not self._journal.stat().st_size
        records = np.empty(0, self._record) if is_empty else np.memmap(self._journal, self._record, "r")
        return [(records["features"], records["key"]), *([self._finished] if self._finished else [])]


def read_stored(path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """Mapped features [n, dim] and keys [n], or None if the file is missing, cut short or someone else's."""
    try:
        matrix = np.load(path, mmap_mode="r")
        with path.open("rb") as file:
            file.seek(matrix.offset + matrix.nbytes)
            keys = np.load(file)
    except (OSError, ValueError, EOFError, AttributeError):
        return None
    return (matrix, keys.view("<u8")) if keys.dtype == _KEYS and len(keys) == len(matrix) else None


def _positions(wanted: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Where each of `wanted` [n] is in `held` [m], or -1."""
    if not len(held):
        return np.full(len(wanted), -1)
    order = np.argsort(held)
    nearest = order[np.searchsorted(held[order], wanted).clip(max=len(held) - 1)]
    return np.where(held[nearest] == wanted, nearest, -1)


def _stamps(images: Images) -> Iterator[str]:
    """For each image, a text that changes when its pixels do."""
    whole = images.fingerprint() if images.path(0) is None else None
    for index in range(len(images)):
        path = images.path(index)
        try:
            status = path.stat() if path else None
        except OSError:
            status = None
        yield f"{path} {status.st_size} {status.st_mtime_ns}" if status else f"{whole} {images.ids[index]}"


def _fingerprint(encoder: Encoder, settings: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps([encoder.describe(), settings], sort_keys=True).encode())
    for tensor in encoder.backbone.state_dict().values():
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest()
