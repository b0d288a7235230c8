"""Tile shapes of the kernels that multiply matrices, and helpers for launching them."""

import functools
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class Tile(NamedTuple):
    rows: int  # Held by one program.
    columns: int  # Streamed past them in one step.
    depth: int  # Dimensions in one step.
    warps: int
    stages: int

    def options(self) -> dict[str, Any]:
        shape = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return {**shape, "num_warps": self.warps, "num_stages": self.stages}


# By kernel, then by the largest dimension that an entry serves; the last entry also serves anything wider.
# These are sized for Hopper's registers and shared memory, and have not been tuned on a GPU.
HOPPER = {
    "nearest": {
        64: Tile(128, 128, 64, 4, 3),
        128: Tile(128, 128, 128, 4, 2),
        256: Tile(256, 128, 256, 8, 1),
        257: Tile(128, 256, 64, 8, 4),
    },
    "normaliser": {64: Tile(128, 128, 64, 8, 3), 128: Tile(128, 128, 128, 8, 2), 256: Tile(128, 128, 256, 8, 2)},
    "mean": {64: Tile(128, 64, 64, 8, 3), 128: Tile(128, 64, 128, 8, 3), 256: Tile(128, 64, 256, 8, 2)},
    "spread": {64: Tile(128, 64, 64, 8, 3), 128: Tile(128, 64, 128, 8, 3), 256: Tile(128, 64, 256, 8, 2)},
}
# These fit in 99 KiB of shared memory, which every GPU since Ampere has.
_COMPACT_SOFTMAX = {64: Tile(64, 64, 64, 4, 2), 128: Tile(64, 64, 128, 4, 2), 256: Tile(64, 32, 256, 4, 2)}
COMPACT = {
    "nearest": {64: Tile(128, 128, 64, 4, 2), 128: Tile(128, 64, 128, 4, 3), 129: Tile(128, 128, 64, 4, 3)},
    "normaliser": _COMPACT_SOFTMAX,
    "mean": _COMPACT_SOFTMAX,
    "spread": _COMPACT_SOFTMAX,
}


def choose(kernel: str, dim: int, device: torch.device) -> Tile:
    tiles = (HOPPER if _hardware(device)[0] == 9 else COMPACT)[kernel]
    limits = [limit for limit in tiles if limit >= dim]
    return tiles[min(limits, default=max(tiles))]


def count_splits(programs: int, steps: int, device: torch.device) -> int:
    """The number of splits for a loop of `steps`, so that the programs fill the GPU in whole waves."""
    return _best_split(programs, steps, _hardware(device)[1])


def empty_halves(rows: int, dim: int, device: torch.device) -> Tensor:
    """An fp16 matrix `[N, D]` whose rows are 16-byte aligned, as a tensor descriptor requires."""
    return torch.empty(rows, triton.cdiv(dim, 8) * 8, dtype=torch.float16, device=device)[:, :dim]


def to_halves(rows: Tensor) -> Tensor:
    """Copy `[..., D]` to aligned fp16 storage of the same shape."""
    dim = rows.shape[-1]
    return empty_halves(rows.numel() // dim, dim, rows.device).view(rows.shape).copy_(rows.detach())


def describe(halves: Tensor, rows: int, depth: int) -> TensorDescriptor:
    """Tiles of `rows` x `depth` over `halves [..., dim]` as one matrix. What lies outside it reads as zero."""
    dim = halves.shape[-1]
    return TensorDescriptor(halves, [halves.numel() // dim, dim], [triton.cdiv(dim, 8) * 8, 1], [rows, depth])


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device_of(tensor)


@functools.cache
def _hardware(device: torch.device) -> tuple[int, int]:
    """The major compute capability and the number of SMs."""
    if device.type != "cuda":  # Triton's interpreter.
        return 9, 4
    properties = torch.cuda.get_device_properties(device)
    return properties.major, properties.multi_processor_count


@functools.lru_cache(1024)
def _best_split(programs: int, steps: int, processors: int) -> int:
    def cost(splits: int) -> int:
        # Starting a program and merging its result cost about as much as six steps.
        return triton.cdiv(programs * splits, processors) * (triton.cdiv(steps, splits) + 6)

    return min(range(1, min(steps, processors) + 1), key=cost)
