"""How far this process has come, in a form that can be compared with the other ranks."""

from typing import Any

import torch.distributed as dist

from equipart.distributed.state import get_global_gloo_group

_other_exchanges = 0


def count_exchange() -> None:
    """Note communication that every rank performs but that the world's groups do not see, such as a halo exchange."""
    global _other_exchanges
    _other_exchanges += 1


class Progress:
    """A rank that the others are waiting for has begun fewer collectives than they have, whatever the backend."""

    def __init__(self) -> None:
        self._groups: set[Any] = {group for group in (dist.group.WORLD, get_global_gloo_group()) if group is not None}
        self._last_mark = 0, "", self._collectives()

    def mark(self, label: str) -> None:
        self._last_mark = self._last_mark[0] + 1, label, self._collectives()

    def read(self) -> tuple[list[int], str]:
        """The position, which is greater for a rank that is further on, and the last label."""
        marks, label, collectives = self._last_mark
        return [marks, self._collectives() - collectives], label

    def _collectives(self) -> int:
        return _other_exchanges + sum(group._get_sequence_number_for_group() for group in self._groups)
