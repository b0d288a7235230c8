"""`cluster`, `predict` and `eval` on two ranks, of which one gets a signal."""

import os
import re
import signal
import time

import numpy as np
import pytest

from clusters.cluster_cases import contents
from commands import equipart
from equipart.clusters import cluster
from equipart.distributed.stop import ProgressBar
from small_runs import small_run, write_patterns

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_patterns(tmp_path_factory.mktemp("data"))
    small_run(folder, folder / "run", "train.epochs=1")
    np.save(folder / "vectors.npy", np.random.default_rng(0).normal(size=(50, 16)))
    cluster(folder / "vectors.npy", 3, folder / "result", device="cpu")
    return folder


def signal_in(unit, victim, number, pids):
    """Returns a `before` that makes the first loop over `unit` endless, and has the rank `victim` signalled in it."""

    def before():
        update = ProgressBar.update

        def endless_update(bar, *arguments):
            if not bar.unit.startswith(unit):
                return update(bar, *arguments)
            if os.environ["RANK"] == "0":
                os.kill(int((pids / str(victim)).read_text()), number)
            for _ in range(3000):
                update(bar, *arguments)
                time.sleep(0.02)
            raise AssertionError("the command went on")

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        (pids / os.environ["RANK"]).write_text(str(os.getpid()))
        ProgressBar.update = endless_update

    return before


@pytest.mark.parametrize(
    ("command", "unit", "victim"),
    [
        ("cluster train.npz --k 3 --encoder run --out new", "image", 1),
        ("cluster vectors.npy --k 5 --out result", "k-means iteration", 0),
        ("predict run train.npz --out new.csv", "image", 1),
        ("eval run", "k-means iteration", 1),
    ],
)
def test_a_killed_rank_is_named(folder, tmp_path, command, unit, victim):
    before = signal_in(unit, victim, signal.SIGKILL, tmp_path)
    survivor = equipart(*command.split(), "--device", "cpu", ranks=2, cwd=folder, before=before)[1 - victim]
    assert survivor.status == 1
    assert re.search(rf"error: rank {victim} \(on .*\) died or froze", survivor.output), survivor.output
    assert "Traceback" not in survivor.output


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)])
def test_a_signal_to_a_waiting_rank_ends_k_means_on_rank_0(folder, tmp_path, number, status):
    cluster(folder / "vectors.npy", 3, tmp_path / "result", device="cpu")
    earlier = contents(tmp_path / "result")
    before = signal_in("k-means iteration", 1, number, tmp_path)
    options = "--k", 5, "--out", tmp_path / "result", "--device", "cpu"
    first, second = equipart("cluster", folder / "vectors.npy", *options, ranks=2, before=before)
    assert (first.status, second.status) == (1, status)
    assert "error: rank 1 " in first.output
    assert "Traceback" not in first.output + second.output
    assert contents(tmp_path / "result") == earlier
