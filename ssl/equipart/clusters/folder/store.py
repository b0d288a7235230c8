"""`embedding_store/`: every embedding that was computed for a folder, found again by its image's id and content.

There is one file for each encoder, way of reading and precision. It is only ever appended to, every few seconds, so a
killed job resumes where it was, and going back to earlier images or settings costs nothing. Each record has a checksum,
and a damaged one is computed again. `embeddings.npy` is an output, which only `similar` reads back.
"""

import hashlib
import io
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from equipart.clusters.embed import Features, StoredFeatures, chunk_rows, embed
from equipart.clusters.inputs import Failures, Inputs
from equipart.clusters.model import ClusterModel
from equipart.common.console import say, warn
from equipart.common.precision import Precision
from equipart.common.schema import PrecisionName
from equipart.distributed import generalized_all_gather, generalized_gather, get_rank, get_world_size, on_rank0, share
from equipart.distributed.stop import unequal_work
from equipart.errors import InputError, memory_advice
from equipart.models import Encoder
from equipart.storage.files import append_whole, atomic
from equipart.storage.migrate import read_format_1_embeddings
from equipart.storage.records import read_summary
from equipart.storage.result_folder import PRIVATE_FOLDER
from equipart.storage.tensor_file import load_manifest, save_manifest
from equipart_data.decoding.decoder import decoder_options
from equipart_data.identity import hash64, look_up
from equipart_data.manifest import Manifest

EMBEDDINGS_FILE = "embeddings.npy"
STORE_FOLDER = "embedding_store"
_SECONDS_BETWEEN_WRITES = 5  # A kill loses about this much work.
_CHUNKS_PER_WRITE = 2  # at most, from each rank


class Identities(NamedTuple):
    """What identifies each of the inputs' N rows: names follow `contents`, and embeddings are stored under `keys`."""

    contents: np.ndarray  # [N]: equal for equal images, whatever their names
    keys: np.ndarray  # [N]: of the id with the content. A 32-bit checksum alone would collide among millions.


def identify(inputs: Inputs, folder: Path, out: Path, *, fresh: bool) -> Identities:
    """Read the images' content, and keep its manifest in `out`. Collective.

    Unless `fresh`, the manifest of `folder` spares most reads.
    """
    if inputs.matrix is not None:
        contents = on_rank0(hash_rows, inputs.matrix)
    else:
        by_split = []
        for position, images in enumerate(inputs.images.values()):
            # Not in the store, which users may delete: the manifest decides whether a remote image is known by its
            # bytes or by its stamp, and so whether the history recognises it.
            name = f"{PRIVATE_FOLDER}/images-{position}.safetensors"
            earlier = None
            with suppress(InputError):
                earlier = on_rank0(load_manifest, folder / name)
            manifest = Manifest.of_all(images, earlier, fresh=fresh, spread=_spread)
            on_rank0(_keep_manifest, out / name, manifest)
            by_split.append(manifest.contents)
        contents = np.concatenate(by_split)
    return Identities(contents, np.fromiter(map(hash64, inputs.ids), np.int64, len(inputs)) ^ contents)


def _spread(work: Callable[[np.ndarray], np.ndarray], indices: np.ndarray) -> np.ndarray:
    """The values [N] that `work` gives for `indices` [N], of which each rank takes a share. Collective."""
    with unequal_work(None):
        values = work(indices[share(len(indices), get_rank(), get_world_size())])
    return np.concatenate(generalized_all_gather(values))


def _keep_manifest(path: Path, manifest: Manifest) -> None:
    path.parent.mkdir(exist_ok=True)
    with atomic(path) as partial:
        save_manifest(partial, manifest)


def hash_rows(matrix: np.ndarray) -> np.ndarray:
    """The contents [N] of embeddings [N, D]."""
    return np.fromiter((hash64(row.tobytes()) for row in matrix), np.int64, len(matrix))


@dataclass(frozen=True)
class EmbeddingStore:
    """One file of the store. Any rank may read it, and rank 0 appends under the folder's lock."""

    folder: Path  # of the results
    fingerprint: str  # of the encoder and the way of reading
    precision: PrecisionName
    dim: int

    @property
    def path(self) -> Path:
        return self.folder / STORE_FOLDER / f"{self.fingerprint}-{self.precision}.bin"

    @property
    def record_type(self) -> np.dtype:
        return np.dtype([("features", "<f4", (self.dim,)), ("key", "<i8"), ("checksum", "<u4")])

    def read(self) -> np.ndarray:
        """Map the whole records [M]."""
        count = self.path.stat().st_size // self.record_type.itemsize if self.path.exists() else 0
        if not count:
            return np.empty(0, self.record_type)
        return np.asarray(np.memmap(self.path, self.record_type, "r", shape=count))

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Whether there is a record [N] for each of `keys` [N], though it may be damaged."""
        return np.isin(keys, self.read()["key"])

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The position [N] of an intact record for each of `keys` [N], or -1."""
        records = self.read()
        stored_keys = records["key"].copy()
        positions = np.flatnonzero(np.isin(stored_keys, keys))
        positions = positions[_checksum_records(records, positions) == records["checksum"][positions]]
        return look_up(stored_keys[positions], positions, keys, -1)

    def append(self, keys: np.ndarray, features: np.ndarray) -> None:
        """Add `features` [N, D] under their `keys` [N]."""
        records = np.empty(len(keys), self.record_type)
        records["features"] = features
        records["key"] = keys
        records["checksum"] = _checksum_records(records, np.arange(len(keys)))
        self.path.parent.mkdir(exist_ok=True)
        if self.path.exists() and (torn := (size := self.path.stat().st_size) % self.record_type.itemsize):
            os.truncate(self.path, size - torn)  # A kill has cut the last record short.
        append_whole(self.path, records.tobytes())

    def copy_missing(self, keys: np.ndarray, matrix: np.ndarray, positions: np.ndarray) -> None:
        """For those of `keys` [N] that it lacks, add the rows of `matrix` [M, D] at their `positions` [N] unless -1."""
        indices = np.flatnonzero(positions >= 0)
        if len(indices):
            indices = indices[~self.holds(keys[indices])]
        size = chunk_rows(self.dim)
        for start in range(0, len(indices), size):
            chunk = indices[start : start + size]
            self.append(keys[chunk], matrix[positions[chunk]])


def _checksum_records(records: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The CRC-32 [N] of the features and the key of the `records` [M] at these `positions` [N]."""
    contents = records.view(np.uint8).reshape(len(records), records.itemsize)[:, :-4]
    return np.fromiter((zlib.crc32(contents[position].data) for position in positions), "<u4", len(positions))


def list_stores(
    folder: Path, model: ClusterModel, precisions: Sequence[PrecisionName] = ("fp32", "bf16", "fp16")
) -> list[EmbeddingStore]:
    """For `model`'s encoder and way of reading, one in each of `precisions`. Their files need not exist."""
    assert model.encoder is not None
    description, weights = model.encoder.identity()
    digest = hashlib.sha256(json.dumps([description, decoder_options(model.reading)], sort_keys=True).encode())
    for tensor in weights:
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return [EmbeddingStore(folder, digest.hexdigest()[:16], name, model.encoder.dim) for name in precisions]


def open_store(
    out: Path,
    lender: Path | None,
    model: ClusterModel,
    inputs: Inputs,
    keys: np.ndarray,
    precisions: Sequence[PrecisionName],
    *,
    fresh: bool,
) -> EmbeddingStore:
    """The store for `model`'s encoder, in one of `precisions` that has any of `keys` [N], or else in the first.

    What the folder `lender` holds of the wanted rows is copied into it. For rank 0 alone.
    """
    encoder = model.encoder
    assert encoder is not None
    reading = decoder_options(model.reading)
    stores: dict[str, EmbeddingStore] = {store.precision: store for store in list_stores(out, model, precisions)}

    wanted = inputs.is_wanted
    images = [] if fresh else list(inputs.images.values())  # Format 1 did not know them by their content.
    network = encoder.describe(), encoder.backbone.state_dict()
    for folder in filter(None, [lender, out]):
        found = read_format_1_embeddings(folder, images, *network, reading, list(stores), keep_unused=folder == out)
        for name, matrix, positions in found:
            stores[name].copy_missing(keys[wanted], matrix, positions[wanted])

    latest = read_summary(lender or out, strict=False).get("precision")
    for store in sorted(stores.values(), key=lambda store: store.precision != latest):
        if lender is not None:
            lent = replace(store, folder=lender)
            positions = lent.find(keys[wanted])  # before it is mapped, since a job there may be appending
            store.copy_missing(keys[wanted], lent.read()["features"], positions)
        if store.holds(keys[wanted]).any():
            return store
    return stores[precisions[0]]


@memory_advice("lower --batch-size or --size, or choose a smaller --encoder")
def embed_missing(
    store: EmbeddingStore,
    encoder: Encoder,
    inputs: Inputs,
    keys: np.ndarray,
    device: torch.device,
    batch_size: int | None,
) -> StoredFeatures:
    """Compute the wanted rows that `store` lacks under their `keys` [N], and return all that it has. Collective."""
    rows = np.flatnonzero(inputs.is_wanted)
    positions = on_rank0(store.find, keys[rows])
    missing = rows[positions < 0]
    if len(missing) and (damaged := on_rank0(store.holds, keys[missing]).sum()):
        warn(f"{damaged:,} of the embeddings in {store.folder} are damaged, and are computed again")
    precision = Precision.choose(store.precision, device)
    how = f"{encoder.name} at {encoder.preprocessing.size} px, on {device.type} in {precision.name}"
    if encoder.preprocessing.crop_fraction is not None:
        how += ". It was stored with a centre crop, and sees only that"
    say(f"{len(rows):,} images, {len(rows) - len(missing):,} of them embedded already; {how}")

    failures = _append_all(store, keys, embed(encoder, inputs, missing, precision, batch_size=batch_size))
    if len(missing) > len(failures):
        positions = on_rank0(store.find, keys[rows])

    is_found = positions >= 0
    if is_found.sum() + len(failures) < len(rows):
        raise InputError(f"embeddings in {store.folder} were damaged while this job ran; repeat the command")
    on_rank0(_announce_unused, store, int(is_found.sum()))
    records = store.read()
    is_visible = generalized_all_gather(bool(len(records) > positions.max(initial=-1)))
    if not all(is_visible):
        raise InputError(f"rank {is_visible.index(False)} cannot see {store.path}; all ranks must share --out")
    return StoredFeatures(records["features"], positions[is_found], rows[is_found], sorted(failures))


def _append_all(store: EmbeddingStore, keys: np.ndarray, batches: Iterator[Features]) -> Failures:
    """Store all ranks' `batches`, which are equally many, under the `keys` of their rows. Returns their failures.

    Rank 0 gathers a few seconds' worth at a time, and writes them in a thread while all ranks go on.
    """

    def append(by_rank: list[list[Features]]) -> None:
        for batch in chain.from_iterable(by_rank):
            store.append(keys[batch.rows], batch.values.numpy())

    def plan(held: list[Features], seconds: float, written: Future[None]) -> int:
        """Raise the error of the last write, or say how many batches to hold next. One rank holds none back."""
        written.result()
        fitting = chunk_rows(store.dim) // max(len(held[0].rows) + len(held[0].failures), 1)
        in_time = len(held) * _SECONDS_BETWEEN_WRITES / seconds
        return 1 if get_world_size() == 1 else int(max(1, min(in_time, _CHUNKS_PER_WRITE * fitting)))

    failures: Failures = []
    count = 1
    with ThreadPoolExecutor(1) as writer:
        written = writer.submit(append, [])
        began = time.perf_counter()
        while held := [replace(batch, values=batch.values.cpu()) for batch in islice(batches, count)]:
            failures += [failure for batch in held for failure in batch.failures]
            by_rank = generalized_gather(held)
            count = on_rank0(plan, held, time.perf_counter() - began, written)
            written, began = writer.submit(append, by_rank), time.perf_counter()
        on_rank0(written.result)
    return list(chain.from_iterable(generalized_all_gather(failures)))


def _announce_unused(store: EmbeddingStore, num_used: int) -> None:
    """Nothing is ever pruned, so say when most of the store's space serves other images or settings."""
    used = num_used * store.record_type.itemsize
    unused = sum(path.stat().st_size for path in store.path.parent.glob("*.bin")) - used
    if unused > used:
        say(f"{store.path.parent} also keeps {unused / 1e6:,.1f} MB of embeddings of other images or settings")


def write_embeddings(features: StoredFeatures, folder: Path, staging: Path) -> None:
    """Write `embeddings.npy` into `staging`, unless `folder`'s is equal: it may have gigabytes."""
    with suppress(OSError), (folder / EMBEDDINGS_FILE).open("rb") as file:
        if all(file.read(len(part)) == part for part in _encode_npy(features)) and not file.read(1):
            return
    with (staging / EMBEDDINGS_FILE).open("wb") as file:  # Not through a memory map, where a full disk kills.
        file.writelines(_encode_npy(features))


def _encode_npy(features: StoredFeatures) -> Iterator[bytes]:
    header = io.BytesIO()
    shape = len(features.rows), features.matrix.shape[1]
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    yield header.getvalue()
    for chunk in features.chunks(torch.device("cpu")):
        yield chunk.values.numpy().tobytes()
