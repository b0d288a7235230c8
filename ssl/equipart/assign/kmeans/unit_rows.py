"""A rank's features, read as L2-normalised rows on the compute device, wherever they are stored."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.assign import cpu_ops, dispatch

Matrix = Tensor | np.ndarray  # [N, D]; the array may be a memory map

_CPU_CHUNK_VALUES = 3 * 2**20  # Small enough to stay in the cache between scaling and use.
_GPU_CHUNK_VALUES = 2**25
_MAX_CPU_CACHE_BYTES = 2**27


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
        for _ in self._normalise_chunks(cache):
            pass
        self._cache = cache
        self._measured = True

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's slice and its unit rows `[chunk, D]`, which the next chunk may overwrite."""
        if self._cache is None:
            yield from self._normalise_chunks(None)
        elif self.rows:
            yield slice(None), self._cache

    def take(self, indices: Tensor) -> Tensor:
        """The unit rows `[N, D]` at `indices [N]`."""
        if self._cache is not None:
            return self._cache.index_select(0, indices)
        if isinstance(self._source, Tensor):
            raw = self._source.index_select(0, indices.to(self._source.device))
        else:
            raw = as_tensor(self._source[indices.cpu().numpy()])
        lengths = self.lengths.index_select(0, indices)
        return self._normalise(raw.to(self.device), self._empty(len(raw)), lengths, self._measured)

    def unit(self, rows: Tensor) -> Tensor:
        """Any other `rows [N, D]`, such as centroids, in the same form as the features."""
        rows = rows.to(self.device)
        return self._normalise(rows, self._empty(len(rows)), self.lengths.new_empty(len(rows)), False)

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
            # In float64 the squares cannot overflow, and the order of the sum does not show in float32.
            lengths.copy_(torch.linalg.vector_norm(raw, dim=1, dtype=torch.float64))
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
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
    return (rows / lengths.clamp_min(1e-300)).to(rows.dtype)


def as_tensor(rows: Matrix) -> Tensor:
    if isinstance(rows, Tensor):
        return rows
    # torch takes no read-only, reversed or big-endian array; those are copied.
    dtype = rows.dtype.newbyteorder("=") if rows.dtype.type in (np.float16, np.float64) else np.dtype(np.float32)
    return torch.from_numpy(np.require(rows, dtype, ["C", "W", "E"]))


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
