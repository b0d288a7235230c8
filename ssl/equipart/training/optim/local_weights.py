"""The tensors that an optimiser steps: this rank's rows of each sharded weight, and the other weights themselves.

They are plain tensors, so the fused optimisers take them together. Only what needs a whole weight communicates.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from equipart.distributed import all_reduce
from equipart.distributed.shards import gather_whole, is_sharded, join_like, local_part, split_like


class LocalWeights:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._parts: dict[Tensor, Tensor] = {weight: local_part(weight) for weight in weights if is_sharded(weight)}
        self._weights = {part: weight for weight, part in self._parts.items()}

    @property
    def are_sharded(self) -> bool:
        return bool(self._parts)

    def part_of(self, weight: Tensor) -> Tensor:
        return self._parts.get(weight, weight)

    def take_gradients(self) -> None:
        """Move the sharded weights' gradients to their parts."""
        for weight, part in self._parts.items():
            part.data = local_part(weight)  # FSDP2 may move a shard in its first forward pass.
            part.grad = None if weight.grad is None else local_part(weight.grad)
            weight.grad = None

    def norms(self, parts: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
        """The norms `[N]` over all ranks of `tensors`, each of which is shaped like its item of `parts`. Collective."""
        norms = list(torch._foreach_norm(list(tensors)))
        sharded = [number for number, part in enumerate(parts) if part in self._weights]
        if sharded:
            squares = torch.stack([norms[number] for number in sharded]).square()
            all_reduce(squares)
            for number, norm in zip(sharded, squares.sqrt(), strict=True):
                norms[number] = norm
        return torch.stack(norms)

    def join(self, part: Tensor, tensor: Tensor) -> Tensor:
        """`tensor`, which is shaped like `part`, as a DTensor if the weight is one."""
        return join_like(self._weights.get(part, part), tensor)

    def gather(self, part: Tensor, tensor: Tensor) -> Tensor:
        """All ranks' rows of `tensor`, which is shaped like `part`. Collective."""
        return gather_whole(self.join(part, tensor))

    def split(self, part: Tensor, whole: Tensor) -> Tensor:
        """The rows of `whole` that correspond to `part`."""
        return local_part(split_like(self._weights.get(part, part), whole))
