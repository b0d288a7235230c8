"""Submits a sweep's jobs as SLURM job arrays, and queries their state."""

import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from equipart.common.signals import handle_signals
from equipart.common.validation import Count, Natural, Positive, check_arguments
from equipart.errors import InputError, refuse_password
from equipart.launch.sweep.jobs import Job, make_launch_folder, mark_attempt

SLURM_FOLDER = "slurm"  # has a folder for each submission: its script, and the output of SLURM and of ranks above 0

_SIGNAL_LEAD_SECONDS = 150  # SLURM signals a job this long before its time limit, or up to a minute earlier.
_MIN_MINUTES = 4
_DEFAULT_MINUTES = 24 * 60
_DEFAULT_CPUS = 8
_GRACE_SECONDS = 60  # time for the surviving ranks to report which one failed
_QUERY_SECONDS = 60
_SUBMIT_SECONDS = 600  # sbatch retries for minutes while the queue is full.
_DEFAULT_ARRAY_SIZE = 1001
_RESERVED_FLAGS = (
    *("array", "output", "error", "signal", "job-name", "time"),
    *("nodes", "ntasks", "ntasks-per-node", "tasks-per-node"),
)
_KEY_OF_FLAG = {key: key for key in ("partition", "account", "qos", "constraint")} | {"cpus-per-task": "cpus_per_rank"}
_GPU_FLAGS = ("gpus-per-node", "gpus", "gres")
_OWN_FLAGS = (*_RESERVED_FLAGS, *_KEY_OF_FLAG, *_GPU_FLAGS, "mem", "requeue", "no-requeue", "open-mode", "dependency")
_GPU_ENTRY = re.compile(r"(?<![^,])(?:gres[:/])?gpu(?::([^,(]*))?(?![^,(])")  # `gpu:a100:4` in a list of resources
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")


@dataclass(frozen=True)
class Profile:
    """The SLURM resources of each run. `conf/slurm/default.yaml` explains each key."""

    partition: str | None
    account: str | int | None
    qos: str | None
    constraint: str | None
    nodes: Count
    gpus_per_node: Natural | None
    gpu_type: str | int | None
    cpus_per_rank: Count | None
    memory_gb: Positive | None
    minutes: Count | None
    at_once: Count | None
    setup: list[str]
    sbatch: dict[str, Any]

    def __post_init__(self) -> None:
        if self.minutes is not None and self.minutes < _MIN_MINUTES:
            raise InputError(f"slurm.minutes must be {_MIN_MINUTES} or more, since a job stops early to save")
        if not isinstance(self.sbatch, dict):
            raise InputError(
                f"slurm.sbatch must hold flags and their values, as in {{exclude: node7}}, not {self.sbatch!r}"
            )
        for text in (*self.setup, *self.flags.values()):
            refuse_password("the SLURM profile", str(text), "export it before equipart sweep, and the jobs inherit it")
        for flag, value in self.flags.items():
            if flag in _RESERVED_FLAGS:
                raise InputError(f"slurm.sbatch cannot set {flag}, which follows from the profile's other keys")
            if flag not in _OWN_FLAGS and any(name.startswith(flag) for name in _OWN_FLAGS):  # sbatch completes it.
                raise InputError(f"slurm.sbatch.{flag} is cut short; spell the flag's long name out")
            if not isinstance(value, str | int | float):
                raise InputError(f"slurm.sbatch.{flag} must be one value, not {value!r}; quote one with commas")
        for text in (self.partition, self.account, self.qos, self.constraint, *self.flags, *self.flags.values()):
            if "\n" in str(text):  # A second line would run as a command in the batch script.
                raise InputError(f"a flag of sbatch must be one line, not {text!r}")

    @property
    def flags(self) -> dict[str, Any]:
        """The `sbatch` entries that are set, with names normalised to `some-flag`."""
        named = {str(flag).lstrip("-").replace("_", "-"): value for flag, value in self.sbatch.items()}
        if named.get("requeue") is False:
            named["no-requeue"] = True
        return {flag: value for flag, value in named.items() if value is not None and value is not False}

    @property
    def ranks_per_node(self) -> int:
        return self.gpus_per_node or 1


class _Node(NamedTuple):
    cpus: int
    gpus: Counter[str]  # by type, which may be ""
    max_minutes: int


def fit_to_cluster(profile: Profile) -> Profile:
    """Check the profile against its partition, and fill in the GPUs, CPUs and time limit that it leaves unset."""
    profile = _adopt_flags(profile)
    partitions, nodes = _query_nodes(profile.partition or os.environ.get("SBATCH_PARTITION"))
    kind = "" if profile.gpu_type is None else str(profile.gpu_type)
    kinds = sorted({name for node in nodes for name in node.gpus if name})
    if kind and kind not in kinds:
        raise InputError(f"slurm.gpu_type={kind} is not among those of {partitions}: {', '.join(kinds) or 'none'}")
    gpus = profile.gpus_per_node
    if gpus is None:
        gpus = 1 if any(node.gpus.total() for node in nodes) else 0
    if kind and not gpus:
        raise InputError(f"slurm.gpu_type={kind} needs slurm.gpus_per_node above 0")
    eligible = [node for node in nodes if (node.gpus[kind] if kind else node.gpus.total()) >= gpus]
    if not eligible:
        raise InputError(f"slurm.gpus_per_node={gpus} is more than any node of {partitions} has{kind and ' of '}{kind}")
    if profile.nodes > len(eligible):  # SLURM may accept such a job and leave it pending for ever.
        raise InputError(f"slurm.nodes={profile.nodes} is more than the {len(eligible)} that {partitions} can give")
    max_minutes = min(node.max_minutes for node in nodes)
    if profile.minutes is not None and profile.minutes > max_minutes:
        raise InputError(f"slurm.minutes={profile.minutes} is above the partition's limit of {max_minutes}")
    cpus_per_rank = min(node.cpus // node.gpus.total() if gpus else node.cpus for node in eligible)
    return replace(
        profile,
        gpus_per_node=gpus,
        cpus_per_rank=profile.cpus_per_rank or max(1, min(cpus_per_rank, _DEFAULT_CPUS)),
        minutes=profile.minutes or min(max_minutes, _DEFAULT_MINUTES),
    )


def _adopt_flags(profile: Profile) -> Profile:
    """Fill in each key that a flag in `sbatch` also gives, so that the checks and the ranks follow the flag."""
    flags = profile.flags
    if profile.gpus_per_node is None and not flags.keys() & _GPU_FLAGS:
        flags |= {flag: value for flag in _GPU_FLAGS if (value := os.environ.get(_variable_of(flag)))}
    if "mem" in flags and profile.memory_gb is not None:
        raise InputError("slurm.sbatch.mem and slurm.memory_gb set the same; keep one")
    given = [(flag, key, flags[flag]) for flag, key in _KEY_OF_FLAG.items() if flag in flags]
    for flag in filter(flags.__contains__, _GPU_FLAGS):
        text = str(flags[flag])
        for kind, count in _count_gpus(text if flag == "gres" else re.sub("(^|,)", r"\1gpu:", text)).items():
            per_node, left_over = divmod(count, profile.nodes if flag == "gpus" else 1)
            if left_over:
                raise InputError(f"slurm.sbatch.gpus={text} cannot be shared evenly by slurm.nodes={profile.nodes}")
            given += [(flag, "gpus_per_node", per_node), (flag, "gpu_type", kind or None)]
    values = asdict(profile) | {"sbatch": flags}
    if 0 < (minutes := _parse_minutes(os.environ.get(_variable_of("time"), ""))) < sys.maxsize:
        values["minutes"] = profile.minutes or minutes
    for flag, key, value in given:
        if None not in (value, values[key]) and str(value) != str(values[key]):
            raise InputError(f"slurm.sbatch.{flag}={flags[flag]} contradicts slurm.{key}={values[key]}; keep one")
        if values[key] is None:
            values[key] = value
    return Profile(**check_arguments(Profile, values, "slurm."))


def _variable_of(flag: str) -> str:
    name = {"time": "timelimit", "mem": "mem-per-node", "array": "array-inx"}.get(flag, flag)
    return f"SBATCH_{name.upper().replace('-', '_')}"


def _query_nodes(partition: str | None) -> tuple[str, list[_Node]]:
    """Return the names and the nodes of the comma-separated partitions, or of the default one for None."""
    output = _run_command("sinfo", "--all", "--exact", "--noheader", "--format=%P|%D|%c|%G|%l")
    rows = [line.split("|") for line in output.splitlines()]
    known = list(dict.fromkeys(row[0].removesuffix("*") for row in rows))
    defaults = [row[0].removesuffix("*") for row in rows if row[0].endswith("*")]
    selected = partition.split(",") if partition else defaults[:1]
    if not selected or not set(selected) <= set(known):
        raise InputError(f"slurm.partition must be one of: {', '.join(known)}; not {partition or 'null'}")
    nodes = []
    for name, count, cpus, gres, limit in rows:
        if name.removesuffix("*") in selected:
            node = _Node(int(cpus.rstrip("+")), _count_gpus(gres), _parse_minutes(limit))
            nodes += [node] * int(count)
    return ", ".join(selected), nodes


def submit(sweep_dir: Path, jobs: dict[Path, Job], code: Path, profile: Profile) -> list[str]:
    """Submit `jobs`, by run folder, and write their `job.json`. Returns the ids of the arrays."""
    import submitit  # Imported lazily: it loads NumPy, which would slow down `equipart status`.

    from equipart.launch.sweep.worker import work
    from equipart_data.sources.locations import VARIABLE as CREDENTIALS

    exported = str(profile.flags.get("export", os.environ.get("SBATCH_EXPORT", "ALL"))).split(",")
    if CREDENTIALS in os.environ and not {"ALL", CREDENTIALS} & set(exported):
        raise InputError(f"a URL's password reaches the jobs only in {CREDENTIALS}: add that name to sbatch's export")
    name = re.sub(r"[^\w.-]+", "_", sweep_dir.name, flags=re.ASCII)
    # A job unpickles a file that is named after its id. In a shared folder, that could be an older job's.
    folder = make_launch_folder(sweep_dir / SLURM_FOLDER, time.strftime("%Y-%m-%d_%H-%M-%S_"))
    # -P keeps the working directory off sys.path, so that jobs import the snapshot of the user's modules.
    executor = submitit.SlurmExecutor(folder, python=f"{shlex.quote(sys.executable)} -P")
    executor.update_parameters(
        job_name=name,
        nodes=profile.nodes,
        ntasks_per_node=profile.ranks_per_node,
        time=profile.minutes,
        signal_delay_s=_SIGNAL_LEAD_SECONDS,
        stderr_to_stdout=True,
        wckey=None,
        setup=[
            *profile.setup,
            f"export PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}}",
            # torch would use all of the node's cores, and the thread count affects rounding after a requeue.
            f"export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{profile.cpus_per_rank}}}",
        ],
        # Some versions of srun do not inherit --cpus-per-task from sbatch.
        srun_args=[f"--cpus-per-task={profile.cpus_per_rank}", f"--wait={_GRACE_SECONDS}"],
    )
    flags = _sbatch_flags(profile)
    # sbatch would let a variable win over the script's flag.
    overruled = set(map(_variable_of, [*flags, *_GPU_FLAGS, *_RESERVED_FLAGS]))
    kept = {key: value for key, value in os.environ.items() if key.startswith(_KEPT_VARIABLES) and key not in overruled}
    # SLURM limits concurrent jobs only within an array. So the arrays form lanes, in which each waits for the last.
    size = _query_array_size()
    at_once = profile.at_once or len(jobs)
    lanes = math.ceil(at_once / size)
    arrays: list[str] = []
    for start in range(0, len(jobs), size):
        part = dict(list(jobs.items())[start : start + size])
        if len(arrays) >= lanes:
            own = str(profile.flags.get("dependency", "?"))  # SLURM cannot add to a list of alternatives, `a?b`.
            flags["dependency"] = f"afterany:{arrays[-lanes]}" + ("" if "?" in own else f",{own}")
        share = (at_once + len(arrays) % lanes) // lanes if at_once < len(jobs) else size
        executor.update_parameters(array_parallelism=share, additional_parameters=flags)
        for run_dir in filter(Path.exists, part):
            mark_attempt(run_dir, "submitted")
        configs = [_require_gpu(job.config) if profile.gpus_per_node else job.config for job in part.values()]
        try:
            # If submitted from inside a job, do not inherit that job's resources.
            with submitit.helpers.clean_env(), _limit_submission_time():
                os.environ.update(kept)
                submitted = executor.map_array(work, list(part), configs, [job.extend for job in part.values()])
        except submitit.core.utils.FailedJobError as error:
            outcome = f"only {start} of {len(jobs)} runs were submitted, so repeat the command later"
            reason = " ".join(str(error).split())
            raise InputError(f"{outcome if start else 'nothing was submitted'}: {reason}") from error
        for (run_dir, job), handle in zip(part.items(), submitted, strict=True):
            job.slurm_job = handle.job_id
            job.slurm_name = name
            job.save(run_dir)
        arrays.append(submitted[0].job_id.partition("_")[0])
    return arrays


def _sbatch_flags(profile: Profile) -> dict[str, Any]:
    """The profile's keys and the user's flags in one dict, so that no flag comes twice."""
    flags = {flag: getattr(profile, key) for flag, key in _KEY_OF_FLAG.items()}
    flags["mem"] = profile.memory_gb and f"{round(1024 * profile.memory_gb)}M"
    flags["gres"] = os.environ.get(_variable_of("gres")) or None  # It may ask for more than GPUs.
    flags["requeue"] = None if "no-requeue" in profile.flags else True
    flags |= profile.flags | {"gpus": None, "gpus-per-node": None}
    gpus = f"{profile.gpu_type}:{profile.gpus_per_node}" if profile.gpu_type else profile.gpus_per_node
    if _GPU_ENTRY.search(str(flags.get("gres"))):  # Some clusters take GPUs only in this form.
        flags["gres"] = _GPU_ENTRY.sub(f"gpu:{gpus}", flags["gres"])
    elif gpus:
        flags["gpus-per-node"] = gpus
    return {flag: value for flag, value in flags.items() if value is not None}


def _query_array_size() -> int:
    """The most jobs in one array; 1 on a cluster that allows no arrays."""
    config = ""
    with suppress(InputError):  # A cluster may hide its configuration.
        config = _run_command("scontrol", "show", "config")
    limits = re.findall(r"(?i)\b(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
    return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_SIZE))


def _require_gpu(config: dict[str, Any]) -> dict[str, Any]:
    """A job that was given GPUs must fail, not train on the CPU, if torch cannot use them."""
    if config["train"].get("device", "auto") != "auto":
        return config
    return config | {"train": config["train"] | {"device": "cuda"}}


@contextmanager
def _limit_submission_time() -> Iterator[None]:
    """submitit has no limit of its own. On an exception it kills sbatch, and raises another in its place."""
    has_expired = False

    def expire(*_: object) -> None:
        nonlocal has_expired
        has_expired = True
        raise TimeoutError

    with handle_signals([signal.SIGALRM], expire):
        signal.alarm(_SUBMIT_SECONDS)
        try:
            yield
        finally:
            signal.alarm(0)
            if has_expired:
                advice = "check squeue before you submit again"
                raise InputError(f"sbatch did not answer within {_SUBMIT_SECONDS} s; {advice}")


def query_queue(jobs: Iterable[Job]) -> dict[str, tuple[str, str]]:
    """Return job id -> (state, reason) for those `jobs` that are still in the queue."""
    names = {job.slurm_job: job.slurm_name for job in jobs if job.slurm_job and job.slurm_name}
    if not names:
        return {}
    # Query by name, because squeue fails on a job id that has been purged.
    job_names = ",".join(set(names.values()))
    output = _run_command("squeue", "--all", "--array", "--noheader", "--format=%i|%T|%r", f"--name={job_names}")
    rows = [line.split("|", 2) for line in output.splitlines()]
    return {job_id: (state, reason) for job_id, state, reason in rows if job_id in names}


def list_logs(sweep_dir: Path) -> dict[str, list[Path]]:
    """SLURM's output for each job id. submitit names it JOB_RANK_log.out."""
    logs: dict[str, list[Path]] = {}
    for path in sorted((sweep_dir / SLURM_FOLDER).rglob("*_log.out")):
        logs.setdefault(path.name.rsplit("_", 2)[0], []).append(path)
    return logs


def cancel(job_ids: list[str]) -> None:
    """Cancel the latest array first, or it would start when the one that it waits for ends."""
    arrays: dict[int, list[str]] = {}
    for array, _, task in (job_id.partition("_") for job_id in job_ids):
        arrays.setdefault(int(array), []).append(task)
    for number, tasks in sorted(arrays.items(), reverse=True):
        _run_command("scancel", f"{number}_[{','.join(tasks)}]" if tasks[0] else str(number))


def _run_command(*command: str) -> str:
    if shutil.which(command[0]) is None:
        raise InputError(f"{command[0]} is not installed here; use a login node of the SLURM cluster")
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"{command[0]} did not answer within {_QUERY_SECONDS} s") from None
    if result.returncode:
        raise InputError(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout


def _count_gpus(gres: str) -> Counter[str]:
    """Count the GPUs in a GRES string by type: 4 of a100 in `gpu:a100:4(S:0-1),shard:32`. Both parts are optional."""
    counts = Counter[str]()
    for entry in _GPU_ENTRY.findall(gres):
        kind, _, count = entry.rpartition(":")
        if not count.isdecimal():
            kind, count = entry, 1
        counts[kind] += int(count)
    return counts


def _parse_minutes(limit: str) -> int:
    """Parse SLURM's time limit: minutes[:seconds], hours:minutes:seconds or days-hours[:minutes[:seconds]]."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):  # such as `infinite`
        return sys.maxsize
    omitted = [] if "-" in limit else [0] if limit.count(":") == 2 else [0, 0]
    days, hours, minutes, *_ = [*omitted, *map(int, re.split("[-:]", limit)), 0]
    return (days * 24 + hours) * 60 + minutes
