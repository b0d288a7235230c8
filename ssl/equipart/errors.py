"""The errors that commands report as one line instead of a traceback."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from equipart_data.errors import DataError
from equipart_data.sources.locations import SECRET_FIELD, hide_credentials

# torch reports a failed allocation as a RuntimeError, in the words of the library that made it.
_FAILED_ALLOCATION = re.compile(
    r"can't allocate memory|Cannot allocate memory|out of memory|bad_alloc|ALLOC_FAILED"
    r"|size calculation overflowed|integer multiplication overflow"
)
_AMOUNT = re.compile(r"allocate ([\d.]+ (?:bytes|[KMGTPE]iB))")
_ADVICE_PREFIX = "To use less memory, "


class InputError(ValueError):
    """Something the user gave cannot be used. The message names it and says what to do."""


class RankFailure(RuntimeError):
    """A rank is dead, hung or late. The message names it."""


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Exit with a message for failures that are no bug of ours. EQUIPART_TRACEBACK=1 shows where they arose."""
    try:
        yield
    except Exception as error:
        is_expected = isinstance(error, InputError | DataError | RankFailure | OSError) or is_out_of_memory(error)
        if os.environ.get("EQUIPART_TRACEBACK") or not is_expected:
            raise
        line = hide_credentials(_memory_line(error) or str(error))  # A library may quote a URL with its password.
        sys.stderr.write(f"error: {line}\n")  # One write, so that ranks do not interleave.
        sys.exit(1)


def refuse_password(key: str, text: str, advice: str) -> str:
    """Return `text`, which another program will store, unless it has a password. A `$VARIABLE` for one may stay."""
    public = hide_credentials(text)
    is_signed = len(SECRET_FIELD.findall(public)) < len(SECRET_FIELD.findall(text))
    if (is_signed or public.count("@") < text.count("@")) and public.count("$") == text.count("$"):
        raise InputError(f"{key} has a password in a URL, which would be stored in a file: {advice}")
    return text


@contextmanager
def memory_advice(advice: str, *, overrule: bool = False) -> Iterator[None]:
    """Say which setting to change if the block runs out of memory. Advice from within wins, unless `overrule`."""
    try:
        yield
    except Exception as error:
        if overrule and (inner := _advice_of(error)):
            error.__notes__.remove(inner)
        add_memory_advice(error, advice)
        raise


def add_memory_advice(error: BaseException | None, advice: str) -> None:
    """The advice becomes a note, so that a program can still catch the error by its type."""
    if error is not None and is_out_of_memory(error) and not _advice_of(error):
        error.add_note(_ADVICE_PREFIX + advice)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError) and not isinstance(error, RankFailure):
        return type(error).__name__ == "OutOfMemoryError" or bool(_FAILED_ALLOCATION.search(str(error)))
    return isinstance(error, MemoryError)


def describe_error(error: BaseException) -> str:
    """One line for any error, as other ranks and `summary.json` report it."""
    return _memory_line(error) or _first_line(error)


def _first_line(error: BaseException) -> str:
    return hide_credentials(f"{type(error).__name__}: {error}".removesuffix(": ").splitlines()[0])


def _memory_line(error: BaseException) -> str | None:
    if not is_out_of_memory(error):
        return None
    amount = _AMOUNT.search(str(error))
    cause = f"{amount[1]} more were needed" if amount else _first_line(error)
    where = "GPU memory" if re.search("CUDA|CUBLAS|CUDNN", str(error)) else "memory"
    return f"out of {where} ({cause}). {_advice_of(error) or 'End other programs, or use a larger machine'}"


def _advice_of(error: BaseException) -> str | None:
    notes = getattr(error, "__notes__", [])
    return next((note for note in notes if note.startswith(_ADVICE_PREFIX)), None)
