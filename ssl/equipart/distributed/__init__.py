"""Process groups and collectives that give the same answers on gloo, on NCCL and in a single process."""

from equipart.distributed.batch_norm.layers import convert_batch_norm
from equipart.distributed.collectives.gathers import (
    all_gather,
    all_gather_cat,
    all_gather_with_grad,
    diff_all_gather,
    diff_all_reduce,
    diff_copy,
    diff_scatter,
)
from equipart.distributed.collectives.objects import (
    broadcast_object,
    generalized_all_gather,
    generalized_gather,
    on_rank0,
    reduce_dict,
    shared_random_seed,
)
from equipart.distributed.collectives.tensors import (
    all_reduce,
    barrier,
    broadcast,
    gather,
    irecv,
    isend,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
)
from equipart.distributed.groups import (
    destroy_process_group,
    get_global_gloo_group,
    get_rank,
    get_world_size,
    is_dist_initialized,
    new_group,
    print_if_rank0,
    share,
)
from equipart.distributed.startup.initialization import initialize
from equipart.distributed.watchdog import watch_ranks
from equipart.errors import RankFailure

__all__ = [
    "RankFailure",
    "all_gather",
    "all_gather_cat",
    "all_gather_with_grad",
    "all_reduce",
    "barrier",
    "broadcast",
    "broadcast_object",
    "convert_batch_norm",
    "destroy_process_group",
    "diff_all_gather",
    "diff_all_reduce",
    "diff_copy",
    "diff_scatter",
    "gather",
    "generalized_all_gather",
    "generalized_gather",
    "get_global_gloo_group",
    "get_rank",
    "get_world_size",
    "initialize",
    "irecv",
    "is_dist_initialized",
    "isend",
    "new_group",
    "on_rank0",
    "print_if_rank0",
    "recv",
    "reduce",
    "reduce_dict",
    "reduce_scatter",
    "scatter",
    "send",
    "share",
    "shared_random_seed",
    "watch_ranks",
]
