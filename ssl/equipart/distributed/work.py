"""The handle of a collective that has been started, and the staging of tensors that a backend cannot take."""

from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor


class Work:
    """Like torch's handle: outputs are valid once `wait` has returned."""

    def __init__(self, work: dist.Work | None = None, finish: Callable[[], object] | None = None) -> None:
        self._work, self._finish = work, finish

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """Wait for the result; a `timeout` of zero means the group's."""
        if self._work is not None:
            self._work.wait(timeout)
        if self._finish is not None:
            self._finish()
        self._work = self._finish = None  # gloo hangs if a receive is waited for twice.
        return True

    def is_completed(self) -> bool:
        return (self._work is None or self._work.is_completed()) and self.wait()


def conclude(work: Work, async_op: bool) -> Work | None:
    """Return the handle of an asynchronous call, or wait for a synchronous one."""
    if async_op:
        return work
    work.wait()
    return None


def in_place(tensor: Tensor, start: Callable[[Tensor], dist.Work | None], *, on_host: bool = False) -> Work:
    """Start a collective that writes into `tensor` (any shape), through a copy if the backend needs one.

    gloo treats a strided view as if it were dense, and silently reads and writes its neighbours.
    """
    target = tensor.detach()
    staged = (target.cpu() if on_host else target).contiguous()
    return Work(start(staged), None if staged is target else lambda: target.copy_(staged))
