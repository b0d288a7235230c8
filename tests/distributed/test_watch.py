import os
import signal
import time

import pytest
import torch

from equipart import distributed as d
from equipart.distributed.groups import group_timeout
from equipart.spatial import halo_exchanger, spatial_groups
from fresh_ranks import as_separate_hosts, results, run_fresh

pytestmark = pytest.mark.slow


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(1000)


def fail():
    raise LookupError("no such batch")


def steps(culprit, mishap, device="cpu"):
    with d.watch_ranks(timeout=2) as begin:
        for step in range(4):
            begin(f"step {step}")
            if (d.get_rank(), step) == (culprit, 2):
                mishap()
            total = torch.ones(1, device=device)
            d.all_reduce(total)
            total.item()


@pytest.mark.parametrize(
    ("culprit", "mishap", "words"),
    [
        (1, die, "died or froze during step 2"),
        (0, die, "died or froze during step 2"),
        (2, freeze, "died or froze during step 2"),
        (0, freeze, "died or froze during step 2"),
        (1, hang, "kept the others waiting during step 2, at test_watch.py:"),
        (2, fail, "failed during step 2: LookupError: no such batch"),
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
    def save():
        time.sleep(4)  # longer than both timeouts
        return "saved"

    def run():
        d.initialize(device="cpu", timeout=3)
        with d.watch_ranks(timeout=1.5):
            time.sleep(2.5)
            result = d.on_rank0(save)
        if d.get_rank() == 1:
            time.sleep(2)  # Outside the block, rank 0 may exit first.
        return result

    assert results(run_fresh(run, 2)) == ["saved", "saved"]


def test_rank_0_may_work_alone_for_long_but_not_be_blocked():
    def work():
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline:
            time.sleep(0.001)
            sum(range(10_000))

    def run():
        d.initialize(device="cpu")
        with d.watch_ranks(timeout=1.5, idle_timeout=2) as begin:
            d.on_rank0(work)
            begin("the save")
            d.on_rank0(hang)

    for ending in run_fresh(run, 2).values():
        assert ending.status == 1 and "was blocked for 2 s during the save, at test_watch.py:" in ending.output


def test_a_subgroup_has_the_timeout_of_the_job():
    def run():
        d.initialize(device="cpu", timeout=77)
        group = d.new_group([0, 1])
        d.generalized_all_gather(None)  # Rank 0 hosts the store, so it must stay until rank 1 has joined.
        return group_timeout(group)

    assert results(run_fresh(run, 2)) == [77, 77]


def test_an_error_of_all_ranks_passes_through(ranks):
    def run():
        with pytest.raises(ValueError, match="bad setting"), d.watch_ranks():
            raise ValueError("bad setting")

    ranks(2).run(run)
    run()
