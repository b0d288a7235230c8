"""`cluster`, `predict` and `eval` on two ranks, of which one gets a signal."""

import importlib
import os
import re
import signal
import time

import numpy as np
import pytest

from clusters.cluster_cases import contents
from commands import equipart
from equipart.clusters import cluster
from equipart.distributed.stop import stop_point
from small_runs import small_run, write_patterns

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_patterns(tmp_path_factory.mktemp("data"))
    small_run(folder, folder / "run", "train.epochs=1")
    np.save(folder / "vectors.npy", np.random.default_rng(0).normal(size=(50, 16)))
    cluster(folder / "vectors.npy", 3, folder / "result", device="cpu")
    return folder


def signal_in(function, victim, number, pids):
    """Returns a `before` that makes `function` endless. On its first call, the rank `victim` gets the signal."""

    def endless(*_, **__):
        os.kill(int((pids / str(victim)).read_text()), number)
        for _ in range(3000):
            stop_point()
            time.sleep(0.02)
        raise AssertionError("the command went on")

    def before():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        (pids / os.environ["RANK"]).write_text(str(os.getpid()))
        module, _, name = f"equipart.{function}".rpartition(".")
        if os.environ["RANK"] == ("0" if name == "stop_point" else str(victim)):
            setattr(importlib.import_module(module), name, endless)

    return before


@pytest.mark.parametrize(
    ("command", "function", "victim"),
    [
        ("cluster train.npz --k 3 --encoder run --out new", "clusters.cluster_command.generalized_gather", 1),
        ("cluster vectors.npy --k 5 --out result", "assign.kmeans.lloyd.stop_point", 0),
        ("predict run train.npz --out new.csv", "clusters.result.gather_to_first", 1),
        ("eval run", "training.evaluation.scorer.spherical_kmeans", 1),
    ],
)
def test_a_killed_rank_is_named(folder, tmp_path, command, function, victim):
    before = signal_in(function, victim, signal.SIGKILL, tmp_path)
    survivor = equipart(*command.split(), "--device", "cpu", ranks=2, cwd=folder, before=before)[1 - victim]
    assert survivor.status == 1
    assert re.search(rf"error: rank {victim} \(on .*\) died or froze", survivor.output), survivor.output
    assert "Traceback" not in survivor.output


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)])
def test_a_signal_to_a_waiting_rank_ends_k_means_on_rank_0(folder, tmp_path, number, status):
    cluster(folder / "vectors.npy", 3, tmp_path / "result", device="cpu")
    earlier = contents(tmp_path / "result")
    before = signal_in("assign.kmeans.lloyd.stop_point", 1, number, tmp_path)
    options = "--k", 5, "--out", tmp_path / "result", "--device", "cpu"
    first, second = equipart("cluster", folder / "vectors.npy", *options, ranks=2, before=before)
    assert (first.status, second.status) == (1, status)
    assert "error: rank 1 " in first.output
    assert "Traceback" not in first.output + second.output
    assert contents(tmp_path / "result") == earlier
