"""A rank's features, read as L2-normalised rows on the compute device, wherever they are stored."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.assign import cpu_ops, dispatch

Matrix = Tensor | np.ndarray  # [N, D]; the array may be a memory map
M = TypeVar("M", Tensor, np.ndarray, Matrix)

_CPU_CHUNK_VALUES = 2**18  # Small enough to stay in the cache between scaling and use.
_GPU_CHUNK_VALUES = 2**25
_MAX_CPU_CACHE_BYTES = 2**24


class Located(NamedTuple):
    """Some rows, as compiled loops read them: row `indices[i]` is `matrix[positions[i]]`, before it is normalised."""

    indices: np.ndarray  # [N]
    lengths: np.ndarray  # [all rows]
    matrix: np.ndarray  # [any, D]
    positions: np.ndarray  # [N]


class UnitRows:
    """Normalised chunks of `source [N, D]`: fp16 for the kernels, and otherwise `dtype`. A zero row stays zero."""

    def __init__(self, source: Matrix, clusters: int, device: torch.device | str | None) -> None:
        self._source = source.detach() if isinstance(source, Tensor) else source
        self.rows = len(source)
        self.dim = int(source.shape[1])
        source_device = source.device if isinstance(source, Tensor) else "cpu"
        self.device = torch.empty(0, device=device or source_device).device
        is_float64 = source.dtype == torch.float64 if isinstance(source, Tensor) else source.dtype.type is np.float64
        self.dtype = torch.float64 if is_float64 else torch.float32
        self.fused = dispatch.fuse_kmeans(self.device, self.dtype, clusters, self.dim)
        self.lengths = torch.empty(self.rows, dtype=self.dtype, device=self.device)  # Set by the first pass.
        self._measured = False
        self._cache: Tensor | None = None

    def prepare(self) -> None:
        """Measure the norms, and cache the unit rows if they fit. Call it before making several passes."""
        size = self.rows * self.dim * (2 if self.fused else self.dtype.itemsize)
        cache = self._empty(self.rows) if size <= _cache_budget(self.device) else None
        if cache is None and not self.fused:
            for span, raw in self._read():
                self.lengths[span] = _lengths(raw.to(self.dtype))
        else:
            deque(self._normalise_chunks(cache), maxlen=0)
        self._cache = cache
        self._measured = True

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's slice and its unit rows `[chunk, D]`, which the next chunk may overwrite."""
        if self._cache is None:
            yield from self._normalise_chunks(None)
        elif self.rows:
            yield slice(None), self._cache

    def take(self, indices: Tensor | slice) -> Tensor:
        """The unit rows `[N, D]` at `indices [N]`. For a slice, they may be a view of the cache."""
        if self._cache is not None:
            return _select(self._cache, indices)
        raw = as_tensor(_select(self._source, indices)).to(self.device)
        return self._normalise(raw, self._empty(len(raw)), _select(self.lengths, indices), self._measured)

    def locate(self, indices: np.ndarray) -> Located:
        """For a CPU. The matrix is the source itself if that has the right form, so that only rows in use are read."""
        if self._array is not None:
            return Located(indices, self.lengths.numpy(), self._array, indices)
        raw = as_tensor(_select(self._source, torch.from_numpy(indices))).to("cpu", self.dtype).contiguous()
        return Located(indices, self.lengths.numpy(), _read_only(raw.numpy()), np.arange(len(indices)))

    def unit(self, rows: Tensor) -> Tensor:
        """Any other `rows [N, D]`, such as centroids, in the same form as the features."""
        rows = rows.to(self.device)
        return self._normalise(rows, self._empty(len(rows)), self.lengths.new_empty(len(rows)), False)

    @cached_property
    def _array(self) -> np.ndarray | None:
        source = self._source
        if isinstance(source, Tensor):
            is_usable = source.is_cpu and source.dtype == self.dtype and source.is_contiguous()
            return _read_only(source.numpy()) if is_usable else None
        is_usable = source.dtype == self.lengths.numpy().dtype and source.flags.c_contiguous and source.flags.aligned
        return _read_only(source) if is_usable else None

    def _normalise_chunks(self, cache: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        buffer = None
        for span, raw in self._read():
            if buffer is None:
                buffer = self._empty(len(raw)) if cache is None else cache
            units = buffer[: len(raw)] if cache is None else cache[span]
            yield span, self._normalise(raw, units, self.lengths[span], self._measured)

    def _empty(self, rows: int) -> Tensor:
        if self.fused:
            from equipart.assign.kernels.tiles import empty_halves

            return empty_halves(rows, self.dim, self.device)
        return cpu_ops.empty(rows, self.dim, self.lengths)

    def _normalise(self, raw: Tensor, units: Tensor, lengths: Tensor, measured: bool) -> Tensor:
        if self.fused:
            from equipart.assign.kernels.kmeans import normalise

            normalise(raw, units, lengths)
            return units
        raw = raw.to(self.dtype)
        if not measured:
            lengths.copy_(_lengths(raw))
        return torch.div(raw, lengths.clamp_min(torch.finfo(self.dtype).tiny)[:, None], out=units)

    def _read(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(256, (_CPU_CHUNK_VALUES if self.device.type == "cpu" else _GPU_CHUNK_VALUES) // self.dim)
        spans = [slice(start, start + step) for start in range(0, self.rows, step)]
        raws = (self._source[span] for span in spans)
        if self.device.type == "cuda" and (isinstance(self._source, np.ndarray) or self._source.is_cpu):
            return zip(spans, _upload(raws, self.device), strict=True)
        return zip(spans, (as_tensor(raw).to(self.device) for raw in raws), strict=True)


def unit_rows(rows: Tensor) -> Tensor:
    """L2-normalise `[N, D]` without overflow or underflow. A zero row stays zero."""
    if torch.compiler.is_exporting():  # Many runtimes have no float64.
        largest = rows.abs().amax(1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
        return F.normalize(rows / largest)
    return (rows / _lengths(rows).clamp_min(1e-300)[:, None]).to(rows.dtype)


def row_scales(rows: Tensor) -> Tensor:
    """A power of two `[N, 1]` near the largest value in each of `rows [N, D]`. Dividing by it is exact."""
    largest = rows.detach().abs().amax(1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
    return largest / (2 * largest.frexp().mantissa)


def as_tensor(rows: Matrix) -> Tensor:
    if isinstance(rows, Tensor):
        return rows
    # torch takes no read-only, reversed or big-endian array; those are copied.
    dtype = rows.dtype.newbyteorder("=") if rows.dtype.type in (np.float16, np.float64) else np.dtype(np.float32)
    return torch.from_numpy(np.require(rows, dtype, ["C", "W", "E"]))


def _select(matrix: M, rows: Tensor | slice) -> M:
    if isinstance(rows, slice):
        return matrix[rows]
    return matrix.index_select(0, rows.to(matrix.device)) if isinstance(matrix, Tensor) else matrix[rows.cpu().numpy()]


def _lengths(rows: Tensor) -> Tensor:
    """Of `rows [N, D]`. No square overflows or underflows, and the order of the sum does not show in float32."""
    if rows.dtype != torch.float64:
        return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64)
    scales = row_scales(rows)
    return torch.linalg.vector_norm(rows / scales, dim=1) * scales[:, 0]


def _read_only(array: np.ndarray) -> np.ndarray:
    """A view of one kind for any array, since Numba compiles again for each kind."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


def _cache_budget(device: torch.device) -> int:
    """The bytes that a copy of the features may take."""
    if device.type != "cuda":
        return _MAX_CPU_CACHE_BYTES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2


def _upload(chunks: Iterator[Matrix], device: torch.device) -> Iterator[Tensor]:
    """Copy each chunk to the GPU on a side stream, overlapping with the work on the previous one."""
    compute_stream = torch.cuda.current_stream(device)
    copy_stream = torch.cuda.Stream(device)
    unfinished: deque[torch.Event] = deque()
    for chunk in chunks:
        pinned = as_tensor(chunk).contiguous().pin_memory()
        if len(unfinished) == 2:  # Otherwise a fast host would end up with everything pinned and on the GPU.
            unfinished.popleft().synchronize()
        with torch.cuda.stream(copy_stream):
            sent = pinned.to(device, non_blocking=True)
        compute_stream.wait_stream(copy_stream)
        sent.record_stream(compute_stream)
        yield sent
        unfinished.append(compute_stream.record_event())
