"""Finds the root cause of a job's last failed attempt in its logs."""

import re
from pathlib import Path

from equipart.common.signals import STOP_SIGNALS
from equipart.launch.processes import describe_signal
from equipart.launch.sweep.jobs import ATTEMPT_MARK, LOG_FILE, Job
from equipart.launch.sweep.slurm import SLURM_FOLDER

_TAIL_BYTES = 1 << 20
_ATTEMPT = re.compile(rf"^{ATTEMPT_MARK}\d{{4}}-|^submitit INFO .* Starting with", re.MULTILINE)
_CANCELLED = re.compile(r"CANCELLED AT \S+( DUE TO SIGNAL \w+)? \*\*\*")
# In order of priority, causes before effects: a rank killed by the system makes the other ranks fail, and then srun.
_ERROR_PATTERNS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"error: (.*(?:oom.kill|DUE TO TIME LIMIT|DUE TO NODE FAILURE).*)",
        r"^error: (.+)|^Traceback \(most recent call last\):\n(?:[ \t].*\n)+(.+)",
        r"^(?:slurmstepd\S*|srun): error: (?!\*\*\*)(.+)",
    )
]


def first_error(run_dir: Path, job: Job) -> str | None:
    """Return the error, or None if the job succeeded, was cancelled or never started."""
    paths = [run_dir / LOG_FILE]
    if job.slurm_job:
        paths += sorted((run_dir.parent / SLURM_FOLDER).rglob(f"{job.slurm_job}_*_log.out"))
    logs = [_read_last_attempt(path) for path in paths if path.is_file()]
    clean_statuses = {0}
    for number in STOP_SIGNALS:
        clean_statuses |= {-number, 128 + number}
    if job.exit_status in clean_statuses or any(map(_CANCELLED.search, logs)):
        return None
    for pattern in _ERROR_PATTERNS:
        for log in logs:
            if found := pattern.search(log):
                error = found[found.lastindex or 0].strip("* ")
                return f"{error}; raise slurm.memory_gb" if re.search("oom.kill", error) else error
    if job.exit_status is None:
        return None
    if job.exit_status < 0:
        return f"ended by {describe_signal(-job.exit_status)}"
    return f"ended with status {job.exit_status}"


def _read_last_attempt(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors="replace")
    last_attempt = _ATTEMPT.split(text)[-1]
    return re.sub(r"(?m)^\[rank\d+\]: ?", "", last_attempt)  # torch prefixes each line of a traceback.
