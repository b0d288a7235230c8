"""From images to features, for `train`, `eval`, `cluster` and `predict`. Features are always passed on in chunks."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_global_rank

from equipart.clusters.inputs import BAD_EMBEDDING, Failures, Inputs
from equipart.common.console import format_seconds
from equipart.common.precision import Precision, without_tf32
from equipart.distributed import generalized_all_gather, generalized_gather, get_rank, get_world_size, share
from equipart.distributed.stop import progress, progress_bar
from equipart.models import Encoder
from equipart.models.inference import for_inference
from equipart_data.loading.loader import open_loader

T = TypeVar("T")

_CHUNK_VALUES = 2**21
_BATCH_PIXELS = {"cpu": 16 * 224**2, "cuda": 256 * 224**2}
_MAX_BATCH_SIZE = 2048


@dataclass(frozen=True, eq=False)
class Features:
    """One batch's features, or all of one rank's."""

    rows: np.ndarray  # [N], ascending
    values: Tensor  # [N, D]
    failures: Failures = field(default_factory=list)  # the rows that were tried, and have no features

    @classmethod
    def usable(cls, rows: np.ndarray, values: Tensor, failures: Failures, *, allow_zero: bool = False) -> "Features":
        """Keep the finite `values` [N, D] that are not zero, and add the other `rows` [N] to the failures."""
        largest = values.abs().amax(1).cpu().numpy()
        is_finite = np.isfinite(largest)
        is_usable = is_finite & ((largest > 0) | allow_zero)
        if is_usable.all():
            return cls(rows, values, failures)
        reasons = np.where(is_finite, f"{BAD_EMBEDDING} is zero", f"{BAD_EMBEDDING} holds NaN or infinity")
        unusable = list(zip(rows[~is_usable].tolist(), reasons[~is_usable].tolist(), strict=True))
        return cls(rows[is_usable], values[torch.from_numpy(is_usable)], failures + unusable)

    def part(self, part: slice) -> "Features":
        """A view of some rows."""
        return Features(self.rows[part], self.values[part])

    def gather_values(self, group: ProcessGroup | None) -> np.ndarray:
        """All ranks' values [N, D] in rank order, on the CPU of the first rank of `group`. Collective."""
        if get_world_size(group) == 1:
            return self.values.cpu().numpy()
        counts = generalized_all_gather(len(self.rows), group)
        offsets = np.cumsum([0, *counts[:-1]])
        matrix = np.empty((sum(counts) if get_rank(group) == 0 else 0, self.values.shape[1]), np.float32)
        for chunk in self.chunks(group):
            for rank, values in enumerate(gather_to_first(chunk.values.cpu().numpy(), group)):
                matrix[offsets[rank] : offsets[rank] + len(values)] = values
                offsets[rank] += len(values)
        return matrix

    def chunks(self, group: ProcessGroup | None) -> Iterator["Features"]:
        """Views of a bounded size, equally many on all ranks of `group`. Collective."""
        most_rows = max(generalized_all_gather(len(self.rows), group))
        size = chunk_rows(self.values.shape[1])
        for start in range(0, max(most_rows, 1), size):
            failures = self.failures if start == 0 else []
            yield Features(self.rows[start : start + size], self.values[start : start + size], failures)


@dataclass(frozen=True, eq=False)
class StoredFeatures:
    """Features in a matrix that all ranks see. `matrix[positions[i]]` belongs to the inputs' row `rows[i]`."""

    matrix: np.ndarray  # [any, D], usually memory-mapped
    positions: np.ndarray  # [N]
    rows: np.ndarray  # [N], ascending
    failures: Failures = field(default_factory=list)

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, *, allow_zero: bool = False) -> "StoredFeatures":
        """The usable rows of `matrix` [N, D]."""
        all_rows = np.arange(len(matrix))
        failures: Failures = []
        for chunk in cls(matrix, all_rows, all_rows).chunks(torch.device("cpu")):
            failures += Features.usable(chunk.rows, chunk.values, [], allow_zero=allow_zero).failures
        rows = np.delete(all_rows, [row for row, _ in failures])
        return cls(matrix, rows, rows, failures)

    def select(self, is_wanted: np.ndarray) -> "StoredFeatures":
        """Keep the rows for which `is_wanted`, a mask over all rows of the inputs, is true."""
        kept = is_wanted[self.rows]
        failures = [(row, reason) for row, reason in self.failures if is_wanted[row]]
        return replace(self, positions=self.positions[kept], rows=self.rows[kept], failures=failures)

    def chunks(
        self, device: torch.device, indices: np.ndarray | None = None, *, is_shared: bool = False
    ) -> Iterator[Features]:
        """The float32 features of `rows[indices]`, or of all rows, a bounded number at a time.

        If the pass `is_shared`, each rank gets its shard of every chunk.
        """
        if indices is None:
            indices = np.arange(len(self.rows))
        rank = get_rank() if is_shared else 0
        world_size = get_world_size() if is_shared else 1
        size = world_size * chunk_rows(self.matrix.shape[1])
        for start in progress(range(0, max(len(indices), 1), size), "reading embeddings: chunk"):
            chunk = indices[start : start + size]
            chunk = chunk[share(len(chunk), rank, world_size)]
            with np.errstate(over="ignore"):
                values = np.ascontiguousarray(self.matrix[self.positions[chunk]], dtype=np.float32)
            failures = self.failures if start == 0 and rank == 0 else []
            yield Features(self.rows[chunk], torch.from_numpy(values).to(device), failures)


def embed(
    encoder: Encoder,
    inputs: Inputs,
    rows: np.ndarray,
    precision: Precision,
    *,
    batch_size: int | None = None,
    workers: int | None = None,
    group: ProcessGroup | None = None,
) -> Generator[Features, None, None]:
    """Stream the features of this rank's shard of the ascending `rows` [N], in at least float32.

    Each split is cut into one contiguous shard per rank of `group`. Every rank yields equally many batches, of at
    most `batch_size` images, so the consumer may call collectives. An image that cannot be read, or whose features
    are zero or not finite, is among its batch's failures. `encoder` must be in evaluation mode.
    """
    world_size = get_world_size(group)
    batch_size = batch_size or default_batch_size(encoder, precision.device)
    encoder = for_inference(encoder, precision)
    done = 0
    began = time.monotonic()
    with progress_bar("image", len(rows), group=group, obeys_deadline=True) as bar:
        for images, first_row, part in inputs.by_split(rows):
            indices = rows[part] - first_row
            shard = indices[share(len(indices), get_rank(group), world_size)]
            starts = range(0, math.ceil(len(indices) / world_size), batch_size)
            requests = (shard[start : start + batch_size] for start in starts)

            with open_loader(images, precision.device, encoder.preprocessing.size, workers) as loader:
                for batch in loader.load(requests):
                    with torch.no_grad(), without_tf32(), precision.autocast():
                        values = encoder(encoder.preprocessing(batch, dtype=precision.compute))
                    unread = [(first_row + index, reason) for index, reason in batch.failures]
                    values = values.to(precision.weights, copy=True)  # A class token is a view of all the tokens.
                    yield Features.usable(first_row + batch.indices, values, unread)

                    done = min(done + world_size * batch_size, part.stop)
                    speed = done / (time.monotonic() - began)
                    bar.update(done, f"{speed:,.1f} images/s, {format_seconds((len(rows) - done) / speed)} left")


def default_batch_size(encoder: Encoder, device: torch.device) -> int:
    """Images at a time on each rank."""
    fitting = _BATCH_PIXELS[device.type] // encoder.preprocessing.size**2
    return max(1, min(fitting, _MAX_BATCH_SIZE))


def collect(batches: Iterable[Features], capacity: int) -> Features:
    """Join one or more `batches` of at most `capacity` rows in all."""
    rows = []
    failures: Failures = []

    def values() -> Iterator[Tensor]:
        for batch in batches:
            rows.append(batch.rows)
            failures.extend(batch.failures)
            yield batch.values

    joined = concatenate(values(), capacity)
    return Features(np.concatenate(rows), joined, failures)


def concatenate(chunks: Iterable[Tensor], capacity: int) -> Tensor:
    """`torch.cat` of one or more `chunks` [n, D] of at most `capacity` rows in all, without holding them twice."""
    joined = None
    count = 0
    for chunk in chunks:
        if joined is None:
            joined = chunk.new_empty(capacity, chunk.shape[1])
        joined[count : count + len(chunk)] = chunk
        count += len(chunk)
    assert joined is not None
    return joined[:count]


def gather_to_first(data: T, group: ProcessGroup | None) -> list[T]:
    """Every rank's `data` on the first rank of `group`, and an empty list elsewhere."""
    first = 0 if group is None else get_global_rank(group, 0)
    return generalized_gather(data, first, group)


def chunk_rows(dim: int) -> int:
    """How many rows of `dim` values make one chunk."""
    return max(1, _CHUNK_VALUES // dim)
