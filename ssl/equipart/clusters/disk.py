"""A failed write, as one line that names the place."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """The system's error names no file, and that of safetensors is no OSError."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    except OSError as error:
        if error.errno not in _NO_ROOM or error.filename:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
