"""Who this process is, and the groups it belongs to.

Everywhere, `group=None` means the whole world, or this process alone when no process group exists.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

# Keyed by the world that they were made in, so that a re-initialisation never sees the groups of the last one.
_side_groups: WeakKeyDictionary[ProcessGroup, dict[str, ProcessGroup]] = WeakKeyDictionary()


def is_dist_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's rank within `group`, or -1 if it is not a member."""
    return dist.get_rank(group) if is_dist_initialized() else 0


def get_world_size(group: ProcessGroup | None = None) -> int:
    """The number of ranks in `group`, or -1 if this process is not a member."""
    return dist.get_world_size(group) if is_dist_initialized() else 1


def new_group(ranks: Sequence[int] | None = None, **options: Any) -> ProcessGroup | None:
    """`torch.distributed.new_group`, which every rank must call; None in a single process."""
    if is_dist_initialized():
        return cast(ProcessGroup, dist.new_group(None if ranks is None else list(ranks), **options))
    if ranks is not None and list(ranks) != [0]:
        raise ValueError(f"cannot make a group of ranks {list(ranks)}: this is a single process, with rank 0")
    return None


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Destroy `group`, or all groups. Does nothing in a single process."""
    if is_dist_initialized():
        if group is None or group is dist.group.WORLD:
            _side_groups.clear()
        dist.destroy_process_group(group)


def get_global_gloo_group() -> ProcessGroup | None:
    """A gloo group of all ranks, for exchanging host values without waiting for the GPU; None in a single process.

    Unless `initialize` set the world up, the first call is collective.
    """
    if is_dist_initialized() and dist.get_backend() == "gloo":
        return dist.group.WORLD
    return side_group("host")


def side_group(purpose: str, timeout: timedelta | None = None) -> ProcessGroup | None:
    """The gloo group of all ranks that is kept for `purpose`. The first call is collective."""
    if not is_dist_initialized():
        return None
    assert dist.group.WORLD is not None
    groups = _side_groups.setdefault(dist.group.WORLD, {})
    if purpose not in groups:
        groups[purpose] = cast(ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
    return groups[purpose]


def host_group(group: ProcessGroup | None) -> ProcessGroup | None:
    """The group over which the members of `group` best exchange host values."""
    return get_global_gloo_group() if group is None or group is dist.group.WORLD else group


def group_device(group: ProcessGroup | None) -> torch.device:
    """Where a tensor must be for `group` to carry it."""
    if is_dist_initialized() and "gloo" not in dist.get_backend(group):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def group_timeout(group: ProcessGroup | None) -> float:
    """The seconds for which a collective on `group`, which must exist, waits."""
    backend: Any = cast(ProcessGroup, group or dist.group.WORLD)._get_backend(group_device(group))
    return backend.options._timeout.total_seconds()


def global_ranks(group: ProcessGroup | None) -> list[int]:
    """The global ranks of the members of `group`, of which this process must be one."""
    if not is_dist_initialized():
        return [0]
    if get_rank(group) < 0:
        raise ValueError(f"rank {get_rank()} called a collective on a group that it is not a member of")
    return dist.get_process_group_ranks(group)


def world_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def has_no_backend(group: ProcessGroup | None, root: int | None = None) -> bool:
    """Like `is_alone`, but a group of one rank still goes through its backend, and so behaves as a larger one would."""
    return is_alone(group, root) and not is_dist_initialized()


def is_alone(group: ProcessGroup | None, root: int | None = None) -> bool:
    """Whether a collective has nobody to talk to. Refuses a global rank `root` that is not in the group."""
    members = global_ranks(group)
    if root is not None and root not in members:
        raise ValueError(f"rank {root} is not in the group, whose global ranks are {members}")
    return len(members) == 1


def print_if_rank0(*values: object, **options: Any) -> None:
    if get_rank() == 0:
        print(*values, **options)


def share(rows: int, rank: int, world_size: int) -> slice:
    """The contiguous part of `rows` rows that belongs to `rank`. The first `rows % world_size` ranks get one more."""
    if rows < 0 or not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} of {world_size} has no share of {rows} rows")
    each, extra = divmod(rows, world_size)
    start = rank * each + min(rank, extra)
    return slice(start, start + each + (rank < extra))


@dataclass(frozen=True)
class SharedGroup:
    """How a module holds a process group: groups cannot be copied, so a deep copy of the module shares it."""

    group: ProcessGroup | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
