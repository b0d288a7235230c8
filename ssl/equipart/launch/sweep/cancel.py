"""`equipart sweep DIR --cancel`."""

import time
from pathlib import Path

from equipart.errors import InputError
from equipart.launch import slurm
from equipart.launch.local import CANCEL_FILE
from equipart.launch.status import LIVE, find_runs, is_runner_alive, survey

_PATIENCE_SECONDS = 90  # SLURM kills a job 30 s after it has asked it to stop, unless it is set up otherwise.


def cancel(sweep_dir: Path) -> None:
    """Stop the sweep's jobs, and wait while they save, so that the next command finds them ended."""
    states = [state for state in survey(find_runs(sweep_dir), need_queue=True) if state.job]
    if not states:
        raise InputError(f"{sweep_dir} holds no sweep")
    live = {state.run_dir: state.job for state in states if state.job and state.status in LIVE}
    if numbers := list(slurm.queued(live.values())):
        slurm.cancel(numbers)
    for runner in {run_dir.parent / job.runner for run_dir, job in live.items() if job.runner}:
        if is_runner_alive(runner):
            (runner / CANCEL_FILE).touch()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while left := [state.run_dir for state in survey(list(live)) if state.status in LIVE]:
        if time.monotonic() > deadline:
            raise InputError(f"{len(left)} runs have not ended after {_PATIENCE_SECONDS} s, among them {left[0]}")
        time.sleep(1)
    print(f"cancelled {len(live)} of {len(states)} runs; the sweep's own command continues them")
