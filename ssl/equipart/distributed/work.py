"""Handles of asynchronous collectives, and staging copies for tensors that a backend cannot take."""

from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor


class Work:
    """Like torch's handle: outputs are valid once `wait` has returned.

    Args:
        work: The backend's handle, or None if there is nothing to wait for.
        finish: Called once, after the backend is done.
    """

    def __init__(self, work: dist.Work | None = None, finish: Callable[[], object] | None = None) -> None:
        self._work = work
        self._finish = finish

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """Wait for the result and return True. A `timeout` of zero means the group's timeout."""
        if self._work is not None:
            self._work.wait(timeout)
        if self._finish is not None:
            self._finish()
        self._work = None  # gloo hangs if a receive is waited for twice.
        self._finish = None
        return True

    def is_completed(self) -> bool:
        """Whether the outputs are valid. Does not block."""
        if self._work is not None and not self._work.is_completed():
            return False
        return self.wait()


def wait_unless_async(work: Work, async_op: bool) -> Work | None:
    """Return the handle of an asynchronous call, or wait for a synchronous one."""
    if async_op:
        return work
    work.wait()
    return None


def start_in_place(tensor: Tensor, start: Callable[[Tensor], dist.Work | None], *, on_host: bool = False) -> Work:
    """Start a collective that writes into `tensor` (any shape), through a contiguous copy if needed.

    gloo treats a strided view as dense, and silently reads and writes the elements in between.
    """
    target = tensor.detach()
    staged = target.cpu() if on_host else target
    staged = staged.contiguous()
    work = start(staged)
    if staged is target:
        return Work(work)
    return Work(work, lambda: target.copy_(staged))
