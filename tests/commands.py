"""Running equipart's commands as a user does, and waiting for what they do."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from equipart import cli
from fresh_ranks import run_fresh
from small_runs import last_state, logged

ROOT = Path(__file__).parents[1]
TRAIN = str(ROOT / "train.py")


def equipart(*arguments, ranks=1, cwd=None, before=lambda: None, **options):
    """Run a command in forked processes, which call `before` first. Returns the ranks' endings."""

    def command():
        os.chdir(cwd or Path.cwd())
        sys.argv = ["equipart", *map(str, arguments)]
        before()
        cli.main()

    options.setdefault("variables", (lambda rank: {}) if ranks == 1 else None)
    return list(run_fresh(command, ranks, **options).values())


@contextmanager
def started(*command, cwd, first=None):
    """A real process in the background, with its output in the file `process.output`. `first` leads its PYTHONPATH."""
    output = cwd / f"output_{time.monotonic_ns()}.txt"
    search = os.pathsep.join(map(str, filter(None, [first, ROOT / "tests", os.environ.get("PYTHONPATH")])))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": search}
    with output.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, stdout=file, stderr=file)
    process.output = output
    try:
        yield process
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGTERM)  # Launchers pass it on; a kill would leave their ranks behind.
            try:
                process.wait(45)
            finally:
                process.kill()
        print(output.read_text())


def wait_for(condition, *, while_alive=None, seconds=400):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        assert while_alive is None or while_alive.poll() is None or condition(), "the process ended first"
        time.sleep(0.25)
    return found


def assert_same_run(first, second):
    """Bit for bit: the state, the clusters, and the losses with each step once."""
    expected, found = last_state(first), last_state(second)
    assert expected.keys() == found.keys()
    assert all(torch.equal(expected[name], found[name]) for name in expected)
    assert (first / "clusters.csv").read_bytes() == (second / "clusters.csv").read_bytes()
    assert logged(first, "step") == logged(second, "step")
    assert logged(first) == logged(second)
