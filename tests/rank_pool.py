"""Real processes in a gloo group, kept alive between tests because importing torch is slow."""

import gc
import multiprocessing
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle

_context = multiprocessing.get_context("forkserver")
# Imported once, which saves each forked process several seconds.
_context.set_forkserver_preload(["pytest", "cloudpickle", "equipart.cli.hydra_main", "equipart.launch.sweep.start"])


def _serve(rank, size, store, connection):
    import torch
    import torch.distributed as dist

    gc.freeze()  # A full collection would walk, and so copy, all that was inherited.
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
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, self.size, f"{self._folder.name}/store", theirs))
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
