"""One job of a sweep. submitit calls `work`; a local sweep runs `python -m equipart.launch.worker RUN_DIR RANKS`."""

import logging
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from equipart.allocator import keep_freed_memory
from equipart.errors import one_line_errors
from equipart.launch.jobs import LOG_FILE, Job, mark_attempt
from equipart.launch.processes import Hosts, run_ranks
from equipart.stopping import Stopped, run_or_exit

_SECONDS_AFTER_A_FAILED_RANK = 30


def work(run_dir: Path, config: dict[str, Any]) -> None:
    def start() -> dict[str, Any]:
        # Imported here, where a signal during the seconds that torch takes to load is heard.
        from equipart.training import train
        from equipart.training.config import to_settings

        return train(to_settings(config | {"run_dir": str(run_dir)}))

    keep_freed_memory()
    if os.environ.get("SUBMITIT_EXECUTOR") == "slurm" and os.environ["SLURM_PROCID"] == "0":
        _write_to_log(run_dir)
    with one_line_errors(), suppress(Stopped):
        run_or_exit(start)
    from equipart.distributed import destroy_process_group

    destroy_process_group()


def _write_to_log(run_dir: Path) -> None:
    mark_attempt(run_dir, f"started on {socket.gethostname()}")
    logging.getLogger("submitit").setLevel(logging.ERROR)  # It would call a preempted job "completed successfully".
    with (run_dir / LOG_FILE).open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())


def _main(run_dir: Path, ranks: int) -> None:
    if ranks > 1:
        command = [sys.executable, *sys.orig_argv[1:-1], "1"]
        sys.exit(run_ranks(command, Hosts.alone(ranks), grace=_SECONDS_AFTER_A_FAILED_RANK))
    job = Job.load(run_dir)
    assert job is not None
    work(run_dir, job.config)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
