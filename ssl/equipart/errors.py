"""The errors that commands report as one line instead of a traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something the user gave cannot be used. The message names it and says what to do."""


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Exit with a message for failures that are no bug of ours. EQUIPART_TRACEBACK=1 shows where they arose."""
    try:
        yield
    except Exception as error:
        if os.environ.get("EQUIPART_TRACEBACK") or not _is_expected(error):
            raise
        sys.stderr.write(f"error: {error}\n")  # One write, so that ranks do not interleave.
        sys.exit(1)


def _is_expected(error: Exception) -> bool:
    if isinstance(error, InputError | OSError):
        return True
    # Imported late: they load torch, which `equipart --help` and `equipart status` should not wait for.
    from equipart.distributed import RankFailure
    from equipart_data import DataError

    return isinstance(error, DataError | RankFailure)
