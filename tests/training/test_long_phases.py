"""Each long phase shows its progress, and a signal to any one rank ends it on all."""

import os
import signal
import time
from unittest import mock

import numpy as np
import pytest
import torch

from commands import assert_same_run
from equipart import distributed
from equipart.assign import spherical_kmeans
from equipart.clusters import cluster
from equipart.common import console
from equipart.distributed.stop import Interrupted, ProgressBar, Stop, progress
from equipart.training.step import Trainer
from small_runs import small_run, write_patterns

SEEDING = "k-means seeding"
LLOYD = "k-means iteration"
DUPLICATES = "comparing images: neighbours"
EVERY_PHASE = ("eval.cluster_method=neighbours", "eval.linear_probe=true")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"))


def run_until_signalled(unit, data, run_dir, overrides, method, from_step):
    """Run, and send SIGTERM to the last rank in the first loop over `unit` once `from_step` steps are taken.

    That loop then lasts until it is stopped, so a signal that is noticed only later fails the test.
    """
    victim = distributed.generalized_all_gather(os.getpid())[-1]
    is_rank0 = distributed.get_rank() == 0
    update = ProgressBar.update

    def endless_update(bar, *arguments):
        if not bar.unit.startswith(unit) or train_step.call_count < from_step:
            return update(bar, *arguments)
        if is_rank0:
            os.kill(victim, signal.SIGTERM)
        for _ in range(1000):
            update(bar, *arguments)
            time.sleep(0.02)
        raise AssertionError("the phase went on")

    with (
        mock.patch.object(Trainer, "train_step", autospec=True, side_effect=Trainer.train_step) as train_step,
        mock.patch.object(ProgressBar, "update", endless_update),
    ):
        return small_run(data, run_dir, *overrides, method=method)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "method", "overrides", "stops"),
    [
        (2, "swav", ["eval.every=1"], [(SEEDING, 5), (LLOYD, 10), ("kNN: block", 10), (DUPLICATES, 10)]),
        (2, "swav", EVERY_PHASE, [(unit, 10) for unit in ("image", "finding neighbours", LLOYD, "linear probe")]),
        (1, "swav", EVERY_PHASE, [(LLOYD, 10), (DUPLICATES, 10)]),
        (2, "deepcluster", [], [(SEEDING, 0), (LLOYD, 5)]),
        (2, "propos", [], [(SEEDING, 5)]),
        (2, "sela", [], [("Sinkhorn iteration", 5)]),
        (1, "deepcluster", ["method._target_=custom_parts.CountingDeepCluster"], [(LLOYD, 5)]),
    ],
)
def test_a_signal_stops_the_phase_and_the_same_command_finishes(data, tmp_path, ranks, size, method, overrides, stops):
    overrides = ["train.epochs=2", *overrides]
    run_dir = tmp_path / "run"
    reached = 0
    for unit, step in stops:
        for summary in ranks(size).run(run_until_signalled, unit, data, run_dir, overrides, method, step - reached):
            assert (summary["status"], summary["stopped_by"], summary["step"]) == ("stopped", "SIGTERM", step)
        assert step == 0 or (run_dir / f"checkpoints/step_{step:08}.safetensors").exists()
        assert not (run_dir / "clusters.csv").exists()
        reached = step

    resumed, *_ = ranks(size).run(small_run, data, run_dir, *overrides, method=method)
    unbroken, *_ = ranks(size).run(small_run, data, tmp_path / "unbroken", *overrides, method=method)
    assert resumed["status"] == "done" and resumed["knn"] == unbroken["knn"]
    assert_same_run(tmp_path / "unbroken", run_dir)


def test_groups_that_need_unequal_numbers_of_iterations_stop_together(ranks):
    def run():
        rank = distributed.get_rank()
        group = [distributed.new_group([0]), distributed.new_group([1])][rank]
        with Stop() as stop, stop.interruptible():
            stop.catch_signals(group)
            list(progress(range(2 + 5 * rank), "iteration", group=group))
            if rank == 0:
                signal.raise_signal(signal.SIGUSR1)
            list(progress([], "iteration", group=group))  # Work that is finished everywhere is kept.
            with pytest.raises(Interrupted):
                list(progress(range(5 * rank), "iteration", group=group))
        return stop.reason

    assert ranks(2).run(run) == ["SIGUSR1"] * 2


def test_kmeans_on_a_group_of_the_users_own_involves_no_other_rank(ranks):
    def run():
        group = distributed.new_group([1])
        with Stop() as stop, stop.interruptible():
            stop.catch_signals()
            signal.raise_signal(signal.SIGTERM)
            return len(spherical_kmeans(torch.eye(4), 2, group=group)[0]) if distributed.get_rank() else None

    assert ranks(2).run(run) == [None, 2]


@pytest.mark.slow
def test_a_slow_phase_writes_its_progress_to_the_log(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", -1)
    small_run(data, tmp_path / "run", "train.epochs=1", *EVERY_PHASE, method="sela")
    np.save(tmp_path / "points.npy", np.random.default_rng(0).normal(size=(30, 12)))
    cluster(tmp_path / "points.npy", [2, 3], tmp_path / "out")
    lines = capsys.readouterr().out.splitlines()
    expected = [
        "k-means start 2/20",
        "k-means seeding: centroid 3/4",
        "k-means iteration 1/50",
        "Sinkhorn iteration 2/30",
        "finding neighbours: block 0/1",
        "kNN: chunk of queries 0/1",
        "linear probe: pass 2",
        "comparing images: neighbours 0/1",
        "comparing K: value 1/2",
    ]
    assert [line for line in expected if line not in lines] == []
    assert any(line.startswith("checking image 1/") for line in lines)  # from the data package
