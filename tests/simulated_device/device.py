"""Where each tensor is, and what the device has been asked to do.

A tensor's place is a mark on its storage, so views and `.data` share it. Unmarked storage is on the host.
"""

import inspect
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

HOST = "host"
PINNED = "pinned"
DEVICE = "device"
# torch's C++ believes that everything is on the CPU. What it makes "on the same device as x" fits either side.
EITHER = "either"

_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_storage = torch._C.TensorBase.untyped_storage


def place_of(tensor):
    return _storage(tensor).__dict__.get("place", HOST)


def is_on_device(tensor):
    return place_of(tensor) is DEVICE


class Device:
    """One process's device.

    Attributes:
        operations: how often each operation ran on the device, copies included. Views and allocations are free.
        waits: "file:line: cause" for each time that the host waited for the device.
        peak_bytes: the most memory that tensors on the device held at once.
    """

    def __init__(self, count, index=0):
        self.count = count
        self.index = index
        self.nccl_groups = set()
        self.generators = {}  # those made for the device, by address
        self.allocated_bytes = 0
        self.times_drained = 0
        self._counts_waits = True
        self.reset()

    def reset(self):
        """Start counting anew."""
        self.operations = Counter()
        self.waits = []
        self.peak_bytes = self.allocated_bytes

    def is_named(self, name):
        """Whether `name` means this device. Naming another rank's is an error."""
        if name is None:
            return False
        named = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
        if named.type == "cuda" and named.index not in (None, self.index):
            raise RuntimeError(f"{named} was asked for, but this rank's device is cuda:{self.index}")
        return named.type == "cuda"

    def put(self, tensor, place):
        storage = _storage(tensor)
        marks = storage.__dict__
        if marks.get("place") is not place:
            marks["place"] = place
            marks["allocation"] = _Allocation(self, storage.nbytes()) if place is DEVICE else None
        return tensor

    def wait(self, cause):
        if not self._counts_waits:
            return
        frame = inspect.currentframe()
        while frame.f_code.co_filename.startswith(_NOT_CALLERS):
            frame = frame.f_back
        self.waits.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}: {cause}")
        self.times_drained += 1

    @contextmanager
    def ignoring_waits(self):
        """For checks that torch makes on the CPU only."""
        self._counts_waits = False
        try:
            yield
        finally:
            self._counts_waits = True


class _Allocation:
    """Counts a storage's bytes for as long as it lives."""

    def __init__(self, device, num_bytes):
        self.device = device
        self.num_bytes = num_bytes
        device.allocated_bytes += num_bytes
        device.peak_bytes = max(device.peak_bytes, device.allocated_bytes)

    def __del__(self):
        self.device.allocated_bytes -= self.num_bytes
