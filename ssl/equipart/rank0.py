"""Objects that rank 0 makes, to keep or to share."""

from collections.abc import Callable
from typing import TypeVar

from equipart.distributed import broadcast_object, on_rank0
from equipart.errors import InputError
from equipart_data import FileImages, Source

Made = TypeVar("Made")


def made_on_rank0(make: Callable[[], Made]) -> Made | None:
    """What `make()` returns on rank 0, and None elsewhere. If it raises, every rank does."""
    made: list[Made] = []
    on_rank0(lambda: made.append(make()))
    return made[0] if made else None


def load_source(load: Callable[[], Source]) -> Source:
    """Rank 0 goes first, to scan or download. The others are sent a list of files, or read arrays themselves."""
    mine = made_on_rank0(lambda: _checked(load()))
    is_file_list = mine is not None and isinstance(mine.splits["train"].images, FileImages)
    sent: Source | None = broadcast_object(mine if is_file_list else None)
    return mine or sent or load()


def _checked(source: object) -> Source:
    if not isinstance(source, Source):
        raise InputError(f"data._target_ must return an equipart_data.Source, not a {type(source).__name__}")
    return source
