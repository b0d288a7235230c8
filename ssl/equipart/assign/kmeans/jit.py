"""Numba's compiler, with a cache that can only save time.

Numba's own raises on a full disk or a damaged file. It also writes an index before the numbered file that it names, so
ranks that compile at once may load the code of another processor, other types or an earlier release.
"""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.serialize import dumps
from numba.extending import intrinsic


def cached_jit(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`numba.njit(cache=True, **options)`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled: Any = numba.njit(function, **options)
        with suppress(RuntimeError, AttributeError):  # No folder is writable, or NUMBA_DISABLE_JIT is set.
            compiled.enable_caching()
            compiled._cache._cache_file = _Files(function, Path(compiled.stats.cache_path))
        return compiled

    return decorate


class _Files:
    """A file for each key, which is the types and the processor. It is used only if its checksum holds."""

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        self._prefix = folder / f"{function.__name__}.{sys.implementation.cache_tag}"
        # Constants of the modules beside it are compiled in too.
        sources = sorted(Path(inspect.getfile(function)).parent.glob("[!.]*.py"))
        self._version = numba.__version__.encode() + b"".join(source.read_bytes() for source in sources)

    def load(self, key: object) -> Any:
        with suppress(OSError):
            checksum, _, content = self._path(key).read_bytes().partition(b"\n")
            if checksum == _digest(self._version + content).encode():
                return pickle.loads(content)
        return None

    def save(self, key: object, code: Any) -> None:
        content = dumps(code)
        with suppress(OSError):
            self._path(key).write_bytes(_digest(self._version + content).encode() + b"\n" + content)

    def _path(self, key: object) -> Path:
        return Path(f"{self._prefix}.{_digest(repr(key).encode())}.nbc")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """In compiled code, start to bring the byte at `address` into the cache, without waiting for it."""

    def generate(_: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        operands = [pointer, *map(cgutils.int32_t, (0, 2, 1))]  # To be read, into the second level, as data.
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), operands)

    return numba.void(numba.int64), generate
