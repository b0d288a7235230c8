"""A mailbox between two processes' GPUs over CUDA IPC. Only the streams wait; the hosts never do.

Each end owns a buffer and two flags. A stream waits for one of its own flags to become 1 and resets it to 0; the peer's
stream sets it. No value depends on how often the mailbox has been used, so a CUDA graph can replay it.
"""

import ctypes
from typing import Any

import torch
from cuda.bindings import driver  # type: ignore[import-untyped, import-not-found, unused-ignore]
from torch import Tensor

# Byte offsets in each end's allocation.
_INBOX_FULL = 0
_OUTBOX_EMPTY = 128
_BUFFER = 256


class CudaMailbox:
    """A `Mailbox` on a GPU. Its memory is never freed: CUDA forbids that while the peer may have it mapped."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._device = device
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # Also makes the device's context current in this thread.
            # torch's allocator may return part of a block, or memory that has no IPC handle.
            self._local = int(_call(driver.cuMemAlloc, _BUFFER + capacity))
            self._write_flag(self._local + _INBOX_FULL, 0)
            self._write_flag(self._local + _OUTBOX_EMPTY, 1)
            torch.cuda.synchronize()
            handle = _call(driver.cuIpcGetMemHandle, self._local)
        self.address = ctypes.string_at(handle.getPtr(), driver.CU_IPC_HANDLE_SIZE)

    def connect(self, address: bytes) -> None:
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), address, len(address))
        with torch.cuda.device(self._device):
            peer_access = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            self._remote = int(_call(driver.cuIpcOpenMemHandle, handle, peer_access))

    def unlink(self) -> None:
        """An IPC handle has no file to remove."""

    def put(self, tensor: Tensor) -> None:
        self._wait_and_reset(self._local + _OUTBOX_EMPTY)
        _call(driver.cuMemcpyDtoDAsync, self._remote + _BUFFER, tensor.data_ptr(), tensor.nbytes, self._stream())
        self._write_flag(self._remote + _INBOX_FULL, 1)

    def take(self, out: Tensor) -> None:
        self._wait_and_reset(self._local + _INBOX_FULL)
        _call(driver.cuMemcpyDtoDAsync, out.data_ptr(), self._local + _BUFFER, out.nbytes, self._stream())
        self._write_flag(self._remote + _OUTBOX_EMPTY, 1)

    def _wait_and_reset(self, flag: int) -> None:
        equal = driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
        _call(driver.cuStreamWaitValue32, self._stream(), flag, 1, equal)
        self._write_flag(flag, 0)

    def _write_flag(self, flag: int, value: int) -> None:
        """With the default options, the stream's earlier writes are visible before the flag is."""
        _call(driver.cuStreamWriteValue32, self._stream(), flag, value, 0)

    def _stream(self) -> int:
        return torch.cuda.current_stream(self._device).cuda_stream


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise OSError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
