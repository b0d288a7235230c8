import os
import signal
import time

import pytest
import torch

from equipart import distributed as d
from equipart.spatial import halo_exchanger, spatial_groups
from fresh_ranks import as_separate_hosts, results, run_fresh


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(1000)


def fail():
    raise MemoryError("no room for the batch")


def steps(culprit, mishap, device="cpu"):
    with d.watch_ranks(timeout=3) as begin:
        for step in range(4):
            begin(f"step {step}")
            if (d.get_rank(), step) == (culprit, 2):
                mishap()
            d.all_reduce(total := torch.ones(1, device=device))
            total.item()


@pytest.mark.parametrize(
    ("culprit", "mishap", "words"),
    [
        (1, die, "died or froze during step 2"),
        (0, die, "died or froze during step 2"),
        (2, freeze, "died or froze during step 2"),
        (0, freeze, "died or froze during step 2"),
        (1, hang, "kept the others waiting during step 2, at test_watch.py:"),
        (2, fail, "failed during step 2: MemoryError: no room for the batch"),
    ],
)
def test_the_survivors_name_the_rank(culprit, mishap, words):
    def run():
        d.initialize(device="cpu")
        steps(culprit, mishap)

    endings = run_fresh(run, 3, stuck=[culprit])
    for rank in {0, 1, 2} - {culprit}:
        last_line = endings[rank].output.strip().splitlines()[-1]
        assert endings[rank].status == 1 and f": rank {culprit} (on " in last_line and words in last_line, last_line


@pytest.mark.gpu
@pytest.mark.parametrize("mishap", [die, hang])
def test_a_rank_that_is_blocked_in_nccl_names_the_other(mishap):
    def run():
        torch.distributed.init_process_group("nccl")
        d.all_reduce(torch.ones(1, device="cuda"))
        steps(1, mishap, "cuda")

    survivor = run_fresh(run, 2, stuck=[1], variables=as_separate_hosts(2))[0]
    assert survivor.status and "rank 1 (on " in survivor.output, survivor.output


def test_a_rank_that_keeps_a_halo_waiting_is_named_and_the_verdict_is_recorded(tmp_path):
    def run():
        d.initialize(device="cpu")
        exchanger = halo_exchanger("peer_memory", spatial_groups(2)[0])
        with d.watch_ranks(timeout=2, on_failure=(tmp_path / str(d.get_rank())).write_text):
            exchanger.start(torch.ones(1), torch.ones(1))()
            if d.get_rank() == 0:
                hang()
            exchanger.start(torch.ones(1), torch.ones(1))()

    assert [ending.status for ending in run_fresh(run, 2).values()] == [1, 1]
    assert (tmp_path / "1").read_text().startswith("rank 0 (on ")


def test_slow_work_on_all_ranks_or_in_on_rank0_is_no_failure():
    def run():
        d.initialize(device="cpu", timeout=5)
        with d.watch_ranks(timeout=2):
            time.sleep(3)
            result = d.on_rank0(lambda: time.sleep(6) or "saved")
        time.sleep(2 * d.get_rank())  # Nobody watches any more when rank 0 ends.
        return result

    assert results(run_fresh(run, 2)) == ["saved", "saved"]


def test_an_error_of_all_ranks_passes_through(ranks):
    def run():
        with pytest.raises(ValueError, match="bad setting"), d.watch_ranks():
            raise ValueError("bad setting")

    ranks(2).run(run)
    run()
