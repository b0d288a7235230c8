"""The exceptions for bad data, and the import of optional packages."""

import importlib
from typing import Any


class DataError(ValueError):
    """A source, file or setting cannot be used. The message gives the reason in one line."""


class RefusalError(DataError):
    """The data is ambiguous or too large. It stops the command, where damage would cost only some images."""


class MissingExtraError(DataError):
    """The data needs optional packages. The message gives the command that installs them."""

    def __init__(self, needed_for: str, packages: str) -> None:
        super().__init__(needed_for, packages)

    def __str__(self) -> str:
        needed_for, packages = self.args
        return f"{needed_for} needs an extra. Install it with: pip install {packages}"


def describe(error: BaseException) -> str:
    """The reason for a failure, in one line."""
    reason = str(error) if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
    return " ".join(reason.split())


def import_extra(module: str, *, needed_for: str, packages: str) -> Any:
    """Imports an optional module, or raises a `MissingExtraError`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtraError(needed_for, packages) from None
