"""glibc's allocator, set up for programs that make and free the same large tensors in every step."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_LARGEST_INT = 2**31 - 1


def keep_freed_memory() -> None:
    """Reuse freed memory. By default it goes back to the kernel, which must then clear each page again.

    For commands alone: an import must not change its host's allocator. The user's own `MALLOC_` settings win.
    """
    is_set_by_user = any(name in os.environ for name in ("MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"))
    if platform.libc_ver()[0] == "glibc" and not is_set_by_user:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _LARGEST_INT)
