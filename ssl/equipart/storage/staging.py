"""The earlier names of `ResultFolder`'s methods, until their callers have changed."""

from contextlib import AbstractContextManager
from pathlib import Path

from equipart.storage.result_folder import ResultFolder


def staged(folder: Path, name: str = ".staging") -> AbstractContextManager[Path]:
    return ResultFolder(folder)._write_set(folder / name)


def settle(folder: Path) -> None:
    ResultFolder(folder).finish_move()
