"""The format of `embeddings.npy`: three arrays in one file, of which `np.load` reads the first.

They are the features, each row's key, and each row's checksum. Early files lack the third.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart.clusters.embed import Features, StoredFeatures
from equipart.clusters.inputs import Failures, Inputs
from equipart.common.console import ProgressDisplay, say, warn
from equipart.common.precision import FORMATS
from equipart.common.schema import PrecisionName
from equipart.errors import InputError
from equipart.models import Encoder
from equipart.storage.files import append_whole, atomic
from equipart.storage.ownership import RECORDS_FOLDER
from equipart.storage.tensor_file import load_tensors, save_tensors
from equipart_data import Images
from equipart_data.decoding.decoder import decoder_options
from equipart_data.images import FetchedImages
from equipart_data.loading.old_identity import Manifest, hash64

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
    with atomic(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (len(keys), dim)})
        for chunk in chunks:
            file.write(chunk.tobytes())
            checksums.append(row_checksums(chunk))
        for array in (keys.view(_KEYS), np.concatenate(checksums).view(_CHECKSUMS)):
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
            file.write(array.tobytes())


# The embeddings of a job that has not finished, appended batch by batch so that it can resume.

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


# The content of the inputs of `cluster`, by which their embeddings and names are found again.

_KIND = "manifest"


@dataclass(frozen=True, eq=False)
class Contents:
    """For rank 0 alone."""

    numbers: np.ndarray  # [N]: each changes with the content of its row
    manifests: dict[int, Manifest]  # by the position of their split

    @classmethod
    def read(cls, inputs: Inputs, folder: Path, *, fresh: bool) -> "Contents":
        """Files that have not been touched since `folder`'s manifests were saved are not read again, unless `fresh`."""
        if inputs.matrix is not None:
            return cls(np.fromiter((hash64(row.tobytes()) for row in inputs.matrix), np.int64, len(inputs)), {})
        numbers = []
        manifests = {}
        for position, images in enumerate(inputs.images.values()):
            earlier = _load(_path(folder, position))
            if isinstance(images, FetchedImages) and images.is_remote and not fresh and earlier is None:
                # Their stamps hold the store's own version and a sample of the bytes, which saves a second download.
                numbers.append(np.array([hash64(f"{images.stamp(index)}") for index in range(len(images))]))
                continue
            with ProgressDisplay("checking image", len(images), delay=1) as progress:
                manifests[position] = Manifest.of_all(images, None if fresh else earlier, progress.update)
            numbers.append(manifests[position].contents)
        return cls(np.concatenate(numbers), manifests)

    def save(self, folder: Path) -> None:
        for position, manifest in self.manifests.items():
            tensors = {name: torch.from_numpy(array) for name, array in vars(manifest).items()}
            with suppress(OSError):  # It only saves time.
                save_tensors(_path(folder, position), _KIND, tensors, {})


def _path(folder: Path, position: int) -> Path:
    return folder / RECORDS_FOLDER / f"manifest-{position}.safetensors"


def _load(path: Path) -> Manifest | None:
    with suppress(InputError):
        return Manifest(**{name: tensor.numpy() for name, tensor in load_tensors(path, _KIND)[0].items()})
    return None


# The embeddings that a folder holds: `embeddings.npy`, earlier ones, and the journal of an interrupted job.
#
# Each stored row has a key: a hash of the encoder, the way files are read, and the image's id and content. Only rows
# whose key is not found, or whose checksum is wrong, are computed.

EARLIER_FOLDER = "earlier_embeddings"

Located = list[tuple[KeyedFeatures, np.ndarray]]  # Each file, with the row [N] in it of each key, or -1.


class EmbeddingStore:
    """Any rank may make one, but only rank 0 may open and use it.

    `reading` holds the options that decide which pixels a file stands for. The embeddings in the folder `lender` are
    reused too, and left as they are.
    """

    precision: PrecisionName  # set by `open`

    def __init__(
        self, folder: Path, inputs: Inputs, encoder: Encoder, reading: dict[str, Any], lender: Path | None = None
    ) -> None:
        self.inputs = inputs
        self.encoder = encoder
        self._folder = folder
        self._reading = decoder_options(reading)
        self._lent = None if lender is None else lender / EMBEDDINGS_FILE
        self._failures: Failures = []

    def open(self, precisions: Sequence[PrecisionName], contents: np.ndarray, *, fresh: bool) -> PrecisionName:
        """Choose the first of `precisions` in which the folder holds any of the features, or else the first.

        The inputs have these `contents` [N]. With `fresh`, a stored row counts only if it is known to have had them.
        """
        self._versions = [f"{name} {content}" for name, content in zip(self.inputs.ids, contents.tolist(), strict=True)]
        self._finished = read_embeddings(self._folder / EMBEDDINGS_FILE)
        paths = sorted(self._folder.glob(f"{EARLIER_FOLDER}/*.npy"))
        self._earlier = {path: stored for path in paths if (stored := read_embeddings(path)) is not None}
        self._borrowed = None if self._lent is None else read_embeddings(self._lent)
        self._old_versions = [] if fresh else self._format_1_versions()
        self.precision = self._find_stored_precision(precisions) or precisions[0]
        self._keys, self._old_keys, self._journal, self._old_journal = self._keys_and_journals(self.precision)
        self._journal.open()
        return self.precision

    def missing_rows(self) -> np.ndarray:
        """The rows [N] that have no intact features yet."""
        located = self._locate()
        is_missing = ~_is_found(located) & self.inputs.is_wanted
        stored_keys = np.concatenate([stored.keys for stored, _ in located])
        if damaged := (np.isin(self._keys, stored_keys) | np.isin(self._old_keys, stored_keys))[is_missing].sum():
            warn(f"{damaged:,} of the embeddings in {self._folder} are damaged, and are computed again")
        return np.flatnonzero(is_missing)

    def append(self, batches: Sequence[Features]) -> None:
        for batch in batches:
            self._journal.append(batch.values.numpy(), self._keys[batch.rows])
            self._failures += batch.failures

    def assemble(self, staging: Path) -> StoredFeatures:
        """All rows that have features. Unless the finished file holds exactly those, write a new one in `staging`."""
        located = self._locate()
        rows = np.flatnonzero(_is_found(located) & self.inputs.is_wanted)
        if len(rows) + len(self._failures) < self.inputs.is_wanted.sum():
            raise InputError(f"embeddings in {self._folder} were damaged while this job ran; repeat the command")
        self._used_keys = self._keys[rows]
        self._held_keys = np.append(self._used_keys, self._old_keys[rows])
        finished = self._finished
        if finished is not None and self._is_current(finished, located, rows):
            matrix = finished.matrix
        elif len(rows):
            chunks = _chunks(located, rows, self.encoder.dim)
            write_embeddings(staging / EMBEDDINGS_FILE, chunks, self._used_keys, self.encoder.dim)
            matrix = np.load(staging / EMBEDDINGS_FILE, mmap_mode="r")
        else:
            matrix = np.empty((0, self.encoder.dim), "<f4")
        return StoredFeatures(matrix, np.arange(len(rows)), rows, sorted(self._failures))

    def keep_unused(self) -> None:
        """Save the rows of the finished file that the assembled one lacks, before it is replaced."""
        if self._finished is None:
            return
        keys = np.setdiff1d(self._finished.keys, self._held_keys)
        for earlier in self._earlier.values():
            keys = keys[earlier.find(keys) < 0]
        positions = self._finished.find(keys)
        intact = np.flatnonzero(positions >= 0)
        if not len(intact):
            return
        intact = intact[np.argsort(positions[intact])]
        dim = self._finished.matrix.shape[1]
        path = self._folder / EARLIER_FOLDER / f"{hashlib.sha256(keys[intact].tobytes()).hexdigest()[:16]}.npy"
        path.parent.mkdir(exist_ok=True)
        write_embeddings(path, _chunks([(self._finished, positions)], intact, dim), keys[intact], dim)
        say(f"{len(intact):,} embeddings of other images or settings are kept in {path.parent}, and reused if needed")

    def drop_copies(self) -> None:
        """Delete the files that hold nothing beyond the assembled one, once that is in place."""
        for journal in (self._journal, self._old_journal):
            journal.delete_if_within(self._held_keys)
        for path, earlier in self._earlier.items():
            if np.isin(earlier.keys, self._held_keys).all():
                path.unlink(missing_ok=True)

    def _is_current(self, finished: KeyedFeatures, located: Located, rows: np.ndarray) -> bool:
        positions = next(positions for stored, positions in located if stored is finished)
        is_intact = finished.checksums is not None and bool((positions[rows] >= 0).all())
        return is_intact and np.array_equal(finished.keys, self._used_keys)

    def _find_stored_precision(self, precisions: Sequence[PrecisionName]) -> PrecisionName | None:
        if not self._paths():
            return None
        candidates = {precision: self._keys_and_journals(precision) for precision in precisions}
        journals = [stored for _, _, *both in candidates.values() for journal in both for stored in journal.read()]
        for stored in [self._borrowed, self._finished, *journals, *self._earlier.values()]:
            for precision, (keys, old_keys, _, _) in candidates.items():
                if stored is not None and np.isin([keys, old_keys], stored.keys).any():
                    return precision
        return None

    def _keys_and_journals(self, precision: PrecisionName) -> tuple[np.ndarray, np.ndarray, Journal, Journal]:
        """Each row's key [N] in this precision and the one [N] that it had in format 1, and the journals of both."""
        settings = self._reading | {"precision": str(FORMATS[precision])}
        fingerprint = _fingerprint(*self.encoder.identity(), settings)
        keys = _keys(fingerprint, self._versions)
        description = {key: self.encoder.describe()[key] for key in ("architecture", "preprocessing")}
        old = _fingerprint(description, self.encoder.backbone.state_dict().values(), settings)
        old_keys = _keys(old, self._old_versions) if self._old_versions else keys
        journal, old_journal = (Journal(self._folder, each, self.encoder.dim) for each in (fingerprint, old))
        return keys, old_keys, journal, old_journal

    def _format_1_versions(self) -> list[str]:
        """Format 1 knew a file by its path, size and time. Those hold for one that nothing has touched since."""
        if not (paths := self._paths()):
            return []
        since = min(path.stat().st_mtime_ns for path in paths)
        return [version for images in self.inputs.images.values() for version in _untouched_versions(images, since)]

    def _paths(self) -> list[Path]:
        """Of the files that hold embeddings."""
        paths = [self._folder / EMBEDDINGS_FILE, self._lent, *self._earlier, *self._folder.glob(f"{JOURNAL_PREFIX}*")]
        return [path for path in paths if path is not None and path.exists()]

    def _files(self) -> list[KeyedFeatures]:
        files = [self._finished, self._borrowed, *self._earlier.values()]
        return [stored for stored in files if stored is not None]

    def _locate(self) -> Located:
        files = [*self._files(), *self._journal.read(), *self._old_journal.read()]
        is_stored = np.isin(self._keys, np.concatenate([stored.keys for stored in files]))
        return [(stored, stored.find(np.where(is_stored, self._keys, self._old_keys))) for stored in files]


def _is_found(located: Located) -> np.ndarray:
    """[N]"""
    is_found: np.ndarray = np.logical_or.reduce([positions >= 0 for _, positions in located])
    return is_found


def _chunks(located: Located, indices: np.ndarray, dim: int) -> Iterator[np.ndarray]:
    """The features [n, dim] of the located keys with these `indices` [N]."""
    for start in range(0, len(indices), CHUNK_ROWS):
        wanted = indices[start : start + CHUNK_ROWS]
        chunk = np.empty((len(wanted), dim), "<f4")
        for stored, all_positions in located:
            positions = all_positions[wanted]
            found = positions >= 0
            if found.any():
                chunk[found] = stored.matrix[positions[found]]
        yield chunk


def _untouched_versions(images: Images, since: int) -> Iterator[str]:
    """How format 1 knew each image, or "" if its file has been touched after the time `since`."""
    whole = images.fingerprint() if images.path(0) is None and not isinstance(images, FetchedImages) else None
    for index, name in enumerate(images.ids):
        version = f"{whole} {name}" if whole else ""
        with suppress(OSError):
            if (path := images.path(index)) and (status := path.stat()).st_ctime_ns <= since:
                version = f"{path} {status.st_size} {status.st_mtime_ns}"
        yield version


def _fingerprint(description: dict[str, Any], weights: Iterable[torch.Tensor], settings: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps([description, settings], sort_keys=True).encode())
    for tensor in weights:
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _keys(fingerprint: str, versions: list[str]) -> np.ndarray:
    """[N]"""
    return np.array([hash64(f"{fingerprint} {version}") for version in versions], np.int64).view("<u8")
