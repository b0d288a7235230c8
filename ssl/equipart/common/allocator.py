"""How a command's process manages memory. An import must not change that for its host, so only commands call these."""

import atexit
import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_LARGEST_INT = 2**31 - 1


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory, since every step makes and frees the same large tensors.

    By default it goes back to the kernel, which must then clear each page again. The user's `MALLOC_` settings win.
    """
    is_set_by_user = any(name in os.environ for name in ("MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"))
    if platform.libc_ver()[0] == "glibc" and not is_set_by_user:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _LARGEST_INT)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Hide the block's objects from the garbage collector, which would walk those of torch at the start and at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)  # for later imports, such as transformers
