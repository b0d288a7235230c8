"""`equipart sweep`: check every run's settings, freeze the code, and start the runs that are due."""

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from equipart.errors import InputError
from equipart.files import lock_folder
from equipart.launch import slurm
from equipart.launch.freeze import freeze
from equipart.launch.grid import Grid, expand
from equipart.launch.jobs import JOB_FILE, Job
from equipart.launch.local import Runner, share_machine
from equipart.launch.matching import place_jobs
from equipart.launch.status import LIVE, RunState, find_runs, survey
from equipart.launch.tables import print_tables
from equipart.run_files import flatten
from equipart.training import compose_settings


def sweep(
    folder: Path,
    arguments: Sequence[str],
    *,
    samples: int | None = None,
    at_once: int | None = None,
    ranks: int | None = None,
    config_dir: Path | None = None,
    dry_run: bool = False,
) -> bool:
    """Submit the runs, or run them here and wait. Return False if one of them failed."""
    sys.path.append(str(Path.cwd()))  # A `_target_` may be a module in the user's folder.
    sweep_dir = _checked_folder(folder)
    grid = expand(arguments, samples=samples, config_dir=config_dir)
    if grid.profile and (at_once or ranks):
        raise InputError(
            "--at-once and --ranks are for this machine; use slurm.at_once, slurm.nodes or slurm.gpus_per_node"
        )
    profile = grid.profile and slurm.fit_to_cluster(grid.profile)
    ranks = profile.nodes * profile.ranks_per_node if profile else ranks or 1
    jobs = _checked_jobs(grid, ranks)
    if dry_run:
        _due(sweep_dir, jobs, verbose=True)
        print(f"each run would have {_resources(profile, ranks)}; nothing was written")
        return True

    sweep_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with lock_folder(sweep_dir):  # Two commands at once would both find the same runs due.
            if not (due := _due(sweep_dir, jobs, verbose=False)):
                print(f"there is nothing to start; see equipart status {shlex.quote(str(folder))}")
                return True
            targets = [value for job in jobs for key, value in flatten(job.config).items() if key.endswith("_target_")]
            code = freeze(sweep_dir, targets)
            for job in due.values():
                job.code = code.name
            if profile:
                slurm.submit(sweep_dir, due, code, profile)
                number = str(next(iter(due.values())).slurm_job).partition("_")[0]
                print(f"submitted as job {number}, each run with {_resources(profile, ranks)}")
                print(f"follow it with equipart status {shlex.quote(str(folder))}")
                return True
            runner = stack.enter_context(Runner(sweep_dir, code, ranks))
            for run_dir, job in due.items():
                runner.add(run_dir, job)
        places = share_machine(_gpus(), _cores(), ranks, at_once, len(due))
        print(
            f"running {len(places)} at once, each with {_resources(None, ranks)} and a log.txt in its folder",
            flush=True,
        )
        runner.run(places, lambda run_dir: print(f"{run_dir.name}: {survey([run_dir])[0].status}", flush=True))
    states = survey(find_runs(sweep_dir))
    print()
    print_tables(sweep_dir, states)
    return not any(state.status == "failed" for state in states if state.run_dir in due)


def _checked_folder(folder: Path) -> Path:
    if re.match(r"[+~]*[\w.]+=", str(folder)) and not folder.exists():
        raise InputError(f"the sweep's folder comes first, as in equipart sweep sweeps/first {folder}")
    path = folder.expanduser().absolute()
    if unusable := re.search(r"[%:\\\n]", str(path)):  # SLURM's log names and PYTHONPATH give them a meaning.
        raise InputError(f"a sweep's path cannot contain {unusable[0]!r}, and {path} does")
    if path.exists() and not path.is_dir():
        raise InputError(f"{folder} is not a folder")
    if (path / "summary.json").exists() or (path / JOB_FILE).exists():
        raise InputError(f"{folder} is a run; a sweep needs a folder for its runs")
    return path


def _checked_jobs(grid: Grid, ranks: int) -> list[Job]:
    """One for each distinct set of settings."""
    jobs: dict[str, Job] = {}
    for number, overrides in enumerate(grid.runs, 1):
        # Hydra deletes a key with `~key` alone.
        typed = [key if key[0] == "~" and value == "null" else f"{key}={value}" for key, value in overrides.items()]
        try:
            settings = compose_settings([*grid.search_path, *typed])
            if ranks % settings.parallel.spatial:
                raise InputError(f"parallel.spatial={settings.parallel.spatial} does not divide a run's {ranks} ranks")
        except InputError as error:
            which = " ".join(f"{key}={overrides[key]}" for key in grid.swept) or "the only one"
            raise InputError(f"run {number} of {len(grid.runs)} ({which}): {error}. Nothing was started") from error
        request = settings.request
        asked = sorted(request.keys | request.groups)
        job = Job(settings.config, overrides, grid.swept, asked=asked, choices=request.choices)
        jobs.setdefault(job.fingerprint, job)
    return list(jobs.values())


def _due(sweep_dir: Path, jobs: list[Job], *, verbose: bool) -> dict[Path, Job]:
    """The jobs to start, by folder. A run keeps its folder when a later command would name it otherwise."""
    earlier = _earlier_jobs(sweep_dir)
    planned = place_jobs(sweep_dir, jobs, earlier)
    states = {state.run_dir: state for state in survey(list(filter(_has_job, planned)), need_queue=True)}
    due, tally = {}, Counter[str]()
    for run_dir, job in planned.items():
        state = states.get(run_dir)
        if state is None or _is_due(state, job):
            due[run_dir] = job
        tally[status := state.status if state else "new"] += 1
        if verbose:
            values = shlex.join(f"{key}={job.overrides[key]}" for key in job.swept)
            print(f"{'start' if run_dir in due else 'skip':5}  {status:9}  {run_dir.name}  {values}")
    counts = ", ".join(f"{count} {status}" for status, count in tally.items())
    print(f"{len(planned)} run{'s' * (len(planned) > 1)} ({counts}), of which {len(due)} to start")
    if others := earlier.keys() - planned.keys():
        print(f"left as they are: {len(others)} more in {sweep_dir}, with other settings")
    return due


def _earlier_jobs(sweep_dir: Path) -> dict[Path, Job]:
    jobs = {}
    for path in sorted(sweep_dir.glob(f"*/{JOB_FILE}")):
        with suppress(InputError):  # `survey` reports a damaged one, if this command comes to its folder.
            if job := Job.load(path.parent):
                jobs[path.parent] = job
    return jobs


def _has_job(run_dir: Path) -> bool:
    return (run_dir / JOB_FILE).exists()


def _is_due(state: RunState, job: Job) -> bool:
    if state.status in ("stopped", "collapsed") and state.reason in ("train.max_steps", "train.collapse_patience"):
        return bool(flatten(state.config)[state.reason] != flatten(job.config)[state.reason])  # Or it would stop again.
    return state.status not in ("done", *LIVE)


def _resources(profile: slurm.Profile | None, ranks: int) -> str:
    if profile is None:
        return f"{ranks} rank{'s' * (ranks > 1)}"
    keys = ("nodes", "gpus_per_node", "cpus_per_rank", "minutes")
    return " ".join(f"slurm.{key}={getattr(profile, key)}" for key in keys)


def _gpus() -> list[str]:
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(number) for number in range(count)]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
