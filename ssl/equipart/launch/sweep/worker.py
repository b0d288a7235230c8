"""One job of a sweep. submitit calls `work`; a local sweep runs this module with `RUN_DIR RANKS`."""

import logging
import os
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from equipart.common.allocator import keep_freed_memory, lasting_imports
from equipart.common.signals import Stopped, is_submitit_job, run_or_exit
from equipart.errors import InputError, one_line_errors
from equipart.launch.processes import Hosts, run_ranks
from equipart.launch.sweep.jobs import JOB_FILE, LOG_FILE, Job, mark_attempt

_GRACE_SECONDS = 30  # time for the surviving ranks to report which one failed


def work(run_dir: Path, config: dict[str, Any], extend: int | None = None) -> None:
    """Finish the run, and then `extend` it to that many epochs."""

    def start(at_least: int = 0) -> dict[str, Any]:
        # Imported inside `run_or_exit`, so that a signal is handled during the seconds that torch takes to load.
        with lasting_imports():
            from equipart.training import train
            from equipart.training.config.compose import to_settings
            from equipart.training.config.stored import stored_config, stored_summary

        settings = to_settings(config | {"run_dir": str(run_dir)})
        if at_least or stored_summary(run_dir).content.get("extended_from"):  # `config` has the run's first length.
            epochs = max(at_least, stored_config(run_dir).content["train"]["epochs"])
            settings = replace(settings, train=replace(settings.train, epochs=epochs))
        return train(settings)

    keep_freed_memory()
    if is_submitit_job() and os.environ["SLURM_PROCID"] == "0":
        _redirect_output(run_dir)
    with one_line_errors(), suppress(Stopped):
        if run_or_exit(start).get("status") == "done" and extend is not None:
            run_or_exit(partial(start, extend))
    from equipart.distributed import destroy_process_group

    destroy_process_group()


def _redirect_output(run_dir: Path) -> None:
    mark_attempt(run_dir, f"started on {socket.gethostname()}")
    logging.getLogger("submitit").setLevel(logging.ERROR)  # It logs "completed successfully" for a preempted job.
    with (run_dir / LOG_FILE).open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())


def _main(run_dir: Path, ranks: int) -> None:
    if ranks > 1:
        command = [sys.executable, *sys.orig_argv[1:-1], "1"]  # the same command, with RANKS = 1
        sys.exit(run_ranks(command, Hosts.alone(ranks), grace=_GRACE_SECONDS))
    with one_line_errors():
        job = Job.load(run_dir)
        if job is None:
            raise InputError(f"{run_dir / JOB_FILE} is gone; repeat the sweep's command")
    work(run_dir, job.config, job.extend)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
