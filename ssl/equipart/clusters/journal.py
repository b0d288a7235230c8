"""The embeddings of a job that has not finished, appended batch by batch so that it can resume."""

from pathlib import Path

import numpy as np

from equipart.clusters.embeddings_file import KeyedFeatures, row_checksums
from equipart.common.files import append_whole

JOURNAL_PREFIX = ".journal-"


class Journal:
    """The journal for one `fingerprint` of the encoder and the settings. One without checksums is read, too."""

    def __init__(self, folder: Path, fingerprint: str, dim: int) -> None:
        fields = [("features", "<f4", (dim,)), ("key", "<u8")]
        self._path = folder / f"{JOURNAL_PREFIX}{fingerprint}.checked"
        self._record = np.dtype([*fields, ("checksum", "<u4")])
        self._unchecked_path = folder / f"{JOURNAL_PREFIX}{fingerprint}"
        self._unchecked_record = np.dtype(fields)

    def open(self) -> None:
        with self._path.open("ab") as file:
            file.truncate(file.tell() - file.tell() % self._record.itemsize)  # A kill may have cut the last one short.

    def append(self, features: np.ndarray, keys: np.ndarray) -> None:
        """Add `features` [N, D] with their `keys` [N]."""
        records = np.empty(len(keys), self._record)
        records["features"] = features
        records["key"] = keys
        records["checksum"] = row_checksums(records["features"])
        append_whole(self._path, records.tobytes())

    def read(self) -> list[KeyedFeatures]:
        checked = _map_records(self._path, self._record)
        unchecked = _map_records(self._unchecked_path, self._unchecked_record)
        return [
            KeyedFeatures(checked["features"], checked["key"], checked["checksum"]),
            KeyedFeatures(unchecked["features"], unchecked["key"], None),
        ]

    def delete_if_within(self, keys: np.ndarray) -> None:
        """Delete it, unless it also holds the work of an interrupted job on images other than those of `keys` [N]."""
        for path, stored in zip((self._path, self._unchecked_path), self.read(), strict=True):
            other_keys = np.setdiff1d(stored.keys, keys)
            if not (stored.find(other_keys) >= 0).any():
                path.unlink(missing_ok=True)


def _map_records(path: Path, record: np.dtype) -> np.ndarray:
    """The whole records [N] in the file, which need not exist."""
    count = path.stat().st_size // record.itemsize if path.exists() else 0
    return np.asarray(np.memmap(path, record, "r", shape=count)) if count else np.empty(0, record)
