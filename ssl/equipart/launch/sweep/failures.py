"""Finding, in a job's logs, the first real error of its last attempt."""

import re
import signal
from pathlib import Path

from equipart.launch.jobs import ATTEMPT_MARK, LOG_FILE, Job
from equipart.launch.slurm import SLURM_FOLDER
from equipart.stopping import STOP_SIGNALS

_TAIL_BYTES = 1 << 20
_ATTEMPT = re.compile(rf"^{ATTEMPT_MARK}\d{{4}}-|^submitit INFO .* Starting with", re.MULTILINE)
_CANCELLED = re.compile(r"CANCELLED AT \S+( DUE TO SIGNAL \w+)? \*\*\*")
# Causes come before their effects: a rank that the system killed makes the others fail, and then srun.
_ERRORS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"error: (.*(?:oom.kill|DUE TO TIME LIMIT|DUE TO NODE FAILURE).*)",
        r"^error: (.+)|^Traceback \(most recent call last\):\n(?:[ \t].*\n)+(.+)",
        r"^(?:slurmstepd\S*|srun): error: (?!\*\*\*)(.+)",
    )
]


def first_error(run_dir: Path, job: Job) -> str | None:
    """None if the job ended well, was cancelled or never began."""
    paths = [run_dir / LOG_FILE]
    if job.slurm_job:
        paths += sorted((run_dir.parent / SLURM_FOLDER).glob(f"{job.slurm_job}_*_log.out"))
    logs = [_last_attempt(path) for path in paths if path.exists()]
    stops = {0, *(status for number in STOP_SIGNALS for status in (-number, 128 + number))}
    if job.exit_status in stops or any(map(_CANCELLED.search, logs)):
        return None
    for pattern in _ERRORS:
        for log in logs:
            if found := pattern.search(log):
                return found[found.lastindex or 0].strip("* ")
    if job.exit_status is None:
        return None
    if job.exit_status < 0:
        return f"ended by signal {-job.exit_status} ({signal.strsignal(-job.exit_status)})"
    return f"ended with status {job.exit_status}"


def _last_attempt(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors="replace")
    return re.sub(r"(?m)^\[rank\d+\]: ?", "", _ATTEMPT.split(text)[-1])  # torch labels the lines of a traceback.
