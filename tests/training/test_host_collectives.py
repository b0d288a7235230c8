"""The ranks' hosts talk once in a step, and seldom in a quick loop, and they work while they do."""

import signal
from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

from clusters.cluster_cases import write_images
from equipart.distributed import get_global_gloo_group, get_rank, on_rank0
from equipart.distributed import stop as stopping
from equipart.distributed.stop import Interrupted, Stop, progress
from equipart.training.step import Trainer
from small_runs import small_run


@contextmanager
def host_events():
    """Lists "start" and "wait" for the collectives of the host's group, which is kept apart as it is under NCCL."""
    events, works = [], []
    wait = dist.Work.wait

    def recorded(collective):
        def start(group, *arguments):
            work = collective(group, *arguments)
            if group is host:
                events.append("start")
                works.append(work)
            return work

        return start

    def recorded_wait(work, *arguments):
        events.extend("wait" for each in works if each is work)
        return wait(work, *arguments)

    names = "allreduce", "allgather", "broadcast", "gather"
    collectives = {name: recorded(getattr(dist.ProcessGroup, name)) for name in names}
    with mock.patch.object(dist, "get_backend", return_value="cpu:gloo"):
        host = get_global_gloo_group()
        with mock.patch.multiple(dist.ProcessGroup, **collectives), mock.patch.object(dist.Work, "wait", recorded_wait):
            yield events


@pytest.mark.slow
def test_one_collective_runs_beside_each_step_however_many_files_are_unreadable(ranks, tmp_path):
    photos = write_images(tmp_path / "photos", [24, 24])
    for number in range(17):
        (photos / f"kind0/broken{number}.png").write_bytes(b"no image")
    train_step = Trainer.train_step

    def run():
        def recorded_step(*arguments):
            events.append("[")
            loss = train_step(*arguments)
            events.append("]")
            return loss

        with host_events() as events, mock.patch.object(Trainer, "train_step", recorded_step):
            summary = small_run(photos, tmp_path / "run", "train.epochs=1", "train.log_every=100", kind="folder")
        return " ".join(events), summary["unreadable"]["files"]

    for events, unreadable in ranks(2).run(run):
        assert "[ ] wait start " * 4 + "[ ] wait" in events
        assert unreadable == 17


def test_the_reason_why_another_rank_could_not_read_a_file_is_in_the_warning(ranks, tmp_path):
    photos = write_images(tmp_path / "photos", [6, 6])
    (photos / "kind0/broken.png").write_bytes(b"")

    def run(seed):
        with mock.patch("equipart.training.logging.monitor.warn") as warn:
            small_run(photos, tmp_path / str(seed), "train.epochs=1", f"seed={seed}", kind="folder")
        return warn.call_args_list[0].args[0]

    alone = run(0)
    assert "kind0/broken.png: " in alone
    assert ranks(2).run(run, 1) == [alone] * 2


@pytest.mark.parametrize(("seconds_between_polls", "polls"), [(-1, 200), (1000, 16)], ids=["slow", "quick"])
def test_a_loop_waits_for_a_poll_only_after_an_item_and_polls_less_if_those_are_quick(
    ranks, seconds_between_polls, polls
):
    def run():
        patience = mock.patch.object(stopping, "_SECONDS_BETWEEN_POLLS", seconds_between_polls)
        with patience, host_events() as events, Stop().interruptible():
            events.extend("item" for _ in progress(range(200), "item", group=None))
        return events

    for events in ranks(2).run(run):
        assert events.count("start") == events.count("wait") == pytest.approx(polls, abs=1)
        assert "start wait" not in " ".join(events)


def test_a_signal_ends_a_quick_loop_at_one_item_on_all_ranks_and_spares_finished_work(ranks):
    def run():
        with Stop() as stop, stop.interruptible():
            stop.catch_signals()
            with pytest.raises(Interrupted):
                for item in progress(range(1000), "item", group=None):
                    if (item, get_rank()) == (100, 1):
                        signal.raise_signal(signal.SIGUSR1)
            assert on_rank0(lambda: "kept") == "kept"
        return item

    first, second = ranks(2).run(run)
    assert 100 <= first == second <= 132
