"""A link between two processes' GPU memory through CUDA IPC, in which the streams wait and the hosts never do.

Each end owns a buffer and two flags. A stream waits for one of its own flags to become 1 and sets it back to 0; the
other end's stream raises it. Since no value depends on how often the link has been used, a CUDA graph can replay it.
"""

import ctypes
from typing import Any

import torch
from cuda.bindings import driver  # type: ignore[import-untyped, import-not-found, unused-ignore]
from torch import Tensor

# Offsets in each end's allocation.
_MINE_IS_FULL, _THEIRS_IS_EMPTY, _BUFFER = 0, 128, 256


class CudaMailbox:
    """Its memory is never freed, because CUDA forbids that while another process may have it mapped."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._device = device
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # Also makes the device's context current in this thread.
            # torch's allocator may hand out a part of a block, or a kind of memory that has no IPC handle.
            self._mine = int(_call(driver.cuMemAlloc, _BUFFER + capacity))
            self._write(self._mine + _MINE_IS_FULL, 0)
            self._write(self._mine + _THEIRS_IS_EMPTY, 1)
            torch.cuda.synchronize()
            handle = _call(driver.cuIpcGetMemHandle, self._mine)
        self.address = ctypes.string_at(handle.getPtr(), driver.CU_IPC_HANDLE_SIZE)

    def connect(self, address: bytes) -> None:
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), address, len(address))
        with torch.cuda.device(self._device):
            peer_access = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            self._theirs = int(_call(driver.cuIpcOpenMemHandle, handle, peer_access))

    def settle(self) -> None:
        """An IPC handle leaves nothing to remove."""

    def put(self, tensor: Tensor) -> None:
        self._acquire(self._mine + _THEIRS_IS_EMPTY)
        _call(driver.cuMemcpyDtoDAsync, self._theirs + _BUFFER, tensor.data_ptr(), tensor.nbytes, self._stream())
        self._write(self._theirs + _MINE_IS_FULL, 1)

    def take(self, out: Tensor) -> None:
        self._acquire(self._mine + _MINE_IS_FULL)
        _call(driver.cuMemcpyDtoDAsync, out.data_ptr(), self._mine + _BUFFER, out.nbytes, self._stream())
        self._write(self._theirs + _THEIRS_IS_EMPTY, 1)

    def _acquire(self, flag: int) -> None:
        equal = driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
        _call(driver.cuStreamWaitValue32, self._stream(), flag, 1, equal)
        self._write(flag, 0)

    def _write(self, flag: int, value: int) -> None:
        """With the default options, the stream's earlier writes become visible first."""
        _call(driver.cuStreamWriteValue32, self._stream(), flag, value, 0)

    def _stream(self) -> int:
        return torch.cuda.current_stream(self._device).cuda_stream


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise OSError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
