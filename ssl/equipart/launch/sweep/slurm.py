"""Submitting a sweep's jobs as a SLURM array, and asking the queue about them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from equipart.arguments import Count, Natural, Positive
from equipart.errors import InputError
from equipart.launch.jobs import Job, mark_attempt

SLURM_FOLDER = "slurm"  # in a sweep's folder: batch scripts, and what SLURM and the ranks above 0 print

_WARNING_SECONDS = 150  # before the time limit. SLURM may send it up to a minute earlier.
_LEAST_MINUTES = 4
_DEFAULT_MINUTES = 24 * 60
_DEFAULT_CPUS = 8
_SECONDS_AFTER_FIRST_EXIT = 60  # for the other ranks to name the one that failed
_OWN_FLAGS = ("array", "output", "error", "signal", "job-name", "time", "nodes", "ntasks", "ntasks-per-node")
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")


@dataclass(frozen=True)
class Profile:
    """`conf/slurm/default.yaml` explains each key."""

    partition: str | None
    account: str | int | None
    qos: str | None
    constraint: str | None
    nodes: Count
    gpus_per_node: Natural | None
    cpus_per_rank: Count | None
    memory_gb: Positive | None
    minutes: Count | None
    at_once: Count | None
    setup: list[str]
    sbatch: dict[str, Any]

    def __post_init__(self) -> None:
        if self.minutes is not None and self.minutes < _LEAST_MINUTES:
            raise InputError(f"slurm.minutes must be {_LEAST_MINUTES} or more, since a job stops early to save")
        if not isinstance(self.sbatch, dict):
            raise InputError(
                f"slurm.sbatch must hold flags and their values, as in {{exclude: node7}}, not {self.sbatch!r}"
            )
        for flag, value in self.flags.items():
            if flag in _OWN_FLAGS:
                raise InputError(f"slurm.sbatch cannot set {flag}, which follows from the profile's other keys")
            if not isinstance(value, str | int | float):
                raise InputError(f"slurm.sbatch.{flag} must be one value, not {value!r}; quote one with commas")
        for text in (self.partition, self.account, self.qos, self.constraint, *self.flags, *self.flags.values()):
            if "\n" in str(text):  # The rest would be a command in the batch script.
                raise InputError(f"a flag of sbatch must be one line, not {text!r}")

    @property
    def flags(self) -> dict[str, Any]:
        named = {str(flag).lstrip("-").replace("_", "-"): value for flag, value in self.sbatch.items()}
        return {flag: value for flag, value in named.items() if value is not None and value is not False}

    @property
    def ranks_per_node(self) -> int:
        return self.gpus_per_node or 1


def fit_to_cluster(profile: Profile) -> Profile:
    """Fill in what the profile leaves to the partition."""
    listed = _ask("sinfo", "--all", "--exact", "--noheader", "--format=%P|%D|%c|%G|%l")
    rows = [line.split("|") for line in listed.splitlines()]
    known = list(dict.fromkeys(row[0].removesuffix("*") for row in rows))
    default = [row[0].removesuffix("*") for row in rows if row[0].endswith("*")][:1]
    named = profile.partition or os.environ.get("SBATCH_PARTITION")
    wanted = named.split(",") if named else default
    if not wanted or not set(wanted) <= set(known):
        raise InputError(f"slurm.partition must be one of: {', '.join(known)}; not {named or 'null'}")
    nodes = [
        (int(cpus.rstrip("+")), _count_gpus(gres), limit)
        for name, alike, cpus, gres, limit in rows
        if name.removesuffix("*") in wanted
        for _ in range(int(alike))
    ]
    gpus = int(any(count for _, count, _ in nodes)) if profile.gpus_per_node is None else profile.gpus_per_node
    fair = [cpus // count if gpus else cpus for cpus, count, _ in nodes if count >= gpus]
    if not fair:
        raise InputError(f"slurm.gpus_per_node={gpus} is more than any node of {', '.join(wanted)} has")
    if profile.nodes > len(fair):  # SLURM may accept such a job, and let it wait for ever.
        raise InputError(f"slurm.nodes={profile.nodes} is more than the {len(fair)} that {', '.join(wanted)} can give")
    longest = min(_minutes(limit) for _, _, limit in nodes)
    if profile.minutes is not None and profile.minutes > longest:
        raise InputError(f"slurm.minutes={profile.minutes} is above the partition's limit of {longest}")
    return replace(
        profile,
        gpus_per_node=gpus,
        cpus_per_rank=profile.cpus_per_rank or max(1, min(*fair, _DEFAULT_CPUS)),
        minutes=profile.minutes or min(longest, _DEFAULT_MINUTES),
    )


def submit(sweep_dir: Path, jobs: dict[Path, Job], code: Path, profile: Profile) -> None:
    """Submit `jobs`, by run folder, and save their records."""
    import submitit  # It loads NumPy, which `equipart status` should not wait for.

    from equipart.launch.worker import work

    name = re.sub(r"[^\w.-]+", "_", sweep_dir.name, flags=re.ASCII)
    # -P keeps the working folder, with the user's live modules, off the search path.
    executor = submitit.SlurmExecutor(sweep_dir / SLURM_FOLDER, python=f"{shlex.quote(sys.executable)} -P")
    executor.update_parameters(
        job_name=name,
        partition=profile.partition,
        account=profile.account,
        qos=profile.qos,
        constraint=profile.constraint,
        nodes=profile.nodes,
        ntasks_per_node=profile.ranks_per_node,
        gpus_per_node=profile.gpus_per_node or None,
        cpus_per_task=profile.cpus_per_rank,
        mem=profile.memory_gb and f"{round(1024 * profile.memory_gb)}M",
        time=profile.minutes,
        array_parallelism=profile.at_once or len(jobs),
        signal_delay_s=_WARNING_SECONDS,
        stderr_to_stdout=True,
        wckey=None,
        additional_parameters={"requeue": True} | profile.flags,
        setup=[
            *profile.setup,
            f"export PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}}",
            # Or torch counts the node's cores, and rounds differently after a move to a node with more.
            f"export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{profile.cpus_per_rank}}}",
        ],
        # Some versions of srun do not take the CPUs from sbatch.
        srun_args=[f"--cpus-per-task={profile.cpus_per_rank}", f"--wait={_SECONDS_AFTER_FIRST_EXIT}"],
    )
    for run_dir in filter(Path.exists, jobs):
        mark_attempt(run_dir, "submitted")
    kept = {key: value for key, value in os.environ.items() if key.startswith(_KEPT_VARIABLES)}
    try:
        with submitit.helpers.clean_env():  # A sweep that is submitted from a job must not inherit its shape.
            os.environ.update(kept)
            submitted = executor.map_array(work, list(jobs), [job.config for job in jobs.values()])
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"nothing was submitted: {' '.join(str(error).split())}") from error
    for (run_dir, job), handle in zip(jobs.items(), submitted, strict=True):
        job.slurm_job, job.slurm_name = handle.job_id, name
        job.save(run_dir)


def queued(jobs: Iterable[Job]) -> dict[str, tuple[str, str]]:
    """The state, and the reason for it, of those `jobs` that are still in the queue, by SLURM's number."""
    names = {job.slurm_job: job.slurm_name for job in jobs if job.slurm_job and job.slurm_name}
    if not names:
        return {}
    # By name, because squeue refuses numbers that it has forgotten.
    lines = _ask(
        "squeue", "--all", "--array", "--noheader", "--format=%i|%T|%r", f"--name={','.join(set(names.values()))}"
    )
    rows = [line.split("|", 2) for line in lines.splitlines()]
    return {number: (state, reason) for number, state, reason in rows if number in names}


def cancel(numbers: list[str]) -> None:
    _ask("scancel", *numbers)


def _ask(*command: str) -> str:
    if shutil.which(command[0]) is None:
        raise InputError(f"{command[0]} is not installed here; use a login node of the SLURM cluster")
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise InputError(f"{command[0]} failed: {' '.join(answer.stderr.split())}")
    return answer.stdout


def _count_gpus(resources: str) -> int:
    """`gpu:a100:4(S:0-1),shard:32` has 4."""
    return sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=$|[,(])", resources)))


def _minutes(limit: str) -> int:
    """sinfo writes `infinite`, or [[days-]hours:]minutes:seconds."""
    if not limit[0].isdigit():
        return sys.maxsize
    days, hours, minutes = [0, 0, *map(int, re.split("[-:]", limit)[:-1])][-3:]
    return (days * 24 + hours) * 60 + minutes
