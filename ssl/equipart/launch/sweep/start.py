"""`equipart sweep`: validates every run's settings, snapshots the code, and starts the unfinished runs."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from equipart.common.console import warn
from equipart.common.nested import flatten, walk
from equipart.common.schema import defining_settings
from equipart.common.validation import check_limit
from equipart.distributed.startup.initialization import usable_gpus
from equipart.distributed.stop import progress
from equipart.errors import InputError
from equipart.launch.sweep import slurm
from equipart.launch.sweep.freeze import freeze
from equipart.launch.sweep.grid import Grid, expand
from equipart.launch.sweep.jobs import JOB_FILE, Job
from equipart.launch.sweep.local import Runner, allocate_slots
from equipart.launch.sweep.status import LIVE, RunState, find_runs, survey
from equipart.launch.sweep.status_tables import print_tables
from equipart.storage.files import lock_folder
from equipart.storage.records import SUMMARY_FILE, UnusableRecord, has_checkpoint
from equipart.storage.result_folder import ResultFolder
from equipart.training import compose_settings
from equipart.training.config.merge import fill_missing_keys, inherit_settings, makes_same_choices
from equipart.training.config.overrides import GROUPS
from equipart.training.config.request import Request
from equipart.training.config.stored import check_stored_names

_MAX_LOCAL_PROCESSES = 1000


def sweep(
    folder: Path,
    arguments: Sequence[str],
    *,
    samples: int | None = None,
    at_once: int | None = None,
    ranks: int | None = None,
    config_dir: Path | None = None,
    extend: int | None = None,
    dry_run: bool = False,
) -> bool:
    """Submit the runs, or run them locally and wait. Return False if one of them failed."""
    sweep_dir = _check_folder(folder)
    check_limit("--ranks", ranks, _MAX_LOCAL_PROCESSES)
    grid = expand(arguments, samples=samples, config_dir=config_dir)
    if grid.profile and (at_once or ranks):
        raise InputError(
            "--at-once and --ranks are for this machine; use slurm.at_once, slurm.nodes or slurm.gpus_per_node"
        )
    profile = None
    ranks = ranks or 1
    if grid.profile:
        profile = slurm.fit_to_cluster(grid.profile)
        ranks = profile.nodes * profile.ranks_per_node
    resources = _describe_resources(profile, ranks)
    jobs = []
    if extend is None:
        jobs = _build_jobs(grid, ranks)
        select = partial(_select_pending, sweep_dir, jobs)
    elif grid.runs != [{}] or samples:
        raise InputError("--extend applies to all runs in the folder, with their own settings; leave out the overrides")
    elif not any(sweep_dir.glob(f"*/{JOB_FILE}")):
        raise InputError(f"{folder} holds no sweep to extend; for other runs, repeat their command with more epochs")
    else:
        select = partial(_select_to_extend, sweep_dir, extend)
    if dry_run:
        select(verbose=True)
        print(f"each run would have {resources}; nothing was written")
        return True

    sweep_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with lock_folder(sweep_dir):  # Otherwise two concurrent commands would start the same runs.
            pending = select(verbose=False)
            if not pending:
                print(f"there is nothing to start; see equipart status {shlex.quote(str(folder))}")
                return True
            jobs = jobs or list(pending.values())
            gpus = [] if profile else _visible_gpus(jobs)
            code = freeze(sweep_dir, _list_targets(jobs))
            for job in pending.values():
                job.code = code.name
            if profile:
                arrays = slurm.submit(sweep_dir, pending, code, profile)
                print(f"submitted as job {', '.join(arrays)}, each run with {resources}")
                print(f"follow it with equipart status {shlex.quote(str(folder))}")
                return True
            runner = stack.enter_context(Runner(sweep_dir, code, ranks))
            for run_dir, job in pending.items():
                runner.add(run_dir, job)
        slots = allocate_slots(gpus, _count_cores(), ranks, at_once, len(pending))
        print(f"running {len(slots)} at once, each with {resources} and a log.txt in its folder", flush=True)
        runner.run(slots, on_end=_print_status)
    states = survey(find_runs(sweep_dir), with_scores=True)
    print()
    print_tables(sweep_dir, states)
    return not any(state.status == "failed" for state in states if state.run_dir in pending)


def _print_status(run_dir: Path) -> None:
    (state,) = survey([run_dir])
    print(f"{run_dir.name}: {state.status}", flush=True)


def _list_targets(jobs: list[Job]) -> list[str]:
    targets = []
    for job in jobs:
        for key, value in walk(job.config):
            if (key == "_target_" and value) or (key == "name" and str(value).startswith("class:")):
                targets.append(str(value).removeprefix("class:"))
    return targets


def _check_folder(folder: Path) -> Path:
    if re.match(r"[+~]*[\w.]+=", str(folder)) and not folder.exists():
        key = str(folder).partition("=")[0]  # The value may hold a password.
        raise InputError(f"the sweep's folder comes first, as in equipart sweep sweeps/first {key}=...")
    path = folder.expanduser().absolute()
    if unusable := re.search(r"[%:\\\n]", str(path)):  # Special in SLURM's log file patterns or in PYTHONPATH.
        raise InputError(f"a sweep's path cannot contain {unusable[0]!r}, and {path} does")
    if path.exists() and not path.is_dir():
        raise InputError(f"{folder} is not a folder")
    if (path / SUMMARY_FILE).exists() or (path / JOB_FILE).exists():
        raise InputError(f"{folder} is a run; a sweep needs a folder for its runs")
    return path


def _build_jobs(grid: Grid, ranks: int) -> list[Job]:
    """Compose and validate every run. Return one job for each distinct set of settings."""
    jobs: dict[str, Job] = {}
    for number, overrides in enumerate(progress(grid.runs, "checking run"), 1):
        try:
            job = _build_job(grid, overrides, ranks)
        except InputError as error:
            which = " ".join(f"{key}={overrides[key]}" for key in grid.swept) or "the only one"
            raise InputError(f"run {number} of {len(grid.runs)} ({which}): {error}. Nothing was started") from error
        jobs.setdefault(job.fingerprint, job)
    return list(jobs.values())


def _build_job(grid: Grid, overrides: dict[str, str], ranks: int) -> Job:
    # Hydra deletes a key with `~key` alone.
    typed = [key if key[0] == "~" and value == "null" else f"{key}={value}" for key, value in overrides.items()]
    settings = compose_settings([*grid.search_path, *typed])
    if ranks % settings.parallel.spatial:
        raise InputError(f"parallel.spatial={settings.parallel.spatial} does not divide a run's {ranks} ranks")
    request = settings.request
    asked = sorted(request.keys | request.groups)
    return Job(settings.config, overrides, grid.swept, asked=asked, choices=request.choices)


def _select_pending(sweep_dir: Path, jobs: list[Job], *, verbose: bool) -> dict[Path, Job]:
    """Return the jobs to start, by folder. An existing run keeps its folder, whatever name this command gives it."""
    earlier = _load_jobs(sweep_dir)
    planned = place_jobs(sweep_dir, jobs, earlier)
    existing = [run_dir for run_dir in planned if (run_dir / JOB_FILE).exists()]
    states = {state.run_dir: state for state in survey(existing, need_queue=True)}
    pending = {}
    tally = Counter[str]()
    for run_dir, job in planned.items():
        state = states.get(run_dir)
        if state is None or _needs_start(state, job):
            pending[run_dir] = job
        status = state.status if state else "new"
        tally[status] += 1
        if verbose:
            values = shlex.join(f"{key}={job.overrides[key]}" for key in job.swept)
            action = "start" if run_dir in pending else "skip"
            print(f"{action:5}  {status:9}  {run_dir.name}  {values}")
    counts = ", ".join(f"{count} {status}" for status, count in tally.items())
    print(f"{_pluralize(len(planned), 'run')} ({counts}), of which {len(pending)} to start")
    if others := earlier.keys() - planned.keys():
        print(f"left as they are: {len(others)} more in {sweep_dir}, with other settings")
    return pending


def _select_to_extend(sweep_dir: Path, epochs: int, *, verbose: bool) -> dict[Path, Job]:
    """Return the jobs that take the sweep's runs to `epochs`, by folder. An unfinished run is finished first."""
    jobs = _load_jobs(sweep_dir)
    pending = {}
    for state in survey(list(jobs), need_queue=True):
        job = jobs[state.run_dir]
        is_short = isinstance(state.epochs, int) and state.epochs < epochs
        if (is_short and state.status == "done") or _needs_start(state, job):
            check_stored_names(job.config, state.run_dir)  # Nobody has typed them, and the sweep may be someone else's.
            unstarted = replace(job, slurm_job=None, slurm_name=None, runner=None, exit_status=None)
            pending[state.run_dir] = replace(unstarted, extend=epochs if is_short else None)
        if verbose:
            print(f"{'start' if state.run_dir in pending else 'skip':5}  {state.status:9}  {state.run_dir.name}")
    print(f"{_pluralize(len(jobs), 'run')}, of which {len(pending)} to start")
    return pending


def place_jobs(sweep_dir: Path, jobs: Sequence[Job], earlier: Mapping[Path, Job]) -> dict[Path, Job]:
    """Assign each job a folder. A job that repeats an earlier run, or adds a seed to it, inherits its settings.

    Runs are matched by what was asked for, so that new defaults do not make them new runs.
    """
    runs = {run_dir: _RunIdentity(job) for run_dir, job in earlier.items()}
    placed: dict[Path, Job] = {}
    for job in jobs:
        identity = _RunIdentity(job)
        matches = [run_dir for run_dir, run in runs.items() if identity.matches(run)]
        matches.sort(key=lambda run_dir: runs[run_dir].settings != identity.settings)  # exact matches first
        same_seed = [run_dir for run_dir in matches if runs[run_dir].seed == identity.seed and run_dir not in placed]
        if matches:
            best = same_seed[0] if same_seed else matches[0]
            job.config = inherit_settings(earlier[best].config, job.config, best)
        run_dir = same_seed[0] if same_seed else sweep_dir / job.folder_name
        placed[run_dir] = job
    return placed


class _RunIdentity:
    def __init__(self, job: Job) -> None:
        self.config = job.config
        self.settings = defining_settings(fill_missing_keys(job.config), job.swept)
        self.seed = self.settings.pop("seed", None)
        self.keys = frozenset(job.asked) - set(GROUPS)
        self.groups = frozenset(job.asked) & set(GROUPS)
        self.choices = job.choices

    def matches(self, earlier: "_RunIdentity") -> bool:
        """Whether the two runs agree on every setting that is explicit in either, apart from the seed."""
        if self.settings == earlier.settings:
            return True
        if any(self._value(key) != earlier._value(key) for key in self.keys | earlier.keys):
            return False
        request = Request(self.config, self.keys, self.groups | earlier.groups, dict(self.choices))
        return makes_same_choices(earlier.config, earlier.choices, request)

    def _value(self, key: str) -> Any:
        """The value of `key`. If it names a whole view, as in `~views.small`, all of that view's settings."""
        is_whole_view = key.startswith("views.") and key.count(".") == 1
        if key in self.settings or not is_whole_view:
            return self.settings.get(key)
        return {name: value for name, value in self.settings.items() if name.startswith(f"{key}.")}


def _load_jobs(sweep_dir: Path) -> dict[Path, Job]:
    jobs = {}
    for path in sorted(sweep_dir.glob(f"*/{JOB_FILE}")):
        try:
            if job := Job.load(path.parent):
                jobs[path.parent] = job
        except UnusableRecord as error:
            warn(f"{error}. Its run is recognised only if this command gives it the same folder name")
    return jobs


def _needs_start(state: RunState, job: Job) -> bool:
    if state.status in ("stopped", "collapsed") and state.reason in ("train.max_steps", "train.collapse_patience"):
        # With the same limit, the run would stop again at once.
        return bool(flatten(state.config).get(state.reason) != flatten(job.config).get(state.reason))
    if state.status == "done":
        return bool(ResultFolder(state.run_dir).lost_results()) and has_checkpoint(state.run_dir)
    return state.status not in LIVE


def _describe_resources(profile: slurm.Profile | None, ranks: int) -> str:
    if profile is None:
        return _pluralize(ranks, "rank")
    keys = ("nodes", "gpus_per_node", "gpu_type", "cpus_per_rank", "minutes")
    return " ".join(f"slurm.{key}={value}" for key in keys if (value := getattr(profile, key)) is not None)


def _pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def _visible_gpus(jobs: list[Job]) -> list[str]:
    """The GPUs to share out. One that torch cannot use is reported here, not only in each run's log."""
    devices = {job.config["train"]["device"] for job in jobs}
    most_demanding = next(device for device in ("cuda", "auto", "cpu") if device in devices)
    count = usable_gpus(most_demanding, None)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return visible.split(",")[:count]
    return [str(index) for index in range(count)]


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
