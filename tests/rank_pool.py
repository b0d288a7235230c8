"""Real processes in a gloo group, kept alive between tests because importing torch is slow."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from functools import cache
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import cloudpickle


@cache
def fork_server():
    """The context for processes that begin with torch and equipart imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["warm_start"])
    # Python 3.11 does not give the server our `sys.path`.
    with patch.dict(os.environ, PYTHONPATH=f"{Path(__file__).parent}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"):
        forkserver.ensure_running()
    return context


def _serve(rank, size, store, connection):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), size, rank)
    while message := connection.recv():
        sys.path[:], job = message
        try:
            reply = True, cloudpickle.dumps(cloudpickle.loads(job)())
        except BaseException:
            reply = False, traceback.format_exc()
        connection.send(reply)


class RankPool:
    def __init__(self, size):
        self.size = size
        self._processes, self._connections = [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = fork_server().Pipe()
            process = fork_server().Process(target=_serve, args=(rank, self.size, f"{self._folder.name}/store", theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def run(self, function, *args, timeout=600, **kwargs):
        """Call `function` on every rank and return the results in rank order."""
        if not self._processes:
            self._start()
        job = cloudpickle.dumps(lambda: function(*args, **kwargs))
        try:
            for connection in self._connections:
                connection.send((sys.path, job))
            return self._collect(time.monotonic() + timeout)
        except BaseException:
            self.close()  # The other ranks may be stuck in a collective.
            raise

    def _collect(self, deadline):
        results, waiting = {}, {connection: rank for rank, connection in enumerate(self._connections)}
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} hung"
            for connection in ready:
                rank = waiting.pop(connection)
                succeeded, payload = connection.recv()
                assert succeeded, f"rank {rank} of {self.size} failed:\n{payload}"
                results[rank] = cloudpickle.loads(payload)
        return [results[rank] for rank in range(self.size)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections = [], []
