"""`equipart sweep DIR --cancel`."""

import time
from pathlib import Path

from equipart.errors import InputError
from equipart.launch.sweep import slurm
from equipart.launch.sweep.local import CANCEL_FILE
from equipart.launch.sweep.status import LIVE, find_runs, is_runner_alive, survey

_TIMEOUT_SECONDS = 90  # By default SLURM kills a job 30 s after SIGTERM.


def cancel(sweep_dir: Path) -> None:
    """Stop the sweep's jobs, and wait until they have saved and exited, so that the next command can resume them."""
    states = [state for state in survey(find_runs(sweep_dir), need_queue=True) if state.job]
    if not states:
        raise InputError(f"{sweep_dir} holds no sweep")
    live = {state.run_dir: state.job for state in states if state.job and state.status in LIVE}
    job_ids = list(slurm.queued(live.values()))
    if job_ids:
        slurm.cancel(job_ids)
    runners = {run_dir.parent / job.runner for run_dir, job in live.items() if job.runner}
    for runner in runners:
        if is_runner_alive(runner):
            (runner / CANCEL_FILE).touch()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        left = [state.run_dir for state in survey(list(live)) if state.status in LIVE]
        if not left:
            break
        if time.monotonic() > deadline:
            raise InputError(f"{len(left)} runs have not ended after {_TIMEOUT_SECONDS} s, among them {left[0]}")
        time.sleep(1)
    print(f"cancelled {len(live)} of {len(states)} runs; repeat the sweep's command to resume them")
