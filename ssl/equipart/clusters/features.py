"""The features of a catalogue's rows: computed by all ranks as a stream, or read from a memory map in pieces."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import monotonic

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from equipart.clusters.catalogue import Catalogue, Failures
from equipart.clusters.embed import open_loader
from equipart.devices import Precision
from equipart.distributed import generalized_gather, get_rank, get_world_size, on_rank0, share
from equipart.errors import InputError
from equipart.models import Encoder
from equipart.terminal import ProgressDisplay, format_seconds

_PIECE_VALUES = 2**22
_PIXELS_AT_ONCE = {"cpu": 8 * 224**2, "cuda": 256 * 224**2}
_MOST_AT_ONCE = 2048

Consumer = Callable[[np.ndarray, np.ndarray], None]  # takes rows [n] and their float32 features [n, dim]


@dataclass(frozen=True, eq=False)
class StoredFeatures:
    """`matrix[places[i]]` belongs to the catalogue's row `rows[i]`. The rows ascend."""

    matrix: np.ndarray  # [any, dim]
    places: np.ndarray  # [n]
    rows: np.ndarray  # [n]

    @classmethod
    def usable(cls, matrix: np.ndarray) -> tuple["StoredFeatures", Failures]:
        """The rows of someone's `matrix` [rows, dim] that have a direction, and the others."""
        everything = np.arange(len(matrix))
        failures: Failures = []
        for some in cls(matrix, everything, everything).pieces(everything):
            failures += _without_direction(some, _as_float32(matrix[some]))[1]
        rows = np.delete(everything, [row for row, _ in failures])
        return cls(matrix, rows, rows), failures

    def pieces(self, which: np.ndarray) -> list[np.ndarray]:
        """`which` [n], cut into pieces whose features fit in memory."""
        step = max(1, _PIECE_VALUES // self.matrix.shape[1])
        return np.split(which, range(step, len(which), step))

    def read(self, which: np.ndarray, device: torch.device) -> Iterator[Tensor]:
        """The features of `rows[which]`, as float32 [piece, dim]."""
        for some in self.pieces(which):
            yield torch.from_numpy(_as_float32(self.matrix[self.places[some]])).to(device)


@torch.no_grad()
def stream_features(
    encoder: Encoder,
    catalogue: Catalogue,
    rows: np.ndarray,
    consume: Consumer,
    precision: Precision,
    batch_size: int | None,
) -> Failures:
    """Encode `rows` [n] on all ranks, `batch_size` at a time on each, and call `consume` in order on rank 0."""
    device, size, world = precision.device, encoder.preprocessing.size, get_world_size()
    step = world * (batch_size or max(1, min(_PIXELS_AT_ONCE[device.type] // size**2, _MOST_AT_ONCE)))
    encoder = with_weights_in(encoder, precision.compute)
    failures: Failures = []
    done, began = 0, monotonic()
    with ProgressDisplay(0, len(rows), "image") as display:
        for images, first, places in catalogue.by_split(rows):
            requests = np.split(rows[places] - first, range(step, len(places), step))
            with open_loader(images, device, size) as loader:
                batches = loader.load(request[share(len(request), get_rank(), world)] for request in requests)
                for request, batch in zip(requests, batches, strict=True):
                    with precision.autocast():
                        features = encoder(encoder.preprocessing(batch, dtype=precision.compute))
                    unread = [(first + index, reason) for index, reason in batch.failures]
                    parts = generalized_gather((first + batch.indices, features.float().cpu().numpy(), unread))
                    failures += on_rank0(partial(_hand_over, parts, consume))
                    done += len(request)
                    rate = done / (monotonic() - began)
                    display.advance(done)
                    left = format_seconds((len(rows) - done) / rate)
                    display.show(done, f"{rate:,.1f} images/s, {left} left", always=done == len(rows))
    return sorted(failures)


def with_weights_in(encoder: Encoder, dtype: torch.dtype) -> Encoder:
    """In bf16, a copy with such weights: autocast alone would convert them for each batch, and add in float32."""
    if dtype != torch.bfloat16:
        return encoder
    converted = copy.deepcopy(encoder)
    for layer in converted.modules():
        if not isinstance(layer, _BatchNorm):  # Its running statistics need their precision.
            for weight in layer.parameters(recurse=False):
                weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
    return converted


def check_options(precision: str | None, **counts: int | None) -> None:
    if precision not in (None, "auto", "fp32", "bf16", "fp16"):
        raise InputError(f"--precision must be auto, fp32, bf16 or fp16, not {precision!r}")
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"--{name.replace('_', '-')} must be at least 1, not {count}")


@contextmanager
def exact_float32() -> Iterator[None]:
    """cuDNN's default TF32 keeps 10 bits, and its kernels change with the batch size; so would the clusters."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _hand_over(parts: list[tuple[np.ndarray, np.ndarray, Failures]], consume: Consumer) -> Failures:
    rows, features, unread = zip(*parts, strict=True)
    all_rows, all_features = np.concatenate(rows), np.concatenate(features)
    good, failures = _without_direction(all_rows, all_features)
    if good.any():
        consume(all_rows[good], all_features[good])
    return [failure for theirs in (*unread, failures) for failure in theirs]


def _without_direction(rows: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, Failures]:
    """Which of `features` [n, dim] can be clustered, as bool [n], and why the other `rows` [n] cannot."""
    finite = np.isfinite(features).all(1)
    good = finite & features.any(1)
    reasons = np.where(finite[~good], "its embedding is zero", "its embedding holds NaN or infinity")
    return good, list(zip(rows[~good].tolist(), reasons.tolist(), strict=True))


def _as_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, dtype=np.float32)
