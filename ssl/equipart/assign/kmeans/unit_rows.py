"""A rank's features, served as unit rows on the working device, wherever they are stored."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from equipart.assign import dispatch, host

Matrix = Tensor | np.ndarray  # [rows, dim]; the array may be a memory map

_CPU_PIECE_VALUES = 3 * 2**20  # Small enough to stay in the cache between scaling and use.
_GPU_PIECE_VALUES = 2**25
_CPU_KEPT_BYTES = 2**27


class Features:
    """Unit rows are fp16 for the kernels, and otherwise `dtype`. A zero row stays zero."""

    def __init__(self, source: Matrix, clusters: int, device: torch.device | str | None) -> None:
        self._source = source.detach() if isinstance(source, Tensor) else source
        self.rows, self.dim = len(source), int(source.shape[1])
        home = source.device if isinstance(source, Tensor) else "cpu"
        self.device = torch.empty(0, device=device or home).device
        wide = source.dtype == torch.float64 if isinstance(source, Tensor) else source.dtype.type is np.float64
        self.dtype = torch.float64 if wide else torch.float32
        self.fused = dispatch.fuse_kmeans(self.device, self.dtype, clusters, self.dim)
        self.lengths = torch.empty(self.rows, dtype=self.dtype, device=self.device)  # Set by the first pass.
        self._measured = False
        self._kept: Tensor | None = None

    def prepare(self) -> None:
        """Make the first of many passes, and keep the unit rows if there is room."""
        size = self.rows * self.dim * (2 if self.fused else self.dtype.itemsize)
        kept = self._empty(self.rows) if size <= _room(self.device) else None
        for _ in self._pass(kept):
            pass
        self._kept, self._measured = kept, True

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """Each piece's place among the rows, and its unit rows `[piece, dim]`, which the next piece overwrites."""
        if self._kept is None:
            yield from self._pass(None)
        elif self.rows:
            yield slice(None), self._kept

    def take(self, indices: Tensor) -> Tensor:
        """The unit rows `[n, dim]` at `indices [n]`."""
        if self._kept is not None:
            return self._kept.index_select(0, indices)
        if isinstance(self._source, Tensor):
            raw = self._source.index_select(0, indices.to(self._source.device))
        else:
            raw = as_tensor(self._source[indices.cpu().numpy()])
        lengths = self.lengths.index_select(0, indices)
        return self._scale(raw.to(self.device), self._empty(len(raw)), lengths, self._measured)

    def unit(self, rows: Tensor) -> Tensor:
        """Any other `rows [n, dim]`, such as centroids, in the same form as the features."""
        rows = rows.to(self.device)
        return self._scale(rows, self._empty(len(rows)), self.lengths.new_empty(len(rows)), False)

    def _pass(self, kept: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        buffer = None
        for place, raw in self._read():
            if buffer is None:
                buffer = self._empty(len(raw)) if kept is None else kept
            units = buffer[: len(raw)] if kept is None else kept[place]
            yield place, self._scale(raw, units, self.lengths[place], self._measured)

    def _empty(self, rows: int) -> Tensor:
        if self.fused:
            from equipart.assign.kernels.tiles import empty_halves

            return empty_halves(rows, self.dim, self.device)
        return host.empty(rows, self.dim, self.lengths)

    def _scale(self, raw: Tensor, units: Tensor, lengths: Tensor, measured: bool) -> Tensor:
        if self.fused:
            from equipart.assign.kernels.lloyd import normalise

            normalise(raw, units, lengths)
            return units
        raw = raw.to(self.dtype)
        if not measured:
            # In float64 the squares cannot overflow, and the order of the sum leaves no trace in float32.
            lengths.copy_(torch.linalg.vector_norm(raw, dim=1, dtype=torch.float64))
        return torch.div(raw, lengths.clamp_min(torch.finfo(self.dtype).tiny)[:, None], out=units)

    def _read(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(256, (_CPU_PIECE_VALUES if self.device.type == "cpu" else _GPU_PIECE_VALUES) // self.dim)
        places = [slice(start, start + step) for start in range(0, self.rows, step)]
        raws = (self._source[place] for place in places)
        if self.device.type == "cuda" and (isinstance(self._source, np.ndarray) or self._source.is_cpu):
            return zip(places, _upload(raws, self.device), strict=True)
        return zip(places, (as_tensor(raw).to(self.device) for raw in raws), strict=True)


def unit_rows(rows: Tensor) -> Tensor:
    """Scale `[rows, dim]` to length 1, however long or short they are. A zero row stays zero."""
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
    return (rows / lengths.clamp_min(1e-300)).to(rows.dtype)


def as_tensor(rows: Matrix) -> Tensor:
    if isinstance(rows, Tensor):
        return rows
    # torch takes no read-only, reversed or big-endian array; those are copied.
    dtype = rows.dtype.newbyteorder("=") if rows.dtype.type in (np.float16, np.float64) else np.dtype(np.float32)
    return torch.from_numpy(np.require(rows, dtype, ["C", "W", "E"]))


def _room(device: torch.device) -> int:
    """The bytes that a copy of the features may take."""
    if device.type != "cuda":
        return _CPU_KEPT_BYTES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2


def _upload(pieces: Iterator[Matrix], device: torch.device) -> Iterator[Tensor]:
    """Read one piece from the host and send it while the GPU works on the one before."""
    working, sending = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    unfinished: deque[torch.Event] = deque()
    for piece in pieces:
        pinned = as_tensor(piece).contiguous().pin_memory()
        if len(unfinished) == 2:  # Otherwise a fast host would end up with everything pinned and on the GPU.
            unfinished.popleft().synchronize()
        with torch.cuda.stream(sending):
            sent = pinned.to(device, non_blocking=True)
        working.wait_stream(sending)
        sent.record_stream(working)
        yield sent
        unfinished.append(working.record_event())
