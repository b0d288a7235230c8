import copy
import os
from pathlib import Path

import pytest
import torch
from sharded_comparison import REAL_EXCHANGERS

from equipart.distributed import RankFailure, get_rank, get_world_size, initialize
from equipart.errors import InputError
from equipart.spatial import halo_exchanger
from fresh_ranks import run_fresh


def message(rank, shape, turn, device="cpu"):
    if not 0 <= rank < get_world_size():
        return torch.zeros(shape, device=device)
    return torch.randn(shape, generator=torch.Generator().manual_seed(100 * turn + rank)).to(device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", REAL_EXCHANGERS)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_each_rank_gets_its_neighbours_tensors(ranks, device, name, size):
    def run():
        exchanger = halo_exchanger(name)
        rank = get_rank()
        assert copy.deepcopy(exchanger) is exchanger
        # Messages in one direction only let a sender run ahead; the large one outgrows the first buffer.
        shapes = [((2, 3), (4,)), *[((0,), (5,))] * 8, ((600, 600), (1, 0)), ((0,), (0,)), ((3, 2), (3, 2))]
        for turn, (up, down) in enumerate(shapes):
            finish = exchanger.start(message(rank, up, turn, device), -message(rank, down, turn, device))
            from_above, from_below = finish()
            assert torch.equal(from_above, -message(rank - 1, down, turn, device))
            assert torch.equal(from_below, message(rank + 1, up, turn, device))

    ranks(size).run(run)


def test_the_baseline_warns_and_gives_zeros(ranks):
    def run():
        with pytest.warns(UserWarning, match="wrong results"):
            exchanger = halo_exchanger("no_communication")
        return [part.tolist() for part in exchanger.start(torch.ones(1), torch.ones(2))()]

    assert ranks(2).run(run) == [[[0, 0], [0]]] * 2


def test_an_unknown_name_is_refused():
    with pytest.raises(InputError, match="one of send_recv, all_gather"):
        halo_exchanger("sendrecv")


def test_peer_memory_takes_one_exchange_at_a_time(ranks):
    def run():
        exchanger = halo_exchanger("peer_memory")
        finish = exchanger.start(torch.ones(1), torch.ones(1))
        with pytest.raises(RuntimeError, match="finish the last"):
            exchanger.start(torch.ones(1), torch.ones(1))
        finish()

    ranks(2).run(run)


def test_peer_memory_leaves_no_files_and_notices_a_dead_neighbour():
    def run():
        initialize(device="cpu")
        exchanger = halo_exchanger("peer_memory")
        exchanger.start(torch.ones(1), torch.ones(1))()
        if get_rank() == 1:
            os._exit(1)
        with pytest.raises(RankFailure, match="rank 1 ended in the middle"):
            exchanger.start(torch.ones(1), torch.ones(1))()
        return [line for line in Path("/proc/self/maps").read_text().splitlines() if "equipart-mailbox" in line]

    survivor = run_fresh(run, 2)[0]
    assert survivor.status == 0, survivor.output
    assert len(survivor.result) == 2 and all(line.endswith("(deleted)") for line in survivor.result)
