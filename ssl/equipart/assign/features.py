"""A rank's features, served as unit rows in pieces, wherever they are stored."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

Matrix = Tensor | np.ndarray  # [rows, dim]; the array may be a memory map

_PIECE_VALUES = 2**23


def unit_rows(rows: Tensor) -> Tensor:
    """Scale `[rows, dim]` to length 1. A zero row stays zero, and a row with NaN or infinity gets NaN."""
    tiny = torch.finfo(rows.dtype).tiny
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    rows = rows / rows.abs().amax(1, keepdim=True).clamp_min_(tiny)
    return rows.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min_(tiny))


class Features:
    def __init__(self, source: Matrix, device: torch.device | str | None) -> None:
        self.source = source.detach() if isinstance(source, Tensor) else source
        self.rows, self.dim = source.shape
        self.device = torch.device(device or (source.device if isinstance(source, Tensor) else "cpu"))
        self.dtype = torch.float64 if source.dtype in (torch.float64, np.float64) else torch.float32
        self._step = max(1, _PIECE_VALUES // self.dim)
        self._kept = self._load(slice(None)) if self.rows <= self._step else None

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """Each piece's place among the rows, and its unit rows `[piece, dim]`."""
        for start in range(0, self.rows, self._step):
            place = slice(start, start + self._step)
            yield place, self._load(place) if self._kept is None else self._kept

    def take(self, indices: Tensor) -> Tensor:
        """The unit rows `[n, dim]` at `indices [n]`."""
        return self._load(indices.cpu().numpy()) if self._kept is None else self._kept[indices]

    def _load(self, which: slice | np.ndarray) -> Tensor:
        rows = self.source[which]
        return unit_rows((rows if isinstance(rows, Tensor) else torch.tensor(rows)).to(self.device, self.dtype))
