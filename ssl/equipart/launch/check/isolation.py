"""Running jobs in a child process, since a faulty GPU kernel can crash, hang or corrupt its process."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TypeVar

from equipart.errors import describe_error

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    reason: str


def run_isolated(
    jobs: Mapping[str, Callable[[], T]], prepare: Callable[[], None], timeout: float
) -> Generator[tuple[str, T | Failure], None, None]:
    """Yield the name and result of each picklable job, which has `timeout` seconds.

    The jobs share one child, which calls `prepare` first. After a failure, the remaining ones get a new child.
    """
    context = multiprocessing.get_context("spawn")
    remaining = dict(jobs)
    while remaining:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_run_jobs, args=(list(remaining.values()), prepare, sender))
        child.start()
        sender.close()
        try:
            for name in list(remaining):
                del remaining[name]
                try:
                    result = receiver.recv() if receiver.poll(timeout) else Failure(f"no result after {timeout:g} s")
                except EOFError:
                    child.join(timeout)
                    result = Failure(_describe_exit(child.exitcode or 0))
                yield name, result
                if isinstance(result, Failure):
                    break
        finally:
            child.kill()
            child.join()
            receiver.close()


def _run_jobs(jobs: list[Callable[[], object]], prepare: Callable[[], None], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent reports Ctrl-C.
    try:
        prepare()
        for job in jobs:
            sender.send(job())
    except Exception as error:
        if os.environ.get("EQUIPART_TRACEBACK"):
            traceback.print_exc()
        sender.send(Failure(describe_error(error)))


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"its process exited with status {status}"
