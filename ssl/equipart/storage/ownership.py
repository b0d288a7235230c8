"""The earlier names of `ResultFolder`'s methods, until their callers have changed."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from equipart.storage.files import keep_aside  # noqa: F401 MOVED
from equipart.storage.result_folder import PRIVATE_FOLDER, ResultFolder

RECORDS_FOLDER = PRIVATE_FOLDER


def replacing(path: Path) -> AbstractContextManager[Path]:
    return ResultFolder(path.parent).write(path.name)


def replace_json(path: Path, content: Any) -> None:
    ResultFolder(path.parent).write_json(path.name, content)


def replace_text(path: Path, text: str) -> None:
    ResultFolder(path.parent).write_text(path.name, text)
