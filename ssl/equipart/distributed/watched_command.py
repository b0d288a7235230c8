"""Time limits for the commands that have no setting for them: `cluster`, `predict` and `eval`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from equipart.distributed.environment import read_rank_info
from equipart.distributed.groups import is_dist_initialized
from equipart.distributed.startup import initialize
from equipart.distributed.stopping import StopRequest
from equipart.distributed.watchdog import watch_ranks

P = ParamSpec("P")
T = TypeVar("T")

_TIMEOUT_SECONDS = 1800
_WATCHDOG_LEAD_SECONDS = 30  # The watchdog must time out before the collectives do, as only it can name the late rank.


def watched_command(command: Callable[P, T]) -> Callable[P, T]:
    """Make `command`, which has the keyword `device`, end with the name of any rank that dies or hangs."""

    @functools.wraps(command)
    def watched(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_dist_initialized() and read_rank_info() is not None:
            initialize(device=str(kwargs.get("device", "auto")), timeout=_TIMEOUT_SECONDS + _WATCHDOG_LEAD_SECONDS)
        # Nothing asks for a stop here. But the polls let rank 0 notice a dead rank in the middle of its own long work,
        # and let the waiting ranks return to Python, which handles Ctrl-C.
        with watch_ranks(timeout=_TIMEOUT_SECONDS, idle_timeout=2 * _TIMEOUT_SECONDS), StopRequest().honoured():
            return command(*args, **kwargs)

    return watched
