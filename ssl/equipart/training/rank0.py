"""Objects that exist on rank 0 alone."""

from collections.abc import Callable
from typing import TypeVar

from equipart.distributed import on_rank0

Made = TypeVar("Made")


def made_on_rank0(make: Callable[[], Made]) -> Made | None:
    """What `make()` returns on rank 0, and None elsewhere. If it raises, every rank does."""
    made: list[Made] = []
    on_rank0(lambda: made.append(make()))
    return made[0] if made else None
