"""An equipart command whose ranks are forked from this process, so that none has to import torch again."""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

import equipart.cli.hydra_main  # noqa: F401 (loads all that the ranks need)
from equipart import cli
from equipart.launch.processes import Hosts

PATIENCE_SECONDS = 300


class ForkedJob:
    """Rank 0 calls `prepare` first. The output comes through a pipe, which a full disk does not affect."""

    def __init__(self, arguments: Sequence[object], ranks: int, prepare: Callable[[], None] = lambda: None) -> None:
        self._arguments = [str(argument) for argument in arguments]
        self._prepare = prepare
        self._hosts = Hosts.alone(ranks)
        self._output = b""
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._pipe = os.fdopen(reading, "rb", buffering=0)
        gc.freeze()  # A full collection in a rank would walk, and so copy, all that it has inherited.
        fork = multiprocessing.get_context("fork")
        self.ranks = [fork.Process(target=self._run_rank, args=(rank, writing)) for rank in range(ranks)]
        for rank in self.ranks:
            rank.start()
        os.close(writing)

    @property
    def output(self) -> str:
        """Of all ranks, so far."""
        self._output += self._pipe.read() or b""
        return self._output.decode(errors="replace")

    @property
    def has_ended(self) -> bool:
        return all(rank.exitcode is not None for rank in self.ranks)

    @property
    def has_succeeded(self) -> bool:
        return all(rank.exitcode == 0 for rank in self.ranks)

    def wait_for(self, condition: Callable[[], bool], pause: float = 0.002) -> bool:
        """Wait until `condition` holds, and return True; or until the job has ended, and return False."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            output = self.output
            if self.has_ended:
                return False
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(f"the job hung:\n{output}")
            time.sleep(pause)
        return True

    def wait(self) -> "ForkedJob":
        self.wait_for(lambda: False, pause=0.02)
        return self

    def kill(self) -> None:
        for rank in self.ranks:
            with suppress(ProcessLookupError):
                rank.kill()
            rank.join()

    def _run_rank(self, rank: int, output: int) -> None:
        torch.set_num_threads(1)
        if self._hosts.processes > 1:
            os.environ.update(self._hosts.variables(rank))
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.argv = ["equipart", *self._arguments]
        if rank == 0:
            self._prepare()
        cli.main()
