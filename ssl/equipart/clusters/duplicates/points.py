"""The points among which near-duplicates are sought. Each rank holds a share, and fetches those that it compares."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from equipart.distributed import broadcast_object, get_global_gloo_group, get_rank, get_world_size

_CHUNK_ROWS = 2**14


class ShardedPoints:
    """Rank 0's `features` [N, D], centred and of unit length. Collective.

    The ranks take turns to hold a whole chunk, so that work on a chunk rounds alike on any number of ranks.
    """

    def __init__(self, features: Tensor) -> None:
        self.count, dim = broadcast_object(features.shape)
        rank, world_size = get_rank(), get_world_size()
        owners = self._owners(torch.arange(self.count))
        self.local = torch.empty(int((owners == rank).sum()), dim, dtype=torch.float32)
        self.chunks = self.local.split(_CHUNK_ROWS) if len(self.local) else ()
        if rank == 0:
            # Not quite the mean: if all features are equal, only rounding would be left after centring.
            centre = features.mean(0) * (1 - 1e-3)
        # All ranks take part in each turn, since the watchdog would take one with fewer exchanges for a laggard.
        size = _CHUNK_ROWS * world_size
        for turn, start in enumerate(range(0, self.count, size)):
            sent = F.normalize(features[start : start + size] - centre) if rank == 0 else self.local[:0]
            received = self.local[turn * _CHUNK_ROWS :][:_CHUNK_ROWS]
            if world_size == 1:
                received.copy_(sent)
                continue
            counts = [len(received)] + [0] * (world_size - 1)
            shares = owners[start : start + len(sent)].bincount(minlength=world_size).tolist()
            dist.all_to_all_single(received, sent, counts, shares, get_global_gloo_group())

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: Tensor) -> Tensor:
        """[M, D] for `indices` [M] that are the same on all ranks. Collective."""
        return self.fetch([indices] * get_world_size())

    def fetch(self, wanted: Sequence[Tensor]) -> Tensor:
        """[M, D] for `wanted[rank]`. All ranks pass all ranks' indices, each [M]. Collective."""
        rank, world_size = get_rank(), get_world_size()
        if world_size == 1:
            return self.local.index_select(0, wanted[0])
        held = [indices[self._owners(indices) == rank] for indices in wanted]
        rows = torch.cat(held)
        sent = self.local[rows // (_CHUNK_ROWS * world_size) * _CHUNK_ROWS + rows % _CHUNK_ROWS]
        owners = self._owners(wanted[rank])
        received = sent.new_empty(len(owners), sent.shape[1])
        counts = owners.bincount(minlength=world_size).tolist()
        dist.all_to_all_single(received, sent, counts, list(map(len, held)), get_global_gloo_group())
        return torch.empty_like(received).index_copy_(0, owners.argsort(stable=True), received)

    @staticmethod
    def _owners(indices: Tensor) -> Tensor:
        return indices // _CHUNK_ROWS % get_world_size()
