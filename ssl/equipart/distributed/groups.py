"""Ranks and process groups.

Everywhere, `group=None` means the whole world, or this process alone when no process group exists.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

# Keyed by the default group, so that a re-initialisation never sees stale groups.
_side_groups: WeakKeyDictionary[ProcessGroup, dict[str, ProcessGroup]] = WeakKeyDictionary()
_is_acting_alone = ContextVar("is_acting_alone", default=False)


def is_dist_initialized() -> bool:
    """Return whether a default process group exists."""
    return dist.is_available() and dist.is_initialized() and not _is_acting_alone.get()


@contextmanager
def acting_alone() -> Iterator[None]:
    """Behave as a single process. A group of one rank would not do, as all the others must help to create it."""
    token = _is_acting_alone.set(True)
    try:
        yield
    finally:
        _is_acting_alone.reset(token)


def get_rank(group: ProcessGroup | None = None) -> int:
    """Look up this process's rank.

    Args:
        group: The process group. None means all ranks.

    Returns:
        The rank within `group`: 0 in a single process, and -1 if this process is not a member.
    """
    return dist.get_rank(group) if is_dist_initialized() else 0


def get_world_size(group: ProcessGroup | None = None) -> int:
    """Count the ranks.

    Args:
        group: The process group. None means all ranks.

    Returns:
        The size of `group`: 1 in a single process, and -1 if this process is not a member.
    """
    return dist.get_world_size(group) if is_dist_initialized() else 1


def new_group(ranks: Sequence[int] | None = None, **options: Any) -> ProcessGroup | None:
    """Create a process group. Every rank must call it, member or not.

    Args:
        ranks: The members' global ranks. None means all ranks.
        **options: Passed to `torch.distributed.new_group`. The `timeout` defaults to that of the default group.

    Returns:
        The group, or None in a single process.
    """
    if is_dist_initialized():
        members = None if ranks is None else list(ranks)
        options.setdefault("timeout", timedelta(seconds=group_timeout(None)))
        return cast(ProcessGroup, dist.new_group(members, **options))
    if ranks is not None and list(ranks) != [0]:
        raise ValueError(f"cannot make a group of ranks {list(ranks)}: this is a single process, with rank 0")
    return None


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Destroy a process group. Does nothing in a single process.

    Args:
        group: The group to destroy. None means all groups.
    """
    if is_dist_initialized():
        if group is None or group is dist.group.WORLD:
            _side_groups.clear()
        dist.destroy_process_group(group)


def get_global_gloo_group() -> ProcessGroup | None:
    """Get a gloo group of all ranks, for exchanging CPU values without a GPU sync.

    Unless `initialize` created the default group, the first call is collective.

    Returns:
        The group, or None in a single process.
    """
    if is_dist_initialized() and dist.get_backend() == "gloo":
        return dist.group.WORLD
    return side_group("host")


def side_group(purpose: str, timeout: timedelta | None = None) -> ProcessGroup | None:
    """A gloo group of all ranks, cached under `purpose`. The first call is collective."""
    if not is_dist_initialized():
        return None
    assert dist.group.WORLD is not None
    groups = _side_groups.setdefault(dist.group.WORLD, {})
    if purpose not in groups:
        groups[purpose] = cast(ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
    return groups[purpose]


def host_group(group: ProcessGroup | None) -> ProcessGroup | None:
    """The group to use for CPU values: the global gloo group for the world, and a subgroup itself."""
    return get_global_gloo_group() if group is None or group is dist.group.WORLD else group


def group_device(group: ProcessGroup | None) -> torch.device:
    """The device that the backend of `group` needs its tensors on."""
    if is_dist_initialized() and "gloo" not in dist.get_backend(group):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def group_timeout(group: ProcessGroup | None) -> float:
    """The timeout of collectives on `group`, in seconds. Needs a process group."""
    group = cast(ProcessGroup, group or dist.group.WORLD)
    backend: Any = group._get_backend(group_device(group))
    return backend.options._timeout.total_seconds()


def global_ranks(group: ProcessGroup | None) -> list[int]:
    """The global ranks in `group`. This process must be a member."""
    if not is_dist_initialized():
        return [0]
    if get_rank(group) < 0:
        raise ValueError(f"rank {get_rank()} called a collective on a group that it is not a member of")
    return dist.get_process_group_ranks(group)


def world_store() -> dist.Store:
    """The key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def has_no_backend(group: ProcessGroup | None, root: int | None = None) -> bool:
    """Like `is_alone`, but False for an initialised group of one rank, so that it behaves like a larger group."""
    return is_alone(group, root) and not is_dist_initialized()


def is_alone(group: ProcessGroup | None, root: int | None = None) -> bool:
    """Whether `group` has a single rank. Raises if the global rank `root` is not a member."""
    members = global_ranks(group)
    if root is not None and root not in members:
        raise ValueError(f"rank {root} is not in the group, whose global ranks are {members}")
    return len(members) == 1


def print_if_rank0(*values: object, **options: Any) -> None:
    """Print on global rank 0 only.

    Args:
        *values: What to print.
        **options: Passed to `print`.
    """
    if get_rank() == 0:
        print(*values, **options)


def share(rows: int, rank: int, world_size: int) -> slice:
    """Split `rows` items into contiguous shards. The first `rows % world_size` ranks get one extra item.

    Args:
        rows: The total number of items.
        rank: The rank whose shard is wanted.
        world_size: The number of shards.

    Returns:
        The slice of `rank`, which may be empty.
    """
    if rows < 0 or not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} of {world_size} has no shard of {rows} rows")
    base_size, remainder = divmod(rows, world_size)
    start = rank * base_size + min(rank, remainder)
    size = base_size + 1 if rank < remainder else base_size
    return slice(start, start + size)


def shard_sizes(total: int, world_size: int) -> list[int]:
    """The length of every rank's slice under `share`."""
    shards = [share(total, rank, world_size) for rank in range(world_size)]
    return [shard.stop - shard.start for shard in shards]


@dataclass(frozen=True)
class SharedGroup:
    """A process group as a module attribute. Groups cannot be copied, so deep copies of the module share it."""

    group: ProcessGroup | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
