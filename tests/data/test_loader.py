import faulthandler
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from data_samples import difference, noise, save_scenes, scene

from equipart_data import ArrayImages, DataError, Images, Loader, load_folder, thumbnails
from equipart_data.loading import workers
from equipart_data.loading.loader import default_workers


class Generated(Images):
    """Images of different sizes. `faults` maps an index to what reading it does instead."""

    def __init__(self, count=60, faults=None):
        self.ids = [f"image {index}" for index in range(count)]
        self.faults = faults or {}

    def read(self, index):
        if index in self.faults:
            return self.faults[index]()
        return noise(3 + index % 5, 4 + index % 3, seed=index)


def crash():
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


def check(batch, images, indices):
    assert batch.indices.tolist() == list(indices)
    for index, pixels in zip(indices, batch, strict=True):
        assert np.array_equal(pixels.numpy(), images.read(index))


def children(pid):
    return {int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("images", [Generated(), ArrayImages(noise(60 * 4, 5).reshape(60, 4, 5, 3))], ids=type)
def test_each_request_gives_its_images_in_order(images, count):
    requests = [np.arange(60)[::-1], np.array([], dtype=np.int64), np.array([7, 7, 2]), *np.arange(12).reshape(6, 2)]
    with Loader(images, "cpu", workers=count) as loader:
        for request, batch in zip(requests, loader.load(requests), strict=True):
            check(batch, images, request.tolist())


def test_iterators_are_lazy_and_may_be_nested_or_abandoned():
    images = Generated()
    with Loader(images, "cpu", workers=2) as loader:
        outer = loader.load(np.array([step % 60]) for step in itertools.count())
        for step in range(3):
            check(next(outer), images, [step])
            assert sum(map(len, loader.load(np.arange(60).reshape(6, 10)))) == 60
            check(next(loader.load(itertools.repeat(np.arange(40)))), images, range(40))
    with pytest.raises(DataError, match="closed"):
        next(outer)


@pytest.mark.slow
def test_a_bad_image_costs_one_row(monkeypatch):
    monkeypatch.setattr(workers, "READ_TIMEOUT_SECONDS", 2)
    faults = {
        1: crash,
        2: lambda: 1 / 0,
        4: lambda: time.sleep(600),
        5: lambda: np.zeros((2, 2, 3)),
        6: lambda: os._exit(3),
    }
    images = Generated(faults=faults)
    with Loader(images, "cpu", workers=2) as loader:
        for _ in range(2):
            [batch] = loader.load([np.arange(8)])
            check(batch, images, [0, 3, 7])
            assert batch.failures == [
                (1, "crashed the decoder (segmentation fault)"),
                (2, "ZeroDivisionError: division by zero"),
                (4, "not read within 2 s"),
                (5, "read() must give uint8 [height, width, 3], not float64 [2, 2, 3]"),
                (6, "crashed the decoder (exit status 3)"),
            ]
        check(next(loader.load([np.array([1, 2])])), images, [])


def test_reading_may_use_torch_after_the_rank_has():
    def read():
        return torch.ones(300, 300, 3).mul(7).byte().numpy()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        read()
        with Loader(Generated(faults={0: read}), "cpu", workers=1) as loader:
            assert next(loader.load([np.array([0])])).pixels.unique().tolist() == [7]
    finally:
        torch.set_num_threads(threads)


def test_images_that_cannot_fail_stop_the_run_if_they_do():
    images = Generated(faults={2: lambda: 1 / 0})
    images.can_fail = False
    with Loader(images, "cpu", workers=1) as loader, pytest.raises(DataError, match="image 2: ZeroDivisionError"):
        list(loader.load([np.arange(4)]))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGKILL])
def test_a_signal_to_the_workers_loses_no_image_and_closing_ends_them(number):
    images = Generated()
    others = children(os.getpid())
    with Loader(images, "cpu", workers=2) as loader:
        started = children(os.getpid()) - others
        assert len(started) == 2
        for pid in started:
            os.kill(pid, number)
        for batch in loader.load([np.arange(60)] * 4):
            check(batch, images, range(60))
        assert (children(os.getpid()) - others == started) == (number != signal.SIGKILL)
    assert children(os.getpid()) <= others


def stop_itself_once(marker):
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGSTOP)
    return noise(3, 4)


def test_a_stopped_worker_is_replaced_and_costs_no_image(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "READ_TIMEOUT_SECONDS", 1)
    images = Generated(faults={2: lambda: stop_itself_once(tmp_path / "stopped")})
    with Loader(images, "cpu", workers=1) as loader:
        check(next(loader.load([np.arange(4)])), images, range(4))


@pytest.mark.slow
def test_a_worker_that_is_stopped_while_it_sends_is_replaced(monkeypatch):
    def stop_then_allocate(device, length):
        while stops:
            os.kill(stops.pop(), signal.SIGSTOP)
        return torch.empty(length, dtype=torch.uint8)

    monkeypatch.setattr(workers, "READ_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("equipart_data.loading.loader._allocate_host_buffer", stop_then_allocate)
    images = Generated(faults={0: lambda: noise(1000, 1000)})  # more than a socket holds
    others = children(os.getpid())
    with Loader(images, "cpu", workers=1, timeout=60) as loader:
        stops = children(os.getpid()) - others
        check(next(loader.load([np.arange(2)])), images, range(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "cause"),
    [(1, r"loader worker \d+ is stopped while reading image 2"), (0, "reading image 2 does not end")],
)
def test_a_wait_ends_at_the_time_limit_with_its_cause(count, cause):
    others = children(os.getpid())
    release = threading.Event()
    fault = (lambda: os.kill(os.getpid(), signal.SIGSTOP)) if count else release.wait
    with Loader(Generated(faults={2: fault}), "cpu", workers=count, timeout=1) as loader:
        next(loader.load([np.arange(2)]))
        with pytest.raises(DataError, match=f"time limit of 1 s: {cause}$"):
            next(loader.load([np.arange(4)]))
        release.set()
    assert children(os.getpid()) <= others


# Two ranks, for one start of Python: it forks the first and waits for it, and is then the second.
RANKS = """
import os, time
from equipart_data import Images, Loader

class Stuck(Images):
    ids = ["quick", "stuck"]

    def read(self, index):
        time.sleep(600 * index)

if first := os.fork():
    os.waitpid(first, 0)
loader = Loader(Stuck(), "cpu", workers=2)
batches = loader.load([[0], [1]])
next(batches)
print(os.getpid(), flush=True)
input()
"""


@pytest.mark.slow
def test_stuck_workers_end_with_a_rank_that_is_killed_or_returns_without_closing():
    with subprocess.Popen([sys.executable, "-c", RANKS], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        try:
            first = int(second.stdout.readline())
            started = children(first)
            os.kill(first, signal.SIGKILL)
            started |= children(int(second.stdout.readline()))
            assert len(started) == 4
            second.communicate(b"\n", timeout=60)  # The workers hold the pipe too, so this waits for them.
        finally:
            second.kill()
    deadline = time.monotonic() + 10  # A process closes its pipe just before it is marked as ended.
    while any(map(is_running, started)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, started))


@pytest.mark.parametrize("request_", [[60], [-1], [0.5], [[0]]], ids=str)
def test_a_bad_request_is_refused(request_):
    with Loader(Generated(), "cpu", workers=0) as loader, pytest.raises(DataError, match="request"):
        next(loader.load([np.array(request_)]))


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_large_images_are_reduced_to_max_side(tmp_path, suffix):
    scene(603, 805).save(tmp_path / f"large{suffix}")
    scene(30, 20).save(tmp_path / f"small{suffix}")
    with Loader(load_folder(tmp_path).splits["train"].images, "cpu", max_side=80) as loader:
        [[large, small]] = loader.load([np.arange(2)])
    assert small.shape == (30, 20, 3)
    assert difference(large, scene(603, 805).resize((80, 60))) < 1.5


@pytest.mark.parametrize(
    ("variables", "quota", "expected"),
    [
        ({"LOCAL_WORLD_SIZE": "8"}, "max", 3),
        ({"LOCAL_WORLD_SIZE": "2"}, "1200", 5),
        ({}, "50", 1),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_CPUS_PER_TASK": "10"}, "max", 9),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_CPUS_PER_TASK": "32", "TORCHELASTIC_RUN_ID": "0"}, "max", 7),
    ],
)
def test_ranks_on_one_host_share_its_cores(monkeypatch, tmp_path, variables, quota, expected):
    (tmp_path / "cpu.max").write_text(f"{quota} 100\n")
    monkeypatch.setattr("equipart_data.loading.loader._CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    monkeypatch.setattr(os, "environ", variables)
    assert default_workers() == expected


def test_thumbnails_are_rgb_squares_and_grey_for_a_bad_file(tmp_path):
    save_scenes(tmp_path, ["a.png"])
    (tmp_path / "b.png").write_text("<html>")
    tiles = thumbnails(load_folder(tmp_path).splits["train"].images, [1, 0, 0], 12)
    assert (tiles[0] == 128).all()
    assert difference(tiles[1], scene(12, 16).resize((12, 12))) == difference(tiles[1], tiles[2]) == 0
    grey = noise(5, 5, 1)
    assert np.array_equal(thumbnails(ArrayImages(grey[None]), np.array([0]), 5)[0], grey.repeat(3, axis=2))
    assert thumbnails(ArrayImages(grey[None]), [], 5).shape == (0, 5, 5, 3)
